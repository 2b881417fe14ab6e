//! Where a strip's sums go.

use std::ops::Range;

use crate::cpu::gate;
use crate::cpu::math::vector;
use crate::cpu::pool::Disjoint;
use crate::cpu::product::{STRIP, STRIP_WIDTH};
use crate::cpu::tile::{F32x16, LANES};
use crate::layer::Gate;

/// The part of a matmul's output that one matrix fills.
pub struct Columns<'a> {
    pub out: Disjoint<'a, f32>,
    pub row_len: usize,
    pub own: Range<usize>,
    /// For each of the matrix's outputs.
    pub bias: Option<&'a [f32]>,
}

/// A strip's outputs for one row.
pub type Outputs = [F32x16; STRIP];

impl Columns<'_> {
    /// Writes a strip's sums, `[panel][row]`.
    ///
    /// # Safety
    /// No other thread may store the same strip meanwhile.
    #[inline(always)]
    pub unsafe fn store(&self, strip: usize, rows: Range<usize>, sums: &[F32x16]) {
        let (place, bias) = (self.place(strip), self.bias(strip));
        for index in 0..rows.len() {
            // SAFETY: the caller's promise.
            unsafe { place.write(rows.start + index, biased(sums, index, rows.len(), bias)) };
        }
    }

    /// Keeps the sums of a strip of gates, with their biases.
    #[inline(always)]
    pub fn hold(&self, gates: &mut [Outputs], strip: usize, rows: Range<usize>, sums: &[F32x16]) {
        let bias = self.bias(strip);
        for (index, gates) in gates[rows.clone()].iter_mut().enumerate() {
            *gates = biased(sums, index, rows.len(), bias);
        }
    }

    /// Writes the activation of the held gates and the sums of their strip of the up projection.
    ///
    /// # Safety
    /// As for [`Columns::store`].
    #[inline(always)]
    pub unsafe fn store_gated(
        &self,
        (gates, factors): (&[Outputs], Gate),
        up_strip: usize,
        rows: Range<usize>,
        sums: &[F32x16],
    ) {
        let (place, bias) = (self.place(up_strip - self.own.len() / STRIP_WIDTH), self.bias(up_strip));
        for (index, &gates) in gates[rows.clone()].iter().enumerate() {
            let up = biased(sums, index, rows.len(), bias);
            let activated = [
                vector(
                    #[inline(always)]
                    |lane| gate::activate(gates[0][lane], up[0][lane], factors),
                ),
                vector(
                    #[inline(always)]
                    |lane| gate::activate(gates[1][lane], up[1][lane], factors),
                ),
            ];
            // SAFETY: the caller's promise.
            unsafe { place.write(rows.start + index, activated) };
        }
    }

    #[inline(always)]
    fn bias(&self, strip: usize) -> Outputs {
        let Some(all) = self.bias else { return [[0.0; LANES]; STRIP] };
        let own = &all[strip * STRIP_WIDTH..];
        own.as_chunks().0.first_chunk().copied().unwrap_or_else(|| padded(own))
    }

    #[inline(always)]
    fn place(&self, strip: usize) -> Place<'_> {
        let column = self.own.start + strip * STRIP_WIDTH;
        Place { out: self.out, row_len: self.row_len, column, width: STRIP_WIDTH.min(self.own.end - column) }
    }
}

/// One strip's columns.
struct Place<'a> {
    out: Disjoint<'a, f32>,
    row_len: usize,
    column: usize,
    width: usize,
}

impl Place<'_> {
    #[inline(always)]
    unsafe fn write(&self, row: usize, outputs: Outputs) {
        let start = row * self.row_len + self.column;
        // Rows lie apart, so the hardware does not see that the next strip's lines will be written.
        self.out.prefetch(start + STRIP_WIDTH..start + 2 * STRIP_WIDTH).all();
        // SAFETY: these columns belong to this strip.
        let out = unsafe { self.out.slice(start..start + self.width) };
        // A length that is known at compile time makes the copy two stores.
        match out.as_chunks_mut().0.first_chunk_mut() {
            Some(whole) => *whole = outputs,
            // A copy of its own keeps the usual case out of the stack.
            None => out.copy_from_slice(&std::hint::black_box(outputs).as_flattened()[..out.len()]),
        }
    }
}

/// One of so many `rows` of sums, which are `[panel][row]`.
#[inline(always)]
fn biased(sums: &[F32x16], row: usize, rows: usize, bias: Outputs) -> Outputs {
    let (first, second) = (sums[row], sums[rows + row]);
    [vector(|lane| first[lane] + bias[0][lane]), vector(|lane| second[lane] + bias[1][lane])]
}

#[cold]
fn padded(values: &[f32]) -> Outputs {
    let mut all = [[0.0; LANES]; STRIP];
    all.as_flattened_mut()[..values.len()].copy_from_slice(values);
    all
}
