// Rotary position embeddings, with one block for each row. A head's first half pairs with its second.
#pragma once

#include "element.cuh"
#include "plan.cuh"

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

// Rotates the queries where they are, and puts the rotated keys and the values into the cache.
extern "C" __global__ void rotate_and_cache(Element* qkv, Element* cache, const float* rotations, const Row* rows,
                                            Heads heads) {
    int line = rows[blockIdx.x].line, half = heads.size / 2;
    if (line < 0) return;
    const float* cosines = rotations + size_t(blockIdx.x) * heads.size;
    for (int index = threadIdx.x * 4; index < heads.qkv_width() / 2; index += blockDim.x * 4) {
        int head = index / half, pair = index % half;
        Element* at = qkv + size_t(blockIdx.x) * heads.qkv_width() + head * heads.size + pair;
        float4 first = load4(at), second = load4(at + half);
        bool is_value = head >= heads.query + heads.kv;
        if (!is_value) {
            float4 cosine = load4(cosines + pair), sine = load4(cosines + half + pair);
            float4 turned = first * cosine + second * sine * -1.0f;
            second = second * cosine + first * sine;
            first = turned;
        }
        if (head >= heads.query) {
            int kv_head = head - heads.query - (is_value ? heads.kv : 0);
            at = cache + (size_t(line) + (2 * kv_head + is_value) * heads.block_size) * heads.size + pair;
        }
        store4(at, first);
        store4(at + half, second);
    }
}
