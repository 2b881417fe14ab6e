// Kernels with one block for each row. Widths are multiples of 8, and a thread moves 4 values at a time.
#pragma once

#include "element.cuh"
#include "plan.cuh"
#include "reduce.cuh"

extern "C" __global__ void embed(float* out, const Element* table, const Row* rows, const int* chosen, int width) {
    int token = rows[blockIdx.x].token;
    // A choice that failed is -1, and nothing reads the row that follows it.
    if (token < 0) token = max(chosen[-1 - token], 0);
    for (int at = threadIdx.x * 4; at < width; at += blockDim.x * 4) {
        store4(out + size_t(blockIdx.x) * width + at, load4(table + size_t(token) * width + at));
    }
}

// A row stays in registers between its sum of squares and its scaling.
constexpr int NORM_TURNS = 4;

extern "C" __global__ void __launch_bounds__(1024, 1)
    add_norm(Element* out, float* residual, const Element* delta, const float* weight, int width, float epsilon) {
    size_t row = size_t(blockIdx.x) * width;
    float4 weighted[NORM_TURNS];
    float squares = 0;
#pragma unroll
    for (int turn = 0; turn < NORM_TURNS; turn++) {
        int at = (turn * blockDim.x + threadIdx.x) * 4;
        if (at < width) {
            float4 values = load4(residual + row + at), weights = load4(weight + at);
            if (delta) {
                values = values + load4(delta + row + at);
                store4(residual + row + at, values);
            }
            squares += values.x * values.x + values.y * values.y + values.z * values.z + values.w * values.w;
            weighted[turn] = values * weights;
        }
    }
    float scale = rsqrtf(across_block(squares, 0.0f, Sum()) / width + epsilon);
#pragma unroll
    for (int turn = 0; turn < NORM_TURNS; turn++) {
        int at = (turn * blockDim.x + threadIdx.x) * 4;
        if (at < width) store4(out + row + at, weighted[turn] * scale);
    }
}

extern "C" __global__ void gated_silu(Element* out, const Element* gate_up, const float* bias, int width) {
    size_t row = size_t(blockIdx.x) * width;
    for (int at = threadIdx.x * 4; at < width; at += blockDim.x * 4) {
        float4 gate = load4(gate_up + 2 * row + at), up = load4(gate_up + 2 * row + width + at);
        if (bias) {
            gate = gate + load4(bias + at);
            up = up + load4(bias + width + at);
        }
        store4(out + row + at, float4{silu(gate.x), silu(gate.y), silu(gate.z), silu(gate.w)} * up);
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
