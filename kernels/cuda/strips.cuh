// How weights of each width get from global memory, through a slot of shared memory, into the tensor cores.
//
// A strip is 32 outputs, and a unit is 32 inputs of a strip: two tiles of 16 rows for mma's A operand. The lanes with
// g = lane / 4 have outputs 4g to 4g + 3, as the upper and the lower row of the first tile and then of the second.
// A quantised strip holds its units, in the order in which lanes read them, and then a record of scales for each group
// of inputs. src/cuda/packing.rs writes that layout.
#pragma once

#include "e4m3.cuh"
#include "tile.cuh"

constexpr int STRIP = 32, UNIT = 32;

// Mirrors the record in src/cuda/weights.rs.
struct Weights {
    const char* data;
    // The input of each column; null if they are in order.
    const int* order;
    int outputs;
    // Where the outputs start in a row of the result.
    int first_output;
    int strip_bytes;
    int record_bytes;
    int group_units;
    int inputs;
};

__device__ inline unsigned lane() { return threadIdx.x % 32; }

template <int UNIT_BYTES, int MAX_RECORD_BYTES>
struct PackedStrip {
    static constexpr int CODES_BYTES = UNIT_BYTES, SLOT_BYTES = UNIT_BYTES + MAX_RECORD_BYTES;
    const char *next_unit, *next_record;

    __device__ void seek(const Weights& weights, int first_output, int unit) {
        const char* start = weights.data + size_t(first_output / STRIP) * weights.strip_bytes + lane() * 16;
        next_unit = start + unit * UNIT_BYTES;
        next_record = start + weights.inputs / UNIT * UNIT_BYTES + unit / weights.group_units * weights.record_bytes;
    }

    __device__ void fetch(const Weights&, unsigned slot) {
#pragma unroll
        for (int at = 0; at < UNIT_BYTES; at += 512) copy_chunk(slot + at + lane() * 16, next_unit + at);
        next_unit += UNIT_BYTES;
    }

    __device__ void fetch_record(const Weights& weights, unsigned slot) {
        if (lane() * 16 < weights.record_bytes) copy_chunk(slot + UNIT_BYTES + lane() * 16, next_record);
        next_record += weights.record_bytes;
    }
};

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

// 16-bit weights stay [outputs][inputs].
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

// A lane's word is one operand: nibbles i and 4 + i are its register i. A record has the outputs' scales as elements,
// and then, unless all are 8, their zeros as nibbles.
struct Int4 : PackedStrip<512, 80>, Operands {
    static constexpr bool SCALES_SUMS = false;
    // The element whose lowest bit counts 1. With a nibble in its mantissa it is that much larger.
    static constexpr unsigned BASE = (EXPONENT_BIAS + MANTISSA_BITS) << MANTISSA_BITS;
    unsigned scales[4], offsets[4];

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

// A lane's 16 bytes of a tile are the operand of the FP8 mma. A record has the outputs' scales as floats. None is 0,
// since sums are kept in units of the current group's scale.
struct Fp8 : PackedStrip<1024, 128> {
    static constexpr bool SCALES_SUMS = true;
    float4 scales = {};

    __device__ void read_record(const Weights&, unsigned slot) {
        scales = read_shared<float4>(slot + CODES_BYTES + lane() / 4 * 16);
    }

    static __device__ uint4 codes(unsigned slot, int tile) {
        return read_shared<uint4>(slot + 512 * tile + lane() * 16);
    }
};

struct Fp8Widened : Fp8, Operands {
    __device__ void read(unsigned slot) {
        auto operand = [](unsigned upper, unsigned lower) {
            return uint4{widen_even(upper), widen_even(lower), widen_odd(upper), widen_odd(lower)};
        };
#pragma unroll
        for (int tile = 0; tile < 2; tile++) {
            uint4 words = codes(slot, tile);
            tiles[tile][0] = operand(words.x, words.y);
            tiles[tile][1] = operand(words.z, words.w);
        }
    }
};
