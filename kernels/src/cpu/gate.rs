//! The activation between an MLP's two matmuls.

use super::Cpu;
use super::math::{exp2, larger};
use crate::Activation;
use crate::layer::Gate;

/// A row of `gate_up` has the gate, if there is one, and then the up projection.
pub fn run(cpu: &Cpu, out: &mut [f32], gate_up: &[f32], width: usize, activation: Activation) {
    let isa = cpu.isa;
    let row_len = activation.projections() * width;
    cpu.pool.for_rows(out, width, |row, out| {
        let (gate, up) = gate_up[row * row_len..][..row_len].split_at(row_len - width);
        isa.vectorize(
            #[inline(always)]
            || match activation.gate() {
                Some(factors) => apply(out, gate, up, factors),
                None => out.iter_mut().zip(up).for_each(|(out, &up)| *out = larger(up, 0.0).powi(2)),
            },
        );
    });
}

#[inline(always)]
pub fn apply(out: &mut [f32], gate: &[f32], up: &[f32], factors: Gate) {
    for ((out, &gate), &up) in out.iter_mut().zip(gate).zip(up) {
        *out = activate(gate, up, factors);
    }
}

#[inline(always)]
pub fn activate(gate: f32, up: f32, Gate { linear, cubic, limit, offset }: Gate) -> f32 {
    let at_most = |value: f32| if value > limit { limit } else { value };
    let gate = at_most(gate);
    gate / (1.0 + exp2(-gate * (linear + cubic * gate * gate))) * (larger(at_most(up), -limit) + offset)
}
