// The candidate `tiled`, for matmuls and for experts. Its inputs have 16 bits.

#include "tiled.cuh"

TILED(matmul_tiled, Floats)
TILED(matmul_fp8_tiled, Fp8Widened)
TILED(matmul_int4_tiled, Int4)
