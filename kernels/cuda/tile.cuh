// A tile of heads in shared memory, which cp.async fills and ldmatrix reads.
#pragma once

#include "element.cuh"

// A row is one head in chunks of 16 bytes. Chunk c of row r lies at c ^ (r % 8), so that the 8 rows of one ldmatrix,
// like the 8 neighbouring chunks of one copy, fall into different banks.
template <int HEAD>
struct Tile {
    static constexpr int CHUNKS = HEAD / 8;
    unsigned address;

    __device__ Tile after(int rows) const { return {address + rows * HEAD * unsigned(sizeof(Element))}; }
    __device__ unsigned chunk(int row, int index) const { return after(row).address + (index ^ (row % 8)) * 16; }

    // Starts copying a chunk. One that is not wanted becomes zeros, and `from` is not read.
    __device__ void fill(int row, int index, const Element* from, bool wanted) const {
        asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(chunk(row, index)), "l"(from),
                     "r"(wanted ? 16 : 0)
                     : "memory");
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
};

// Afterwards every thread sees all that the block has asked for, and is done with what it read before.
__device__ inline void await_tiles() {
    asm volatile("cp.async.wait_all;" ::: "memory");
    __syncthreads();
}
