// Gathers KV blocks from all caches into a buffer, [block][cache], that crosses to the host in large copies, or back.
#pragma once

#include "dependent.cuh"

// Mirrors the struct in src/cuda/offload.rs. As a parameter, it needs no upload.
struct Move {
    uint4* caches[64];
    int blocks[64];
    uint4* buffer;
    // A block's size in one cache, and in all caches together, in units of 16 bytes.
    int block_len;
    int slot_len;
    int restores;
    int padding;
};

// Block x is a KV block, and block y a cache.
extern "C" __global__ void move_blocks(const Move move) {
    await_predecessor();
    uint4* pooled = move.caches[blockIdx.y] + size_t(move.blocks[blockIdx.x]) * move.block_len;
    uint4* buffered = move.buffer + size_t(blockIdx.x) * move.slot_len + size_t(blockIdx.y) * move.block_len;
    uint4* to = move.restores ? pooled : buffered;
    const uint4* from = move.restores ? buffered : pooled;
#pragma unroll 4
    for (int at = threadIdx.x; at < move.block_len; at += blockDim.x) to[at] = from[at];
}
