//! Rotates a batch's keys and stores them, with its values, in the paged cache.

use std::ops::Range;

use bytemuck::cast_slice_mut;

use super::Cpu;
use super::memory::THREAD_SCRATCH;
use super::paging::Paging;
use super::pool::Disjoint;
use super::rotary::{Projections, ROWS_AHEAD};
use super::tile::{Element, LANES, TILE};
use crate::{Batch, CacheScales};

/// Fewer are written sooner than other threads could start.
const ROWS_FOR_A_JOB: usize = 2;

/// Rows that go into neighbouring slots of one page.
struct Fill {
    rows: Range<usize>,
    first_slot: usize,
    /// For the first head.
    page_start: usize,
}

struct Job<'a, W> {
    cache: Disjoint<'a, W>,
    paging: Paging,
    input: Projections<'a>,
    fills: Vec<Fill>,
    scales: CacheScales,
}

pub fn run<W: Element>(
    cpu: &Cpu,
    cache: &mut [W],
    paging: Paging,
    input: Projections,
    batch: &Batch,
    group: usize,
    scales: CacheScales,
) {
    let isa = cpu.isa;
    let job = Job { cache: Disjoint::new(cache), paging, input, fills: fills(paging, batch, group), scales };
    let write = |task: usize| {
        THREAD_SCRATCH.with_borrow_mut(|scratch| {
            let room = scratch.take_parts([paging.heads.size, paging.padded_head()]);
            isa.vectorize(
                #[inline(always)]
                || job.write(task, room),
            );
        });
    };
    if batch.rows() < ROWS_FOR_A_JOB {
        (0..2 * paging.heads.kv).for_each(write);
    } else {
        cpu.pool.run(2 * paging.heads.kv, write);
    }
}

fn fills(paging: Paging, batch: &Batch, group: usize) -> Vec<Fill> {
    let mut fills = Vec::with_capacity(batch.segments().len());
    for segment in batch.segments() {
        let mut left = segment.rows.clone();
        while !left.is_empty() {
            let position = segment.position + left.start - segment.rows.start;
            let (page, first_slot) = paging.locate(position);
            let rows = left.start..left.end.min(left.start + paging.positions(page).end - position);
            left.start = rows.end;
            fills.push(Fill { rows, first_slot, page_start: paging.page_start(batch.table(segment, group), 0, page) });
        }
    }
    fills
}

impl<W: Element> Job<'_, W> {
    /// A task has one head's keys or its values, since two segments may fill one shared page in turn.
    #[inline(always)]
    fn write(&self, task: usize, [key, narrowed]: [&mut [f32]; 2]) {
        let Self { cache, paging, input, fills, scales } = self;
        let (head, has_values) = (task / 2, task % 2 == 1);
        let narrowed: &mut [W] = &mut cast_slice_mut(narrowed)[..paging.heads.size.next_multiple_of(LANES)];
        // These overwrite what a layer of another shape may have left in a page's padding.
        narrowed[paging.heads.size..].fill(W::zeroed());
        for (index, fill) in fills.iter().enumerate() {
            let next = fills.get(index + 1).map_or(self.tiles(task + 1, &fills[0]), |next| self.tiles(task, next));
            cache.prefetch(next).all();
            // SAFETY: these tiles belong to one task.
            let tiles = unsafe { cache.slice(self.tiles(task, fill)) };
            if has_values && fill.first_slot == 0 {
                // Empty slots get weight 0, which would not cancel a NaN left by an earlier owner.
                tiles.fill(W::zeroed());
            }
            for (row, slot) in fill.rows.clone().zip(fill.first_slot..) {
                input.prefetch_key_or_value(row + ROWS_AHEAD, head, has_values);
                if has_values {
                    let (value, factor) = input.value(row, head);
                    narrow(narrowed, value, scales.value / factor);
                    scatter(tiles, narrowed, |dimension| W::place(slot % LANES, dimension));
                } else {
                    input.rotated_key(key, row, head);
                    narrow(narrowed, key, scales.key);
                    scatter(tiles, narrowed, |dimension| W::place(dimension, slot % LANES));
                }
            }
        }
    }

    #[inline(always)]
    fn tiles(&self, task: usize, fill: &Fill) -> Range<usize> {
        let start = fill.page_start + task / 2 * self.paging.head_len() + task % 2 * self.paging.values_offset();
        start..start + self.paging.values_offset()
    }
}

#[inline(always)]
fn narrow<W: Element>(out: &mut [W], values: &[f32], scale: f32) {
    out.iter_mut().zip(values).for_each(|(out, value)| *out = W::narrow(value / scale));
}

/// Stores each 16 of `values` in one of `tiles`.
#[inline(always)]
fn scatter<W: Element>(tiles: &mut [W], values: &[W], place: impl Fn(usize) -> usize) {
    for (tile, &values) in tiles.as_chunks_mut::<TILE>().0.iter_mut().zip(values.as_chunks::<LANES>().0) {
        for dimension in 0..LANES {
            tile[place(dimension)] = values[dimension];
        }
    }
}
