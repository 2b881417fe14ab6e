//! FP8 E4M3: a sign, 4 bits of exponent and 3 of mantissa, with no infinity.

pub const LARGEST: f32 = 448.0;
const SMALLEST_NORMAL: f32 = 1.0 / 64.0;
/// The step between subnormal values.
const STEP: f32 = 1.0 / 512.0;
/// From this format's exponent bias to `f32`'s, in place beside 3 bits of mantissa.
const REBIAS: u32 = (127 - 7) << 3;

pub fn is_nan(code: u8) -> bool {
    code & 0x7F == 0x7F
}

/// The code for NaN is read as 480, as its bits would suggest.
#[inline(always)]
pub const fn decode(code: u8) -> f32 {
    let size = (code & 0x7F) as u32;
    let size = if size < 8 { size as f32 * STEP } else { f32::from_bits((size + REBIAS) << 20) };
    f32::from_bits(size.to_bits() | ((code & 0x80) as u32) << 24)
}

/// The nearest code, the even one of two. Larger values and NaN get the largest.
#[inline(always)]
pub fn encode(value: f32) -> u8 {
    // Adding this leaves the nearest number of steps in the lowest bits.
    const ROUNDER: f32 = STEP * (1 << 23) as f32;
    let size = if value.abs() < LARGEST { value.abs() } else { LARGEST };
    let bits = size.to_bits();
    let normal = ((bits + (1 << 19) - 1 + (bits >> 20 & 1)) >> 20).wrapping_sub(REBIAS);
    let code = if size < SMALLEST_NORMAL { (size + ROUNDER).to_bits() } else { normal };
    (code & 0x7F | value.to_bits() >> 24 & 0x80) as u8
}

#[cfg(test)]
mod tests {
    use candle_core::{DType, Device, Tensor};

    use super::*;

    #[test]
    fn rounding_agrees_with_candle_at_every_value_and_every_tie() {
        let steps = (0..0x7E).flat_map(|code| {
            let low = decode(code);
            let high = decode(code + 1);
            let middle = f32::midpoint(low, high);
            [low, middle.next_down(), middle, middle.next_up(), high]
        });
        let values: Vec<f32> = steps.flat_map(|value| [value, -value]).collect();
        let rounded = Tensor::new(&values[..], &Device::Cpu).and_then(|values| values.to_dtype(DType::F8E4M3));
        let expected: Vec<f32> = rounded.unwrap().to_dtype(DType::F32).unwrap().to_vec1().unwrap();
        assert_eq!(values.iter().map(|&value| decode(encode(value))).collect::<Vec<_>>(), expected);
        assert_eq!([1e9, f32::NEG_INFINITY].map(|value| decode(encode(value))), [LARGEST, -LARGEST]);
    }
}
