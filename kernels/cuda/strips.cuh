// How weights of each width get from global memory, through a slot of shared memory, into the tensor cores.
//
// A strip is 32 outputs, and a unit is 32 inputs of a strip: two tiles of 16 rows for mma's A operand. The lanes with
// g = lane / 4 have outputs 4g to 4g + 3, as the upper and the lower row of the first tile and then of the second.
// An INT4 strip holds its units, in the order in which lanes read them, and then a record of scales for each group of
// inputs. src/cuda/packing.rs writes that layout. The other widths are read by rows, as matrix.cuh has them.
#pragma once

#include "e4m3.cuh"
#include "matrix.cuh"
#include "reduce.cuh"
#include "tile.cuh"

// Whether the sums of a type of strip have yet to be multiplied by its `scales` at the end.
template <typename Strip>
constexpr bool SCALES_ROWS = false;

// A unit as 16-bit operands: each tile in two halves of 16 inputs.
struct Operands {
    using Input = Element;
    uint4 tiles[2][2];

    static __device__ uint4 read_tokens(Tile<2 * UNIT> tokens) { return tokens.matrices(lane() % 8, lane() / 8); }

    __device__ void multiply(float4 (&sums)[2], uint4 tokens) const {
#pragma unroll
        for (int tile = 0; tile < 2; tile++) multiply_add(sums[tile], tiles[tile][0], tokens.x, tokens.y);
#pragma unroll
        for (int tile = 0; tile < 2; tile++) multiply_add(sums[tile], tiles[tile][1], tokens.z, tokens.w);
    }
};

// Row 8r + g of a slot is output 4g + r, here and for FP8.
struct Floats : Operands {
    static constexpr int SLOT_BYTES = STRIP * UNIT * sizeof(Element);
    static constexpr bool SCALES_SUMS = false;
    int row, input;

    __device__ void seek(const Weights&, int first_output, int unit) {
        row = first_output + lane() / 4 * 4;
        input = unit * UNIT + lane() % 4 * 8;
    }

    __device__ void fetch(const Weights& weights, unsigned slot) {
#pragma unroll
        for (int turn = 0; turn < 4; turn++) {
            bool wanted = row + turn < weights.outputs && input < weights.inputs;
            size_t offset = wanted ? size_t(row + turn) * weights.inputs + input : 0;
            const char* from = weights.data + offset * sizeof(Element);
            Tile<2 * UNIT>{slot}.fill(8 * turn + lane() / 4, lane() % 4, from, wanted);
        }
        input += UNIT;
    }

    __device__ void fetch_record(const Weights&, unsigned) {}
    __device__ void read_record(const Weights&, unsigned) {}

    __device__ void read(unsigned slot) {
#pragma unroll
        for (int part = 0; part < 4; part++) {
            Tile<2 * UNIT> rows = {slot};
            tiles[part / 2][part % 2] = rows.after(part / 2 * 16).matrices(lane() % 16, part % 2 * 2 + lane() / 16);
        }
    }
};

// A strip of 4-bit codes, which has its units and then its records.
struct FourBits : Operands {
    static constexpr int CODES_BYTES = 512;
    static constexpr bool SCALES_SUMS = false;
    const char *next_unit, *next_record;

    __device__ void seek_codes(const Weights& weights, int first_output, int unit, int record) {
        const char* start = weights.data + size_t(first_output / STRIP) * weights.strip_bytes + lane() * 16;
        next_unit = start + unit * CODES_BYTES;
        next_record = start + weights.inputs / UNIT * CODES_BYTES + record * weights.record_bytes;
    }

    __device__ void fetch(const Weights&, unsigned slot) {
        copy_chunk(slot + lane() * 16, next_unit);
        next_unit += CODES_BYTES;
    }

    __device__ void fetch_record(const Weights& weights, unsigned slot) {
        if (lane() * 16 < weights.record_bytes) copy_chunk(slot + CODES_BYTES + lane() * 16, next_record);
        next_record += weights.record_bytes;
    }
};

// A lane's word is one operand: nibbles i and 4 + i are its register i. A record has the outputs' scales as elements,
// and then, unless all are 8, their zeros as nibbles.
struct Int4 : FourBits {
    static constexpr int SLOT_BYTES = CODES_BYTES + 80;
    // The element whose lowest bit counts 1. With a nibble in its mantissa it is that much larger.
    static constexpr unsigned BASE = (EXPONENT_BIAS<Element> + MANTISSA_BITS<Element>) << MANTISSA_BITS<Element>;
    unsigned scales[4], offsets[4];

    __device__ void seek(const Weights& weights, int first_output, int unit) {
        seek_codes(weights, first_output, unit, unit / weights.group_units);
    }

    __device__ void read_record(const Weights& weights, unsigned slot) {
        uint2 pairs = read_shared<uint2>(slot + CODES_BYTES + lane() / 4 * 8);
        unsigned zeros = 0x8888;
        if (weights.record_bytes > 64) zeros = read_shared<unsigned short>(slot + CODES_BYTES + 64 + lane() / 4 * 2);
#pragma unroll
        for (int row = 0; row < 4; row++) {
            scales[row] = __byte_perm(row < 2 ? pairs.x : pairs.y, 0, row % 2 ? 0x3232 : 0x1010);
            offsets[row] = twice(zeros >> 4 * row & 15) + twice(0x8000 | BASE);
        }
    }

    __device__ unsigned weights_of(unsigned nibbles, int row) const {
        unsigned pair;
        // (nibbles & mask) | base, which the compiler would make two instructions.
        asm("lop3.b32 %0, %1, 0x000F000F, %2, 0xEA;" : "=r"(pair) : "r"(nibbles), "r"(twice(BASE)));
        return pair_product(pair_sum(pair, offsets[row]), scales[row]);
    }

    __device__ void read(unsigned slot) {
        uint4 codes = read_shared<uint4>(slot + lane() * 16);
        const unsigned words[] = {codes.x, codes.y, codes.z, codes.w};
#pragma unroll
        for (int part = 0; part < 4; part++) {
            unsigned word = words[part], upper = part / 2 * 2, lower = upper + 1;
            tiles[part / 2][part % 2] = {weights_of(word, upper), weights_of(word >> 4, lower),
                                         weights_of(word >> 8, upper), weights_of(word >> 12, lower)};
        }
    }
};

// A record has the outputs' scales as floats. None is 0, since sums are kept in units of the current group's scale.
struct Fp8 {
    static constexpr int CODES_BYTES = STRIP * UNIT, SLOT_BYTES = CODES_BYTES + STRIP * sizeof(float);
    static constexpr bool SCALES_SUMS = true;
    const char* next_unit;
    const float* next_record;
    float4 scales = {};

    __device__ void seek(const Weights& weights, int first_output, int unit) {
        int output = first_output + lane() / 2 % 8 * 4 + lane() / 16;
        next_unit = weights.data + size_t(output) * weights.inputs + unit * UNIT + lane() % 2 * 16;
        next_record = weights.scale(first_output + lane() * 4, unit * UNIT);
    }

    __device__ void fetch(const Weights& weights, unsigned slot) {
        unsigned to = Tile<UNIT>{slot}.chunk(lane() / 2, lane() % 2);
        copy_chunk(to, next_unit);
        copy_chunk(to + 16 * UNIT, next_unit + 2 * weights.inputs);
        next_unit += UNIT;
    }

    __device__ void fetch_record(const Weights& weights, unsigned slot) {
        if (lane() < STRIP / 4) copy_chunk(slot + CODES_BYTES + lane() * 16, next_record);
        next_record += weights.padded_outputs();
    }

    __device__ void read_record(const Weights&, unsigned slot) {
        scales = read_shared<float4>(slot + CODES_BYTES + lane() / 4 * 16);
    }
};

// Lane 4g + t takes inputs 8t to 8t + 7, of the weights and of the tokens alike.
struct Fp8Widened : Fp8, Operands {
    static __device__ uint4 read_tokens(Tile<2 * UNIT> tokens) {
        return read_shared<uint4>(tokens.chunk(lane() / 4, lane() % 4));
    }

    __device__ void read(unsigned slot) {
        unsigned own = Tile<UNIT>{slot}.chunk(lane() / 4, lane() / 2 % 2) + lane() % 2 * 8;
#pragma unroll
        for (int tile = 0; tile < 2; tile++) {
            uint2 upper = read_shared<uint2>(own + 16 * tile * UNIT);
            uint2 lower = read_shared<uint2>(own + (16 * tile + 8) * UNIT);
            tiles[tile][0] = widen_rows(upper.x, lower.x);
            tiles[tile][1] = widen_rows(upper.y, lower.y);
        }
    }
};
