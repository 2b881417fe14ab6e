// Rotary position embeddings, with one block for each row. A head's first half pairs with its second.
#pragma once

#include "e4m3.cuh"
#include "plan.cuh"
#include "reduce.cuh"

extern "C" __global__ void rotations(float* out, const float* frequencies, const Row* rows, int half) {
    float* cosines = out + size_t(blockIdx.x) * 2 * half;
    for (int pair = threadIdx.x; pair < half; pair += blockDim.x) {
        // Rounded to f32 as the models were trained.
        float angle = __fmul_rn(rows[blockIdx.x].position, frequencies[pair]);
        // The hardware's sine is accurate only within one turn. 2 pi is taken off as the sum of two floats.
        float turns = rintf(angle * 0.159154943f);
        angle = fmaf(turns, 1.74845553e-7f, fmaf(turns, -6.28318548f, angle));
        cosines[pair] = __cosf(angle);
        cosines[half + pair] = __sinf(angle);
    }
}

__device__ inline void store_codes(unsigned char* line, int dimension, float4 values) {
    unsigned char* at = line + interleaved(dimension);
    at[0] = to_e4m3(values.x), at[2] = to_e4m3(values.y), at[4] = to_e4m3(values.z), at[6] = to_e4m3(values.w);
}

// Norms and rotates the queries where they are, and puts keys, treated alike, and values into the cache. `lines` has
// the cache line of each row's first key, or -1 for padding. A head has `head_lanes` lanes, a power of 2, of 4 pairs.
extern "C" __global__ void __launch_bounds__(1024, 1)
    rotate_and_cache(Element* qkv, void* cache, const float* rotations, const int* lines, Heads heads, int head_lanes,
                     Norm query_norm, Norm key_norm, int fp8) {
    int line = lines[blockIdx.x], half = heads.size / 2, all_heads = heads.query + 2 * heads.kv;
    if (line < 0) return;
    int pair = threadIdx.x % head_lanes * 4;
    const float* cosines = rotations + size_t(blockIdx.x) * heads.size + pair;
    for (int first_head = 0; first_head < all_heads; first_head += blockDim.x / head_lanes) {
        int head = first_head + threadIdx.x / head_lanes;
        bool exists = head < all_heads && pair < half, is_query = head < heads.query;
        bool is_value = head >= heads.query + heads.kv;
        Element* at = qkv + size_t(blockIdx.x) * heads.qkv_width() + head * heads.size + pair;
        float4 first = {}, second = {};
        if (exists) first = load4(at), second = load4(at + half);
        if (query_norm.weight) {
            float squares = sum_of_squares(first) + sum_of_squares(second);
            for (int apart = head_lanes / 2; apart > 0; apart /= 2) {
                squares += __shfl_xor_sync(ALL_LANES, squares, apart);
            }
            if (exists && !is_value) {
                Norm norm = {is_query ? query_norm.weight : key_norm.weight,
                             is_query ? query_norm.epsilon : key_norm.epsilon};
                float factor = norm.factor(squares, heads.size);
                first = first * factor * load4(norm.weight + pair);
                second = second * factor * load4(norm.weight + half + pair);
            }
        }
        if (!exists) continue;
        if (!is_value) {
            float4 cosine = load4(cosines), sine = load4(cosines + half);
            float4 turned = first * cosine + second * sine * -1.0f;
            second = second * cosine + first * sine;
            first = turned;
        }
        int kv_head = head - heads.query - (is_value ? heads.kv : 0);
        size_t cached = (size_t(line) + (2 * kv_head + is_value) * heads.block_size) * heads.size;
        if (fp8 && !is_query) {
            store_codes(static_cast<unsigned char*>(cache) + cached, pair, first);
            store_codes(static_cast<unsigned char*>(cache) + cached, half + pair, second);
        } else {
            if (!is_query) at = static_cast<Element*>(cache) + cached + pair;
            store4(at, first);
            store4(at + half, second);
        }
    }
}
