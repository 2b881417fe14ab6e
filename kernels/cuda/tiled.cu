// Matmuls of 16-bit inputs with quantised matrices and with experts.

#include "tiled.cuh"

TILED(matmul_experts, Floats)
TILED(matmul_fp8_widened, Fp8Widened)
TILED(matmul_int4, Int4)

constexpr int REORDERED_ROWS = 16;

// Puts inputs into the order of a matrix's columns. Block x has 16 rows, or one member of the experts, each of which
// has its own order.
extern "C" __global__ void reorder_inputs(Element* out, const Element* input, const int* order, const Weights* experts,
                                          const int* choices, int rows, int width, int members_per_input) {
    int column = blockIdx.y * blockDim.x + threadIdx.x, count = experts ? 1 : REORDERED_ROWS;
    if (column >= width) return;
    if (experts) order = experts[choices[blockIdx.x]].order;
    int source = order ? order[column] : column, first = blockIdx.x * count;
#pragma unroll 4
    for (int row = first; row < min(first + count, rows); row++) {
        out[size_t(row) * width + column] = input[size_t(row / members_per_input) * width + source];
    }
}
