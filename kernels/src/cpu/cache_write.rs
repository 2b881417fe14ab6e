//! Rotates a batch's keys and stores them, with its values, in the paged cache.

use super::Cpu;
use super::paging::Paging;
use super::pool::Disjoint;
use super::rotary::Projections;
use super::tile::{Element, LANES, TILE};
use crate::{Batch, CacheScales};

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
    // One task for each head, since two segments may fill one shared page in turn.
    cpu.pool.run(paging.heads.kv, |head| {
        let mut key = vec![0.0; paging.heads.size];
        // Its zeros overwrite what a layer of another shape may have left in a page's padding.
        let mut narrowed = vec![W::zeroed(); paging.heads.size.next_multiple_of(LANES)];
        let places = batch.segments().iter().flat_map(|segment| {
            let table = batch.table(segment, group);
            segment.rows_and_positions().map(move |(row, position)| {
                let (page, slot) = paging.locate(position);
                let start = paging.page_start(table, head, page);
                (row, start..start + paging.page_len(), slot % LANES)
            })
        });
        let mut places = places.peekable();
        while let Some((row, page, slot)) = places.next() {
            if let Some((_, next, _)) = places.peek().filter(|(_, next, _)| *next != page) {
                cache.prefetch(next.clone()).all();
            }
            // SAFETY: a page belongs to one head, and so to one task.
            let (keys, values) = unsafe { cache.slice(page) }.split_at_mut(paging.values_offset());
            isa.vectorize(
                #[inline(always)]
                || {
                    if slot == 0 {
                        // Empty slots get weight 0, which would not cancel a NaN left by an earlier owner.
                        values.fill(W::zeroed());
                    }
                    input.rotated_key(&mut key, row, head);
                    narrow(&mut narrowed, &key, scales.key);
                    scatter(keys, &narrowed, |dimension| W::place(dimension, slot));
                    let (value, factor) = input.value(row, head);
                    narrow(&mut narrowed, value, scales.value / factor);
                    scatter(values, &narrowed, |dimension| W::place(slot, dimension));
                },
            );
        }
    });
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
