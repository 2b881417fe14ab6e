//! Linear layers, in the two ways that devices can share them. A block starts with a column-parallel layer and ends
//! with a row-parallel one, so it needs only one collective.

use candle_core::{Result, Tensor};
use paceline_kernels::{Epilogue, Linear};

use super::Pass;
use crate::manifest::{LinearWeights, Scope, Slot};
use crate::module::{Module, Role};
use crate::parallel::Split;

/// Projections of one input, stacked.
pub struct ColumnParallelLinear {
    pub weights: Slot<Linear>,
}

pub struct RowParallelLinear {
    pub weights: Slot<Linear>,
    pub inputs: usize,
}

impl ColumnParallelLinear {
    /// `parts` has each projection's name and outputs.
    pub fn new(scope: &Scope, parts: &[(&str, usize)], inputs: usize, bias: bool, epilogue: Epilogue) -> Self {
        let module = |&(name, outputs): &(&str, usize)| Module {
            name: scope.name_of(name),
            role: Role::Projection,
            split: Split::Outputs,
            outputs,
            inputs,
        };
        Self { weights: scope.linear(LinearWeights { modules: parts.iter().map(module).collect(), bias, epilogue }) }
    }
}

impl RowParallelLinear {
    pub fn new(scope: &Scope, name: &str, outputs: usize, inputs: usize, bias: bool) -> Self {
        let module =
            Module { name: scope.name_of(name), role: Role::Projection, split: Split::Inputs, outputs, inputs };
        let weights = scope.linear(LinearWeights { modules: vec![module], bias, epilogue: Epilogue::Activations });
        Self { weights, inputs }
    }

    pub fn forward(&self, pass: Pass, out: &Tensor, input: &Tensor) -> Result<()> {
        self.forward_fused(pass, out, |weights| pass.kernels.linear(out, input, weights))
    }

    /// `multiply` fills `out` with this device's product, as the end of some larger operation.
    pub fn forward_fused(&self, pass: Pass, out: &Tensor, multiply: impl FnOnce(&Linear) -> Result<()>) -> Result<()> {
        multiply(&self.weights)?;
        pass.parallel.all_reduce(out)
    }
}
