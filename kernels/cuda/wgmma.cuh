// Hopper's asynchronous matmul, which the four warps of a warpgroup run together on 64 rows. Each warp has 16 of them.
// Its sums for each 8 columns, and an A operand in registers, lie as those of `multiply_add` in element.cuh do.
#pragma once

#include "element.cuh"

// Operands in shared memory are panels with rows of this many bytes, whose chunks trade places as in a Tile<128>.
// A panel starts at a multiple of 8 such rows.
constexpr int PANEL_ROW_BYTES = 128;
// What one instruction takes of a row.
constexpr int DEPTH_BYTES = 32;

using Descriptor = unsigned long long;

// Only a transposed operand, whose rows are the depth, spans several panels. They are `panel_bytes` apart.
__device__ inline Descriptor describe(unsigned address, unsigned panel_bytes = 16) {
    constexpr Descriptor SWIZZLED = 1ull << 62, NEXT_8_ROWS = Descriptor(8 * PANEL_ROW_BYTES / 16) << 32;
    return SWIZZLED | NEXT_8_ROWS | (panel_bytes / 16 << 16 | address / 16 % (1 << 14));
}

__device__ inline Descriptor advanced(Descriptor operand, unsigned bytes) {
    // The address never carries into the upper word.
    return operand >> 32 << 32 | (unsigned(operand) + bytes / 16);
}

// Comes between the last use of registers by other instructions, and products that take them.
__device__ inline void begin_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

__device__ inline void commit_products() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

// Waits for all committed groups of products but the NEWEST.
template <int NEWEST>
__device__ inline void await_products() {
    asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(NEWEST) : "memory");
}

// The compiler does not know that products run on. This keeps it from moving a use of their sums across a wait.
template <int GROUPS>
__device__ inline void pin(float4 (&sums)[GROUPS]) {
#pragma unroll
    for (int group = 0; group < GROUPS; group++) {
        float4& sum = sums[group];
        asm volatile("" : "+f"(sum.x), "+f"(sum.y), "+f"(sum.z), "+f"(sum.w)::"memory");
    }
}

// The same for A operands, which must be complete before `begin_products`.
template <int COUNT>
__device__ inline void pin(uint4 (&operands)[COUNT]) {
#pragma unroll
    for (int index = 0; index < COUNT; index++) {
        uint4& a = operands[index];
        asm volatile("" : "+r"(a.x), "+r"(a.y), "+r"(a.z), "+r"(a.w)::"memory");
    }
}

#define SUMS_1(at) "+f"(sums[at].x), "+f"(sums[at].y), "+f"(sums[at].z), "+f"(sums[at].w)
#define SUMS_4(at) SUMS_1(at), SUMS_1(at + 1), SUMS_1(at + 2), SUMS_1(at + 3)
#define SUMS_16(at) SUMS_4(at), SUMS_4(at + 4), SUMS_4(at + 8), SUMS_4(at + 12)
#define TENS(n) ", %" #n "0, %" #n "1, %" #n "2, %" #n "3, %" #n "4, %" #n "5, %" #n "6, %" #n "7, %" #n "8, %" #n "9"
#define FIRST_TEN "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9"
#define FIRST_SIXTY FIRST_TEN TENS(1) TENS(2) TENS(3) TENS(4) TENS(5)

// A form is given the columns, the sums, and the numbers of the operands that follow those.
#define WGMMA(FORM, kind, ...)                                                                                      \
    if constexpr (GROUPS == 4) {                                                                                    \
        asm volatile(FORM("32" kind, FIRST_TEN ", %10, %11, %12, %13, %14, %15", 16, 17, 18, 19, 20, 21, 22)        \
                     : SUMS_4(0)                                                                                    \
                     : __VA_ARGS__);                                                                                \
    } else if constexpr (GROUPS == 8) {                                                                             \
        asm volatile(FORM("64" kind, FIRST_TEN TENS(1) TENS(2) ", %30, %31", 32, 33, 34, 35, 36, 37, 38)            \
                     : SUMS_4(0), SUMS_4(4)                                                                         \
                     : __VA_ARGS__);                                                                                \
    } else if constexpr (GROUPS == 16) {                                                                            \
        asm volatile(FORM("128" kind, FIRST_SIXTY ", %60, %61, %62, %63", 64, 65, 66, 67, 68, 69, 70)               \
                     : SUMS_16(0)                                                                                   \
                     : __VA_ARGS__);                                                                                \
    } else {                                                                                                        \
        static_assert(GROUPS == 32);                                                                                \
        asm volatile(FORM("256" kind,                                                                               \
                          FIRST_SIXTY TENS(6) TENS(7) TENS(8) TENS(9) TENS(10) TENS(11) ", %120, %121, %122, %123," \
                                                                                        " %124, %125, %126, %127",  \
                          128, 129, 130, 131, 132, 133, 134)                                                        \
                     : SUMS_16(0), SUMS_16(16)                                                                      \
                     : __VA_ARGS__);                                                                                \
    }

#define INSTRUCTION(shape, sums, adds, operands, flags)                                                     \
    "{ .reg .pred adds; setp.ne.b32 adds, %" #adds ", 0; wgmma.mma_async.sync.aligned.m64n" shape " {" sums \
    "}, " operands ", adds, 1, 1" flags "; }"
#define A_IN_REGISTERS(shape, sums, adds, b, x, y, z, w, transposed) \
    INSTRUCTION(shape, sums, adds, "{%" #x ", %" #y ", %" #z ", %" #w "}, %" #b, ", %" #transposed)
#define A_IN_SHARED(shape, sums, adds, b, a, ...) INSTRUCTION(shape, sums, adds, "%" #a ", %" #b, ", 0, 0")
#define FP8_IN_SHARED(shape, sums, adds, b, a, ...) INSTRUCTION(shape, sums, adds, "%" #a ", %" #b, "")

// Starts sums (64 x 8 GROUPS) += a (64 x 16) times b. Unless b is TRANSPOSED, it has a row for each column of the sums.
template <typename T, bool TRANSPOSED, int GROUPS>
__device__ inline void start_product(float4 (&sums)[GROUPS], uint4 a, Descriptor b) {
#define OPERANDS "n"(1), "l"(b), "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "n"(int(TRANSPOSED))
    if constexpr (IS_HALF<T>) {
        WGMMA(A_IN_REGISTERS, "k16.f32.f16.f16", OPERANDS)
    } else {
        WGMMA(A_IN_REGISTERS, "k16.f32.bf16.bf16", OPERANDS)
    }
#undef OPERANDS
}

// The same with a in shared memory, for 16-bit types and for E4M3 as bytes. Unless it `adds`, it replaces the sums.
template <typename T, int GROUPS>
__device__ inline void start_product(float4 (&sums)[GROUPS], Descriptor a, Descriptor b, bool adds) {
    if constexpr (sizeof(T) == 1) {
        WGMMA(FP8_IN_SHARED, "k32.f32.e4m3.e4m3", "r"(int(adds)), "l"(b), "l"(a))
    } else if constexpr (IS_HALF<T>) {
        WGMMA(A_IN_SHARED, "k16.f32.f16.f16", "r"(int(adds)), "l"(b), "l"(a))
    } else {
        WGMMA(A_IN_SHARED, "k16.f32.bf16.bf16", "r"(int(adds)), "l"(b), "l"(a))
    }
}
