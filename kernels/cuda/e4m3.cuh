// FP8 E4M3. From sm_89 on, the hardware converts it from float and to half.
#pragma once

#include "element.cuh"

constexpr float E4M3_LARGEST = 448;

// Bytes FIRST and SECOND of `codes` as a pair of T.
template <typename T, int FIRST, int SECOND>
__device__ inline unsigned widen_codes(unsigned codes) {
    unsigned pair;
#if __CUDA_ARCH__ >= 890
    if constexpr (IS_HALF<T>) {
        // The instruction takes either half of a register as it is.
        if (SECOND != FIRST + 1) codes = __byte_perm(codes, 0, 0x3120);
        asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(pair) : "h"((unsigned short)(FIRST == 0 ? codes : codes >> 16)));
        return pair;
    }
#endif
    // Each code is extended by its sign, and moved to the low end of the exponent. The product makes up for the bias,
    // also for subnormals.
    constexpr unsigned SHIFT = MANTISSA_BITS<T> - 3, REBIAS = (2 * EXPONENT_BIAS<T> - 7) << MANTISSA_BITS<T>;
    asm("prmt.b32 %0, %1, 0, %2;" : "=r"(pair) : "r"(codes), "n"(0x8080 + FIRST * 0x11 + SECOND * 0x1100));
    return pair_product<T>(pair << SHIFT & twice(0x8000 | 0x7F << SHIFT), twice(REBIAS));
}

template <typename T = Element>
__device__ inline unsigned widen_low(unsigned codes) {
    return widen_codes<T, 0, 1>(codes);
}

template <typename T = Element>
__device__ inline unsigned widen_high(unsigned codes) {
    return widen_codes<T, 2, 3>(codes);
}

// Four codes of an upper and of a lower row, as the A operand of an mma.
__device__ inline uint4 widen_rows(unsigned upper, unsigned lower) {
    return {widen_low(upper), widen_low(lower), widen_high(upper), widen_high(lower)};
}

__device__ inline float from_e4m3(unsigned char code) {
    int exponent = code >> 3 & 15, mantissa = code & 7;
    float size = exponent == 0 ? mantissa / 512.0f : ((8 + mantissa) << exponent) / 1024.0f;
    return code & 0x80 ? -size : size;
}

// The nearest code, the even one of two. Larger values and NaN get the largest.
__device__ inline unsigned char to_e4m3(float value) {
    float size = fminf(fabsf(value), E4M3_LARGEST);
    unsigned bits = __float_as_uint(size);
    unsigned normal = ((bits + 0x7FFFF + (bits >> 20 & 1)) >> 20) - ((127 - 7) << 3);
    // Adding 2^14 leaves the nearest multiple of 2^-9 in the lowest bits.
    unsigned code = size < 1.0f / 64 ? __float_as_uint(size + 16384.0f) : normal;
    return (code & 0x7F) | (__float_as_uint(value) >> 24 & 0x80);
}

// The first value's code is the low byte. The hardware keeps NaN.
__device__ inline unsigned short to_e4m3(float first, float second) {
#if __CUDA_ARCH__ >= 890
    unsigned short codes;
    asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(codes) : "f"(second), "f"(first));
    return codes;
#else
    return to_e4m3(first) | to_e4m3(second) << 8;
#endif
}
