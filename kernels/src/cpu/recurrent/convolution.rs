//! The causal convolution. A task is one head's queries, keys or values for one sequence.

use std::ops::Range;

use paceline_core::States;

use super::{Job, sigmoid};
use crate::cpu::Cpu;
use crate::cpu::math::sum_of;
use crate::cpu::pool::Disjoint;
use crate::cpu::prefetch::Prefetch;
use crate::cpu::rotary::ROWS_AHEAD;
use crate::cpu::state::StateLines;
use crate::cpu::tile::LANES;
use crate::recurrent::{HISTORY, MAX_HEAD_SIZE, UNIT_EPSILON};
use crate::{CONVOLUTION_TAPS, RecurrentShape, Rule};

struct Head {
    channels: Range<usize>,
    /// What its vectors are scaled to.
    length: Option<f32>,
}

impl Head {
    /// Query heads are counted first, then key heads, then value heads.
    fn new(shape: RecurrentShape, index: usize) -> Self {
        let starts = shape.channels();
        let (first, size, length) = match index / shape.key_heads {
            0 => {
                (starts.queries + index * shape.key_size, shape.key_size, Some((shape.key_size as f32).sqrt().recip()))
            }
            1 => (starts.keys + (index - shape.key_heads) * shape.key_size, shape.key_size, Some(1.0)),
            _ => (starts.values + (index - 2 * shape.key_heads) * shape.value_size, shape.value_size, None),
        };
        Self { channels: first..first + size, length: length.filter(|_| shape.rule == Rule::GatedDelta) }
    }
}

pub fn run(cpu: &Cpu, convolved: &mut [f32], job: &Job, lines: &StateLines) {
    let isa = cpu.isa;
    let heads = 2 * job.shape.key_heads + job.shape.value_heads;
    let convolved = Disjoint::new(convolved);
    let locate = |task: usize| (job.segments[task / heads], Head::new(job.shape, task % heads));
    cpu.pool.run_turns(job.segments.len() * heads, |turn| {
        if let Some(((_, States { read: Some(state), .. }), next)) = turn.next.map(locate) {
            let history = job.shape.history_lines(next.channels);
            lines.prefetch(state, history.start, history.len()).all();
        }
        let ((segment, states), head) = locate(turn.task);
        let size = head.channels.len();
        let start = head.channels.start * job.rows + segment.rows.start * size;
        // SAFETY: a head's rows of a segment belong to one task.
        let out = unsafe { convolved.slice(start..start + segment.rows.len() * size) };
        isa.vectorize(
            #[inline(always)]
            || convolve(out, job, &head, segment.rows.start, states, lines),
        );
    });
}

#[inline(always)]
fn convolve(out: &mut [f32], job: &Job, head: &Head, first_row: usize, states: &States, lines: &StateLines) {
    let size = head.channels.len();
    let first_line = job.shape.history_lines(head.channels.clone()).start;
    let mut stored = [[[0.0; LANES]; HISTORY]; MAX_HEAD_SIZE / LANES];
    let stored = &mut stored[..size / LANES];
    // SAFETY: these lines are this head's, and no row writes a state that another row reads.
    unsafe { lines.load(stored.as_flattened_mut(), states.read.as_ref(), first_line) };
    let mut earlier = [[[0.0; LANES]; MAX_HEAD_SIZE / LANES]; HISTORY];
    for (line, stored) in stored.iter().enumerate() {
        earlier.iter_mut().zip(stored).for_each(|(earlier, stored)| earlier[line] = *stored);
    }
    let [mut first, mut second, mut third] = earlier.each_ref().map(|earlier| &earlier.as_flattened()[..size]);
    let weights: [&[f32]; CONVOLUTION_TAPS] =
        std::array::from_fn(|tap| &job.convolution[tap * job.shape.convolved_width()..][head.channels.clone()]);
    let bias = job.convolution_bias.map_or(&[0.0; MAX_HEAD_SIZE][..size], |bias| &bias[head.channels.clone()]);
    let inputs = job.projections(first_row, job.shape.columns().channels + head.channels.start);
    let row_len = job.shape.projected_width();
    let mut writes = states.writes.iter().peekable();
    for (token, out) in out.chunks_exact_mut(size).enumerate() {
        Prefetch::of(inputs, (token + ROWS_AHEAD) * row_len..(token + ROWS_AHEAD) * row_len + size).all();
        let own = &inputs[token * row_len..][..size];
        weigh(out, bias, weights, [first, second, third, own]);
        (first, second, third) = (second, third, own);
        if let Some(length) = head.length {
            let scale = length / (sum_of(out, |value| value * value) + UNIT_EPSILON).sqrt();
            out.iter_mut().for_each(|value| *value *= scale);
        }
        if let Some(write) = writes.next_if(|write| write.after == token + 1) {
            for (line, stored) in stored.iter_mut().enumerate() {
                *stored = [first, second, third].map(|inputs| inputs.as_chunks().0[line]);
            }
            // SAFETY: as above, and each write is to a state of its own.
            unsafe { lines.store(stored.as_flattened(), &write.state, first_line) };
        }
    }
}

#[inline(always)]
fn weigh(out: &mut [f32], bias: &[f32], weights: [&[f32]; CONVOLUTION_TAPS], window: [&[f32]; CONVOLUTION_TAPS]) {
    let size = out.len();
    let (bias, weights, window) = (&bias[..size], weights.map(|tap| &tap[..size]), window.map(|row| &row[..size]));
    for channel in 0..size {
        let mut sum = bias[channel];
        for tap in 0..CONVOLUTION_TAPS {
            sum += weights[tap][channel] * window[tap][channel];
        }
        out[channel] = sum * sigmoid(sum);
    }
}
