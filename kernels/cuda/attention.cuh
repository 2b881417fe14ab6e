// Paged attention over a ragged batch, on tensor cores, with an online softmax.
//
// A block runs one task for one KV head. Each warp has 16 queries, which are tokens by the query heads that share the
// KV head, so keys and values are read once for all of them. They come KEYS at a time through two stages of shared
// memory. A narrow block has one warp, for decoding; a wide one has four, for prompts. A head is padded with zeros to
// HEAD. Where the host has split a context, each part leaves a partial result for `attention_merge`.
#pragma once

#include "plan.cuh"
#include "reduce.cuh"
#include "tile.cuh"

// A query's partial result is its weighted values, then its top score and total weight, padded to a sector.
constexpr int PARTIAL_EXTRA = 8;
// Finite, so that a query that sees none of its keys gets weights of 0, not NaN.
constexpr float LOWEST_SCORE = -1e30f;

// Where a task's query lies in a matrix of `width` columns that starts with the query heads.
__device__ inline size_t query_offset(const Task& task, Heads heads, int kv_head, int index, int width) {
    int query = task.first_query + index, sharing = heads.sharing();
    return size_t(task.first_row + query / sharing) * width + (kv_head * sharing + query % sharing) * heads.size;
}

__device__ inline size_t partial_offset(Heads heads, int partial, int kv_head, int block_queries, int index) {
    return (size_t(partial * heads.kv + kv_head) * block_queries + index) * (heads.size + PARTIAL_EXTRA);
}

// One query's softmax so far, in units of log 2. Its four lanes have the same top, and each a part of the total.
struct Softmax {
    float top = LOWEST_SCORE, total = 0;

    // Returns the factor by which all that was summed before shrinks.
    __device__ float raise_to(float score) {
        float raised = fmaxf(top, across_lanes<4>(score, Largest())), shrink = power_of_2(top - raised);
        top = raised;
        total *= shrink;
        return shrink;
    }

    __device__ unsigned weigh(float first, float second, float scale) {
        first = power_of_2(first * scale - top);
        second = power_of_2(second * scale - top);
        total += first + second;
        return narrow(first, second);
    }
};

template <int HEAD, int WARPS, int KEYS>
__device__ inline void attend(Element* out, float* partials, const Element* qkv, const Element* cache, const Task* tasks,
                              const int* tables, Heads heads, float scale) {
    constexpr int CHUNKS = Tile<HEAD>::CHUNKS, OWN_KEYS = KEYS / WARPS;
    // The largest heads need the registers for their sums.
    constexpr bool KEEPS_QUERIES = HEAD <= 128;
    const Task task = tasks[blockIdx.x / heads.kv];
    if (task.queries == 0) return;
    int kv_head = blockIdx.x % heads.kv, warp = threadIdx.x / 32, lane = threadIdx.x % 32;

    extern __shared__ __align__(128) char shared[];
    Tile<HEAD> all_queries = {unsigned(__cvta_generic_to_shared(shared))};
    Tile<HEAD> queries = all_queries.after(16 * warp), stages = all_queries.after(16 * WARPS);

    // Each lane looks up the cache line of one key that its warp copies; -1 past the end.
    auto find_line = [&](int base) {
        int key = base + warp * OWN_KEYS + lane;
        if (lane >= OWN_KEYS || key >= task.end) return -1;
        int block = tables[task.table + key / heads.block_size];
        return (block * heads.kv + kv_head) * 2 * heads.block_size + key % heads.block_size;
    };
    auto fetch = [&](Tile<HEAD> keys, int lines) {
#pragma unroll 4
        for (int turn = 0; turn < OWN_KEYS * CHUNKS / 32; turn++) {
            int key = (turn * 32 + lane) / CHUNKS, chunk = lane % CHUNKS, line = __shfl_sync(ALL_LANES, lines, key);
            bool wanted = line >= 0 && chunk * 8 < heads.size;
            const Element* from = cache + (wanted ? size_t(line) * heads.size + chunk * 8 : 0);
            keys.fill(warp * OWN_KEYS + key, chunk, from, wanted);
            keys.after(KEYS).fill(warp * OWN_KEYS + key, chunk, from + heads.block_size * heads.size, wanted);
        }
    };

    int lines = find_line(task.start);
#pragma unroll 1
    for (int turn = 0; turn < 16 * CHUNKS / 32; turn++) {
        int row = (turn * 32 + lane) / CHUNKS, chunk = lane % CHUNKS;
        bool wanted = 16 * warp + row < task.queries && chunk * 8 < heads.size;
        size_t offset = wanted ? query_offset(task, heads, kv_head, 16 * warp + row, heads.qkv_width()) + chunk * 8 : 0;
        queries.fill(row, chunk, qkv + offset, wanted);
    }
    fetch(stages, lines);
    lines = find_line(task.start + KEYS);
    await_tiles();

    auto read_queries = [&](int part) { return queries.matrices(lane % 16, 2 * part + lane / 16); };
    uint4 kept_queries[HEAD / 16];
    if (KEEPS_QUERIES) {
#pragma unroll
        for (int part = 0; part < HEAD / 16; part++) kept_queries[part] = read_queries(part);
    }
    // A lane's share of each result belongs to an upper and a lower query.
    int upper_query = 16 * warp + lane / 4;
    auto position = [&](int index) { return task.first_position + (task.first_query + index) / heads.sharing(); };
    int first_position = position(0), upper_position = position(upper_query), lower_position = position(upper_query + 8);
    Softmax upper, lower;
    float4 sums[HEAD / 8] = {};

#pragma unroll 1
    for (int base = task.start, stage = 0; base < task.end; base += KEYS, stage ^= 1) {
        if (base + KEYS < task.end) {
            fetch(stages.after((stage ^ 1) * 2 * KEYS), lines);
            lines = find_line(base + 2 * KEYS);
        }
        Tile<HEAD> keys = stages.after(stage * 2 * KEYS), values = keys.after(KEYS);

        float4 scores[KEYS / 8] = {};
#pragma unroll
        for (int part = 0; part < HEAD / 16; part++) {
            uint4 query = KEEPS_QUERIES ? kept_queries[part] : read_queries(part);
#pragma unroll
            for (int group = 0; group < KEYS / 16; group++) {
                uint4 key = keys.after(16 * group).matrices(lane / 16 * 8 + lane % 8, 2 * part + lane / 8 % 2);
                multiply_add(scores[2 * group], query, key.x, key.y);
                multiply_add(scores[2 * group + 1], query, key.z, key.w);
            }
        }
        // A part ends at a multiple of KEYS or after its last query, so this also hides what lies past the end.
        if (base + KEYS > first_position + 1) {
#pragma unroll
            for (int group = 0; group < KEYS / 8; group++) {
                int key = base + 8 * group + lane % 4 * 2;
                if (key > upper_position) scores[group].x = -INFINITY;
                if (key >= upper_position) scores[group].y = -INFINITY;
                if (key > lower_position) scores[group].z = -INFINITY;
                if (key >= lower_position) scores[group].w = -INFINITY;
            }
        }

        float upper_top = -INFINITY, lower_top = -INFINITY;
#pragma unroll
        for (float4 score : scores) {
            upper_top = fmaxf(upper_top, fmaxf(score.x, score.y));
            lower_top = fmaxf(lower_top, fmaxf(score.z, score.w));
        }
        float upper_shrink = upper.raise_to(upper_top * scale), lower_shrink = lower.raise_to(lower_top * scale);
#pragma unroll
        for (float4& sum : sums) sum = sum * float4{upper_shrink, upper_shrink, lower_shrink, lower_shrink};

#pragma unroll
        for (int group = 0; group < KEYS / 16; group++) {
            // Two results side by side have the layout of one A operand.
            float4 left = scores[2 * group], right = scores[2 * group + 1];
            uint4 weights = {upper.weigh(left.x, left.y, scale), lower.weigh(left.z, left.w, scale),
                             upper.weigh(right.x, right.y, scale), lower.weigh(right.z, right.w, scale)};
#pragma unroll
            for (int part = 0; part < HEAD / 16; part++) {
                uint4 value = values.after(16 * group).transposed_matrices(lane % 16, 2 * part + lane / 16);
                multiply_add(sums[2 * part], weights, value.x, value.y);
                multiply_add(sums[2 * part + 1], weights, value.z, value.w);
            }
        }
        await_tiles();
    }

    auto finish = [&](int index, Softmax softmax, bool is_upper) {
        float total = across_lanes<4>(softmax.total, Sum()), share = __fdividef(1, total);
        if (index >= task.queries) return;
        Element* whole = out + query_offset(task, heads, kv_head, index, heads.query * heads.size) + lane % 4 * 2;
        float* partial = partials + partial_offset(heads, task.partial, kv_head, 16 * WARPS, index) + lane % 4 * 2;
#pragma unroll
        for (int chunk = 0; chunk < CHUNKS; chunk++) {
            float2 sum = is_upper ? float2{sums[chunk].x, sums[chunk].y} : float2{sums[chunk].z, sums[chunk].w};
            if (chunk * 8 >= heads.size) break;
            if (task.partial < 0) {
                *reinterpret_cast<unsigned*>(whole + chunk * 8) = narrow(sum.x * share, sum.y * share);
            } else {
                *reinterpret_cast<float2*>(partial + chunk * 8) = sum;
            }
        }
        if (task.partial >= 0 && lane % 4 == 0) *reinterpret_cast<float2*>(partial + heads.size) = {softmax.top, total};
    };
    finish(upper_query, upper, true);
    finish(upper_query + 8, lower, false);
}

// The tile sizes here are those that src/cuda/attention.rs gives shared memory for.
#define ATTENTION(name, HEAD, WARPS, KEYS)                                                                          \
    extern "C" __global__ void __launch_bounds__(WARPS * 32, 1) name(                                               \
        Element* out, float* partials, const Element* qkv, const Element* cache, const Task* tasks,                 \
        const int* tables, Heads heads, float scale) {                                                              \
        attend<HEAD, WARPS, KEYS>(out, partials, qkv, cache, tasks, tables, heads, scale);                          \
    }

ATTENTION(attention_narrow_64, 64, 1, 32)
ATTENTION(attention_narrow_128, 128, 1, 32)
ATTENTION(attention_narrow_256, 256, 1, 16)
ATTENTION(attention_wide_64, 64, 4, 64)
ATTENTION(attention_wide_128, 128, 4, 64)
ATTENTION(attention_wide_256, 256, 4, 32)

// Block x is a merge and a KV head, block y a query, and a thread has two dimensions.
extern "C" __global__ void attention_merge(Element* out, const float* partials, const Task* merges, Heads heads,
                                           int block_queries) {
    const Task merge = merges[blockIdx.x / heads.kv];
    int kv_head = blockIdx.x % heads.kv, dimension = 2 * threadIdx.x;
    if (blockIdx.y >= merge.queries || dimension >= heads.size) return;
    float top = LOWEST_SCORE, total = 0;
    float2 sum = {};
#pragma unroll 8
    for (int part = merge.start; part < merge.end; part++) {
        const float* partial = partials + partial_offset(heads, part, kv_head, block_queries, blockIdx.y);
        float2 softmax = *reinterpret_cast<const float2*>(partial + heads.size);
        float2 values = *reinterpret_cast<const float2*>(partial + dimension);
        float raised = fmaxf(top, softmax.x), own = power_of_2(top - raised), other = power_of_2(softmax.x - raised);
        top = raised;
        total = total * own + softmax.y * other;
        sum = {sum.x * own + values.x * other, sum.y * own + values.y * other};
    }
    Element* to = out + query_offset(merge, heads, kv_head, blockIdx.y, heads.query * heads.size) + dimension;
    *reinterpret_cast<unsigned*>(to) = narrow(sum.x / total, sum.y / total);
}
