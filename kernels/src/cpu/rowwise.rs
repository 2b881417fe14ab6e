//! Operations in which a row of output depends on one row of input.

use std::f32::consts::LOG2_E;

use super::Cpu;
use super::math::{add, exp2, sum_of};
use super::pool::Disjoint;

pub fn add_norm(cpu: &Cpu, out: &mut [f32], residual: &mut [f32], delta: Option<&[f32]>, weight: &[f32], epsilon: f32) {
    let (isa, width, residual) = (cpu.isa, weight.len(), Disjoint::new(residual));
    cpu.pool.for_rows(out, width, |row, out| {
        // SAFETY: each row belongs to one task.
        let sums = unsafe { residual.slice(row * width..(row + 1) * width) };
        isa.vectorize(
            #[inline(always)]
            || {
                if let Some(delta) = delta {
                    add(sums, &delta[row * width..]);
                }
                let scale = (sum_of(sums, |value| value * value) / width as f32 + epsilon).sqrt().recip();
                for ((out, value), weight) in out.iter_mut().zip(&*sums).zip(weight) {
                    *out = value * scale * weight;
                }
            },
        );
    });
}

pub fn gated_silu(cpu: &Cpu, out: &mut [f32], gate_up: &[f32], width: usize) {
    let isa = cpu.isa;
    cpu.pool.for_rows(out, width, |row, out| {
        let (gate, up) = gate_up[2 * row * width..][..2 * width].split_at(width);
        isa.vectorize(
            #[inline(always)]
            || {
                for ((out, gate), up) in out.iter_mut().zip(gate).zip(up) {
                    *out = gate / (1.0 + exp2(-gate * LOG2_E)) * up;
                }
            },
        );
    });
}
