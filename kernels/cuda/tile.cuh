// Rows in shared memory, which cp.async fills and ldmatrix reads.
#pragma once

#include "element.cuh"

// Starts copying 16 bytes. If they are not wanted they become zeros, and `from` is not read.
__device__ inline void copy_chunk(unsigned to, const void* from, bool wanted) {
    asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(to), "l"(from), "r"(wanted ? 16 : 0)
                 : "memory");
}

__device__ inline void copy_chunk(unsigned to, const void* from) {
    asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16;" ::"r"(to), "l"(from) : "memory");
}

// Keeps a value in its register, where the compiler would work it out again in each turn of a loop.
__device__ inline unsigned kept(unsigned value) {
    asm volatile("" : "+r"(value));
    return value;
}

// A row is in chunks of 16 bytes. They trade places by the row's number, so that the 8 rows of one ldmatrix, like the 8
// neighbouring chunks of one copy, fall into different banks.
template <int ROW_BYTES>
struct Tile {
    static constexpr int CHUNKS = ROW_BYTES / 16, ROWS_ACROSS_BANKS = CHUNKS < 8 ? 8 / CHUNKS : 1;
    unsigned address;

    __device__ Tile after(int rows) const { return {address + rows * ROW_BYTES}; }

    __device__ unsigned chunk(unsigned row, int index) const {
        return after(row).address + (index ^ (row % 8 / ROWS_ACROSS_BANKS)) * 16;
    }

    __device__ void fill(int row, int index, const void* from, bool wanted) const {
        copy_chunk(chunk(row, index), from, wanted);
    }

    // Four 8 x 8 matrices, whose rows each 8 lanes name.
    __device__ uint4 matrices(int row, int index) const {
        uint4 bits;
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                     : "=r"(bits.x), "=r"(bits.y), "=r"(bits.z), "=r"(bits.w)
                     : "r"(chunk(row, index)));
        return bits;
    }

    __device__ uint4 transposed_matrices(int row, int index) const {
        uint4 bits;
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                     : "=r"(bits.x), "=r"(bits.y), "=r"(bits.z), "=r"(bits.w)
                     : "r"(chunk(row, index)));
        return bits;
    }

    __device__ uint2 two_matrices(int row, int index) const {
        uint2 bits;
        asm volatile("ldmatrix.sync.aligned.m8n8.x2.shared.b16 {%0, %1}, [%2];"
                     : "=r"(bits.x), "=r"(bits.y)
                     : "r"(chunk(row, index)));
        return bits;
    }

    __device__ uint2 two_transposed_matrices(int row, int index) const {
        uint2 bits;
        asm volatile("ldmatrix.sync.aligned.m8n8.x2.trans.shared.b16 {%0, %1}, [%2];"
                     : "=r"(bits.x), "=r"(bits.y)
                     : "r"(chunk(row, index)));
        return bits;
    }
};

__device__ inline unsigned shared_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }

template <typename T>
__device__ inline T read_shared(unsigned address) {
    return *static_cast<const T*>(__cvta_shared_to_generic(address));
}

template <typename T>
__device__ inline void write_shared(unsigned address, T value) {
    *static_cast<T*>(__cvta_shared_to_generic(address)) = value;
}

// Afterwards every thread sees all that the block has asked for, and is done with what it read before.
__device__ inline void await_tiles() {
    asm volatile("cp.async.wait_all;" ::: "memory");
    __syncthreads();
}

__device__ inline void end_stage() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// As `await_tiles`, but for the NEWEST stages.
template <int NEWEST>
__device__ inline void await_stages() {
    asm volatile("cp.async.wait_group %0;" ::"n"(NEWEST) : "memory");
    __syncthreads();
}
