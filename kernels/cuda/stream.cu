// The candidate `stream` for matmuls.

#include "stream.cuh"

// Asking for few resident blocks leaves the registers to keep all of a turn's loads in flight.
#define STREAM(name, Stored, GROUPS, BLOCKS)                                              \
    extern "C" __global__ void __launch_bounds__(STREAM_WARPS * 32, BLOCKS)               \
        name(const Output out, const Weights weights, const Element* input, int tokens) { \
        multiply_streaming<Stored, GROUPS>(out, weights, input, tokens);                  \
    }

STREAM(matmul_stream_8, Element, 1, 3)
STREAM(matmul_stream_16, Element, 2, 2)
STREAM(matmul_fp8_stream_8, unsigned char, 1, 2)
// Before sm_90, this one needs more registers than two blocks would leave it.
#if __CUDA_ARCH__ >= 900
STREAM(matmul_fp8_stream_16, unsigned char, 2, 2)
#else
STREAM(matmul_fp8_stream_16, unsigned char, 2, 1)
#endif
