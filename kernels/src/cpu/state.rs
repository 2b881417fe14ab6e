//! Copies lines of recurrent states out of the pool and back.

use std::marker::PhantomData;
use std::ops::Range;

use candle_core::Result;
use paceline_core::State;

use super::memory::write;
use super::prefetch::Prefetch;
use super::tile::{F32x16, LANES};
use crate::LayerState;

/// A layer's part of every state, which a job's tasks use different lines of.
pub struct StateLines<'a> {
    pool: *mut F32x16,
    pool_len: usize,
    per_block: usize,
    first: usize,
    _borrow: PhantomData<&'a mut [F32x16]>,
}

// SAFETY: the callers of `load` and `store` keep apart what they write.
unsafe impl Sync for StateLines<'_> {}

impl StateLines<'_> {
    pub fn with<R>(state: LayerState, body: impl FnOnce(&StateLines) -> R) -> Result<R> {
        let per_block = state.lines_per_block()?;
        let memory = &state.cache.memory;
        write(memory, memory.dims(), |bytes: &mut [u8]| {
            let pool: &mut [F32x16] = bytemuck::cast_slice_mut(bytes);
            let pool_len = pool.len();
            let pool = pool.as_mut_ptr();
            body(&StateLines { pool, pool_len, per_block, first: state.first_line, _borrow: PhantomData })
        })
    }

    /// Fills `lines` from line `first` on, or with zeros if there is no state yet.
    ///
    /// # Safety
    /// No other task may be writing those lines.
    pub unsafe fn load(&self, lines: &mut [F32x16], state: Option<&State>, first: usize) {
        let Some(state) = state else { return lines.fill([0.0; LANES]) };
        for (part, start) in self.parts(state, first, lines.len()) {
            // SAFETY: `parts` has checked the bounds, and the caller rules out a writer.
            lines[part.clone()]
                .copy_from_slice(unsafe { std::slice::from_raw_parts(self.pool.add(start), part.len()) });
        }
    }

    /// # Safety
    /// No other task may be reading or writing the lines from `first` on.
    pub unsafe fn store(&self, lines: &[F32x16], state: &State, first: usize) {
        for (part, start) in self.parts(state, first, lines.len()) {
            // SAFETY: `parts` has checked the bounds, and the caller rules out any other use.
            unsafe { std::slice::from_raw_parts_mut(self.pool.add(start), part.len()) }.copy_from_slice(&lines[part]);
        }
    }

    /// The lines where they lie, unless a block ends among them.
    ///
    /// # Safety
    /// As for [`StateLines::store`], for as long as they are in use.
    #[allow(clippy::mut_from_ref)]
    pub unsafe fn in_place(&self, state: &State, first: usize, count: usize) -> Option<&mut [F32x16]> {
        let (_, start) = self.parts(state, first, count).next().filter(|(part, _)| part.len() == count)?;
        // SAFETY: `parts` has checked the bounds, and the caller rules out any other use.
        Some(unsafe { std::slice::from_raw_parts_mut(self.pool.add(start), count) })
    }

    /// Those of `count` lines that are in the same block as the `first`.
    pub fn prefetch(&self, state: &State, first: usize, count: usize) -> Prefetch {
        let Some((part, start)) = self.parts(state, first, count).next() else { return Prefetch::default() };
        Prefetch::of(std::ptr::slice_from_raw_parts(self.pool, self.pool_len), start..start + part.len())
    }

    /// Cuts `count` lines where blocks end. Each part comes with where it starts in the pool.
    fn parts(&self, state: &State, first: usize, count: usize) -> impl Iterator<Item = (Range<usize>, usize)> {
        let mut done = 0;
        std::iter::from_fn(move || {
            (done < count).then(|| {
                let line = self.first + first + done;
                let in_block = line % self.per_block;
                let part = done..count.min(done + self.per_block - in_block);
                let start = state[line / self.per_block].index() * self.per_block + in_block;
                assert!(start + part.len() <= self.pool_len, "a state's block is outside the pool");
                done = part.end;
                (part, start)
            })
        })
    }
}
