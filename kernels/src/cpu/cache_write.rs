//! Rotates a batch's keys and stores them, with its values, in the paged cache.

use super::Cpu;
use super::paging::Paging;
use super::pool::Disjoint;
use super::rotary::{Projections, ROWS_AHEAD};
use super::tile::{Element, LANES, TILE};
use crate::{Batch, CacheScales};

/// Fewer are written sooner than other threads could start.
const ROWS_FOR_A_JOB: usize = 2;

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
    let cache = Disjoint::new(cache);
    // A task has one head's keys or its values, since two segments may fill one shared page in turn.
    let write = |task: usize| {
        let (head, has_values) = (task / 2, task % 2 == 1);
        let mut key = vec![0.0; paging.heads.size];
        // Its zeros overwrite what a layer of another shape may have left in a page's padding.
        let mut narrowed = vec![W::zeroed(); paging.heads.size.next_multiple_of(LANES)];
        let places = batch.segments().iter().flat_map(|segment| {
            let table = batch.table(segment, group);
            segment.rows_and_positions().map(move |(row, position)| {
                let (page, slot) = paging.locate(position);
                let start = paging.page_start(table, head, page) + usize::from(has_values) * paging.values_offset();
                (row, start..start + paging.values_offset(), slot % LANES)
            })
        });
        let mut places = places.peekable();
        while let Some((row, tiles, slot)) = places.next() {
            if let Some((_, next, _)) = places.peek().filter(|(_, next, _)| *next != tiles) {
                cache.prefetch(next.clone()).all();
            }
            input.prefetch_key_or_value(row + ROWS_AHEAD, head, has_values);
            // SAFETY: these tiles belong to one task.
            let tiles = unsafe { cache.slice(tiles) };
            isa.vectorize(
                #[inline(always)]
                || {
                    if !has_values {
                        input.rotated_key(&mut key, row, head);
                        narrow(&mut narrowed, &key, scales.key);
                        return scatter(tiles, &narrowed, |dimension| W::place(dimension, slot));
                    }
                    if slot == 0 {
                        // Empty slots get weight 0, which would not cancel a NaN left by an earlier owner.
                        tiles.fill(W::zeroed());
                    }
                    let (value, factor) = input.value(row, head);
                    narrow(&mut narrowed, value, scales.value / factor);
                    scatter(tiles, &narrowed, |dimension| W::place(slot, dimension));
                },
            );
        }
    };
    if batch.rows() < ROWS_FOR_A_JOB {
        (0..2 * paging.heads.kv).for_each(write);
    } else {
        cpu.pool.run(2 * paging.heads.kv, write);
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
