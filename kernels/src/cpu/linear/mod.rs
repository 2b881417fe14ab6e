//! Matmul. A task is one strip of 32 outputs, whose weights stay in L2 while every group of rows passes over them.
//! The passes prefetch the next strip, so weights cross the memory bus once, and do so while the arithmetic runs. Each
//! width of weights has its own [layout](layout::Layout) within a strip.

mod floats;
mod fp8;
mod int16;
mod int4;
mod layout;
mod load;
mod matmul;
mod output;
mod tiled;
mod words;

use std::ops::Range;
use std::sync::Arc;

use candle_core::{Result, Tensor};
use smallvec::SmallVec;

use self::layout::{Layout, Strip};
pub use self::load::load;
use self::matmul::Matmul;
use self::output::Columns;
use super::Cpu;
use super::memory::{THREAD_SCRATCH, read};
use super::pool::Disjoint;
use super::product::STRIP_WIDTH;
use crate::layer::Gate;
use crate::{Activation, Matrix};

/// A dense layer's parts fit without an allocation.
type PerPart<T> = SmallVec<[T; 3]>;

/// What a [`Matrix`] holds on a CPU.
struct Stored {
    /// The strips, one after another.
    bytes: Tensor,
    layout: Box<dyn Layout>,
    /// Where each depth of a strip of tiles starts. Matrices share it, so it stays in the cache.
    depths: Arc<[usize]>,
    input_order: Option<Vec<u32>>,
}

#[derive(Clone, Copy, Debug)]
struct Shape {
    outputs: usize,
    inputs: usize,
}

impl Shape {
    fn strips(self) -> usize {
        self.outputs.div_ceil(STRIP_WIDTH)
    }

    /// The outputs of a strip.
    fn rows_of(self, strip: usize) -> Range<usize> {
        strip * STRIP_WIDTH..self.outputs.min((strip + 1) * STRIP_WIDTH)
    }
}

/// `out = input · partsᵀ + bias`
pub struct Product<'a> {
    pub out: &'a mut [f32],
    pub input: &'a [f32],
    pub parts: &'a [Matrix],
    pub bias: Option<&'a [f32]>,
    /// With one from [`fused_gate`], `out` gets the activation, and has half the columns.
    pub gate: Option<Gate>,
}

/// The activation's gate, if the matmul by these parts can apply it, which spares writing and reading the projections.
pub fn fused_gate(parts: &[Matrix], activation: Activation) -> Option<Gate> {
    activation.gate().filter(|_| matches!(parts, [both] if both.outputs.is_multiple_of(2 * STRIP_WIDTH)))
}

/// Shares the strips of all products out among the threads at once.
pub fn multiply(cpu: &Cpu, products: &mut [Product]) -> Result<()> {
    let mut held = PerPart::with_capacity(products.len());
    for product in &*products {
        for part in product.parts {
            let stored = part.stored.get::<Stored>()?;
            let reordered = stored.input_order.as_ref().map(|order| reorder(product.input, order));
            held.push((stored, read::<u8>(&stored.bytes, &[part.bytes])?, reordered));
        }
    }
    let mut matmuls = PerPart::with_capacity(held.len());
    for &mut Product { ref mut out, input, parts, bias, gate } in products {
        let out = Disjoint::new(out);
        let projections = if gate.is_some() { 2 } else { 1 };
        let row_len = parts.iter().map(|part| part.outputs).sum::<usize>() / projections;
        let mut first = 0;
        for part in parts {
            let (stored, bytes, reordered) = &held[matmuls.len()];
            let bias = bias.map(|bias| &bias[first..first + part.outputs]);
            let columns = Columns { out, row_len, own: first..first + part.outputs / projections, bias };
            let input = reordered.as_deref().unwrap_or(input);
            matmuls.push(Matmul::new(stored, bytes, (input, part.inputs), columns, gate));
            first += part.outputs;
        }
    }
    matmul::run(cpu, &mut matmuls);
    Ok(())
}

pub fn unpack_row(out: &mut [f32], table: &Matrix, row: usize) -> Result<()> {
    let Stored { bytes, layout, depths, .. } = table.stored.get()?;
    let index = row / STRIP_WIDTH;
    let bytes = &read::<u8>(bytes, &[table.bytes])?[index * layout.strip_bytes()..][..layout.strip_bytes()];
    THREAD_SCRATCH.with_borrow_mut(|scratch| {
        let strip = Strip { index, bytes, upcoming: &[], room: scratch.take(layout.room_len()), depths };
        layout.unpack_row(out, strip, row % STRIP_WIDTH)
    })
}

fn reorder(input: &[f32], order: &[u32]) -> Vec<f32> {
    let mut reordered = Vec::with_capacity(input.len());
    for row in input.chunks_exact(order.len()) {
        reordered.extend(order.iter().map(|&input| row[input as usize]));
    }
    reordered
}
