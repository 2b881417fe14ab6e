// Paged attention over a ragged batch, on tensor cores, with an online softmax.
//
// A block runs one task for one KV head. Each warp has 16 queries, which are tokens by the query heads that share the
// KV head, so keys and values are read once for all of them. They come KEYS at a time through two stages of shared
// memory. A narrow block has one warp, for decoding; a wide one has four, for prompts. A head is padded with zeros to
// HEAD. Where the host has split a context, each part leaves a partial result for `attention_merge`.
// An FP8 cache stays FP8 in shared memory, and is widened in registers.
#pragma once

#include "e4m3.cuh"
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

// What a group of layers sees. The block tables of groups that see the same positions are interleaved.
struct View {
    const int* tables;
    int table_stride;
    int window;
};

// Part `part` of the dimensions of 16 keys, as the B operands for keys 0 to 7 and 8 to 15.
template <typename Cached, typename Keys>
__device__ inline uint4 read_keys(Keys keys, int part, int lane) {
    if constexpr (sizeof(Cached) == 2) return keys.matrices(lane / 16 * 8 + lane % 8, 2 * part + lane / 8 % 2);
    uint2 codes = keys.two_matrices(lane % 16, part);
    return {widen_even(codes.x), widen_odd(codes.x), widen_even(codes.y), widen_odd(codes.y)};
}

// The same of 16 values, as the B operands for dimensions 0 to 7 and 8 to 15.
template <typename Cached, typename Values>
__device__ inline uint4 read_values(Values values, int part, int lane) {
    if constexpr (sizeof(Cached) == 2) return values.transposed_matrices(lane % 16, 2 * part + lane / 16);
    uint2 codes = values.two_transposed_matrices(lane % 16, part);
    return {widen_even(codes.x), widen_even(codes.y), widen_odd(codes.x), widen_odd(codes.y)};
}

template <typename Cached, int HEAD, int WARPS, int KEYS>
__device__ inline void attend(Element* out, float* partials, const Element* qkv, const Cached* cache, const Task* tasks,
                              View view, Heads heads, float scale) {
    using Queries = Tile<HEAD * sizeof(Element)>;
    using Lines = Tile<HEAD * sizeof(Cached)>;
    constexpr int CHUNKS = Queries::CHUNKS, PER_CHUNK = 16 / sizeof(Cached), OWN_KEYS = KEYS / WARPS;
    // The largest heads need the registers for their sums.
    constexpr bool KEEPS_QUERIES = HEAD <= 128;
    const Task task = tasks[blockIdx.x / heads.kv];
    if (task.queries == 0) return;
    int kv_head = blockIdx.x % heads.kv, warp = threadIdx.x / 32, lane = threadIdx.x % 32;

    extern __shared__ __align__(128) char shared[];
    Queries all_queries = {shared_address(shared)}, queries = all_queries.after(16 * warp);
    Lines stages = {all_queries.after(16 * WARPS).address};

    // Each lane looks up the cache line of one key that its warp copies; -1 past the end.
    auto find_line = [&](int base) {
        int key = base + warp * OWN_KEYS + lane;
        if (lane >= OWN_KEYS || key >= task.end) return -1;
        int block = view.tables[task.table + key / heads.block_size * view.table_stride];
        return (block * heads.kv + kv_head) * 2 * heads.block_size + key % heads.block_size;
    };
    auto fetch = [&](Lines keys, int lines) {
#pragma unroll 4
        for (int turn = 0; turn < OWN_KEYS * Lines::CHUNKS / 32; turn++) {
            int key = (turn * 32 + lane) / Lines::CHUNKS, chunk = lane % Lines::CHUNKS;
            int line = __shfl_sync(ALL_LANES, lines, key);
            bool wanted = line >= 0 && chunk * PER_CHUNK < heads.size;
            const Cached* from = cache + (wanted ? size_t(line) * heads.size + chunk * PER_CHUNK : 0);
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
    int last_unseen = position(task.queries - 1) - view.window;
    Softmax upper, lower;
    float4 sums[HEAD / 8] = {};

#pragma unroll 1
    for (int base = task.start, stage = 0; base < task.end; base += KEYS, stage ^= 1) {
        if (base + KEYS < task.end) {
            fetch(stages.after((stage ^ 1) * 2 * KEYS), lines);
            lines = find_line(base + 2 * KEYS);
        }
        Lines keys = stages.after(stage * 2 * KEYS), values = keys.after(KEYS);

        float4 scores[KEYS / 8] = {};
#pragma unroll
        for (int part = 0; part < HEAD / 16; part++) {
            uint4 query = KEEPS_QUERIES ? kept_queries[part] : read_queries(part);
#pragma unroll
            for (int group = 0; group < KEYS / 16; group++) {
                uint4 key = read_keys<Cached>(keys.after(16 * group), part, lane);
                multiply_add(scores[2 * group], query, key.x, key.y);
                multiply_add(scores[2 * group + 1], query, key.z, key.w);
            }
        }
        // A part is a multiple of KEYS long or ends after its last query, so this also hides what lies past the end.
        if (base + KEYS > first_position + 1 || base <= last_unseen) {
            // A later key is a huge distance back.
            auto is_hidden = [&](int key, int position) { return unsigned(position - key) >= unsigned(view.window); };
#pragma unroll
            for (int group = 0; group < KEYS / 8; group++) {
                int key = base + 8 * group + lane % 4 * 2;
                if (is_hidden(key, upper_position)) scores[group].x = -INFINITY;
                if (is_hidden(key + 1, upper_position)) scores[group].y = -INFINITY;
                if (is_hidden(key, lower_position)) scores[group].z = -INFINITY;
                if (is_hidden(key + 1, lower_position)) scores[group].w = -INFINITY;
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
                uint4 value = read_values<Cached>(values.after(16 * group), part, lane);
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
#define ATTENTION_FOR(name, Cached, HEAD, WARPS, KEYS)                                                              \
    extern "C" __global__ void __launch_bounds__(WARPS * 32, 1) name(                                               \
        Element* out, float* partials, const Element* qkv, const Cached* cache, const Task* tasks, View view,       \
        Heads heads, float scale) {                                                                                 \
        attend<Cached, HEAD, WARPS, KEYS>(out, partials, qkv, cache, tasks, view, heads, scale);                    \
    }

#define ATTENTION(name, HEAD, WARPS, KEYS)                                                                          \
    ATTENTION_FOR(name, Element, HEAD, WARPS, KEYS)                                                                 \
    ATTENTION_FOR(name##_fp8, unsigned char, HEAD, WARPS, KEYS)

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
