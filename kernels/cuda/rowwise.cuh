// Kernels with one block for each row. Widths are multiples of 8, and a thread moves 4 values at a time.
#pragma once

#include "plan.cuh"
#include "reduce.cuh"
#include "strips.cuh"

__device__ inline int token_of_row(const Row* rows, const int* chosen) {
    int token = rows[blockIdx.x].token;
    // A choice that failed is -1, and nothing reads the row that follows it.
    return token < 0 ? max(chosen[-1 - token], 0) : token;
}

extern "C" __global__ void embed(float* out, const Weights table, const Row* rows, const int* chosen, float scale) {
    int width = table.inputs;
    const Element* row = reinterpret_cast<const Element*>(table.data) + size_t(token_of_row(rows, chosen)) * width;
    for (int at = threadIdx.x * 4; at < width; at += blockDim.x * 4) {
        store4(out + size_t(blockIdx.x) * width + at, load4(row + at) * scale);
    }
}

// Picks a token's words out of a matmul's layout. A word has two neighbouring values, and the two 8 further on.
extern "C" __global__ void embed_fp8(float* out, const Weights table, const Row* rows, const int* chosen, float scale) {
    int token = token_of_row(rows, chosen), output = token % STRIP;
    const char* strip = table.data + size_t(token / STRIP) * table.strip_bytes;
    const float* scales = reinterpret_cast<const float*>(strip + table.inputs * STRIP) + output;
    for (int word = threadIdx.x; word < table.inputs / 4; word += blockDim.x) {
        int unit = word / 8, half = word / 4 % 2, reader = output / 4 * 4 + word % 4, tile = output / 2 % 2;
        int place = ((2 * unit + tile) * 32 + reader) * 4 + 2 * half + output % 2;
        unsigned codes = reinterpret_cast<const unsigned*>(strip)[place];
        float factor = scales[unit / table.group_units * STRIP] * scale;
        float2* to = reinterpret_cast<float2*>(out + size_t(blockIdx.x) * table.inputs + word / 4 * 16) + word % 4;
        auto scaled = [&](unsigned pair) { return float2{widen(pair).x * factor, widen(pair).y * factor}; };
        to[0] = scaled(widen_even(codes));
        to[4] = scaled(widen_odd(codes));
    }
}

// A row stays in registers between its sum of squares and its scaling.
constexpr int NORM_TURNS = 4;

extern "C" __global__ void __launch_bounds__(1024, 1)
    add_norm(Element* out, float* residual, const Element* delta, Norm delta_norm, Norm norm, int width) {
    size_t row = size_t(blockIdx.x) * width;
    auto for_own = [&](auto action) {
#pragma unroll
        for (int turn = 0; turn < NORM_TURNS; turn++) {
            int at = (turn * blockDim.x + threadIdx.x) * 4;
            if (at < width) action(turn, at);
        }
    };
    float4 values[NORM_TURNS] = {};
    float squares = 0;
    if (delta) for_own([&](int turn, int at) { values[turn] = load4(delta + row + at); });
    if (delta_norm.weight) {
        for_own([&](int turn, int) { squares += sum_of_squares(values[turn]); });
        float factor = delta_norm.factor(across_block(squares, 0.0f, Sum()), width);
        for_own([&](int turn, int at) { values[turn] = values[turn] * factor * load4(delta_norm.weight + at); });
        squares = 0;
    }
    for_own([&](int turn, int at) {
        float4 sum = load4(residual + row + at) + values[turn], weights = load4(norm.weight + at);
        if (delta) store4(residual + row + at, sum);
        squares += sum_of_squares(sum);
        values[turn] = sum * weights;
    });
    float factor = norm.factor(across_block(squares, 0.0f, Sum()), width);
    for_own([&](int turn, int at) { store4(out + row + at, values[turn] * factor); });
}

extern "C" __global__ void gate(Element* out, const Element* gate_up, const float* bias, int width,
                                Activation activation) {
    size_t row = size_t(blockIdx.x) * width;
    for (int at = threadIdx.x * 4; at < width; at += blockDim.x * 4) {
        float4 gate = load4(gate_up + 2 * row + at), up = load4(gate_up + 2 * row + width + at);
        if (bias) {
            gate = gate + load4(bias + at);
            up = up + load4(bias + width + at);
        }
        store4(out + row + at, activation(gate) * up);
    }
}

extern "C" __global__ void add_bias(Element* out, const float* bias, int width) {
    Element* row = out + size_t(blockIdx.x) * width;
    for (int at = threadIdx.x * 4; at < width; at += blockDim.x * 4) store4(row + at, load4(row + at) + load4(bias + at));
}

extern "C" __global__ void gather_rows(uint4* out, const uint4* input, const int* picks, int width) {
    const uint4* row = input + size_t(picks[blockIdx.x]) * width;
    for (int at = threadIdx.x; at < width; at += blockDim.x) out[size_t(blockIdx.x) * width + at] = row[at];
}
