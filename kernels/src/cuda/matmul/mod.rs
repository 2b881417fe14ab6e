//! The matmul of one matrix, and its candidates.

mod library;
mod linear;
pub mod plain;
mod stream;
pub mod tiled;
mod tiling;
pub mod wgmma;

use bytemuck::{Pod, Zeroable};

pub use self::linear::Projection;
pub use self::tiling::block_tokens;
use super::address::Address;
use super::candidate::{Candidate, Op};
use super::inputs::{InputType, Inputs};
use super::weights::{DeviceMatrix, Weights};
use crate::layer::Gate;
use crate::{Activation, MatmulShape, Shape};

/// Up to this many rows, a matmul is bound by reading the weights.
pub const FEW_ROWS: usize = 16;

pub struct Matmul;

impl Op for Matmul {
    type Shape = MatmulShape;
    type Requirements = Requirements;
    type Call<'a> = MatmulCall<'a>;

    const CANDIDATES: &[&dyn Candidate<Self>] = &[
        &stream::Stream,
        &library::Library { rank: 0 },
        &library::Library { rank: 1 },
        &library::Library { rank: 2 },
        &library::Library { rank: 3 },
        &tiled::Tiled::Fp8Cores,
        &tiled::Tiled::Widened,
        &wgmma::Wgmma,
        &plain::Plain,
    ];

    fn describe(shape: MatmulShape) -> Shape {
        Shape::Matmul(shape)
    }
}

#[derive(Clone, Copy)]
pub struct Requirements {
    pub input_type: InputType,
    /// If not, a gated matrix is multiplied like any other, and the gate is a kernel of its own.
    pub applies_gate: bool,
}

pub struct MatmulCall<'a> {
    pub shape: MatmulShape,
    pub stored: &'a DeviceMatrix,
    /// The stored ones, with their place in the result.
    pub weights: Weights,
    pub input: Inputs,
    pub out: Output,
}

/// Mirrors the struct in `cuda/matrix.cuh`.
#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
pub struct Output {
    start: Address,
    bias: Address,
    expert_biases: Address,
    places: Address,
    gate: Gate,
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
        let gate = activation.gate().unwrap_or_default();
        Self { places: to.places, gate, gated: 1, ..Self::activations(to.start, to.width) }
    }

    /// `table` has the address of each expert's bias; 0 if they have none.
    pub fn with_expert_biases(self, table: Address) -> Self {
        Self { expert_biases: table, ..self }
    }

    fn outputs_of(self, weights: Weights) -> usize {
        weights.outputs as usize / if self.gated == 0 { 1 } else { 2 }
    }
}
