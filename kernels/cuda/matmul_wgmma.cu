// The candidate `wgmma`, for 4-bit matmuls and for experts in 4 bits or FP8.
//
// A format says how a strip gets into a stage (`fetch`), how a consumer multiplies all stages (`multiply`), and where a
// thread's four sums for a token go among the consumer's outputs (`put`).

#include "matmul_wgmma.cuh"

#include "fp4.cuh"

// INT4 or FP4. A warp widens one strip in registers, while the products of the unit before run.
template <typename Strip>
struct Nibbles {
    using Input = Element;
    static constexpr bool HAS_ROW_SCALES = SCALES_ROWS<Strip>;
    // A slot has a strip's units, and then the records that they need.
    static constexpr int RECORDS_AT = STAGE_UNITS * Strip::CODES_BYTES, SLOT_BYTES = STAGE_UNITS * Strip::SLOT_BYTES;
    static constexpr int STAGE_BYTES = BLOCK_STRIPS * SLOT_BYTES;

    static __device__ void fetch(const BlockWork& work, int step, int strip, int first_row, unsigned to,
                                 MBarrier filled) {
        const Weights& weights = work.weights;
        const char* start = weights.data + size_t(first_row / STRIP) * weights.strip_bytes;
        const char* records = start + weights.inputs / UNIT * Strip::CODES_BYTES;
        unsigned unit = work.unit_of(step), units = work.units_in(step), group_units = weights.group_units;
        int first = unit / group_units,
            records_bytes = ((unit + units - 1) / group_units + 1 - first) * weights.record_bytes;
        filled.arrive_expecting(units * Strip::CODES_BYTES + records_bytes);
        filled.copy(to + strip * SLOT_BYTES, start + unit * Strip::CODES_BYTES, units * Strip::CODES_BYTES);
        filled.copy(to + strip * SLOT_BYTES + RECORDS_AT, records + first * weights.record_bytes, records_bytes);
    }

    template <int GROUPS, typename Stages>
    static __device__ void multiply(float4 (&sums)[2][GROUPS], const Stages& stages, const BlockWork& work, int) {
        int own_slot = Stages::WEIGHTS_AT + (warp_index() - 4) * SLOT_BYTES;
        int place_in_group = work.first_unit % work.weights.group_units;
        pin(sums[0]), pin(sums[1]);
#pragma unroll 1
        for (int step = 0; step < work.steps(); step++) {
            unsigned stage = stages.await_contents(step), codes = stage + own_slot, record = codes + RECORDS_AT;
            Descriptor tokens = describe(stage);
#pragma unroll
            for (int unit = 0; unit < STAGE_UNITS; unit++) {
                Strip strip;
                // A strip expects its record right after a unit.
                strip.read_record(work.weights, record - Strip::CODES_BYTES);
                strip.read(codes);
                pin(strip.tiles[0]), pin(strip.tiles[1]);
                // ptxas serialises all products if earlier ones still run here. The other consumer fills the gap.
                await_products<0>();
                if (unit == 0 && step > 0) stages.ring.release(step - 1);
                begin_products();
#pragma unroll
                for (int part = 0; part < 4; part++) {
                    int depth = unit / 2 * Stages::PANEL_BYTES + (unit % 2 * 2 + part / 2) * DEPTH_BYTES;
                    start_product<Element, false>(sums[part % 2], strip.tiles[part % 2][part / 2],
                                                  advanced(tokens, depth));
                }
                commit_products();
                // Past the last input the tokens are zeros, and the last unit stands in.
                bool has_next = unit + 1 < work.units_in(step),
                     ends_group = ++place_in_group == work.weights.group_units;
                codes += has_next ? Strip::CODES_BYTES : 0;
                record += has_next && ends_group ? work.weights.record_bytes : 0;
                place_in_group = ends_group ? 0 : place_in_group;
            }
        }
        await_products<0>();
        pin(sums[0]), pin(sums[1]);
    }

    static __device__ void put(unsigned outputs, float4 sums) {
        write_shared(outputs + threadIdx.x % WARPGROUP / 4 * sizeof(float4), sums);
    }
};

// FP8 weights with FP8 inputs. The strips' rows are one panel, which their scales follow. A stage lies in one group.
struct Fp8Rows {
    using Input = unsigned char;
    static constexpr bool HAS_ROW_SCALES = false;
    static constexpr int CODES_BYTES = STRIP * PANEL_ROW_BYTES, SCALES_BYTES = STRIP * sizeof(float);
    static constexpr int SCALES_AT = BLOCK_STRIPS * CODES_BYTES, STAGE_BYTES = SCALES_AT + BLOCK_STRIPS * SCALES_BYTES;

    static __device__ void fetch(const BlockWork& work, int step, int strip, int first_row, unsigned to,
                                 MBarrier filled) {
        int input = work.unit_of(step) * UNIT;
        filled.arrive_expecting(CODES_BYTES + SCALES_BYTES);
        filled.copy_box(to + strip * CODES_BYTES, *work.map, input, first_row);
        filled.copy(to + SCALES_AT + strip * SCALES_BYTES, work.weights.scale(first_row, input), SCALES_BYTES);
    }

    // A thread's upper row in a product, as an offset among floats.
    static __device__ unsigned own_row() { return (threadIdx.x / 32 % 4 * 16 + lane() / 4) * sizeof(float); }

    // These cores add with only about 13 bits, so each stage starts from 0 and is added as a float. The other
    // consumer's products run meanwhile.
    template <int GROUPS, typename Stages>
    static __device__ void multiply(float4 (&sums)[2][GROUPS], const Stages& stages, const BlockWork& work,
                                    int consumer) {
        float4 product[GROUPS] = {};
#pragma unroll 1
        for (int step = 0; step < work.steps(); step++) {
            unsigned stage = stages.await_contents(step), weights = stage + Stages::WEIGHTS_AT;
#pragma unroll
            for (int tile = 0; tile < 2; tile++) {
                int first_row = consumer * CONSUMER_OUTPUTS + tile * 64;
                Descriptor rows = describe(weights + first_row * PANEL_ROW_BYTES), tokens = describe(stage);
                pin(product);
                begin_products();
#pragma unroll
                for (int depth = 0; depth < PANEL_ROW_BYTES; depth += DEPTH_BYTES) {
                    start_product<Input>(product, advanced(rows, depth), advanced(tokens, depth), depth > 0);
                }
                commit_products();
                unsigned scales = weights + SCALES_AT + first_row * sizeof(float) + own_row();
                float upper = read_shared<float>(scales), lower = read_shared<float>(scales + 8 * sizeof(float));
                await_products<0>();
                pin(product);
                if (tile == 1) stages.ring.release(step);
#pragma unroll
                for (int group = 0; group < GROUPS; group++) {
                    sums[tile][group] = sums[tile][group] + product[group] * float4{upper, upper, lower, lower};
                }
            }
        }
    }

    static __device__ void put(unsigned outputs, float4 sums) {
        auto at = [&](int row) { return outputs + own_row() + row * sizeof(float); };
        write_shared(at(0), sums.x), write_shared(at(8), sums.y);
        write_shared(at(64), sums.z), write_shared(at(72), sums.w);
    }
};

// `maps` has one for each expert in FP8, and is null otherwise.
#define WGMMA_FOR(name, Format, TOKENS)                               \
    extern "C" __global__ void __launch_bounds__(PIPELINE_THREADS, 1) \
        name##_##TOKENS(const Params params, const TensorMap* maps) { \
        multiply_pipelined<Format, TOKENS>(params, maps);             \
    }

#define WGMMA_MATMUL(name, Format) \
    WGMMA_FOR(name, Format, 32)    \
    WGMMA_FOR(name, Format, 64)    \
    WGMMA_FOR(name, Format, 128)

WGMMA_MATMUL(matmul_int4_wgmma, Nibbles<Int4>)
WGMMA_MATMUL(matmul_fp4_wgmma, Nibbles<Fp4>)
WGMMA_MATMUL(matmul_fp8_wgmma, Fp8Rows)
