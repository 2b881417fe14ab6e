//! A mixture of experts. Each expert runs once, on all the rows that chose it, and a row sums its experts in their
//! order, so that its result does not depend on the other rows.

use std::slice;

use candle_core::Result;

use super::{Cpu, linear, rowwise};
use crate::{Activation, Experts};

pub fn mix(cpu: &Cpu, out: &mut [f32], input: &[f32], experts: &Experts) -> Result<()> {
    let width = experts.router.inputs;
    let count = experts.router.outputs;
    let mut scores = vec![0.0; input.len() / width * count];
    linear::multiply(cpu, &mut scores, input, slice::from_ref(&experts.router), None)?;
    let mut routed: Vec<Vec<(usize, f32)>> = vec![Vec::new(); count];
    for (row, scores) in scores.chunks_exact(count).enumerate() {
        route(scores, experts).for_each(|(expert, weight)| routed[expert].push((row, weight)));
    }

    out.fill(0.0);
    let [mut rows, mut gate_up, mut activated] = [const { Vec::new() }; 3];
    for (expert, routed) in routed.iter().enumerate().filter(|(_, routed)| !routed.is_empty()) {
        let inner = experts.gate_up[expert].outputs() / 2;
        rows.clear();
        routed.iter().for_each(|(row, _)| rows.extend_from_slice(&input[row * width..][..width]));
        gate_up.resize(routed.len() * 2 * inner, 0.0);
        activated.resize(routed.len() * inner, 0.0);
        linear::multiply(cpu, &mut gate_up, &rows, &experts.gate_up[expert].parts, None)?;
        rowwise::gate(cpu, &mut activated, &gate_up, inner, Activation::Silu);
        linear::multiply(cpu, &mut rows, &activated, &experts.down[expert].parts, None)?;
        for (&(row, weight), result) in routed.iter().zip(rows.chunks_exact(width)) {
            out[row * width..].iter_mut().zip(result).for_each(|(out, result)| *out += weight * result);
        }
    }
    Ok(())
}

/// A row's experts and their weights.
fn route(scores: &[f32], experts: &Experts) -> impl Iterator<Item = (usize, f32)> {
    let mut best: Vec<usize> = (0..scores.len()).collect();
    best.sort_by(|&a, &b| scores[b].total_cmp(&scores[a]));
    let top = scores[best[0]];
    let share = move |expert: usize| (scores[expert] - top).exp();
    let counted = if experts.normalise { experts.chosen } else { scores.len() };
    let total: f32 = best.iter().take(counted).map(|&expert| share(expert)).sum();
    best.into_iter().take(experts.chosen).map(move |expert| (expert, share(expert) / total))
}
