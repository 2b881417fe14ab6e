//! What a task does: it takes its groups through its spans, and writes their results or leaves them to be joined.

use std::f32::consts::LOG2_E;
use std::ops::Range;

use bytemuck::cast_slice_mut;
use half::bf16;

use super::Job;
use super::partial::Partial;
use super::reads::{Lead, PageStarts};
use super::softmax::Weigher;
use super::span::{Pages, SpanWork};
use super::tasks::{Group, SPAN_PAGES, Task};
use crate::cpu::Isa;
use crate::cpu::math::exp2;
use crate::cpu::memory::Scratch;
use crate::cpu::paging::Paging;
use crate::cpu::pool::Disjoint;
use crate::cpu::prefetch::{Prefetch, Prefetcher};
use crate::cpu::product::{MAX_ROWS, Multiplier};
use crate::cpu::rotary::ROWS_AHEAD;
use crate::cpu::shares::Turn;
use crate::cpu::tile::{Element, F32x16, Kind, LANES, TILE};

/// From this many groups in a task on, they share a copy in bf16 of each span of an FP8 cache.
const GROUPS_FOR_WIDENING: usize = 3;

/// What a job's tasks share.
pub struct Run<'a, W: 'static> {
    job: &'a Job<'a, W>,
    multiplier: Multiplier<W>,
    widened: Multiplier<bf16>,
    weigher: Weigher,
    tasks: &'a [Task<'a>],
    /// Where each tile of a page starts.
    tiles: Vec<usize>,
    out: Disjoint<'a, f32>,
    /// A place for each task, if any of them is not whole.
    partials: Disjoint<'a, F32x16>,
    partial_len: usize,
    place_len: usize,
}

impl<'a, W: Element> Run<'a, W> {
    pub fn new(
        job: &'a Job<'a, W>,
        (isa, multiplier): (Isa, Multiplier<W>),
        tasks: &'a [Task<'a>],
        out: &'a mut [f32],
        scratch: &'a mut Scratch,
    ) -> Self {
        let most_rows = tasks.iter().flat_map(|task| task.groups).map(|group| group.queries.len()).max();
        let partial_len = Partial::len(job.paging, most_rows.unwrap_or(0));
        let most_groups = tasks.iter().filter(|task| !task.is_whole()).map(|task| task.groups.len()).max();
        let place_len = partial_len * most_groups.unwrap_or(0);
        let [partials] = scratch.take_lines([tasks.len() * place_len]);
        Self {
            job,
            multiplier,
            widened: multiplier.widened(),
            weigher: Weigher::new(isa, multiplier.has_bf16_input()),
            tasks,
            tiles: (0..job.paging.page_len()).step_by(TILE).collect(),
            out: Disjoint::new(out),
            partials: Disjoint::new(partials),
            partial_len,
            place_len,
        }
    }

    #[inline(always)]
    pub fn attend(&self, turn: Turn, scratch: &mut Scratch) {
        let Job { cache, paging, .. } = *self.job;
        let task = &self.tasks[turn.task];
        let groups_of_a_head = task.groups.len() / task.kv_heads();
        let widens = W::KIND == Kind::Fp8 && groups_of_a_head >= GROUPS_FOR_WIDENING;
        let head_len = MAX_ROWS * paging.padded_head() / LANES;
        let lens = [
            task.groups.len() * head_len,
            task.groups.len() * self.partial_len,
            SpanWork::<W>::SPAN_LEN,
            SpanWork::<W>::SPAN_LEN,
            head_len,
            usize::from(widens) * SPAN_PAGES * paging.page_len() / (2 * LANES),
        ];
        let [queries, partials, scores, weights, sums, copy] = scratch.take_lines(lens);

        let lead = Lead::new(cache, paging, groups_of_a_head);
        let mut starts = self.page_starts(task, task.spans.start);
        if turn.is_first {
            lead.load(&starts);
        }
        for (index, group) in task.groups.iter().enumerate() {
            self.put_queries(queries[index * head_len..].as_flattened_mut(), group, sums.as_flattened_mut());
            Partial::of(&mut partials[index * self.partial_len..], paging, group.queries.len()).clear();
        }
        let Self { job, weigher, .. } = *self;
        let key_tiles = &self.tiles[..paging.heads.size.div_ceil(LANES)];
        let value_tiles = &self.tiles[self.tiles.len() / 2..];
        let mut work = SpanWork { job, weigher, key_tiles, value_tiles, scores, weights, sums };
        for span in task.spans.clone() {
            let upcoming = match turn.next.map(|next| &self.tasks[next]) {
                _ if span + 1 < task.spans.end => self.page_starts(task, span + 1),
                Some(next) => self.page_starts(next, next.spans.start),
                None => PageStarts::default(),
            };
            for head in 0..task.kv_heads() {
                let next = if head + 1 < task.kv_heads() { starts.of_next_head(paging) } else { upcoming.clone() };
                let runs = lead.runs(&starts, &next);
                let turns = groups_of_a_head * work.turns(starts.pages.len(), task.groups[0].queries.len());
                let prefetcher = &mut Prefetcher::new(&runs, turns);
                let copy: &mut [bf16] = cast_slice_mut(copy);
                let in_copy: [usize; SPAN_PAGES] = std::array::from_fn(|page| page * paging.page_len());
                for (&start, &to) in starts.in_cache().iter().zip(&in_copy).filter(|_| widens) {
                    self.multiplier.widen(&mut copy[to..][..paging.page_len()], &cache[start..][..paging.page_len()]);
                }
                for index in head * groups_of_a_head..(head + 1) * groups_of_a_head {
                    let (group, queries) = (&task.groups[index], queries[index * head_len..].as_flattened());
                    let partial = Partial::of(&mut partials[index * self.partial_len..], paging, group.queries.len());
                    let (first, starts) = (starts.pages.start, starts.in_cache());
                    if widens {
                        let starts = &in_copy[..starts.len()];
                        let pages = Pages { multiplier: self.widened, memory: copy, first, starts };
                        work.attend(group, queries, &pages, partial, prefetcher);
                    } else {
                        let pages = Pages { multiplier: self.multiplier, memory: cache, first, starts };
                        work.attend(group, queries, &pages, partial, prefetcher);
                    }
                }
                starts = next;
            }
        }
        if task.is_whole() {
            for (group, partial) in task.groups.iter().zip(partials.chunks_exact_mut(self.partial_len)) {
                self.finish(group, &Partial::of(partial, paging, group.queries.len()));
            }
        } else {
            // SAFETY: each task has a place of its own.
            unsafe { self.places(turn.task..turn.task + 1)[..partials.len()].copy_from_slice(partials) };
        }
    }

    /// Merges the spans of the bundle whose tasks start at `first`.
    #[inline(always)]
    pub fn join(&self, first: usize) {
        let task = &self.tasks[first];
        // SAFETY: these tasks are this bundle's alone, and have ended.
        let places = unsafe { self.places(first..first + task.bundle_spans().len()) };
        // Other threads wrote most of them.
        Prefetch::of(places, 0..places.len()).all();
        let (wholes, later) = places.split_at_mut(self.place_len);
        for (index, group) in task.groups.iter().enumerate() {
            let (start, paging, rows) = (index * self.partial_len, self.job.paging, group.queries.len());
            let mut whole = Partial::of(&mut wholes[start..], paging, rows);
            for place in later.chunks_exact_mut(self.place_len) {
                whole.merge_partial(&Partial::of(&mut place[start..], paging, rows));
            }
            self.finish(group, &whole);
        }
    }

    /// # Safety
    /// No other thread may use those tasks' partials meanwhile.
    #[allow(clippy::mut_from_ref)]
    #[inline(always)]
    unsafe fn places(&self, tasks: Range<usize>) -> &mut [F32x16] {
        // SAFETY: the caller rules out any other use.
        unsafe { self.partials.slice(tasks.start * self.place_len..tasks.end * self.place_len) }
    }

    /// Makes the multiplier's input of a group's queries, rotated and scaled.
    #[inline(always)]
    fn put_queries(&self, out: &mut [f32], group: &Group, room: &mut [f32]) {
        let job = self.job;
        let rotated = &mut room[..job.paging.heads.size];
        for (query, (token, head)) in group.tokens_and_heads().enumerate() {
            let row = group.segment.rows.start + token;
            job.input.prefetch_query(row + ROWS_AHEAD, head);
            job.input.rotated_query(rotated, row, head, LOG2_E * job.scale * W::UNIT);
            self.multiplier.put_row(out, query, group.queries.len(), rotated);
        }
    }

    #[inline(always)]
    fn finish(&self, group: &Group, partial: &Partial) {
        let Job { input, paging: Paging { heads, .. }, value_scale, .. } = self.job;
        for (query, (token, head)) in group.tokens_and_heads().enumerate() {
            let row = group.segment.rows.start + token;
            let start = row * heads.query_width() + head * heads.size;
            // SAFETY: each head of each row is one query of one group.
            let out = unsafe { self.out.slice(start..start + heads.size) };
            partial.normalise(out, query, input.sinks.map(|sinks| LOG2_E * sinks[head]), W::UNIT * value_scale);
            for (out, gate) in out.iter_mut().zip(input.gate(row, head).unwrap_or_default()) {
                *out /= 1.0 + exp2(-LOG2_E * gate);
            }
        }
    }

    /// For the task's first KV head.
    #[inline(always)]
    fn page_starts(&self, task: &Task, span: usize) -> PageStarts {
        let group = &task.groups[0];
        let table = self.job.batch.table(group.segment, self.job.layer_group);
        let pages = task.pages(span);
        let mut starts = [0; SPAN_PAGES];
        for (start, page) in starts.iter_mut().zip(pages.clone()) {
            let page = group.selected.as_ref().map_or(page, |selected| selected[page].0);
            *start = self.job.paging.page_start(table, group.kv_head, page);
        }
        PageStarts { pages, starts }
    }
}
