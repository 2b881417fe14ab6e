//! A decoder layer: a block that mixes tokens, and one that treats each token alone.
//!
//! A block does not add its output to the residual. It leaves it in `delta`, and the next norm adds it, in one kernel.

use candle_core::{Result, Tensor};
use paceline_kernels::{AddNorm, Norm};

use super::Pass;
use super::linear::RowParallelLinear;
use crate::kv_pool::{CacheSpec, PoolView};
use crate::manifest::Slot;

/// The block that lets a token see earlier ones, such as attention.
pub trait Mixer: Send + 'static {
    /// What it keeps of those tokens.
    fn cache(&self) -> CacheSpec;

    /// Updates the cache, and returns the input of [`Mixer::output`].
    fn mix(&self, pass: Pass, input: AddNorm, pool: PoolView) -> Result<Tensor>;

    /// It is separate so that the last layer can leave out the tokens that are not sampled.
    fn output(&self) -> &RowParallelLinear;
}

pub trait FeedForward: Send + 'static {
    /// `out` is also the input's `delta`.
    fn forward(&self, pass: Pass, out: &Tensor, input: AddNorm) -> Result<()>;
}

pub struct DecoderLayer {
    pub pre_mixer_norm: Slot<Norm>,
    pub mixer: Box<dyn Mixer>,
    pub post_mixer_norm: Option<Slot<Norm>>,
    pub pre_mlp_norm: Slot<Norm>,
    pub mlp: Box<dyn FeedForward>,
    pub post_mlp_norm: Option<Slot<Norm>>,
}

/// The hidden state of some tokens.
pub(super) struct Hidden {
    pub residual: Tensor,
    pub delta: Tensor,
    /// Room for a block's input.
    pub normed: Tensor,
}

impl DecoderLayer {
    /// The first half: up to the mixer's output projection. `previous` is the layer whose output is in `delta`.
    pub(super) fn mix(&self, pass: Pass, hidden: &Hidden, previous: Option<&Self>, pool: PoolView) -> Result<Tensor> {
        let input = AddNorm {
            normed: &hidden.normed,
            residual: &hidden.residual,
            delta: previous.and(Some(&hidden.delta)),
            delta_norm: previous.and_then(|layer| layer.post_mlp_norm.as_deref()),
            norm: &self.pre_mixer_norm,
        };
        self.mixer.mix(pass, input, pool)
    }

    /// The second half, in which tokens are independent.
    pub(super) fn feed_forward(&self, pass: Pass, hidden: &Hidden, mixed: &Tensor) -> Result<()> {
        self.mixer.output().forward(pass, &hidden.delta, mixed)?;
        let input = AddNorm {
            normed: &hidden.normed,
            residual: &hidden.residual,
            delta: Some(&hidden.delta),
            delta_norm: self.post_mixer_norm.as_deref(),
            norm: &self.pre_mlp_norm,
        };
        self.mlp.forward(pass, &hidden.delta, input)
    }
}
