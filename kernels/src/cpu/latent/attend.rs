//! Attention of absorbed queries to the lines of the cache.
//!
//! A query's *keys* are the positions up to its own, or those of them that were selected. A group is up to 128 queries
//! that share each read of a line. Keys are cut into parts, and those into stages, at fixed counts. Parts are merged in
//! order, and a stage that a query does not see changes nothing, so every batch gives the same bits.
//!
//! A line is both key and value, so it cannot lie in the cache as a tile of each. For the scores, the queries are
//! therefore the tiles and the lines are the rows. Neither multiplication then has to transpose a line.

use std::ops::Range;

use super::inputs::{Adjacent, Lines, put_in_lane, widen};
use crate::LatentHeads;
use crate::batch::Segment;
use crate::cpu::Cpu;
use crate::cpu::math::{exp2, larger, vector};
use crate::cpu::memory::{Scratch, THREAD_SCRATCH};
use crate::cpu::pool::Disjoint;
use crate::cpu::prefetch::Prefetch;
use crate::cpu::product::{MAX_ROWS, Multiplier, STRIP, STRIP_WIDTH};
use crate::cpu::tile::{Element, F32x16, LANES, TILE};
use crate::kernels::pieces;

const GROUP_QUERIES: usize = 128;
const PART_KEYS: usize = 512;
const STAGE_KEYS: usize = 64;
/// Tasks run in waves of this many for each thread, which bounds the memory for their results.
const WAVE: usize = 16;
const PREFETCHED_LINES: usize = 8;
/// A query's partial result starts with its top score and its total weight. Its weighted latents follow.
const TOP: usize = 0;
const TOTAL: usize = 1;
const HEADER: usize = LANES;

pub struct Job<'a, W> {
    pub heads: LatentHeads,
    /// `[row][head][line]`
    pub queries: &'a [f32],
    pub cache: &'a [W],
    pub lines: Lines<'a>,
    /// `[row][top_k]`
    pub selection: &'a [u32],
    /// From a query times what [`Element::widen`] gives to a score in units of log 2.
    pub scale: f32,
}

/// One part of one group's keys.
struct Task<'a> {
    segment: &'a Segment,
    /// Counted over the whole batch, row by row.
    queries: Range<usize>,
    /// The position of each key, unless that is its number.
    selected: Option<&'a [u32]>,
    keys: Range<usize>,
}

/// Each query's partial result over all its keys.
pub struct Attended<'a> {
    partials: &'a [f32],
    partial_len: usize,
}

impl Attended<'_> {
    /// Rows that only pad the batch get zeros.
    pub fn normalise(&self, out: &mut [f32], query: usize, unit: f32) {
        let Some(partial) = self.partials.get(query * self.partial_len..(query + 1) * self.partial_len) else {
            return out.fill(0.0);
        };
        let share = unit / partial[TOTAL];
        out.iter_mut().zip(&partial[HEADER..]).for_each(|(out, sum)| *out = sum * share);
    }
}

impl<W: Element> Job<'_, W> {
    pub fn run<'a>(&self, cpu: &Cpu, scratch: &'a mut Scratch) -> Attended<'a> {
        let isa = cpu.isa;
        let multiplier = Multiplier::new(isa);
        let tasks = self.tasks();
        let partial_len = HEADER + self.heads.rank.next_multiple_of(STRIP_WIDTH);
        let all_len = tasks.last().map_or(0, |task| task.queries.end) * partial_len;
        let task_len = tasks.iter().map(|task| task.queries.len()).max().unwrap_or(0) * partial_len;
        let wave_len = WAVE * cpu.pool.threads();
        let memory = scratch.take(all_len + wave_len.min(tasks.len()) * task_len);
        let shared = Disjoint::new(memory);
        let own = |task: &Task| task.queries.start * partial_len..task.queries.end * partial_len;
        for wave in tasks.chunks(wave_len) {
            // A group's first part goes straight to its place. The later ones wait behind all those places.
            let place = |index: usize| {
                let start = all_len + index * task_len;
                if wave[index].keys.start == 0 { own(&wave[index]) } else { start..start + own(&wave[index]).len() }
            };
            cpu.pool.run(wave.len(), |index| {
                // SAFETY: the places of a wave's tasks do not overlap.
                let partials = unsafe { shared.slice(place(index)) };
                THREAD_SCRATCH.with_borrow_mut(|scratch| {
                    isa.vectorize(
                        #[inline(always)]
                        || self.attend(&wave[index], multiplier, partials, scratch),
                    );
                });
            });
            let later: Vec<usize> = (0..wave.len()).filter(|&index| wave[index].keys.start > 0).collect();
            let groups: Vec<&[usize]> = later.chunk_by(|&a, &b| wave[a].queries == wave[b].queries).collect();
            cpu.pool.run(groups.len(), |group| {
                for &index in groups[group] {
                    // SAFETY: both belong to this group, and a later part lies apart from the first.
                    let (into, part) = unsafe { (shared.slice(own(&wave[index])), shared.slice(place(index))) };
                    for (into, part) in into.chunks_exact_mut(partial_len).zip(part.chunks_exact(partial_len)) {
                        merge(into, part);
                    }
                }
            });
        }
        Attended { partials: &memory[..all_len], partial_len }
    }

    fn tasks(&self) -> Vec<Task<'_>> {
        let heads = self.heads.query;
        let top_k = self.heads.top_k.unwrap_or(usize::MAX);
        let mut tasks = Vec::new();
        for segment in self.lines.batch.segments() {
            let mut add = |rows: Range<usize>, selected| {
                for group in pieces(rows.len() * heads, GROUP_QUERIES) {
                    let queries = rows.start * heads + group.start..rows.start * heads + group.end;
                    let parts = pieces(self.keys_of(segment, queries.end - 1), PART_KEYS);
                    tasks.extend(parts.map(|keys| Task { segment, queries: queries.clone(), selected, keys }));
                }
            };
            let first_sparse = segment.rows.start + top_k.saturating_sub(segment.position).min(segment.rows.len());
            add(segment.rows.start..first_sparse, None);
            for row in first_sparse..segment.rows.end {
                add(row..row + 1, Some(&self.selection[row * top_k..][..top_k]));
            }
        }
        tasks
    }

    fn keys_of(&self, segment: &Segment, query: usize) -> usize {
        let position = segment.position + query / self.heads.query - segment.rows.start;
        self.heads.top_k.map_or(position + 1, |top_k| top_k.min(position + 1))
    }

    #[inline(always)]
    fn line(&self, task: &Task, key: usize) -> Range<usize> {
        self.lines.at(task.segment, task.selected.map_or(key, |selected| selected[key] as usize))
    }

    #[inline(always)]
    fn attend(&self, task: &Task, multiplier: Multiplier<f32>, partials: &mut [f32], scratch: &mut Scratch) {
        let count = task.queries.len();
        let mut work = Work::new(self.heads, multiplier, count, scratch);
        let queries = self.queries.chunks_exact(self.lines.len).skip(task.queries.start).take(count);
        for (index, query) in queries.enumerate() {
            put_in_lane(work.queries, work.line.len(), index, query, self.scale);
            work.seen[index] = self.keys_of(task.segment, task.queries.start + index) as u32;
        }
        partials.fill(0.0);
        for start in task.keys.clone().step_by(STAGE_KEYS) {
            let len = STAGE_KEYS.min(task.keys.end - start);
            for group in multiplier.row_groups(len) {
                for index in group.clone() {
                    let ahead = (start + index + PREFETCHED_LINES).min(task.keys.end - 1);
                    Prefetch::of(self.cache, self.line(task, ahead)).all();
                    work.put_line(index, &group, &self.cache[self.line(task, start + index)]);
                }
            }
            work.score(len);
            work.weigh(start, len);
            work.sum_values(len, partials);
        }
        let partial_len = partials.len() / count;
        for (index, partial) in partials.chunks_exact_mut(partial_len).enumerate() {
            partial[TOP] = work.tops[index];
            partial[TOTAL] = work.totals[index];
        }
    }
}

fn merge(into: &mut [f32], part: &[f32]) {
    if part[TOTAL] == 0.0 {
        // This query sees none of the part.
        return;
    }
    let top = larger(into[TOP], part[TOP]);
    let own_share = exp2(into[TOP] - top);
    let other_share = exp2(part[TOP] - top);
    into[TOP] = top;
    for (own, other) in into[TOTAL..].iter_mut().zip(&part[TOTAL..]) {
        *own = *own * own_share + other * other_share;
    }
}

/// One task's working memory.
struct Work<'a> {
    multiplier: Multiplier<f32>,
    count: usize,
    /// A line, in pieces of 16 that end with zeros.
    line: &'a mut [F32x16],
    /// `[16 queries][16 dimensions]` tiles.
    queries: &'a mut [f32],
    /// A stage's lines, as the multiplier's input for each group of rows.
    keys: &'a mut [F32x16],
    /// `[16 dimensions][key]`, which is tiles from keys to dimensions.
    values: &'a mut [F32x16],
    /// `[16 queries][key]`. The weights replace them.
    scores: &'a mut [F32x16],
    tile_starts: Vec<usize>,
    /// For each query: how many keys it has, its softmax so far, and what the last stage shrinks its sums by.
    seen: [u32; GROUP_QUERIES],
    tops: [f32; GROUP_QUERIES],
    totals: [f32; GROUP_QUERIES],
    shrinks: [f32; GROUP_QUERIES],
}

impl<'a> Work<'a> {
    #[inline(always)]
    fn new(heads: LatentHeads, multiplier: Multiplier<f32>, count: usize, scratch: &'a mut Scratch) -> Self {
        let depth = heads.line().div_ceil(LANES);
        let panels = count.next_multiple_of(STRIP_WIDTH) / LANES;
        let value_panels = heads.rank.next_multiple_of(STRIP_WIDTH) / LANES;
        let zeroed = depth + panels * depth * LANES + value_panels * STAGE_KEYS;
        let memory = scratch.take(LANES * (zeroed + (depth + panels) * STAGE_KEYS)).as_chunks_mut::<LANES>().0;
        memory[..zeroed].fill([0.0; LANES]);
        let (line, rest) = memory.split_at_mut(depth);
        let (queries, rest) = rest.split_at_mut(panels * depth * LANES);
        let (values, rest) = rest.split_at_mut(value_panels * STAGE_KEYS);
        let (keys, scores) = rest.split_at_mut(depth * STAGE_KEYS);
        Self {
            multiplier,
            count,
            line,
            queries: queries.as_flattened_mut(),
            keys,
            values,
            scores,
            tile_starts: (0..depth.max(STAGE_KEYS / LANES)).map(|depth| depth * TILE).collect(),
            seen: [0; _],
            // Finite, so that a query that sees none of the part gets weights of 0, not NaN.
            tops: [f32::MIN; _],
            totals: [0.0; _],
            shrinks: [1.0; _],
        }
    }

    /// Widens the line of the stage's key number `index`, which is in that group of rows.
    #[inline(always)]
    fn put_line<W: Element>(&mut self, index: usize, group: &Range<usize>, cached: &[W]) {
        widen(self.line.as_flattened_mut(), cached);
        let keys = &mut self.keys[group.start * self.line.len()..group.end * self.line.len()];
        for (keys, piece) in keys.chunks_exact_mut(group.len()).zip(&*self.line) {
            keys[index - group.start] = *piece;
        }
        for (values, piece) in self.values.chunks_exact_mut(STAGE_KEYS).zip(&*self.line) {
            values[index] = *piece;
        }
    }

    #[inline(always)]
    fn score(&mut self, len: usize) {
        let depth = self.line.len();
        let mut sums = [[0.0; LANES]; STRIP * MAX_ROWS];
        for (index, scores) in self.scores.chunks_exact_mut(STRIP * STAGE_KEYS).enumerate() {
            let queries =
                Adjacent { values: self.queries, panel_len: depth * TILE, depths: &self.tile_starts[..depth] };
            for group in self.multiplier.row_groups(len) {
                let keys = self.keys[group.start * depth..].as_flattened();
                queries.multiply(&self.multiplier, &mut sums, keys, group.len(), index);
                for (scores, sums) in scores.chunks_exact_mut(STAGE_KEYS).zip(sums.chunks_exact(group.len())) {
                    scores[group.clone()].copy_from_slice(sums);
                }
            }
        }
    }

    /// Turns the scores of `len` keys from number `start` on into weights. Each lane is one query.
    #[inline(always)]
    fn weigh(&mut self, start: usize, len: usize) {
        for (panel, scores) in self.scores.chunks_exact_mut(STAGE_KEYS).take(self.count.div_ceil(LANES)).enumerate() {
            let seen = self.seen.as_chunks::<LANES>().0[panel];
            let before = self.tops.as_chunks::<LANES>().0[panel];
            let mut tops = before;
            for (scores, key) in scores[..len].iter_mut().zip(start as u32..) {
                *scores = vector(|lane| if key < seen[lane] { scores[lane] } else { f32::NEG_INFINITY });
                tops = vector(|lane| larger(tops[lane], scores[lane]));
            }
            let mut shrinks = [0.0; LANES];
            let mut totals = self.totals.as_chunks::<LANES>().0[panel];
            for lane in 0..LANES {
                shrinks[lane] = exp2(before[lane] - tops[lane]);
                totals[lane] *= shrinks[lane];
            }
            for scores in &mut scores[..len] {
                for lane in 0..LANES {
                    scores[lane] = exp2(scores[lane] - tops[lane]);
                    totals[lane] += scores[lane];
                }
            }
            scores[len..].fill([0.0; LANES]);
            self.tops.as_chunks_mut().0[panel] = tops;
            self.totals.as_chunks_mut().0[panel] = totals;
            self.shrinks.as_chunks_mut().0[panel] = shrinks;
        }
    }

    #[inline(always)]
    fn sum_values(&mut self, len: usize, partials: &mut [f32]) {
        let depth = len.div_ceil(LANES);
        let partial_len = partials.len() / self.count;
        let depths = &self.tile_starts[..depth];
        let values = Adjacent { values: self.values.as_flattened(), panel_len: STAGE_KEYS * LANES, depths };
        let mut weights = [[0.0; LANES]; STAGE_KEYS / LANES * MAX_ROWS];
        let mut sums = [[0.0; LANES]; STRIP * MAX_ROWS];
        for group in self.multiplier.row_groups(self.count) {
            let rows = group.len();
            for (row, query) in group.clone().enumerate() {
                let scores = self.scores[query / LANES * STAGE_KEYS..][..depth * LANES].as_chunks::<LANES>().0;
                for (piece, scores) in scores.iter().enumerate() {
                    weights[piece * rows + row] = std::array::from_fn(|key| scores[key][query % LANES]);
                }
            }
            for index in 0..self.values.len() / (STRIP * STAGE_KEYS) {
                values.multiply(&self.multiplier, &mut sums, weights.as_flattened(), rows, index);
                for (row, query) in group.clone().enumerate() {
                    let shrink = self.shrinks[query];
                    let own = &mut partials[query * partial_len + HEADER + index * STRIP_WIDTH..][..STRIP_WIDTH];
                    for (panel, own) in own.as_chunks_mut::<LANES>().0.iter_mut().enumerate() {
                        let added = sums[panel * rows + row];
                        *own = vector(|lane| own[lane] * shrink + added[lane]);
                    }
                }
            }
        }
    }
}
