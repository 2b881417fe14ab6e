// What the candidates for attention share: their parameters, and the layout of the cache.
#pragma once

#include "e4m3.cuh"
#include "metadata.cuh"

// Finite, so that a query that sees none of its keys gets weights of 0, not NaN.
constexpr float LOWEST_SCORE = -1e30f;

// Mirrors the struct in src/cuda/attention/mod.rs.
struct Attention {
    Element* out;
    Element* qkv;
    void* cache;
    const Task* tasks;
    // The block tables of groups of layers that see the same positions are interleaved.
    const int* tables;
    // Each row's place in the pool, as block * block_size + slot, or -1 for padding.
    const int* slots;
    const float* query_rotations;
    const float* key_rotations;
    // Where the parts of a split context leave their results, and count themselves.
    float* partials;
    unsigned* arrivals;
    Norm query_norm, key_norm;
    Heads heads;
    // The lines from one block of the cache to the next.
    int block_stride;
    int table_stride;
    int window;
    // The softmax scale, times the key scale and log2(e).
    float score_scale;
    // An FP8 cache holds keys and values divided by these. They are 1 for a 16-bit one.
    float key_scale, value_scale;
    int fp8_cache;
    int stages;
    // Each row is its sequence's only one, and no other row sees its key. So its task can rotate and cache it.
    int rows_are_independent;
    int padding;

    __device__ int key_line(const Task& task, int kv_head, int key) const {
        int block = tables[task.table + key / heads.block_size * table_stride];
        return block * block_stride + kv_head * 2 * heads.block_size + key % heads.block_size;
    }

    // Where a row's key or value starts in the cache. `head` counts the heads of `qkv`.
    __device__ size_t cache_offset(int row, int head) const {
        bool is_value = head >= heads.query + heads.kv;
        int kv_head = head - heads.query - (is_value ? heads.kv : 0);
        int first_line = slots[row] / heads.block_size * block_stride + slots[row] % heads.block_size;
        return size_t(first_line + (2 * kv_head + is_value) * heads.block_size) * heads.size;
    }

    // A row's cosines, and then its sines.
    __device__ const float* rotations(int row, bool is_query) const {
        return (is_query ? query_rotations : key_rotations) + size_t(row) * heads.size;
    }

    __device__ int position(const Task& task, int index) const {
        return task.first_position + (task.first_query + index) / heads.sharing();
    }

    // Where a task's query lies in a matrix of `width` columns that starts with the query heads.
    __device__ size_t query_offset(const Task& task, int kv_head, int index, int width) const {
        int query = task.first_query + index, sharing = heads.sharing();
        return size_t(task.first_row + query / sharing) * width + (kv_head * sharing + query % sharing) * heads.size;
    }

    __device__ Element* result(const Task& task, int kv_head, int index) const {
        return out + query_offset(task, kv_head, index, heads.query * heads.size);
    }
};

// An FP8 cache orders each 16 dimensions so that ldmatrix gives every lane the codes that it hands to a 16-bit mma.
// A word of a key has dimensions 2t, 2t + 1, 2t + 8 and 2t + 9. A value's bytes alternate between i and i + 8.
__device__ inline int key_place(int dimension) {
    return (dimension & ~15) + dimension % 8 / 2 * 4 + dimension / 8 % 2 * 2 + dimension % 2;
}

__device__ inline int value_place(int dimension) { return (dimension & ~15) + dimension % 8 * 2 + dimension / 8 % 2; }
