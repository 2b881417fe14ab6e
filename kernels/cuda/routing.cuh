// What the routing of a mixture of experts works out. Choice j of row r is member r * chosen + j, and has that row of
// the buffers.
#pragma once

#include <climits>

#include "plan.cuh"

// Mirrors the record in src/cuda/experts.rs.
struct Routing {
    // [row][expert]
    float* scores;
    // Of each member: its expert, and the weight of its result.
    int* choices;
    float* shares;
    // The members sorted by expert, and cut into visits.
    int* members;
    Visit* visits;
    // Of all blocks of rows, and then of each.
    unsigned* arrivals;
    int rows;
    int experts;
    int chosen;
    int normalise;
    int visit_size;
    int max_visits;
};

// Orders all floats, so that even a row of NaN, as padding may have, gets experts that exist.
__device__ inline int rank_of(float score) {
    int bits = __float_as_int(score);
    return bits < 0 ? bits ^ 0x7FFFFFFF : bits;
}
