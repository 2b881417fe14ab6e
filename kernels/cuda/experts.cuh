// Routing for a mixture of experts. Choice j of row r is member r * chosen + j, and has that row of the buffers.
#pragma once

#include <climits>

#include "element.cuh"
#include "plan.cuh"
#include "reduce.cuh"

constexpr int MAX_EXPERTS = 1024;

// Orders all floats, so that even a row of NaN, as padding may have, gets experts that exist.
__device__ inline int rank_of(float score) {
    int bits = __float_as_int(score);
    return bits < 0 ? bits ^ 0x7FFFFFFF : bits;
}

// A block of one warp takes a row's best experts one after another, the earlier of equals first.
extern "C" __global__ void route(int* choices, float* shares, const float* scores, int experts, int chosen,
                                 int normalise) {
    scores += size_t(blockIdx.x) * experts;
    choices += blockIdx.x * chosen;
    shares += blockIdx.x * chosen;
    int last_rank = INT_MAX, last = -1;
    float top = 0, total = 0;
    auto weight = [&](int expert) { return power_of_2((scores[expert] - top) * LOG2_E); };
#pragma unroll 1
    for (int choice = 0; choice < chosen; choice++) {
        int best_rank = INT_MIN, best = INT_MAX;
#pragma unroll 4
        for (int expert = threadIdx.x; expert < experts; expert += 32) {
            int rank = rank_of(scores[expert]);
            bool is_left = rank < last_rank || (rank == last_rank && expert > last);
            if (is_left && (rank > best_rank || best == INT_MAX)) best_rank = rank, best = expert;
        }
        last_rank = __reduce_max_sync(ALL_LANES, best_rank);
        last = __reduce_min_sync(ALL_LANES, best_rank == last_rank ? best : INT_MAX);
        if (choice == 0) top = scores[last];
        total += weight(last);
        if (threadIdx.x == choice % 32) choices[choice] = last;
    }
    if (!normalise) {
        total = 0;
        for (int expert = threadIdx.x; expert < experts; expert += 32) total += weight(expert);
        total = across_lanes(total, Sum());
    }
    for (int choice = threadIdx.x; choice < chosen; choice += 32) shares[choice] = weight(choices[choice]) / total;
}

// One block, with a thread at least for each expert, sorts the members by expert and cuts them into visits. Their order
// within an expert varies, which no result depends on.
extern "C" __global__ void __launch_bounds__(MAX_EXPERTS, 1)
    group_by_expert(Visit* visits, int* members, const int* choices, int count, int experts, int visit_size,
                    int max_visits) {
    __shared__ int counts[MAX_EXPERTS], next_places[MAX_EXPERTS];
    int expert = threadIdx.x;
    counts[expert] = 0;
    for (int visit = threadIdx.x; visit < max_visits; visit += blockDim.x) visits[visit] = {};
    __syncthreads();
    for (int member = threadIdx.x; member < count; member += blockDim.x) atomicAdd(&counts[choices[member]], 1);
    __syncthreads();
    if (expert < experts) {
        // The size of a visit is a power of 2.
        int first = 0, visit = 0, shift = 31 - __clz(visit_size), own = counts[expert];
#pragma unroll 8
        for (int earlier = 0; earlier < expert; earlier++) {
            first += counts[earlier];
            visit += (counts[earlier] + visit_size - 1) >> shift;
        }
        next_places[expert] = first;
#pragma unroll 1
        for (int at = 0; at < own; at += visit_size) visits[visit++] = {expert, first + at, min(visit_size, own - at)};
    }
    __syncthreads();
    for (int member = threadIdx.x; member < count; member += blockDim.x) {
        members[atomicAdd(&next_places[choices[member]], 1)] = member;
    }
}

// One block for each row.
extern "C" __global__ void sum_experts(Element* out, const Element* results, const float* shares, int chosen,
                                       int width) {
    for (int at = threadIdx.x * 4; at < width; at += blockDim.x * 4) {
        float4 sum = {};
#pragma unroll 4
        for (int member = blockIdx.x * chosen; member < (blockIdx.x + 1) * chosen; member++) {
            sum = sum + load4(results + size_t(member) * width + at) * shares[member];
        }
        store4(out + size_t(blockIdx.x) * width + at, sum);
    }
}
