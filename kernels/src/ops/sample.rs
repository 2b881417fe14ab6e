use std::cell::Cell;

use candle_core::{CpuStorage, InplaceOp1, Layout, Result, Tensor};
use paceline_core::{Sampled, Sampling, TokenId, TokenMask};

use super::expect_shape;
use crate::Kernels;
use crate::cpu::memory::view_mut;
use crate::cpu::sample;

/// What to take from one row of logits.
#[derive(Clone, Copy, Debug)]
pub enum Choice<'a> {
    /// A known token, to be scored beside the `top` likeliest.
    Given { token: TokenId, top: usize },
    Sample {
        sampling: &'a Sampling,
        mask: Option<&'a TokenMask>,
        /// With `position`, the key of the random number.
        seed: u64,
        position: usize,
        /// The tokens so far, which only penalties read.
        prompt: &'a [TokenId],
        output: &'a [TokenId],
    },
}

/// `None` where the logits are not numbers or the mask allows no token.
pub type Chosen = Option<Sampled>;

impl Kernels {
    /// Takes a token from each row of `logits`, and uses the logits up.
    pub fn choose(&self, logits: &Tensor, choices: &[Choice]) -> Result<Vec<Chosen>> {
        let vocab_size = logits.dim(1)?;
        expect_shape("the logits", logits, &[choices.len(), vocab_size])?;
        let op = Choose { kernels: self, choices, vocab_size, chosen: Cell::default() };
        logits.inplace_op1(&op)?;
        Ok(op.chosen.into_inner())
    }
}

struct Choose<'a> {
    kernels: &'a Kernels,
    choices: &'a [Choice<'a>],
    vocab_size: usize,
    chosen: Cell<Vec<Chosen>>,
}

impl InplaceOp1 for Choose<'_> {
    fn name(&self) -> &'static str {
        "choose"
    }

    fn cpu_fwd(&self, logits: &mut CpuStorage, layout: &Layout) -> Result<()> {
        self.chosen.set(sample::run(&self.kernels.cpu, view_mut(logits, layout)?, self.vocab_size, self.choices));
        Ok(())
    }
}
