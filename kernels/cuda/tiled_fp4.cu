// The candidate `tiled` for MXFP4 and NVFP4 weights.

#include "fp4.cuh"
#include "tiled.cuh"

TILED(matmul_fp4_tiled, Fp4)
