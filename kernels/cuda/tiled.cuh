// Matmul for weights of any width and for any number of tokens, on one matrix or on all the experts of a layer.
//
// A warp multiplies two strips with GROUPS groups of 8 tokens, over a range of inputs. The strips are neighbours, or
// the same outputs of a gate and of its up projection. A block's warps lie along the outputs (x), the tokens (y) and
// the inputs (z), and share what they have in common through four stages of shared memory, each one unit deep. Blocks
// lie along the tokens (x), the outputs (y) and the inputs (z). src/cuda/matmul/tiling.rs chooses those numbers.
// Sums over several warps or blocks are added in a fixed order. The first stages of one matrix's weights are asked for
// before the wait for its inputs.
#pragma once

#include "dependent.cuh"
#include "metadata.cuh"
#include "reduce.cuh"
#include "strips.cuh"

constexpr int STAGES = 4;

// Mirrors the struct in src/cuda/matmul/tiled.rs.
struct Params {
    Weights weights;
    Output out;
    // With experts, block x takes one of `row_blocks`, whose tokens are assignments. Assignment m has
    // row m of the result.
    const Weights* experts;
    const RowBlock* row_blocks;
    const int* assignments;
    const char* input;
    // The scale of each row of FP8 inputs.
    const float* input_scales;
    // Where blocks along the inputs leave their sums, and count themselves. The counts end at 0 again.
    float4* partials;
    unsigned* arrivals;
    int tokens;
    int assignments_per_input;
    int warp_units;
    int padding;
};

// The outputs and tokens that one warp computes.
struct WarpWork {
    Weights weights;
    // The result's columns. A gated matrix has twice as many rows.
    int outputs;
    int first_outputs[2];
    int first_token, tokens;
    const int* assignments;

    __device__ bool has_work() const { return first_outputs[0] < outputs && tokens > 0; }
    __device__ int assignment(int token) const {
        return assignments ? assignments[first_token + token] : first_token + token;
    }
};

// [group of tokens][strip][tile]
template <int GROUPS>
struct Sums {
    static constexpr int COUNT = 4 * GROUPS;
    float4 of[GROUPS][2][2] = {};

    __device__ float4& operator[](int index) { return of[index / 4][index / 2 % 2][index % 2]; }

    __device__ void scale(int strip, float4 by) {
#pragma unroll
        for (auto& group : of) {
            group[strip][0] = group[strip][0] * float4{by.x, by.x, by.y, by.y};
            group[strip][1] = group[strip][1] * float4{by.z, by.z, by.w, by.w};
        }
    }
};

template <typename Strip, int GROUPS>
__device__ inline void accumulate(Sums<GROUPS>& sums, const Params& params, const WarpWork& work, char* shared) {
    constexpr int INPUT_BYTES = sizeof(typename Strip::Input);
    using Tokens = Tile<UNIT * INPUT_BYTES>;
    // The host gives a block enough warps along the outputs for that many copies to cover the tokens.
    constexpr int TOKEN_CHUNKS = 8 * GROUPS * Tokens::CHUNKS, COPIES = TOKEN_CHUNKS > 32 ? 2 : 1;
    // sm_90 and sm_100 widen FP8 operands in registers, which leaves none to spare beside the most sums.
    constexpr bool IS_TIGHT = GROUPS == 8 && INPUT_BYTES == 1;
    auto keep = [](unsigned value) { return IS_TIGHT ? value : kept(value); };
    const Weights& weights = work.weights;
    int first_unit = (blockIdx.z * blockDim.z + threadIdx.z) * params.warp_units;
    int units = min(params.warp_units, (weights.inputs + UNIT - 1) / UNIT - first_unit);

    int slots_bytes = blockDim.x / 32 * 2 * Strip::SLOT_BYTES;
    int depth_bytes = slots_bytes + blockDim.y * TOKEN_CHUNKS * 16;
    unsigned stage_bytes = keep(blockDim.z * depth_bytes), start = shared_address(shared) + threadIdx.z * depth_bytes;
    unsigned slots = keep(start + threadIdx.x / 32 * 2 * Strip::SLOT_BYTES);
    Tokens tokens = {keep(start + slots_bytes + threadIdx.y * TOKEN_CHUNKS * 16)};

    // Warps along the tokens fetch one strip each. Past the end of the matrix, the first stands in for the second.
    Strip strips[2];
    unsigned fetched = GROUPS == 8 && blockDim.y > 1 ? 1 << threadIdx.y : 3;
    fetched = keep(work.first_outputs[0] < work.outputs ? fetched : 0);
    strips[0].seek(weights, work.first_outputs[0], first_unit);
    strips[1].seek(weights, work.first_outputs[1] < weights.outputs ? work.first_outputs[1] : work.first_outputs[0],
                   first_unit);

    // A thread's chunks of the tokens: where they go, where they come from, and in how many steps they exist.
    unsigned targets[COPIES];
    const char* sources[COPIES];
    int lengths[COPIES];
#pragma unroll
    for (int copy = 0; copy < COPIES; copy++) {
        int chunk = copy * blockDim.x + threadIdx.x, token = chunk / Tokens::CHUNKS;
        int row_bytes = weights.inputs * INPUT_BYTES;
        int first_byte = (first_unit * Tokens::CHUNKS + chunk % Tokens::CHUNKS) * 16;
        targets[copy] = keep(tokens.chunk(token, chunk % Tokens::CHUNKS));
        sources[copy] = params.input;
        lengths[copy] = chunk < TOKEN_CHUNKS ? 0 : -1;
        if (token >= work.tokens || first_byte >= row_bytes) continue;
        sources[copy] += size_t(work.assignment(token) / params.assignments_per_input) * row_bytes + first_byte;
        lengths[copy] = (row_bytes - first_byte - 1) / (UNIT * INPUT_BYTES) + 1;
    }

    // The steps at which the next group starts, for fetching and for multiplying. A warp may start within a group.
    int to_fetch = 0, to_read = 0, second_group = weights.group_units - first_unit % weights.group_units;
    auto group_after = [&](int step) { return step == 0 ? second_group : step + weights.group_units; };
    auto stage_of = [&](int step) { return unsigned(step) % STAGES * stage_bytes; };
    auto fetch_weights = [&](int step) {
        unsigned stage = stage_of(step);
        auto for_fetched = [&](auto action) {
            if (fetched & 1) action(strips[0], slots + stage);
            if (fetched & 2) action(strips[1], slots + stage + Strip::SLOT_BYTES);
        };
        for_fetched([&](Strip& strip, unsigned slot) { strip.fetch(weights, slot); });
        if (step == to_fetch) {
            for_fetched([&](Strip& strip, unsigned slot) { strip.fetch_record(weights, slot); });
            to_fetch = group_after(step);
        }
    };
    auto fetch_tokens = [&](int step) {
#pragma unroll
        for (int copy = 0; copy < COPIES; copy++) {
            if (lengths[copy] < 0) break;
            copy_chunk(targets[copy] + stage_of(step), sources[copy], step < lengths[copy]);
            if (step + 1 < lengths[copy]) sources[copy] += UNIT * INPUT_BYTES;
        }
    };
    auto start_group = [&](int strip, unsigned slot) {
        if constexpr (Strip::SCALES_SUMS) {
            float4 old = strips[strip].scales;
            strips[strip].read_record(weights, slot);
            float4 now = strips[strip].scales;
            sums.scale(strip, {__fdividef(old.x, now.x), __fdividef(old.y, now.y), __fdividef(old.z, now.z),
                               __fdividef(old.w, now.w)});
        } else {
            strips[strip].read_record(weights, slot);
        }
    };

#pragma unroll 1
    for (int step = 0; step < min(STAGES - 1, units); step++) fetch_weights(step);
    if (!params.experts) begin_long_kernel();

    int own_steps = work.has_work() ? units : 0;
#pragma unroll 1
    for (int step = 1 - STAGES; step < params.warp_units; step++) {
        if (step >= 0) await_stages<STAGES - 2>();
        if (step + STAGES - 1 < units) {
            if (step >= 0) fetch_weights(step + STAGES - 1);
            fetch_tokens(step + STAGES - 1);
        }
        end_stage();
        if (step < 0 || step >= own_steps) continue;
        unsigned stage = stage_of(step), slot = slots + stage;
        if (step == to_read) {
            start_group(0, slot);
            start_group(1, slot + Strip::SLOT_BYTES);
            to_read = group_after(step);
        }
        Tokens staged = {tokens.address + stage};
        if constexpr (IS_TIGHT) {
#pragma unroll
            for (int strip = 0; strip < 2; strip++) {
                strips[strip].read(slot + strip * Strip::SLOT_BYTES);
#pragma unroll
                for (int group = 0; group < GROUPS; group++) {
                    strips[strip].multiply(sums.of[group][strip], Strip::read_tokens(staged.after(8 * group)));
                }
            }
            continue;
        }
        strips[0].read(slot);
        strips[1].read(slot + Strip::SLOT_BYTES);
        uint4 next = Strip::read_tokens(staged);
#pragma unroll
        for (int group = 0; group < GROUPS; group++) {
            uint4 current = next;
            if (group + 1 < GROUPS) next = Strip::read_tokens(staged.after(8 * group + 8));
            strips[0].multiply(sums.of[group][0], current);
            strips[1].multiply(sums.of[group][1], current);
        }
    }
    if constexpr (Strip::SCALES_SUMS || SCALES_ROWS<Strip>) {
        sums.scale(0, strips[0].scales);
        sums.scale(1, strips[1].scales);
    }
}

// The warps with z = 0 end up with the sums.
template <int GROUPS>
__device__ inline void add_warps(Sums<GROUPS>& sums, bool has_work, char* shared) {
    constexpr int COUNT = Sums<GROUPS>::COUNT;
    int warp = (threadIdx.y * blockDim.x + threadIdx.x) / 32, depth_stride = blockDim.y * blockDim.x * COUNT;
    float4* others = reinterpret_cast<float4*>(shared) + warp * 32 * COUNT + lane();
    await_tiles();
    if (has_work && threadIdx.z > 0) {
#pragma unroll
        for (int index = 0; index < COUNT; index++) others[(threadIdx.z - 1) * depth_stride + 32 * index] = sums[index];
    }
    __syncthreads();
    if (!has_work || threadIdx.z > 0) return;
#pragma unroll 1
    for (int other = 1; other < blockDim.z; other++, others += depth_stride) {
#pragma unroll
        for (int index = 0; index < COUNT; index++) sums[index] = sums[index] + others[32 * index];
    }
}

// Split-K: the warps in the same place of the blocks along z store their partial sums, and the last adds them up.
template <int GROUPS>
struct SplitK {
    static constexpr int COUNT = Sums<GROUPS>::COUNT;
    float4* partials;
    unsigned* arrivals;

    __device__ explicit SplitK(const Params& params) {
        int warp = (((blockIdx.x * gridDim.y + blockIdx.y) * blockDim.y + threadIdx.y) * blockDim.x + threadIdx.x) / 32;
        partials = params.partials + warp * gridDim.z * 32 * COUNT + lane();
        arrivals = params.arrivals + warp;
    }

    static __device__ bool has_token(int group, int tokens) { return int(group * 8 + lane() % 4 * 2) < tokens; }

    __device__ bool arrives_last(Sums<GROUPS>& sums, int tokens) const {
#pragma unroll
        for (int index = 0; index < COUNT; index++) {
            if (has_token(index / 4, tokens)) __stcg(partials + (blockIdx.z * COUNT + index) * 32, sums[index]);
        }
        __threadfence();
        __syncwarp();
        unsigned earlier = lane() == 0 ? atomicInc(arrivals, gridDim.z - 1) : 0;
        if (__shfl_sync(ALL_LANES, earlier, 0) != gridDim.z - 1) return false;
        __threadfence();
        return true;
    }

    // Puts a group's totals into the first group of `sums`.
    __device__ void add_up(Sums<GROUPS>& sums, int group, int tokens) const {
        if (!has_token(group, tokens)) return;
#pragma unroll
        for (int index = 0; index < 4; index++) sums[index] = {};
#pragma unroll(GROUPS == 1 ? 4 : 2)
        for (int block = 0; block < gridDim.z; block++) {
            const float4* from = partials + (block * COUNT + 4 * group) * 32;
#pragma unroll
            for (int index = 0; index < 4; index++) sums[index] = sums[index] + __ldcg(from + 32 * index);
        }
    }
};

// The first `count` of four values, at any address.
template <typename Out>
__device__ inline void store_some(Out* to, float4 values, int count) {
    if (count >= 4 && reinterpret_cast<size_t>(to) % (4 * sizeof(Out)) == 0) return store4(to, values);
    if (count > 0) to[0] = Out(values.x);
    if (count > 1) to[1] = Out(values.y);
    if (count > 2) to[2] = Out(values.z);
    if (count > 3) to[3] = Out(values.w);
}

// The same of a matrix's results from `output` on, in the row that starts at element `row`.
__device__ inline void store_outputs(const Output& out, const Weights& weights, size_t row, int output, int count,
                                     float4 values) {
    size_t at = row + weights.first_output + output;
    if (out.logits) {
        store_some(static_cast<float*>(out.data) + at, values, count);
    } else if (out.places) {
        if (count > 0) store4(static_cast<Element*>(out.data) + row, out.places, output, values);
    } else {
        store_some(static_cast<Element*>(out.data) + at, values, count);
    }
}

template <typename Strip, int GROUPS>
__device__ inline void store_sums(Sums<GROUPS>& sums, const Params& params, const WarpWork& work) {
    const Output& out = params.out;
    SplitK<GROUPS> split_k(params);
    if (gridDim.z > 1 && !split_k.arrives_last(sums, work.tokens)) return;
    // The kernels for FP8 inputs have no register left for an expert's own bias.
    bool has_own_bias = sizeof(typename Strip::Input) == 2 && out.expert_biases;
    const Output biased = has_own_bias ? out.of_expert(params.row_blocks[blockIdx.x].expert) : out;
    float4 biases[2];
#pragma unroll
    for (int strip = 0; strip < 2; strip++) {
        auto bias = [&](int row) {
            return biased.bias_of(work.weights, work.first_outputs[strip] + lane() / 4 * 4 + row);
        };
        biases[strip] = {bias(0), bias(1), bias(2), bias(3)};
    }
    // Each turn takes the first group and moves the others up, so that one copy of this code serves them all.
#pragma unroll 1
    for (int first = 0; first < work.tokens; first += 8) {
        if (gridDim.z > 1) split_k.add_up(sums, first / 8, work.tokens);
#pragma unroll
        for (int odd = 0; odd < 2; odd++) {
            int token = first + lane() % 4 * 2 + odd;
            if (token >= work.tokens) continue;
            int assignment = work.assignment(token);
            float scale = params.input_scales ? params.input_scales[assignment / params.assignments_per_input] : 1;
            float4 values[2];
#pragma unroll
            for (int strip = 0; strip < 2; strip++) {
                float4 a = sums.of[0][strip][0], b = sums.of[0][strip][1];
                values[strip] = (odd ? float4{a.y, a.w, b.y, b.w} : float4{a.x, a.z, b.x, b.z}) * scale + biases[strip];
            }
            if (out.gated) values[0] = out.gate(values[0], values[1]);
#pragma unroll
            for (int strip = 0; strip < 2; strip++) {
                int output = work.first_outputs[strip] + lane() / 4 * 4, count = work.outputs - output;
                store_outputs(out, work.weights, size_t(assignment) * out.width, output, count, values[strip]);
            }
        }
#pragma unroll
        for (int index = 4; index < Sums<GROUPS>::COUNT; index++) sums[index - 4] = sums[index];
    }
}

template <typename Strip, int GROUPS>
__device__ inline void multiply_tiled(const Params& params) {
    constexpr int TOKENS = 8 * GROUPS;
    extern __shared__ __align__(128) char shared[];
    int first_token = blockIdx.x * blockDim.y * TOKENS;
    RowBlock row_block = {0, first_token, params.tokens - first_token};
    WarpWork work = {params.weights};
    if (params.experts) {
        begin_long_kernel();
        row_block = params.row_blocks[blockIdx.x];
        if (row_block.count == 0) return;
        work.weights = params.experts[row_block.expert];
    }
    work.outputs = params.out.outputs_of(work.weights);
    int warp_outputs = params.out.gated ? STRIP : 2 * STRIP,
        block_start = blockIdx.y * (blockDim.x / 32) * warp_outputs;
    if (block_start >= work.outputs) return;
    work.first_outputs[0] = block_start + threadIdx.x / 32 * warp_outputs;
    work.first_outputs[1] = work.first_outputs[0] + (params.out.gated ? work.outputs : STRIP);
    work.first_token = row_block.first + threadIdx.y * TOKENS;
    work.tokens = min(TOKENS, row_block.count - int(threadIdx.y) * TOKENS);
    work.assignments = params.assignments;

    Sums<GROUPS> sums;
    accumulate<Strip>(sums, params, work, shared);
    if (blockDim.z > 1) add_warps(sums, work.has_work(), shared);
    if (work.has_work() && threadIdx.z == 0) store_sums<Strip>(sums, params, work);
}

// The most warps are as in src/cuda/matmul/tiling.rs.
#define TILED_FOR(name, Strip, TOKENS, WARPS)                                                          \
    extern "C" __global__ void __launch_bounds__(WARPS * 32, 1) name##_##TOKENS(const Params params) { \
        multiply_tiled<Strip, TOKENS / 8>(params);                                                     \
    }

#define TILED(name, Strip)         \
    TILED_FOR(name, Strip, 8, 16)  \
    TILED_FOR(name, Strip, 16, 16) \
    TILED_FOR(name, Strip, 32, 8)  \
    TILED_FOR(name, Strip, 64, 8)
