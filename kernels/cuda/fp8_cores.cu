// Matmuls on the FP8 tensor cores of sm_89 and later, whose inputs are rounded to FP8 too.

#include "tiled.cuh"

struct Fp8Cores : Fp8 {
    using Input = unsigned char;
    uint4 tiles[2];

    __device__ void read(unsigned slot) {
#pragma unroll
        for (int tile = 0; tile < 2; tile++) tiles[tile] = codes(slot, tile);
    }

    static __device__ uint4 read_tokens(Tile<UNIT> tokens) {
        uint2 bits = tokens.two_matrices(lane() % 8, lane() / 8 % 2);
        return {bits.x, bits.y};
    }

    __device__ void multiply(float4 (&sums)[2], uint4 tokens) const {
#pragma unroll
        for (int tile = 0; tile < 2; tile++) {
            asm volatile("mma.sync.aligned.m16n8k32.row.col.f32.e4m3.e4m3.f32 "
                         "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
                         : "+f"(sums[tile].x), "+f"(sums[tile].y), "+f"(sums[tile].z), "+f"(sums[tile].w)
                         : "r"(tiles[tile].x), "r"(tiles[tile].y), "r"(tiles[tile].z), "r"(tiles[tile].w),
                           "r"(tokens.x), "r"(tokens.y));
        }
    }
};

TILED(matmul_fp8_cores, Fp8Cores)

struct Sixteen {
    uint4 low, high;

    __device__ float largest() const {
        float size = 0;
        const unsigned pairs[] = {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
#pragma unroll
        for (unsigned pair : pairs) size = fmaxf(size, fmaxf(fabsf(widen(pair).x), fabsf(widen(pair).y)));
        return size;
    }

    __device__ uint4 interleaved_codes(float factor) const {
        auto two = [&](float first, float second) {
            unsigned short codes;
            asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(codes) : "f"(second * factor), "f"(first * factor));
            return unsigned(codes);
        };
        auto four = [&](unsigned a, unsigned b) {
            return two(widen(a).x, widen(b).x) | two(widen(a).y, widen(b).y) << 16;
        };
        return {four(low.x, high.x), four(low.y, high.y), four(low.z, high.z), four(low.w, high.w)};
    }
};

// A block scales a row so that its largest value becomes E4M3's. `width` counts sixteens, of which a thread keeps its
// first in registers.
extern "C" __global__ void __launch_bounds__(1024, 1)
    quantise_inputs(uint4* out, float* scales, const Sixteen* input, int width) {
    input += size_t(blockIdx.x) * width;
    out += size_t(blockIdx.x) * width;
    Sixteen first = {};
    if (threadIdx.x < width) first = input[threadIdx.x];
    float largest = first.largest();
#pragma unroll 1
    for (int at = threadIdx.x + blockDim.x; at < width; at += blockDim.x) largest = fmaxf(largest, input[at].largest());
    largest = fmaxf(across_block(largest, 0.0f, Largest()), 1e-30f);
    float factor = E4M3_LARGEST / largest;
    if (threadIdx.x == 0) scales[blockIdx.x] = largest / E4M3_LARGEST;
    if (threadIdx.x < width) out[threadIdx.x] = first.interleaved_codes(factor);
#pragma unroll 1
    for (int at = threadIdx.x + blockDim.x; at < width; at += blockDim.x) out[at] = input[at].interleaved_codes(factor);
}
