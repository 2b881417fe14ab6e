//! Operations in which a row of output depends on one row of input.

use std::f32::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI, LOG2_E};

use super::Cpu;
use super::math::{add, exp2, sum_of};
use super::pool::Disjoint;
use crate::Activation;

/// A [`crate::Norm`] on slices.
#[derive(Clone, Copy)]
pub struct Scaling<'a> {
    pub weight: &'a [f32],
    pub epsilon: f32,
}

impl Scaling<'_> {
    /// Calls `put` with each place in `out` and the normed value for it.
    #[inline(always)]
    pub fn apply(self, out: &mut [f32], values: &[f32], put: impl Fn(&mut f32, f32)) {
        let scale = (sum_of(values, |value| value * value) / values.len() as f32 + self.epsilon).sqrt().recip();
        for ((out, value), weight) in out.iter_mut().zip(values).zip(self.weight) {
            put(out, value * scale * weight);
        }
    }
}

pub fn add_norm(
    cpu: &Cpu,
    out: &mut [f32],
    residual: &mut [f32],
    delta: Option<&[f32]>,
    delta_norm: Option<Scaling>,
    norm: Scaling,
) {
    let isa = cpu.isa;
    let width = norm.weight.len();
    let residual = Disjoint::new(residual);
    cpu.pool.for_rows(out, width, |row, out| {
        // SAFETY: each row belongs to one task.
        let sums = unsafe { residual.slice(row * width..(row + 1) * width) };
        isa.vectorize(
            #[inline(always)]
            || {
                match (delta.map(|delta| &delta[row * width..][..width]), delta_norm) {
                    (Some(delta), Some(delta_norm)) => delta_norm.apply(sums, delta, |sum, term| *sum += term),
                    (Some(delta), None) => add(sums, delta),
                    (None, _) => {}
                }
                norm.apply(out, sums, |out, value| *out = value);
            },
        );
    });
}

pub fn gate(cpu: &Cpu, out: &mut [f32], gate_up: &[f32], width: usize, activation: Activation) {
    // Both are `x * sigmoid(x * (linear + cubic * x * x))`.
    const GELU: f32 = 2.0 * FRAC_2_SQRT_PI * FRAC_1_SQRT_2;
    let (isa, [linear, cubic]) = match activation {
        Activation::Silu => (cpu.isa, [1.0, 0.0].map(|factor| factor * LOG2_E)),
        Activation::GeluTanh => (cpu.isa, [GELU, GELU * 0.044_715].map(|factor| factor * LOG2_E)),
    };
    cpu.pool.for_rows(out, width, |row, out| {
        let (gate, up) = gate_up[2 * row * width..][..2 * width].split_at(width);
        isa.vectorize(
            #[inline(always)]
            || {
                for ((out, gate), up) in out.iter_mut().zip(gate).zip(up) {
                    *out = gate / (1.0 + exp2(-gate * (linear + cubic * gate * gate))) * up;
                }
            },
        );
    });
}
