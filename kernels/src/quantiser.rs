//! Quantises floating-point weights as they are read.

use std::iter::repeat_n;
use std::ops::Range;

use candle_core::{DType, Result, bail};

use crate::cpu::math::{larger, sum_of};
use crate::rounding::ROUNDER;
use crate::{Codes, Format, Isa, MatrixSource, QuantisedSource, e4m3};

/// The inputs that share an INT4 scale.
const GROUP: usize = Format::ALIGNMENT;
/// Groups that are searched side by side, one in each SIMD lane.
const LANES: usize = 16;
/// The search stretches a group's range over this many steps. Above 15, its ends are clipped.
const STEPS_TRIED: Range<f32> = 14.0..16.5;
const TRIES: usize = 12;
/// Keeps a divisor above 0.
const TINY: f32 = 1e-30;

type F32x16 = [f32; LANES];

pub struct Quantiser {
    source: Box<dyn MatrixSource>,
    format: Format,
    isa: Isa,
}

impl Quantiser {
    /// Quantises to FP8, with one scale for each row.
    pub fn fp8(source: Box<dyn MatrixSource>) -> Self {
        Self { format: Format::Fp8 { group: source.shape().1 }, source, isa: Isa::detect() }
    }

    pub fn int4(source: Box<dyn MatrixSource>) -> Self {
        Self { source, format: Format::Int4 { group: GROUP, zero_points: true }, isa: Isa::detect() }
    }
}

impl QuantisedSource for Quantiser {
    fn shape(&self) -> (usize, usize) {
        self.source.shape()
    }

    fn format(&self) -> Format {
        self.format
    }

    fn read(&self, rows: Range<usize>) -> Result<Codes> {
        let weights: Vec<f32> = self.source.read(rows)?.to_dtype(DType::F32)?.flatten_all()?.to_vec1()?;
        if !weights.iter().fold(true, |all, weight| all & weight.is_finite()) {
            bail!("a weight is not a finite number, so its matrix cannot be quantised");
        }
        let inputs = self.shape().1;
        Ok(self.isa.vectorize(
            #[inline(always)]
            || match self.format {
                Format::Fp8 { .. } => to_fp8(&weights, inputs),
                _ => to_int4(&weights, inputs),
            },
        ))
    }
}

#[inline(always)]
fn to_fp8(weights: &[f32], inputs: usize) -> Codes {
    let mut out = Codes { codes: vec![0; weights.len()], ..Codes::default() };
    for (codes, row) in out.codes.chunks_exact_mut(inputs).zip(weights.chunks_exact(inputs)) {
        let largest = f32::from_bits(row.iter().fold(0, |largest, weight| largest.max(weight.abs().to_bits())));
        let scale = larger(largest / e4m3::LARGEST, f32::MIN_POSITIVE);
        for (code, weight) in codes.iter_mut().zip(row) {
            *code = e4m3::encode(weight / scale);
        }
        out.scales.push(scale);
    }
    out
}

#[inline(always)]
fn to_int4(weights: &[f32], inputs: usize) -> Codes {
    let mut out = Codes { codes: vec![0; weights.len()], ..Codes::default() };
    let mut mean_squares = Vec::with_capacity(weights.len() / GROUP);
    for row in weights.chunks_exact(inputs) {
        mean_squares.extend(repeat_n(sum_of(row, |weight| weight * weight) / inputs as f32, inputs / GROUP));
    }
    let mut mean_squares = mean_squares.into_iter();
    for (codes, weights) in out.codes.chunks_mut(LANES * GROUP).zip(weights.chunks(LANES * GROUP)) {
        let groups = weights.as_chunks::<GROUP>().0;
        let mut usual = [1.0; LANES];
        let mut search = Search { weights: [[0.0; LANES]; GROUP], costs: [[0.0; LANES]; GROUP] };
        for (lane, (weights, mean_square)) in groups.iter().zip(&mut mean_squares).enumerate() {
            for (input, &weight) in weights.iter().enumerate() {
                search.weights[input][lane] = weight;
            }
            usual[lane] = larger(mean_square, TINY);
        }
        for (costs, weights) in search.costs.iter_mut().zip(&search.weights) {
            // Large weights tend to meet large inputs, so their errors cost more.
            *costs = std::array::from_fn(|lane| 1.0 + weights[lane] * weights[lane] / usual[lane]);
        }
        let (scales, zeros) = search.best();
        for (lane, (codes, weights)) in codes.chunks_exact_mut(GROUP).zip(groups).enumerate() {
            let per_step = scales[lane].recip();
            let zero = zeros[lane];
            for (code, &weight) in codes.iter_mut().zip(weights) {
                *code = (level(weight * per_step, zero) + zero + ROUNDER).to_bits() as u8;
            }
            out.scales.push(scales[lane]);
            out.zeros.push(zero as u8);
        }
    }
    out
}

/// The nearest `code - zero` to `steps`.
#[inline(always)]
fn level(steps: f32, zero: f32) -> f32 {
    let above = larger(-zero, steps);
    (if above > 15.0 - zero { 15.0 - zero } else { above }) + ROUNDER - ROUNDER
}

struct Search {
    weights: [F32x16; GROUP],
    costs: [F32x16; GROUP],
}

impl Search {
    /// Each try rounds the weights to levels, and fits a scale to those by least squares. Returns the scales and
    /// zeros that leave the least error.
    #[inline(always)]
    fn best(&self) -> (F32x16, F32x16) {
        let mut below = [0.0; LANES];
        let mut above = [TINY; LANES];
        for weights in &self.weights {
            for lane in 0..LANES {
                (below[lane], above[lane]) = (larger(below[lane], -weights[lane]), larger(above[lane], weights[lane]));
            }
        }
        let mut scales = [TINY; LANES];
        let mut zeros = [8.0; LANES];
        let mut explained = [0.0; LANES];
        for attempt in 0..TRIES {
            let steps = STEPS_TRIED.start + (STEPS_TRIED.end - STEPS_TRIED.start) * attempt as f32 / TRIES as f32;
            let mut per_step = [0.0; LANES];
            let mut zero = [0.0; LANES];
            for lane in 0..LANES {
                per_step[lane] = steps / (above[lane] + below[lane]);
                zero[lane] = level(7.5 + (below[lane] - above[lane]) / 2.0 * per_step[lane], 0.0);
            }
            let mut products = [0.0; LANES];
            let mut squares = [TINY; LANES];
            for (weights, costs) in self.weights.iter().zip(&self.costs) {
                for lane in 0..LANES {
                    let level = level(weights[lane] * per_step[lane], zero[lane]);
                    products[lane] += costs[lane] * level * weights[lane];
                    squares[lane] += costs[lane] * level * level;
                }
            }
            for lane in 0..LANES {
                let scale = products[lane] / squares[lane];
                let is_better = scale * products[lane] > explained[lane];
                explained[lane] = if is_better { scale * products[lane] } else { explained[lane] };
                scales[lane] = if is_better { scale } else { scales[lane] };
                zeros[lane] = if is_better { zero[lane] } else { zeros[lane] };
            }
        }
        (scales, zeros)
    }
}
