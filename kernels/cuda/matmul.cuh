// Matmul for up to 16 tokens, which is bound by reading the weights. They are [outputs][inputs], as cuBLAS takes them.
//
// A block takes 16 rows of weights, and its warps take turns along the inputs. Weights go from global memory straight
// into the tensor cores' A operand, 16 bytes a lane. That permutes the inputs, which a sum does not notice, since the
// tokens' inputs are read in the same way. A gated block takes 8 rows of the gate and the same 8 of the up projection.
#pragma once

#include "element.cuh"

constexpr int MATMUL_WARPS = 8;
// Pieces of 32 inputs that a warp asks for before it uses the first.
constexpr int LOADS_AHEAD = 4;

// Weights are read once, so they stay out of L1, where the tokens' inputs are.
__device__ inline uint4 stream_if(bool wanted, const Element* from) {
    uint4 bits = {};
    asm volatile("{ .reg .pred p; setp.ne.u32 p, %5, 0; "
                 "@p ld.global.nc.L1::no_allocate.L2::128B.v4.u32 {%0, %1, %2, %3}, [%4]; }"
                 : "+r"(bits.x), "+r"(bits.y), "+r"(bits.z), "+r"(bits.w)
                 : "l"(from), "r"(unsigned(wanted)));
    return bits;
}

__device__ inline uint4 load_if(bool wanted, const Element* from) {
    uint4 bits = {};
    asm volatile("{ .reg .pred p; setp.ne.u32 p, %5, 0; @p ld.global.nc.v4.u32 {%0, %1, %2, %3}, [%4]; }"
                 : "+r"(bits.x), "+r"(bits.y), "+r"(bits.z), "+r"(bits.w)
                 : "l"(from), "r"(unsigned(wanted)));
    return bits;
}

// GROUPS is the number of groups of 8 tokens. With GATED, `weights` has 2 * `outputs` rows.
template <typename Out, int GROUPS, bool GATED>
__device__ inline void multiply(Out* out, const Element* input, const Element* weights, const float* bias, int tokens,
                                int outputs, int inputs, int out_width, Activation activation) {
    int warp = threadIdx.x / 32, warps = blockDim.x / 32, lane = threadIdx.x % 32;
    int upper_row = blockIdx.x * (GATED ? 8 : 16) + lane / 4, lower_row = upper_row + (GATED ? outputs : 8);
    bool has_upper = upper_row < outputs, has_lower = GATED ? has_upper : lower_row < outputs;
    const Element *upper = weights + size_t(upper_row) * inputs, *lower = weights + size_t(lower_row) * inputs;

    float4 sums[GROUPS] = {};
#pragma unroll 1
    for (int start = warp * 32 * LOADS_AHEAD; start < inputs; start += warps * 32 * LOADS_AHEAD) {
        uint4 above[LOADS_AHEAD], below[LOADS_AHEAD], values[LOADS_AHEAD][GROUPS];
#pragma unroll
        for (int piece = 0; piece < LOADS_AHEAD; piece++) {
            int at = start + piece * 32 + lane % 4 * 8;
            above[piece] = stream_if(has_upper && at < inputs, upper + at);
            below[piece] = stream_if(has_lower && at < inputs, lower + at);
#pragma unroll
            for (int group = 0; group < GROUPS; group++) {
                int token = group * 8 + lane / 4;
                values[piece][group] = load_if(token < tokens && at < inputs, input + token * inputs + at);
            }
        }
#pragma unroll
        for (int piece = 0; piece < LOADS_AHEAD; piece++) {
#pragma unroll
            for (int group = 0; group < GROUPS; group++) {
                uint4 a = above[piece], b = below[piece], x = values[piece][group];
                multiply_add(sums[group], {a.x, b.x, a.y, b.y}, x.x, x.y);
                multiply_add(sums[group], {a.z, b.z, a.w, b.w}, x.z, x.w);
            }
        }
    }

    __shared__ float4 of_warp[MATMUL_WARPS][GROUPS][32];
#pragma unroll
    for (int group = 0; group < GROUPS; group++) of_warp[warp][group][lane] = sums[group];
    __syncthreads();
    for (int group = warp; group < GROUPS; group += warps) {
        float upper_bias = bias && has_upper ? bias[upper_row] : 0, lower_bias = bias && has_lower ? bias[lower_row] : 0;
        float4 sum = {upper_bias, upper_bias, lower_bias, lower_bias};
        for (int other = 0; other < warps; other++) sum = sum + of_warp[other][group][lane];
        auto store = [&](int token, float above, float below) {
            if (token >= tokens) return;
            if (has_upper) out[token * out_width + upper_row] = Out(GATED ? activation(above) * below : above);
            if (has_lower && !GATED) out[token * out_width + lower_row] = Out(below);
        };
        store(group * 8 + lane % 4 * 2, sum.x, sum.z);
        store(group * 8 + lane % 4 * 2 + 1, sum.y, sum.w);
    }
}

// Asking for few resident blocks leaves the registers to keep all of a turn's loads in flight.
#define MATMUL(name, Out, GROUPS, GATED)                                                                            \
    extern "C" __global__ void __launch_bounds__(MATMUL_WARPS * 32, 4 - GROUPS) name(                               \
        Out* out, const Element* input, const Element* weights, const float* bias, int tokens, int outputs,         \
        int inputs, int out_width, Activation activation) {                                                         \
        multiply<Out, GROUPS, GATED>(out, input, weights, bias, tokens, outputs, inputs, out_width, activation);    \
    }

MATMUL(matmul_8, Element, 1, false)
MATMUL(matmul_16, Element, 2, false)
MATMUL(matmul_gated_8, Element, 1, true)
MATMUL(matmul_gated_16, Element, 2, true)
MATMUL(matmul_logits_8, float, 1, false)
MATMUL(matmul_logits_16, float, 2, false)
