// Head norms, rotary embeddings and the cache write of the candidate `flash`. A head's first half pairs with its
// second, and each of its HEAD / 8 lanes has 4 pairs.
#pragma once

#include "attention.cuh"
#include "reduce.cuh"

// The type in which attention multiplies. The hardware widens FP8 to half, which holds all its values.
template <typename Cached>
using Operand = std::conditional_t<sizeof(Cached) == 1, __half, Element>;

template <typename Cached>
__device__ inline uint2 query_bits(float4 a) {
    using T = Operand<Cached>;
    auto held = [](float value) {
        return std::is_same_v<T, Element> ? value : fminf(fmaxf(value, -65504.0f), 65504.0f);
    };
    return {narrow<T>(held(a.x), held(a.y)), narrow<T>(held(a.z), held(a.w))};
}

template <typename Cached>
__device__ inline void store_cached(const Attention& params, Cached* line, bool is_value, int dimension,
                                    float4 values) {
    if constexpr (sizeof(Cached) == 2) {
        store4(line + dimension, values);
    } else {
        values = values * __fdividef(1, is_value ? params.value_scale : params.key_scale);
        unsigned short low = to_e4m3(values.x, values.y), high = to_e4m3(values.z, values.w);
        if (is_value) {
            Cached* at = line + value_place(dimension);
            at[0] = low, at[2] = low >> 8, at[4] = high, at[6] = high >> 8;
        } else {
            unsigned short* at = reinterpret_cast<unsigned short*>(line + key_place(dimension));
            at[0] = low, at[2] = high;
        }
    }
}

// Whole warps call this, and lanes without a head pass -1. Keys and values go to the cache, and a query's dimensions to
// `store_query`.
template <typename Cached, int HEAD, typename StoreQuery>
__device__ inline void rotate_head(const Attention& params, int row, int head, StoreQuery store_query) {
    const Heads heads = params.heads;
    int half = heads.size / 2, pair = threadIdx.x % (HEAD / 8) * 4;
    bool exists = head >= 0 && pair < half, is_query = head < heads.query, is_value = head >= heads.query + heads.kv;
    float4 first = {}, second = {}, cosine = {}, sine = {};
    if (exists) {
        const Element* at = params.qkv + size_t(row) * heads.qkv_width() + head * heads.size + pair;
        first = load4(at), second = load4(at + half);
    }
    if (exists && !is_value) {
        const float* cosines = params.rotations(row, is_query) + pair;
        cosine = load4(cosines), sine = load4(cosines + half);
    }
    if (params.query_norm.weight) {
        float squares = across_lanes<HEAD / 8>(sum_of_squares(first) + sum_of_squares(second), Sum());
        if (exists && !is_value) {
            Norm norm = {is_query ? params.query_norm.weight : params.key_norm.weight,
                         is_query ? params.query_norm.epsilon : params.key_norm.epsilon};
            float factor = norm.factor(squares, heads.size);
            first = first * factor * load4(norm.weight + pair);
            second = second * factor * load4(norm.weight + half + pair);
        }
    }
    if (!exists) return;
    if (!is_value) {
        float4 turned = first * cosine + second * sine * -1.0f;
        second = second * cosine + first * sine;
        first = turned;
    }
    if (is_query) {
        // Neighbouring heads start with different halves, which fall into different banks of shared memory.
        bool swaps = head % 2;
        uint2 low = query_bits<Cached>(first), high = query_bits<Cached>(second);
        store_query(swaps ? half + pair : pair, swaps ? high : low);
        store_query(swaps ? pair : half + pair, swaps ? low : high);
    } else {
        Cached* line = static_cast<Cached*>(params.cache) + params.cache_offset(row, head);
        store_cached(params, line, is_value, pair, first);
        store_cached(params, line, is_value, half + pair, second);
    }
}

// Block x has a row, and block y some of its heads. Queries stay where they are, as operands.
template <typename Cached, int HEAD>
__device__ inline void rotate_rows(const Attention& params) {
    int row = blockIdx.x, head = (blockIdx.y * blockDim.x + threadIdx.x) / (HEAD / 8);
    if (params.slots[row] < 0) return;
    Element* query = params.qkv + size_t(row) * params.heads.qkv_width() + head * params.heads.size;
    auto store_query = [&](int dimension, uint2 bits) { *reinterpret_cast<uint2*>(query + dimension) = bits; };
    rotate_head<Cached, HEAD>(params, row, head < params.heads.query + 2 * params.heads.kv ? head : -1, store_query);
}
