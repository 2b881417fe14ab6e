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
        for segment in batch.segments() {
            for (row, position) in segment.rows_and_positions() {
                let (page, slot) = paging.locate(position);
                let start = paging.page_start(batch.table(segment, group), head, page);
                // SAFETY: a page belongs to one head, and so to one task.
                let page = unsafe { cache.slice(start..start + paging.page_len()) };
                let (keys, values) = page.split_at_mut(paging.values_offset());
                isa.vectorize(
                    #[inline(always)]
                    || {
                        if slot == 0 {
                            // Empty slots get weight 0, which would not cancel a NaN left by an earlier owner.
                            values.fill(W::zeroed());
                            // The same goes for a key's padding, where a layer of another shape may have written.
                            keys[key.len() / LANES * TILE..].fill(W::zeroed());
                        }
                        input.rotated_key(&mut key, row, head);
                        scatter(keys, &key, scales.key, |dimension| W::place(dimension, slot % LANES));
                        let (value, factor) = input.value(row, head);
                        scatter(values, value, scales.value / factor, |dimension| W::place(slot % LANES, dimension));
                    },
                );
            }
        }
    });
}

/// Stores each 16 of `values`, over `scale`, in one of `tiles`.
#[inline(always)]
fn scatter<W: Element>(tiles: &mut [W], values: &[f32], scale: f32, place: impl Fn(usize) -> usize) {
    let (whole, rest) = values.as_chunks::<LANES>();
    let tiles = tiles.as_chunks_mut::<TILE>().0;
    for (tile, values) in tiles.iter_mut().zip(whole) {
        let mut narrowed = [W::zeroed(); LANES];
        narrowed.iter_mut().zip(values).for_each(|(narrowed, value)| *narrowed = W::narrow(value / scale));
        // Otherwise the compiler narrows each value on its own, just before it stores it.
        for (dimension, &value) in std::hint::black_box(&narrowed).iter().enumerate() {
            tile[place(dimension)] = value;
        }
    }
    for (dimension, &value) in rest.iter().enumerate() {
        tiles[whole.len()][place(dimension)] = W::narrow(value / scale);
    }
}
