// FP8 E4M3 with the instructions that sm_80 has.
//
// Weights, inputs and the KV cache all interleave each 16 codes: byte 2i is value i, and byte 2i + 1 is value 8 + i.
// The even and the odd bytes of a word are then the two registers that a lane gives to a 16-bit mma.
#pragma once

#include "element.cuh"

constexpr float E4M3_LARGEST = 448;

__device__ inline int interleaved(int index) { return (index & ~15) + index % 8 * 2 + index / 8 % 2; }

// A code's bits go to the low end of the element's exponent. The product makes up for the bias, also for subnormals.
__device__ inline unsigned widen_odd(unsigned codes) {
    constexpr unsigned REBIAS = (2 * EXPONENT_BIAS - 7) << MANTISSA_BITS;
    unsigned pair = (codes & 0x80008000) | (codes & 0x7F007F00) >> (11 - MANTISSA_BITS);
    return pair_product(pair, twice(REBIAS));
}

__device__ inline unsigned widen_even(unsigned codes) { return widen_odd(codes << 8); }

// The nearest code, the even one of two. Larger values and NaN get the largest.
__device__ inline unsigned char to_e4m3(float value) {
    float size = fminf(fabsf(value), E4M3_LARGEST);
    unsigned bits = __float_as_uint(size);
    unsigned normal = ((bits + 0x7FFFF + (bits >> 20 & 1)) >> 20) - ((127 - 7) << 3);
    // Adding 2^14 leaves the nearest multiple of 2^-9 in the lowest bits.
    unsigned code = size < 1.0f / 64 ? __float_as_uint(size + 16384.0f) : normal;
    return (code & 0x7F) | (__float_as_uint(value) >> 24 & 0x80);
}
