//! The indexer. For the scores, a token's queries are the tiles and the keys are the rows, so each lane is one head.

use std::ops::Range;

use bytemuck::cast_slice_mut;
use candle_core::{Result, Tensor};

use super::inputs::{Adjacent, Lines, ReadColumns, ReadRotary, Rotations, Rows, put_in_lane, widen};
use crate::batch::Segment;
use crate::cache::PART_ALIGNMENT;
use crate::cpu::Cpu;
use crate::cpu::math::{across, larger, sum_of, vector};
use crate::cpu::memory::{Scratch, THREAD_SCRATCH, read, write};
use crate::cpu::pool::Disjoint;
use crate::cpu::prefetch::Prefetch;
use crate::cpu::product::{MAX_ROWS, Multiplier, STRIP, STRIP_WIDTH};
use crate::cpu::rowwise::Scaling;
use crate::cpu::tile::{Element, LANES, TILE, with_element};
use crate::kernels::pieces;
use crate::{Batch, Budget, IndexHeads, IndexLayer, IndexStyle, Indexer, Setup};

const TASK_KEYS: usize = 1024;
/// The scores of this many rows for each thread exist at once.
const ROWS_PER_THREAD: usize = 4;

pub fn select_positions(cpu: &Cpu, setup: &Setup, out: &Tensor, call: Indexer, batch: &Batch) -> Result<()> {
    let IndexLayer { heads, group, offset, block_bytes } = call.layer;
    let rows = batch.rows();
    let block_stride =
        PART_ALIGNMENT * call.cache.block_stride(block_bytes, PART_ALIGNMENT)? / setup.dtype.size_in_bytes();
    let queries = ReadColumns::new(call.queries, rows, heads.query_width())?;
    let keys = ReadColumns::new(call.key, rows, call.key_columns())?;
    let rotary = ReadRotary::new(call.rotary, rows, heads.rotated)?;
    let key_weight = read(&call.key_norm.weight, &[heads.size])?;
    let (first, second);
    let style = match call.style {
        IndexStyle::Weighted { key_bias } => {
            first = read(key_bias, &[heads.size])?;
            Style::Weighted { key_bias: &first }
        }
        IndexStyle::Pooled { query_norm, frequencies } => {
            first = read(&query_norm.weight, &[heads.size])?;
            second = read(frequencies, &[heads.rotated / 2])?;
            Style::Pooled { query_norm: Scaling { weight: &first, epsilon: query_norm.epsilon }, frequencies: &second }
        }
    };
    let job = Job {
        heads,
        lines: Lines { batch, group, block_size: setup.block_size, block_stride, len: heads.size },
        queries: queries.rows(),
        keys: keys.rows(),
        key_norm: Scaling { weight: &key_weight, epsilon: call.key_norm.epsilon },
        rotary: rotary.rotations(),
        style,
    };
    let memory = &call.cache.memory;
    with_element!(setup.dtype, W => write(memory, memory.dims(), |cache: &mut [u8]| {
        let cache: &mut [W] = cast_slice_mut(&mut cache[offset..]);
        job.store(cache);
        write(out, &[rows, heads.budget.width()], |out: &mut [f32]| job.select(cpu, cast_slice_mut(out), cache))
    })?)
}

/// [`IndexStyle`] on slices.
enum Style<'a> {
    Weighted { key_bias: &'a [f32] },
    Pooled { query_norm: Scaling<'a>, frequencies: &'a [f32] },
}

struct Job<'a> {
    heads: IndexHeads,
    lines: Lines<'a>,
    queries: Rows<'a>,
    keys: Rows<'a>,
    key_norm: Scaling<'a>,
    rotary: Rotations<'a>,
    style: Style<'a>,
}

#[derive(Clone, Copy)]
struct Token<'a> {
    segment: &'a Segment,
    row: usize,
    position: usize,
}

impl Job<'_> {
    fn tokens(&self) -> impl Iterator<Item = Token<'_>> {
        let segments = self.lines.batch.segments().iter();
        segments.flat_map(|segment| {
            segment.rows_and_positions().map(move |(row, position)| Token { segment, row, position })
        })
    }

    fn keys_of(&self, token: Token) -> usize {
        (token.position + 1) / self.heads.budget.run
    }

    /// On one thread, since two sequences may write one shared line. Keys that wait for the end of their run go first,
    /// since that may be another sequence's.
    fn store<W: Element>(&self, cache: &mut [W]) {
        let run = self.heads.budget.run;
        let (ends, others): (Vec<_>, Vec<_>) = self.tokens().partition(|token| (token.position + 1) % run == 0);
        let mut key = vec![0.0; self.heads.size];
        for token in others.into_iter().chain(ends) {
            key.copy_from_slice(&self.keys.row(token.row)[..self.heads.size]);
            if (token.position + 1) % run == 0 {
                self.finish_key(&mut key, cache, token);
            }
            let line = &mut cache[self.lines.at(token.segment, token.position)];
            line.iter_mut().zip(&key).for_each(|(cached, &value)| *cached = W::narrow(value));
        }
    }

    fn finish_key<W: Element>(&self, key: &mut [f32], cache: &[W], token: Token) {
        let mut input = key.to_vec();
        match self.style {
            Style::Weighted { key_bias } => {
                let mean = sum_of(&input, |value| value) / input.len() as f32;
                input.iter_mut().for_each(|value| *value -= mean);
                key.copy_from_slice(key_bias);
                self.key_norm.apply(key, &input, |out, value| *out += value);
            }
            Style::Pooled { frequencies, .. } => {
                let run = self.heads.budget.run;
                for position in token.position + 1 - run..token.position {
                    let earlier = &cache[self.lines.at(token.segment, position)];
                    input.iter_mut().zip(earlier).for_each(|(sum, value)| *sum += value.widen());
                }
                input.iter_mut().for_each(|sum| *sum /= run as f32);
                self.key_norm.apply(key, &input, |out, value| *out = value);
                self.rotary.rotate_by(key, |pair| (frequencies[pair] * (1.0 - run as f32)).sin_cos());
            }
        }
        self.rotary.rotate(key, token.row);
    }

    fn select<W: Element>(&self, cpu: &Cpu, out: &mut [u32], cache: &[W]) {
        let isa = cpu.isa;
        let multiplier = Multiplier::new(isa);
        let budget = self.heads.budget;
        let own =
            |token: Token| token.row * budget.width()..token.row * budget.width() + budget.positions(token.position);
        let (choosing, others): (Vec<_>, Vec<_>) = self.tokens().partition(|token| token.position >= budget.width());
        for token in others {
            out[own(token)].iter_mut().zip(0..).for_each(|(out, position)| *out = position);
        }
        let out = Disjoint::new(out);
        let mut scratch = cpu.scratch.borrow_mut();
        for tokens in choosing.chunks(ROWS_PER_THREAD * cpu.pool.threads()) {
            let stride = tokens.iter().map(|&token| self.keys_of(token)).max().unwrap_or(0);
            let scores = Disjoint::new(scratch.take(tokens.len() * stride));
            let of_token = |(index, &token)| pieces(self.keys_of(token), TASK_KEYS).map(move |keys| (index, keys));
            let tasks: Vec<(usize, Range<usize>)> = tokens.iter().enumerate().flat_map(of_token).collect();
            cpu.pool.run(tasks.len(), |task| {
                let (index, ref keys) = tasks[task];
                // SAFETY: each key of each token belongs to one task.
                let scores = unsafe { scores.slice(index * stride + keys.start..index * stride + keys.end) };
                THREAD_SCRATCH.with_borrow_mut(|scratch| {
                    isa.vectorize(
                        #[inline(always)]
                        || self.score(multiplier, scores, cache, tokens[index], keys.start, scratch),
                    );
                });
            });
            cpu.pool.run(tokens.len(), |index| {
                let token = tokens[index];
                let start = index * stride;
                // SAFETY: each token belongs to one task.
                let (out, scores) =
                    unsafe { (out.slice(own(token)), scores.slice(start..start + self.keys_of(token))) };
                highest(out, scores, budget);
            });
        }
    }

    /// Of the keys from number `first` on.
    #[inline(always)]
    fn score<W: Element>(
        &self,
        multiplier: Multiplier<f32>,
        scores: &mut [f32],
        cache: &[W],
        token: Token,
        first: usize,
        scratch: &mut Scratch,
    ) {
        let heads = self.heads;
        let depth = heads.size.div_ceil(LANES);
        let panels = heads.query.next_multiple_of(STRIP_WIDTH) / LANES;
        let memory = scratch.take(LANES * (panels * (depth * LANES + 1) + (1 + MAX_ROWS) * depth));
        memory.fill(0.0);
        let (queries, rest) = memory.split_at_mut(panels * depth * TILE);
        let (weights, rest) = rest.split_at_mut(panels * LANES);
        let (line, keys) = rest.split_at_mut(depth * LANES);
        for (head, query) in self.queries.row(token.row).chunks_exact(heads.size).enumerate() {
            match self.style {
                Style::Weighted { .. } => line[..heads.size].copy_from_slice(query),
                Style::Pooled { query_norm, .. } => query_norm.apply(line, query, |out, value| *out = value),
            }
            self.rotary.rotate(line, token.row);
            put_in_lane(queries, depth, head, line, 1.0);
            weights[head] = self.keys.row(token.row).get(heads.size + head).copied().unwrap_or(1.0);
        }

        let last = first + scores.len() - 1;
        let place = |key: usize| self.lines.at(token.segment, (key.min(last) + 1) * heads.budget.run - 1);
        let depths: Vec<usize> = (0..depth).map(|depth| depth * TILE).collect();
        let mut sums = [[0.0; LANES]; STRIP * MAX_ROWS];
        for group in multiplier.row_groups(scores.len()) {
            for (row, key) in (first + group.start..first + group.end).enumerate() {
                Prefetch::of(cache, place(key + MAX_ROWS)).all();
                widen(line, &cache[place(key)]);
                multiplier.put_row(keys, row, group.len(), line);
            }
            let mut totals = [[0.0; LANES]; MAX_ROWS];
            for (index, weights) in weights.as_chunks::<LANES>().0.chunks_exact(STRIP).enumerate() {
                let queries = Adjacent { values: queries, panel_len: depth * TILE, depths: &depths };
                queries.multiply(&multiplier, &mut sums, keys, group.len(), index);
                for (weights, sums) in weights.iter().zip(sums.chunks_exact(group.len())) {
                    for (totals, sums) in totals.iter_mut().zip(sums) {
                        *totals = vector(|lane| totals[lane] + weights[lane] * larger(0.0, sums[lane]));
                    }
                }
            }
            for (score, totals) in scores[group].iter_mut().zip(totals) {
                *score = across(totals, |a, b| a + b);
            }
        }
    }
}

/// Fills `out` with the positions of the keys that score highest, in rising order, and then with those after the last
/// key. Of equal scores, the earlier are taken.
fn highest(out: &mut [u32], scores: &[f32], Budget { top_k, run }: Budget) {
    THREAD_SCRATCH.with_borrow_mut(|scratch| {
        let ranked = scratch.take(scores.len());
        ranked.copy_from_slice(scores);
        let (before, &mut lowest, _) = ranked.select_nth_unstable_by(top_k - 1, |a, b| b.total_cmp(a));
        let mut equals = 1 + before.iter().filter(|score| score.total_cmp(&lowest).is_eq()).count();
        let is_taken = |&key: &usize| match scores[key].total_cmp(&lowest) {
            std::cmp::Ordering::Equal if equals > 0 => {
                equals -= 1;
                true
            }
            order => order.is_gt(),
        };
        let keys = (0..scores.len()).filter(is_taken).chain([scores.len()]);
        let positions = keys.flat_map(|key| key * run..(key + 1) * run);
        out.iter_mut().zip(positions).for_each(|(out, position)| *out = position as u32);
    });
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_earlier_of_equal_scores_are_selected_and_positions_rise() {
        let scores = [1.0, -3.0, 1.0, 5.0, 1.0, 0.0, 2.0];
        let mut out = [0; 4];
        highest(&mut out, &scores, Budget { top_k: 4, run: 1 });
        assert_eq!(out, [0, 2, 3, 6]);
        highest(&mut out, &scores, Budget { top_k: 1, run: 3 });
        assert_eq!(out, [9, 10, 11, 21]);
    }
}
