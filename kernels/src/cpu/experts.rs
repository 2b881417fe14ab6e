//! A mixture of experts. Each expert runs once, on all the rows that chose it, and many experts share a job. A row sums
//! its experts in their order, so that its result does not depend on the other rows.

use std::cell::RefCell;
use std::slice;

use candle_core::{Result, Tensor};

use super::linear::Product;
use super::memory::{Scratch, Values, read, write};
use super::pool::Disjoint;
use super::routing::{Chooser, sigmoid};
use super::rowwise::Scaling;
use super::{Cpu, gate, linear};
use crate::cpu::tile::LANES;
use crate::layer::Gate;
use crate::{Experts, Linear, MixInputs, Router, Term};

/// Experts share a job until their inputs have this many values for each thread, so that those stay in its L2.
const WAVE_VALUES: usize = 1 << 16;

thread_local! {
    /// The rows of a wave of experts, at each stage.
    static WAVE_SCRATCH: RefCell<Scratch> = RefCell::default();
}

/// An expert, with the rows that chose it and their weights.
type Routed<'a> = (usize, &'a [(usize, f32)]);

pub fn mix(cpu: &Cpu, out: &Tensor, inputs: MixInputs, experts: &Experts) -> Result<()> {
    let router = &experts.router.matrix;
    let rows = out.dim(0)?;
    let width = experts.width();
    let count = experts.count();
    let mut logits = vec![0.0; rows * router.outputs];
    let input = &read(inputs.router, &[rows, router.inputs])?;
    linear::multiply(
        cpu,
        &mut [Product { out: &mut logits, input, parts: slice::from_ref(router), bias: None, gate: None }],
    )?;
    let routed = route(cpu, &logits, &experts.router, count)?;
    let input = read(inputs.experts, &[rows, width])?;
    let shared = inputs.shared.map(|shared| read::<f32>(shared, &[rows, width])).transpose()?;
    write(out, &[rows, width], |out| {
        out.fill(0.0);
        add_experts(cpu, out, &input, experts, &routed)?;
        let shared = shared.as_deref().unwrap_or_default().chunks_exact(width);
        for ((out, shared), logits) in out.chunks_exact_mut(width).zip(shared).zip(logits.chunks(router.outputs)) {
            add_weighted(out, shared, logits.get(count).map_or(1.0, |&gate| sigmoid(gate)));
        }
        Ok(())
    })?
}

/// For each expert, its rows and their weights.
fn route(cpu: &Cpu, logits: &[f32], router: &Router, count: usize) -> Result<Vec<Vec<(usize, f32)>>> {
    let [bias, correction, scales] = [&router.bias, &router.correction, &router.scales].map(|each| vector(each, count));
    let [bias, correction, scales] = [bias?, correction?, scales?];
    let routing = router.routing;
    let chooser =
        Chooser { routing, bias: bias.as_deref(), correction: correction.as_deref(), scales: scales.as_deref() };
    let row_len = router.matrix.outputs;
    let mut choices = vec![(0, 0.0); logits.len() / row_len * routing.chosen];
    let tasks = Disjoint::new(&mut choices);
    cpu.pool.run(logits.len() / row_len, |row| {
        // SAFETY: each row belongs to one task.
        let choices = unsafe { tasks.slice(row * routing.chosen..(row + 1) * routing.chosen) };
        chooser.choose(choices, &mut logits[row * row_len..][..count].to_vec());
    });
    let mut routed = vec![Vec::new(); count];
    for (index, (expert, weight)) in choices.into_iter().enumerate() {
        routed[expert].push((index / routing.chosen, weight));
    }
    Ok(routed)
}

fn add_experts(
    cpu: &Cpu,
    out: &mut [f32],
    input: &[f32],
    experts: &Experts,
    routed: &[Vec<(usize, f32)>],
) -> Result<()> {
    let chosen: Vec<Routed> =
        routed.iter().map(Vec::as_slice).enumerate().filter(|(_, rows)| !rows.is_empty()).collect();
    let most_rows = cpu.pool.threads() * WAVE_VALUES / experts.width();
    let mut left = &chosen[..];
    while !left.is_empty() {
        let mut rows = 0;
        let is_full = left.iter().position(|(_, own)| {
            rows += own.len();
            rows >= most_rows
        });
        let wave;
        (wave, left) = left.split_at(is_full.map_or(left.len(), |last| last + 1));
        WAVE_SCRATCH.with_borrow_mut(|scratch| add_wave(cpu, out, input, experts, wave, scratch))?;
    }
    Ok(())
}

fn add_wave(
    cpu: &Cpu,
    out: &mut [f32],
    input: &[f32],
    experts: &Experts,
    wave: &[Routed],
    scratch: &mut Scratch,
) -> Result<()> {
    let (isa, width, inner) = (cpu.isa, experts.width(), experts.inner());
    let choices: Vec<(usize, f32)> = wave.iter().flat_map(|(_, rows)| *rows).copied().collect();
    let [rows, gate_up, activated] =
        scratch.take_parts([width, experts.activation.projections() * inner, inner].map(|width| choices.len() * width));
    cpu.pool.for_rows(rows, width, |index, row| row.copy_from_slice(&input[choices[index].0 * width..][..width]));
    let gates = wave.iter().map(|&(expert, _)| linear::fused_gate(&experts.gate_up[expert].parts, experts.activation));
    if let Some(gate) = gates.reduce(Option::and).flatten() {
        multiply(cpu, activated, rows, &experts.gate_up, wave, Some(gate))?;
    } else {
        multiply(cpu, gate_up, rows, &experts.gate_up, wave, None)?;
        gate::run(cpu, activated, gate_up, inner, experts.activation);
    }
    multiply(cpu, rows, activated, &experts.down, wave, None)?;

    // A thread takes the columns that it has mostly just written, of every row.
    let (results, out) = (&*rows, Disjoint::new(out));
    let columns = width.div_ceil(cpu.pool.threads()).next_multiple_of(LANES);
    cpu.pool.run(width.div_ceil(columns), |task| {
        let own = task * columns..width.min((task + 1) * columns);
        isa.vectorize(
            #[inline(always)]
            || {
                for (&(row, weight), result) in choices.iter().zip(results.chunks_exact(width)) {
                    // SAFETY: these columns belong to this task.
                    let sums = unsafe { out.slice(row * width + own.start..row * width + own.end) };
                    add_weighted(sums, &result[own.clone()], weight);
                }
            },
        );
    });
    Ok(())
}

/// Multiplies each expert's rows, which lie one expert after another, by its own one of `linears`.
fn multiply(
    cpu: &Cpu,
    mut out: &mut [f32],
    mut input: &[f32],
    linears: &[Linear],
    wave: &[Routed],
    gate: Option<Gate>,
) -> Result<()> {
    let all_rows: usize = wave.iter().map(|(_, rows)| rows.len()).sum();
    let (outputs, inputs) = (out.len() / all_rows, input.len() / all_rows);
    let biases = wave.iter().map(|&(expert, _)| vector(&linears[expert].bias, linears[expert].outputs()));
    let biases = biases.collect::<Result<Vec<_>>>()?;
    let products = wave.iter().zip(&biases).map(|(&(expert, rows), bias)| Product {
        out: out.split_off_mut(..rows.len() * outputs).expect("an output for each row"),
        input: input.split_off(..rows.len() * inputs).expect("an input for each row"),
        parts: &linears[expert].parts,
        bias: bias.as_deref(),
        gate,
    });
    linear::multiply(cpu, &mut Vec::from_iter(products))
}

pub fn sum_terms(cpu: &Cpu, out: &Tensor, terms: [Term; 2]) -> Result<()> {
    let (rows, width) = out.dims2()?;
    write(out, &[rows, width], |out: &mut [f32]| {
        out.fill(0.0);
        for Term { values, norm } in terms {
            let values = read::<f32>(values, &[rows, width])?;
            let weight = norm.map(|norm| read::<f32>(&norm.weight, &[width])).transpose()?;
            let norm = weight.as_deref().zip(norm).map(|(weight, norm)| Scaling { weight, epsilon: norm.epsilon });
            let values: &[f32] = &values;
            cpu.pool.for_rows(out, width, |row, out| {
                let values = &values[row * width..][..width];
                match norm {
                    Some(norm) => norm.apply(out, values, |sum, term| *sum += term),
                    None => add_weighted(out, values, 1.0),
                }
            });
        }
        Ok(())
    })?
}

fn vector(tensor: &Option<Tensor>, len: usize) -> Result<Option<Values<'_, f32>>> {
    tensor.as_ref().map(|tensor| read(tensor, &[len])).transpose()
}

#[inline(always)]
fn add_weighted(sums: &mut [f32], terms: &[f32], weight: f32) {
    sums.iter_mut().zip(terms).for_each(|(sum, term)| *sum += weight * term);
}
