// The candidate `fp8_cores`: the tiled matmul on FP8 tensor cores, whose inputs are rounded to FP8 too.
// It is also compiled for sm_120 itself, since the PTX for sm_89 spills a register there.

#include "tiled.cuh"

struct Fp8Cores : Fp8 {
    using Input = unsigned char;
    uint4 tiles[2];

    __device__ void read(unsigned slot) {
#pragma unroll
        for (int tile = 0; tile < 2; tile++)
            tiles[tile] = Tile<UNIT>{slot}.after(16 * tile).matrices(lane() % 16, lane() / 16);
    }

    static __device__ uint4 read_tokens(Tile<UNIT> tokens) {
        uint2 bits = tokens.two_matrices(lane() % 8, lane() / 8 % 2);
        return {bits.x, bits.y};
    }

    // These cores add to a running sum with only about 13 bits, so each product starts from 0 and is added as a float.
    __device__ void multiply(float4 (&sums)[2], uint4 tokens) const {
#pragma unroll
        for (int tile = 0; tile < 2; tile++) {
            float4 product;
            asm volatile(
                "mma.sync.aligned.m16n8k32.row.col.f32.e4m3.e4m3.f32 "
                "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%10, %10, %10, %10};"
                : "=f"(product.x), "=f"(product.y), "=f"(product.z), "=f"(product.w)
                : "r"(tiles[tile].x), "r"(tiles[tile].y), "r"(tiles[tile].z), "r"(tiles[tile].w), "r"(tokens.x),
                  "r"(tokens.y), "f"(0.0f));
            sums[tile] = sums[tile] + product;
        }
    }
};

TILED(matmul_fp8_cores, Fp8Cores)
