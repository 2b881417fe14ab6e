// The routing of a mixture of experts. An assignment sends one row to one expert: row r's choice j is assignment
// r * chosen + j, which is also its row in the experts' buffers.
#pragma once

#include <climits>

#include "metadata.cuh"

// Mirrors the struct in src/cuda/experts/mod.rs.
struct Routing {
    // [row][expert]
    float* scores;
    // Each assignment's expert, and the weight of its result.
    int* choices;
    float* shares;
    // The assignments sorted by expert, and cut into row blocks.
    int* assignments;
    RowBlock* row_blocks;
    // Counters of finished blocks: the first for the whole grid, and then one for each 16 rows.
    unsigned* arrivals;
    int rows;
    int experts;
    int chosen;
    int normalise;
    int row_block_size;
    int max_row_blocks;
};

// Orders all floats, so that even a row of NaN, as padding may have, gets experts that exist.
__device__ inline int rank_of(float score) {
    int bits = __float_as_int(score);
    return bits < 0 ? bits ^ 0x7FFFFFFF : bits;
}
