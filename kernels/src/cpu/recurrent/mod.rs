//! Gated DeltaNet and Mamba-2, token by token for prompts and decoding alike. A state is stored exactly as it is
//! computed, so the bits do not depend on where a sequence is cut.
//!
//! Between the steps, queries, keys and values are laid out as `[head][row][dimension]`, so that a task reads its
//! head's tokens in one run. The results take the place of the values.

mod convolution;
mod gate;
mod scan;

use std::f32::consts::LOG2_E;

use candle_core::{Error, Result};
use paceline_core::States;

use super::Cpu;
use super::math::exp2;
use super::memory::{read, write};
use super::state::StateLines;
use crate::batch::{NO_STATES, Segment};
use crate::{Batch, CONVOLUTION_TAPS, LayerState, OutputGate, Recurrence, RecurrentBuffers, RecurrentShape};

/// A [`Recurrence`] and its input, on slices.
struct Job<'a> {
    shape: RecurrentShape,
    interleaved: bool,
    rows: usize,
    segments: &'a [(&'a Segment, &'a States)],
    projected: &'a [f32],
    convolution: &'a [f32],
    convolution_bias: Option<&'a [f32]>,
    rates: &'a [f32],
    step_bias: &'a [f32],
    step_limits: [f32; 2],
    skip: Option<&'a [f32]>,
    norm: &'a [f32],
    epsilon: f32,
    gate: OutputGate,
}

impl Job<'_> {
    /// A row's projections from `column` to the end of its head.
    #[inline(always)]
    fn projections(&self, row: usize, column: usize) -> &[f32] {
        let column = if self.interleaved { self.shape.interleaved_column(column) } else { column };
        &self.projected[row * self.shape.projected_width() + column..]
    }
}

pub fn run(
    cpu: &Cpu,
    RecurrentBuffers { out, projected, convolved }: RecurrentBuffers,
    layer: Recurrence,
    state: LayerState,
    batch: &Batch,
) -> Result<()> {
    let shape = layer.shape;
    let segments = batch.segments().iter().map(|segment| Some((segment, segment.states.as_deref()?)));
    let segments: Vec<_> = segments.collect::<Option<_>>().ok_or_else(|| Error::msg(NO_STATES))?;
    let channels = shape.convolved_width();
    let convolution_bias = layer.convolution_bias.map(|bias| read::<f32>(bias, &[channels])).transpose()?;
    let skip = layer.skip.map(|skip| read::<f32>(skip, &[shape.value_heads])).transpose()?;
    let projected = read::<f32>(projected, &[batch.rows(), shape.projected_width()])?;
    let convolution = read::<f32>(layer.convolution, &[CONVOLUTION_TAPS, channels])?;
    let rates = read::<f32>(layer.rates, &[shape.value_heads])?;
    let step_bias = read::<f32>(layer.step_bias, &[shape.value_heads])?;
    let norm = read::<f32>(&layer.norm.weight, &[shape.norm_len()])?;
    let job = Job {
        shape,
        interleaved: layer.interleaved,
        rows: batch.rows(),
        segments: &segments,
        projected: &projected,
        convolution: &convolution,
        convolution_bias: convolution_bias.as_deref(),
        rates: &rates,
        step_bias: &step_bias,
        step_limits: layer.step_limits,
        skip: skip.as_deref(),
        norm: &norm,
        epsilon: layer.norm.epsilon,
        gate: layer.gate,
    };
    write(convolved, &[job.rows, channels], |convolved: &mut [f32]| {
        StateLines::with(state, |lines| {
            convolution::run(cpu, convolved, &job, lines);
            scan::run(cpu, convolved, &job, lines);
        })?;
        let results = &convolved[shape.channels().values * job.rows..];
        write(out, &[job.rows, shape.value_width()], |out| gate::run(cpu, out, results, &job))
    })?
}

#[inline(always)]
fn sigmoid(x: f32) -> f32 {
    1.0 / (1.0 + exp2(-LOG2_E * x))
}
