// The 16-bit type of weights, activations and the KV cache, and the tensor-core instruction for it.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#ifdef FLOAT16
#define ELEMENT "f16"
using Element = __half;
constexpr unsigned MANTISSA_BITS = 10, EXPONENT_BIAS = 15;

__device__ inline float2 widen(unsigned pair) { return __half22float2(reinterpret_cast<__half2&>(pair)); }
#else
#define ELEMENT "bf16"
using Element = __nv_bfloat16;
constexpr unsigned MANTISSA_BITS = 7, EXPONENT_BIAS = 127;

__device__ inline float2 widen(unsigned pair) { return {__uint_as_float(pair << 16), __uint_as_float(pair & 0xFFFF0000)}; }
#endif

__device__ inline unsigned narrow(float first, float second) {
    unsigned pair;
    asm("cvt.rn." ELEMENT "x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(second), "f"(first));
    return pair;
}

__device__ constexpr unsigned twice(unsigned bits) { return bits * 0x10001; }

constexpr unsigned ONE = EXPONENT_BIAS << MANTISSA_BITS;

// On pairs of elements. Before sm_90, this is all the arithmetic that bf16 has.
__device__ inline unsigned pair_fma(unsigned a, unsigned b, unsigned c) {
    asm("fma.rn." ELEMENT "x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
    return a;
}

__device__ inline unsigned pair_sum(unsigned a, unsigned b) { return pair_fma(a, twice(ONE), b); }
__device__ inline unsigned pair_product(unsigned a, unsigned b) { return pair_fma(a, b, twice(0x8000)); }

// Four values at an address that is aligned to their size.
__device__ inline float4 load4(const float* from) { return *reinterpret_cast<const float4*>(from); }

__device__ inline float4 load4(const Element* from) {
    uint2 pairs = *reinterpret_cast<const uint2*>(from);
    float2 low = widen(pairs.x), high = widen(pairs.y);
    return {low.x, low.y, high.x, high.y};
}

__device__ inline void store4(float* to, float4 values) { *reinterpret_cast<float4*>(to) = values; }

__device__ inline void store4(Element* to, float4 values) {
    *reinterpret_cast<uint2*>(to) = {narrow(values.x, values.y), narrow(values.z, values.w)};
}

__device__ inline float4 operator+(float4 a, float4 b) { return {a.x + b.x, a.y + b.y, a.z + b.z, a.w + b.w}; }
__device__ inline float4 operator*(float4 a, float4 b) { return {a.x * b.x, a.y * b.y, a.z * b.z, a.w * b.w}; }
__device__ inline float4 operator*(float4 a, float b) { return {a.x * b, a.y * b, a.z * b, a.w * b}; }

__device__ inline float power_of_2(float exponent) {
    float power;
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(exponent));
    return power;
}

constexpr float LOG2_E = 1.44269504f;

__device__ inline float sum_of_squares(float4 a) { return a.x * a.x + a.y * a.y + a.z * a.z + a.w * a.w; }

// SiLU and GELU are both x / (1 + 2^(-x * (linear + cubic * x * x))).
struct Activation {
    float linear, cubic;

    __device__ float operator()(float x) const {
        return __fdividef(x, 1.0f + power_of_2(-x * (linear + cubic * x * x)));
    }

    __device__ float4 operator()(float4 a) const { return {(*this)(a.x), (*this)(a.y), (*this)(a.z), (*this)(a.w)}; }
};

// Without a weight, there is none.
struct Norm {
    const float* weight;
    float epsilon;

    __device__ float factor(float squares, int width) const { return rsqrtf(squares / width + epsilon); }
};

// sums (16 x 8) += a (16 x 16) times b (16 x 8). With g = lane / 4 and t = lane % 4, a lane holds:
//   a: (row g, columns 2t, 2t + 1), the same of row g + 8, and then both 8 columns further on;
//   b: (rows 2t, 2t + 1, column g), and the same 8 rows further on;
//   sums: (row g, columns 2t, 2t + 1), and the same of row g + 8.
__device__ inline void multiply_add(float4& sums, uint4 a, unsigned b_first, unsigned b_second) {
    asm volatile("mma.sync.aligned.m16n8k16.row.col.f32." ELEMENT "." ELEMENT ".f32 "
                 "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
                 : "+f"(sums.x), "+f"(sums.y), "+f"(sums.z), "+f"(sums.w)
                 : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b_first), "r"(b_second));
}
