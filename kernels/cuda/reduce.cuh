// Reductions in a fixed order, whose result every thread gets.
#pragma once

constexpr unsigned ALL_LANES = 0xFFFFFFFF;

__device__ inline unsigned lane() { return threadIdx.x % 32; }

struct Sum {
    __device__ float operator()(float a, float b) const { return a + b; }
    __device__ float2 operator()(float2 a, float2 b) const { return {a.x + b.x, a.y + b.y}; }
};

struct Largest {
    __device__ float operator()(float a, float b) const { return fmaxf(a, b); }
};

// Over each group of LANES neighbouring lanes. T is made of 32-bit words.
template <int LANES = 32, typename T, typename Combine>
__device__ inline T across_lanes(T value, Combine combine) {
#pragma unroll
    for (int distance = LANES / 2; distance > 0; distance /= 2) {
        T other = value;
#pragma unroll
        for (int word = 0; word < sizeof(T) / 4; word++) {
            unsigned& bits = reinterpret_cast<unsigned*>(&other)[word];
            bits = __shfl_xor_sync(ALL_LANES, bits, distance);
        }
        value = combine(value, other);
    }
    return value;
}

template <typename T, typename Combine>
__device__ inline T across_block(T value, T neutral, Combine combine) {
    __shared__ T of_warp[32];
    value = across_lanes(value, combine);
    if (lane() == 0) of_warp[threadIdx.x / 32] = value;
    __syncthreads();
    value = neutral;
    if (lane() < blockDim.x / 32) value = of_warp[lane()];
    // The next reduction writes the same memory.
    __syncthreads();
    return across_lanes(value, combine);
}

// Whether this block is the last of `blocks` to get here, and so sees all that they have written. The count ends at 0.
__device__ inline bool block_arrives_last(unsigned* arrivals, int blocks) {
    __shared__ int is_last;
    __syncthreads();
    if (blocks == 1) return true;
    if (threadIdx.x == 0) {
        __threadfence();
        is_last = atomicInc(arrivals, blocks - 1) == blocks - 1;
        __threadfence();
    }
    __syncthreads();
    return is_last;
}
