//! The matmul of one matrix, and its candidates.

mod library;
mod linear;
pub mod plain;
mod stream;
pub mod tiled;
mod tiling;

use bytemuck::{Pod, Zeroable};

pub use self::linear::Projection;
pub use self::tiling::block_tokens;
use super::address::Address;
use super::candidate::{Candidate, HotOperation};
use super::inputs::{InputType, Inputs};
use super::rowwise::factors;
use super::weights::{Stored, Weights};
use crate::{Activation, MatmulShape, Shape};

/// Up to here, reading the weights is all that counts.
pub const FEW_ROWS: usize = 16;

pub struct Matmul;

impl HotOperation for Matmul {
    type Shape = MatmulShape;
    type Needs = Needs;
    type Call<'a> = Product<'a>;

    const CANDIDATES: &[&dyn Candidate<Self>] = &[
        &stream::Stream,
        &library::Library { rank: 0 },
        &library::Library { rank: 1 },
        &library::Library { rank: 2 },
        &library::Library { rank: 3 },
        &tiled::Tiled::Fp8Cores,
        &tiled::Tiled::Widened,
        &plain::Plain,
    ];

    fn describe(shape: MatmulShape) -> Shape {
        Shape::Matmul(shape)
    }
}

#[derive(Clone, Copy)]
pub struct Needs {
    pub input_type: InputType,
    /// If not, a gated matrix is multiplied like any other, and the gate is a kernel of its own.
    pub applies_gate: bool,
}

pub struct Product<'a> {
    pub shape: MatmulShape,
    pub stored: &'a Stored,
    /// The stored ones, with their place in the result.
    pub weights: Weights,
    pub input: Inputs,
    pub out: Output,
}

/// Mirrors the record in `cuda/matrix.cuh`.
#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
pub struct Output {
    start: Address,
    bias: Address,
    places: Address,
    activation: [f32; 2],
    width: u32,
    gated: u32,
    logits: u32,
    padding: u32,
}

impl Output {
    pub fn activations(start: Address, width: usize) -> Self {
        Self { start, width: width as u32, ..Self::default() }
    }

    pub fn logits(start: Address, width: usize) -> Self {
        Self { logits: 1, ..Self::activations(start, width) }
    }

    pub fn gated(to: Inputs, activation: Activation) -> Self {
        Self { places: to.places, activation: factors(activation), gated: 1, ..Self::activations(to.start, to.width) }
    }

    fn outputs_of(self, weights: Weights) -> usize {
        weights.outputs as usize / if self.gated == 0 { 1 } else { 2 }
    }
}
