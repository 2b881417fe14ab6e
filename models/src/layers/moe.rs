//! A mixture of experts: a router, and gated MLPs of which each token goes through a few.

use candle_core::{Result, Tensor};
use paceline_kernels::{AddNorm, Mixture};

use super::Pass;
use super::decoder_layer::FeedForward;
use crate::manifest::{ExpertWeights, Scope, Slot};
use crate::module::{Module, Role};
use crate::parallel::Split;

#[derive(Clone, Copy)]
pub struct MoeConfig {
    pub hidden_size: usize,
    pub intermediate_size: usize,
    pub experts: usize,
    pub top_k: usize,
    /// Whether the weights of a token's experts are scaled to sum to 1.
    pub normalise: bool,
}

pub struct Moe {
    mixture: Slot<Mixture>,
}

impl Moe {
    pub fn new(
        scope: &Scope,
        MoeConfig { hidden_size, intermediate_size, experts, top_k, normalise }: MoeConfig,
    ) -> Self {
        let router = Module {
            name: scope.name_of("gate"),
            role: Role::Router,
            split: Split::Replicated,
            outputs: experts,
            inputs: hidden_size,
        };
        let name = scope.name_of("experts");
        Self { mixture: scope.experts(ExpertWeights { router, name, intermediate_size, top_k, normalise }) }
    }
}

impl FeedForward for Moe {
    fn forward(&self, pass: Pass, out: &Tensor, input: AddNorm) -> Result<()> {
        pass.kernels.add_norm(input.normed, input.residual, input.delta, input.delta_norm, input.norm)?;
        pass.kernels.mix(out, input.normed, &self.mixture)?;
        // Each expert's down projection is row-parallel.
        pass.parallel.all_reduce(out)
    }
}
