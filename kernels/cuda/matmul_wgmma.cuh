// Matmul on Hopper for many tokens, on one matrix or on all the experts of a layer.
//
// A block multiplies 8 strips with up to TOKENS tokens. Each consumer has 4 strips, as the rows of two products whose
// columns are the tokens. In a gated matrix, the first has the gate's and the second the same of the up projection. A
// stage is 4 units deep. TMA brings its weights. It cannot gather an expert's tokens, so cp.async brings those. The
// sums go through shared memory, to leave in whole rows. Blocks lie as in tiled.cuh, each `warp_units` deep.
#pragma once

#include "pipeline.cuh"
#include "tiled.cuh"

// As in src/cuda/matmul/wgmma.rs.
constexpr int BLOCK_STRIPS = 8, STAGE_UNITS = 4;
constexpr int CONSUMER_OUTPUTS = BLOCK_STRIPS / CONSUMERS * STRIP;
// The floats from one token's sums to the next's. The padding spreads a warp's tokens over the banks.
constexpr int SUMS_STRIDE = BLOCK_STRIPS * STRIP + 4;

struct BlockWork {
    Weights weights;
    RowBlock rows;
    const int* assignments;
    const TensorMap* map;
    // The result's columns, the first of the first consumer, and how much further on the second's rows of weights are.
    int outputs, first_output, second_offset;
    int first_unit, end_unit;

    __device__ int steps() const { return (end_unit - first_unit + STAGE_UNITS - 1) / STAGE_UNITS; }
    __device__ int unit_of(int step) const { return first_unit + step * STAGE_UNITS; }
    __device__ int units_in(int step) const { return min(STAGE_UNITS, end_unit - unit_of(step)); }

    __device__ int assignment(int token) const {
        return assignments ? assignments[rows.first + token] : rows.first + token;
    }

    // Past the end of the matrix, the block's first strip stands in.
    __device__ int first_row_of(int strip) const {
        int row = first_output + strip / 4 * second_offset + strip % 4 * STRIP;
        return row < weights.outputs ? row : first_output;
    }
};

// A stage has the tokens' panels, and then the weights.
template <typename Format, int TOKENS>
struct MatmulStages {
    static constexpr int ROW_BYTES = STAGE_UNITS * UNIT * sizeof(typename Format::Input);
    static constexpr int PANEL_BYTES = TOKENS * PANEL_ROW_BYTES, WEIGHTS_AT = TOKENS * ROW_BYTES;
    static constexpr int BYTES = (WEIGHTS_AT + Format::STAGE_BYTES + 1023) / 1024 * 1024;
    using Stages = Ring<BARRIERS_AT / BYTES, BYTES>;
    static_assert(TOKENS * SUMS_STRIDE * sizeof(float) <= Stages::ALL_BYTES);
    Stages ring = {pipeline_memory(), pipeline_memory() + BARRIERS_AT};

    __device__ void initialise() const { ring.initialise(WARPGROUP + BLOCK_STRIPS, 4 * CONSUMERS); }

    // A thread copies the same chunk of several tokens, and two threads of each warp ask for a strip.
    __device__ void produce(const Params& params, const BlockWork& work) const {
        constexpr int TOKENS_AT_ONCE = WARPGROUP / 8, TURNS = TOKENS / TOKENS_AT_ONCE;
        int row_bytes = work.weights.inputs * sizeof(typename Format::Input);
        int inputs[TURNS];
#pragma unroll
        for (int turn = 0; turn < TURNS; turn++) {
            int token = turn * TOKENS_AT_ONCE + threadIdx.x / 8;
            inputs[turn] = token < work.rows.count ? work.assignment(token) / params.assignments_per_input : -1;
        }
        bool has_strip = threadIdx.x % 16 == 0;
        int strip = threadIdx.x / 16, first_row = work.first_row_of(strip);
        if (has_strip && work.map) work.map->acquire();
#pragma unroll 1
        for (int step = 0; step < work.steps(); step++) {
            unsigned stage = ring.await_room(step);
            if (has_strip) Format::fetch(work, step, strip, first_row, stage + WEIGHTS_AT, ring.filled(step));
            unsigned to = Tile<PANEL_ROW_BYTES>{stage}.chunk(threadIdx.x / 8, threadIdx.x % 8);
#pragma unroll
            for (int panel = 0; panel < ROW_BYTES / PANEL_ROW_BYTES; panel++) {
                int byte =
                    work.unit_of(step) / STAGE_UNITS * ROW_BYTES + panel * PANEL_ROW_BYTES + threadIdx.x % 8 * 16;
#pragma unroll
                for (int turn = 0; turn < TURNS; turn++) {
                    bool wanted = inputs[turn] >= 0 && byte < row_bytes;
                    const char* from = params.input + (wanted ? size_t(inputs[turn]) * row_bytes + byte : 0);
                    copy_chunk(to + panel * PANEL_BYTES + turn * TOKENS_AT_ONCE * PANEL_ROW_BYTES, from, wanted);
                }
            }
            ring.filled(step).arrive_after_chunks();
        }
        asm volatile("cp.async.wait_all;" ::: "memory");
    }

    __device__ unsigned await_contents(int step) const {
        unsigned stage = ring.await_contents(step);
        // For the tokens, since cp.async writes as ordinary stores do.
        fence_async_proxy();
        return stage;
    }
};

// The block's sums in shared memory. A consumer's thread has 4 outputs of each consumer, for every eighth token.
struct BlockSums {
    unsigned address;
    NamedBarrier consumers = {1, CONSUMERS * WARPGROUP};

    static __device__ int first_token() { return (threadIdx.x - WARPGROUP) / 32; }
    __device__ unsigned at(int token, int output) const { return address + (token * SUMS_STRIDE + output) * 4; }
    __device__ unsigned own(int token, int half) const { return at(token, half * CONSUMER_OUTPUTS + 4 * lane()); }

    // Split-K: the blocks along z store their sums, and the last to do so adds them up in a fixed order.
    template <int TOKENS>
    __device__ bool add_other_blocks(const Params& params, int tokens) const {
        constexpr int COUNT = TOKENS * CONSUMERS * 32;
        int place = blockIdx.x * gridDim.y + blockIdx.y;
        float4* partials = params.partials + place * gridDim.z * COUNT + lane();
        for (int row = first_token(); row < 2 * tokens; row += 8) {
            __stcg(partials + blockIdx.z * COUNT + 32 * row, read_shared<float4>(own(row / 2, row % 2)));
        }
        __threadfence();
        consumers.sync();
        unsigned earlier = address + PIPELINE_BYTES - 4;
        if (threadIdx.x == WARPGROUP) write_shared(earlier, atomicInc(params.arrivals + place, gridDim.z - 1));
        consumers.sync();
        if (read_shared<unsigned>(earlier) != gridDim.z - 1) return false;
        __threadfence();
#pragma unroll 2
        for (int row = first_token(); row < 2 * tokens; row += 8) {
            float4 total = {};
#pragma unroll 4
            for (int block = 0; block < gridDim.z; block++) total = total + __ldcg(partials + block * COUNT + 32 * row);
            write_shared(own(row / 2, row % 2), total);
        }
        consumers.sync();
        return true;
    }

    template <bool HAS_ROW_SCALES>
    __device__ void store(const Params& params, const BlockWork& work) const {
        const Output& out = params.out;
        const Output biased = out.expert_biases ? out.of_expert(work.rows.expert) : out;
        int outputs[2];
        float4 biases[2], scales[2];
#pragma unroll
        for (int half = 0; half < 2; half++) {
            int output = outputs[half] = work.first_output + half * work.second_offset + 4 * lane();
            auto bias = [&](int row) { return biased.bias_of(work.weights, output + row); };
            biases[half] = {bias(0), bias(1), bias(2), bias(3)};
            bool is_scaled = HAS_ROW_SCALES && output < work.weights.outputs;
            scales[half] = is_scaled ? load4(work.weights.scales + output) : float4{1, 1, 1, 1};
        }
        // Each lane looks up one of the warp's tokens, so that the loop waits for no load.
        int own_token = first_token() + 8 * lane(), own_assignment = 0;
        float own_scale = 1;
        if (own_token < work.rows.count) {
            own_assignment = work.assignment(own_token);
            if (params.input_scales) own_scale = params.input_scales[own_assignment / params.assignments_per_input];
        }
#pragma unroll 2
        for (int token = first_token(); token < work.rows.count; token += 8) {
            size_t row = size_t(__shfl_sync(ALL_LANES, own_assignment, token / 8)) * out.width;
            float scale = __shfl_sync(ALL_LANES, own_scale, token / 8);
            float4 values[2];
#pragma unroll
            for (int half = 0; half < 2; half++) {
                values[half] = read_shared<float4>(own(token, half)) * scales[half] * scale + biases[half];
            }
            if (out.gated) values[0] = out.gate(values[0], values[1]);
#pragma unroll
            for (int half = 0; half < 2; half++) {
                store_outputs(out, work.weights, row, outputs[half], work.outputs - outputs[half], values[half]);
            }
        }
    }
};

template <typename Format, int TOKENS>
__device__ inline void multiply_pipelined(const Params& params, const TensorMap* maps) {
    const MatmulStages<Format, TOKENS> stages;
    if (threadIdx.x == 0) stages.initialise();
    __syncthreads();
    begin_long_kernel();
    int first_token = blockIdx.x * TOKENS;
    BlockWork work = {params.weights, {0, first_token, min(TOKENS, params.tokens - first_token)}, params.assignments};
    if (params.experts) {
        work.rows = params.row_blocks[blockIdx.x];
        if (work.rows.count == 0) return;
        work.weights = params.experts[work.rows.expert];
    }
    work.map = maps ? maps + work.rows.expert : nullptr;
    work.outputs = params.out.outputs_of(work.weights);
    work.first_output = blockIdx.y * (params.out.gated ? CONSUMER_OUTPUTS : 2 * CONSUMER_OUTPUTS);
    if (work.first_output >= work.outputs) return;
    work.second_offset = params.out.gated ? work.outputs : CONSUMER_OUTPUTS;
    work.first_unit = blockIdx.z * params.warp_units;
    work.end_unit = min(work.first_unit + params.warp_units, work.weights.inputs / UNIT);

    auto consume = [&](int consumer) {
        float4 sums[2][TOKENS / 8] = {};
        Format::multiply(sums, stages, work, consumer);
        // The sums take the place of the stages, which the other consumer may still be reading.
        const BlockSums block = {stages.ring.stages};
        block.consumers.sync();
#pragma unroll
        for (int group = 0; group < TOKENS / 8; group++) {
            float4 first = sums[0][group], second = sums[1][group];
            unsigned even = block.at(8 * group + lane() % 4 * 2, consumer * CONSUMER_OUTPUTS);
            Format::put(even, {first.x, first.z, second.x, second.z});
            Format::put(even + SUMS_STRIDE * 4, {first.y, first.w, second.y, second.w});
        }
        block.consumers.sync();
        if (gridDim.z > 1 && !block.add_other_blocks<TOKENS>(params, work.rows.count)) return;
        block.store<Format::HAS_ROW_SCALES>(params, work);
    };
    take_roles<56>([&] { stages.produce(params, work); }, consume);
}
