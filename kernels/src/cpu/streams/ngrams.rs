//! The operations on n-grams that look back at earlier tokens, which they keep in the recurrent state.

use bytemuck::{cast_slice, cast_slice_mut};
use candle_core::{Error, Result, Tensor};
use paceline_core::States;

use super::{Job, sigmoid};
use crate::batch::{NO_STATES, Segment};
use crate::cpu::linear;
use crate::cpu::memory::{THREAD_SCRATCH, read, write};
use crate::cpu::pool::Disjoint;
use crate::cpu::state::StateLines;
use crate::cpu::tile::LANES;
use crate::streams::history;
use crate::{Batch, LayerState, MAX_NGRAM, Matrix, NgramHashes};

fn with_states(batch: &Batch) -> Result<Vec<(&Segment, &States)>> {
    let segments = batch.segments().iter().map(|segment| Some((segment, segment.states.as_deref()?)));
    segments.collect::<Option<_>>().ok_or_else(|| Error::msg(NO_STATES))
}

/// The state holds the last tokens in order, each plus 1, so that 0 is none.
pub fn embed(
    out: &Tensor,
    table: &Matrix,
    hashes: &NgramHashes,
    state: LayerState,
    batch: &Batch,
    tokens: &[u32],
) -> Result<()> {
    hashes.expect_fits(table)?;
    let segments = with_states(batch)?;
    let mut table_rows = Vec::new();
    StateLines::with(state, |lines| {
        for (segment, states) in segments {
            let mut line = [[0.0; LANES]];
            // SAFETY: there is no other task.
            unsafe { lines.load(&mut line, states.read.as_ref(), 0) };
            let earlier = line[0][..MAX_NGRAM].iter().map(|&kept| kept as u32);
            let run: Vec<u32> = earlier.chain(tokens[segment.rows.clone()].iter().map(|token| token + 1)).collect();
            run[1..].windows(MAX_NGRAM).for_each(|window| append_rows(&mut table_rows, hashes, window));
            for write in &states.writes {
                line[0]
                    .iter_mut()
                    .zip(&run[write.after..][..MAX_NGRAM])
                    .for_each(|(kept, &token)| *kept = token as f32);
                // SAFETY: as above.
                unsafe { lines.store(&line, &write.state, 0) };
            }
        }
    })?;
    write(out, &[batch.rows(), hashes.head_rows.len() * table.inputs], |out| {
        let mut heads = out.chunks_exact_mut(table.inputs).zip(table_rows);
        heads.try_for_each(|(out, row)| linear::unpack_row(out, table, row))
    })?
}

/// Each head's row, for the last token of `window`.
fn append_rows(rows: &mut Vec<usize>, hashes: &NgramHashes, window: &[u32]) {
    let mut heads = hashes.head_rows.iter().map(|&count| u64::from(count));
    let mut first_row = 0;
    let mut hash = 0;
    let mut has_ended = false;
    for (back, (&kept, multiplier)) in window.iter().rev().zip(&hashes.multipliers).enumerate() {
        has_ended |= back > 0 && (kept == 0 || kept - 1 == hashes.end_token);
        hash ^= multiplier.wrapping_mul(u64::from(if has_ended { hashes.end_token } else { kept - 1 }));
        for count in heads.by_ref().take(if back > 0 { hashes.heads_per_length() } else { 0 }) {
            rows.push((first_row + hash % count) as usize);
            first_row += count;
        }
    }
}

impl Job<'_> {
    pub(super) fn add_convolved(
        self,
        streams: &Tensor,
        input: &Tensor,
        weights: &Tensor,
        dilation: usize,
        state: LayerState,
        batch: &Batch,
    ) -> Result<()> {
        let Self { cpu, shape } = self;
        let isa = cpu.isa;
        let all = shape.all();
        let history = history(weights, dilation)?;
        let kept_len = (history * all).next_multiple_of(LANES);
        let input = &*read::<f32>(input, &[batch.rows(), all])?;
        let weights = &*read::<f32>(weights, &[weights.dim(0)?, all])?;
        let segments = with_states(batch)?;
        let convolve = |streams: &Disjoint<f32>, lines: &StateLines, index: usize, scratch: &mut [f32]| {
            let (segment, states) = segments[index];
            let (earlier, rest) = scratch.split_at_mut(kept_len);
            let (later, sums) = rest.split_at_mut(kept_len);
            // SAFETY: no row reads a state that another writes.
            unsafe { lines.load(cast_slice_mut(earlier), states.read.as_ref(), 0) };
            // Counted from the first row of the history.
            let row_at = |at: usize| match at.checked_sub(history) {
                Some(own) => &input[(segment.rows.start + own) * all..][..all],
                None => &earlier[at * all..][..all],
            };
            for (at, row) in segment.rows.clone().enumerate() {
                // SAFETY: each row belongs to one segment.
                let streams = unsafe { streams.slice(row * shape.row_width()..row * shape.row_width() + all) };
                isa.vectorize(
                    #[inline(always)]
                    || {
                        sums.fill(0.0);
                        for (tap, weights) in weights.chunks_exact(all).enumerate() {
                            let terms = weights.iter().zip(row_at(at + tap * dilation));
                            sums.iter_mut().zip(terms).for_each(|(sum, (weight, value))| *sum += weight * value);
                        }
                        streams.iter_mut().zip(&*sums).for_each(|(stream, sum)| *stream += sum * sigmoid(*sum));
                    },
                );
            }
            for write in &states.writes {
                later
                    .chunks_exact_mut(all)
                    .take(history)
                    .zip(write.after..)
                    .for_each(|(row, at)| row.copy_from_slice(row_at(at)));
                // SAFETY: each state that is written belongs to one row.
                unsafe { lines.store(cast_slice(later), &write.state, 0) };
            }
        };
        write(streams, &[batch.rows(), shape.row_width()], |streams| {
            let streams = Disjoint::new(streams);
            StateLines::with(state, |lines| {
                cpu.pool.run(segments.len(), |index| {
                    THREAD_SCRATCH
                        .with_borrow_mut(|own| convolve(&streams, lines, index, own.take(2 * kept_len + all)));
                });
            })
        })?
    }
}
