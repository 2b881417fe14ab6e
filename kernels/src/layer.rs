//! What the kernels take of a layer, beside its matrices.

use candle_core::Tensor;

use crate::matrix::Opaque;
use crate::{Linear, Matrix};

/// RMS norm: scales values to a root mean square of 1, and then by `weight`.
pub struct Norm {
    pub weight: Tensor,
    pub epsilon: f32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Activation {
    Silu,
    /// GELU, approximated with tanh.
    GeluTanh,
}

/// The arguments of [`crate::Kernels::add_norm`], where only the operation that follows reads the result.
#[derive(Clone, Copy)]
pub struct AddNorm<'a> {
    /// Scratch memory for the result.
    pub normed: &'a Tensor,
    pub residual: &'a Tensor,
    pub delta: Option<&'a Tensor>,
    pub delta_norm: Option<&'a Norm>,
    pub norm: &'a Norm,
}

/// A gated MLP, with scratch memory for the values between its matmuls.
#[derive(Clone, Copy)]
pub struct Mlp<'a> {
    pub gate_up: &'a Linear,
    pub down: &'a Linear,
    pub activation: Activation,
    pub gate_up_scratch: &'a Tensor,
    pub activated_scratch: &'a Tensor,
}

/// Gated MLPs of one shape, with SiLU and no bias. A token goes through the `chosen` that the router scores highest,
/// the earlier of equals, and their outputs are summed with the softmax of the scores as weights.
pub struct Experts {
    /// The router is never quantised.
    pub router: Matrix,
    pub gate_up: Vec<Linear>,
    pub down: Vec<Linear>,
    pub chosen: usize,
    /// Whether the softmax is over the chosen alone.
    pub normalise: bool,
}

/// [`Experts`], ready to run.
pub struct Mixture(pub(crate) Opaque);
