//! Where a strip's sums go.

use std::ops::Range;

use crate::cpu::gate;
use crate::cpu::math::add;
use crate::cpu::pool::Disjoint;
use crate::cpu::product::{STRIP, STRIP_WIDTH};
use crate::cpu::tile::{F32x16, LANES};
use crate::layer::Gate;

/// The part of a matmul's output that one matrix fills.
pub struct Columns<'a> {
    pub out: &'a Disjoint<'a, f32>,
    pub row_len: usize,
    pub own: Range<usize>,
    /// For each of the matrix's outputs.
    pub bias: Option<&'a [f32]>,
}

impl Columns<'_> {
    /// Writes a strip's sums, `[panel][row]`.
    ///
    /// # Safety
    /// No other thread may store the same strip meanwhile.
    #[inline(always)]
    pub unsafe fn store(&self, strip: usize, rows: Range<usize>, sums: &[F32x16]) {
        for panel in 0..STRIP {
            for (&sums, row) in sums[panel * rows.len()..].iter().zip(rows.clone()) {
                // SAFETY: the caller's promise.
                unsafe { self.write(strip, panel, row, self.biased(sums, strip, panel)) };
            }
        }
    }

    /// Keeps the sums of a strip of gates, with their biases, in `gates`, which is `[row][panel]`.
    #[inline(always)]
    pub fn hold(&self, gates: &mut [[F32x16; STRIP]], strip: usize, rows: Range<usize>, sums: &[F32x16]) {
        for panel in 0..STRIP {
            for (&sums, gates) in sums[panel * rows.len()..].iter().zip(&mut gates[rows.clone()]) {
                gates[panel] = self.biased(sums, strip, panel);
            }
        }
    }

    /// Writes the activation of the held gates and the sums of their strip of the up projection.
    ///
    /// # Safety
    /// As for [`Columns::store`].
    #[inline(always)]
    pub unsafe fn store_gated(
        &self,
        (gates, factors): (&[[F32x16; STRIP]], Gate),
        up_strip: usize,
        rows: Range<usize>,
        sums: &[F32x16],
    ) {
        let strip = up_strip - self.own.len() / STRIP_WIDTH;
        for panel in 0..STRIP {
            for (&up, row) in sums[panel * rows.len()..].iter().zip(rows.clone()) {
                let (gates, mut activated) = (gates[row][panel], [0.0; LANES]);
                gate::apply(&mut activated, &gates, &self.biased(up, up_strip, panel), factors);
                // SAFETY: the caller's promise.
                unsafe { self.write(strip, panel, row, activated) };
            }
        }
    }

    #[inline(always)]
    fn biased(&self, mut sums: F32x16, strip: usize, panel: usize) -> F32x16 {
        if let Some(bias) = self.bias.and_then(|bias| bias.get(strip * STRIP_WIDTH + panel * LANES..)) {
            let bias = bias.first_chunk::<LANES>().copied().unwrap_or_else(|| padded(bias));
            add(&mut sums, &bias);
        }
        sums
    }

    #[inline(always)]
    unsafe fn write(&self, strip: usize, panel: usize, row: usize, values: F32x16) {
        let column = self.own.start + strip * STRIP_WIDTH + panel * LANES;
        let start = row * self.row_len + column;
        // Rows lie apart, so the hardware does not see that the next strip's line will be written.
        self.out.prefetch(start + STRIP_WIDTH..start + STRIP_WIDTH + 1).all();
        // SAFETY: these columns belong to this strip.
        unsafe {
            // A length that is known at compile time makes the copy one store.
            if column + LANES <= self.own.end {
                self.out.slice(start..start + LANES).copy_from_slice(&values);
            } else if let Some(width @ 1..) = self.own.end.checked_sub(column) {
                std::hint::cold_path();
                self.out.slice(start..start + width).copy_from_slice(&{ values }[..width]);
            }
        }
    }
}

#[cold]
fn padded(values: &[f32]) -> F32x16 {
    std::array::from_fn(|lane| values.get(lane).copied().unwrap_or(0.0))
}
