// The strips of MXFP4 and NVFP4 weights, which are widened to 16 bits in registers.
#pragma once

#include "strips.cuh"

// The codes lie as INT4's do. Each unit has a record with a byte for each output, or with two sets of those if each half
// of it has its own scales. src/fp4_scales.rs describes these bytes. A code times its scale is exact in 16 bits. The rows'
// scales are floats in an array of their own.
struct Fp4 : FourBits {
    static constexpr int SLOT_BYTES = CODES_BYTES + 2 * STRIP;
    // A code's two bits of exponent become the element's lowest, which makes it 2^(1 - bias) times its value. The
    // scales make up for that.
    static constexpr int CODE_SHIFT = MANTISSA_BITS<Element> - 1;
    static constexpr unsigned REBIAS = (2 * EXPONENT_BIAS<Element> - 32) << MANTISSA_BITS<Element>;

    unsigned bytes[2];
    float4 scales = {};

    __device__ void seek(const Weights& weights, int first_output, int unit) {
        seek_codes(weights, first_output, unit, unit);
        if (first_output < weights.outputs) scales = load4(weights.scales + first_output + lane() / 4 * 4);
    }

    __device__ void read_record(const Weights& weights, unsigned slot) {
        unsigned own = slot + CODES_BYTES + lane() / 4 * 4;
        bytes[0] = read_shared<unsigned>(own);
        bytes[1] = read_shared<unsigned>(own + weights.record_bytes - STRIP);
    }

    __device__ unsigned scale_of(int half, int row) const {
        return __byte_perm(bytes[half], 0, 0x4040 + 0x101 * row) * (1 << (MANTISSA_BITS<Element> - 3)) + twice(REBIAS);
    }

    // Nibbles INDEX and 4 + INDEX.
    template <int INDEX>
    static __device__ unsigned weights_of(unsigned word, unsigned scale) {
        constexpr int SHIFT = CODE_SHIFT - 4 * INDEX;
        unsigned sizes;
        if constexpr (SHIFT >= 0) {
            sizes = word << SHIFT;
        } else {
            sizes = word >> -SHIFT;
        }
        return pair_product((sizes & twice(7 << CODE_SHIFT)) | (word << (12 - 4 * INDEX) & twice(0x8000)), scale);
    }

    __device__ void read(unsigned slot) {
        uint4 codes = read_shared<uint4>(slot + lane() * 16);
        const unsigned words[] = {codes.x, codes.y, codes.z, codes.w};
#pragma unroll
        for (int part = 0; part < 4; part++) {
            unsigned word = words[part];
            unsigned upper = scale_of(part % 2, part / 2 * 2), lower = scale_of(part % 2, part / 2 * 2 + 1);
            tiles[part / 2][part % 2] = {weights_of<0>(word, upper), weights_of<1>(word, lower),
                                         weights_of<2>(word, upper), weights_of<3>(word, lower)};
        }
    }
};

template <>
constexpr bool SCALES_ROWS<Fp4> = true;
