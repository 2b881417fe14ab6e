// The 16-bit type of weights, activations and the KV cache, and the tensor-core instruction for it.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <type_traits>

#ifdef FLOAT16
using Element = __half;

__device__ inline float2 widen(unsigned pair) { return __half22float2(reinterpret_cast<__half2&>(pair)); }
#else
using Element = __nv_bfloat16;

__device__ inline float2 widen(unsigned pair) {
    return {__uint_as_float(pair << 16), __uint_as_float(pair & 0xFFFF0000)};
}
#endif

template <typename T>
constexpr bool IS_HALF = std::is_same_v<T, __half>;
template <typename T>
constexpr unsigned MANTISSA_BITS = IS_HALF<T> ? 10 : 7;
template <typename T>
constexpr unsigned EXPONENT_BIAS = IS_HALF<T> ? 15 : 127;

template <typename T = Element>
__device__ inline unsigned narrow(float first, float second) {
    unsigned pair;
    if constexpr (IS_HALF<T>) {
        asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(second), "f"(first));
    } else {
        asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(second), "f"(first));
    }
    return pair;
}

__device__ constexpr unsigned twice(unsigned bits) { return bits * 0x10001; }

// On pairs of 16-bit values. Before sm_90, this is all the arithmetic that bf16 has.
template <typename T>
__device__ inline unsigned pair_fma(unsigned a, unsigned b, unsigned c) {
    if constexpr (IS_HALF<T>) {
        asm("fma.rn.f16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
    } else {
        asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
    }
    return a;
}

__device__ inline unsigned pair_sum(unsigned a, unsigned b) {
    return pair_fma<Element>(a, twice(EXPONENT_BIAS<Element> << MANTISSA_BITS<Element>), b);
}

template <typename T = Element>
__device__ inline unsigned pair_product(unsigned a, unsigned b) {
    return pair_fma<T>(a, b, twice(0x8000));
}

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

// Four values of a row from `at` on. With `places`, each goes to the column that it has there.
__device__ inline void store4(Element* row, const int* places, int at, float4 values) {
    if (!places) return store4(row + at, values);
    int4 to = *reinterpret_cast<const int4*>(places + at);
    row[to.x] = values.x, row[to.y] = values.y, row[to.z] = values.z, row[to.w] = values.w;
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
template <typename T = Element>
__device__ inline void multiply_add(float4& sums, uint4 a, unsigned b_first, unsigned b_second) {
#define MMA(type)                                                                  \
    asm volatile("mma.sync.aligned.m16n8k16.row.col.f32." type "." type            \
                 ".f32 "                                                           \
                 "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
                 : "+f"(sums.x), "+f"(sums.y), "+f"(sums.z), "+f"(sums.w)          \
                 : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b_first), "r"(b_second))
    if constexpr (IS_HALF<T>) {
        MMA("f16");
    } else {
        MMA("bf16");
    }
#undef MMA
}
