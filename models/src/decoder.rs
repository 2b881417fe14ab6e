//! The forward pass: in-place operations on buffers that are allocated once.

use candle_core::{DType, Result, Tensor};
use paceline_core::CacheShape;
use paceline_kernels::{Batch, Kernels, KvCache, Write};

use crate::ModelConfig;
use crate::weights::{Layer, Linear, Weights};

/// The most tokens in one pass. A larger step takes several, so that activations stay in the CPU's
/// caches and their memory does not grow with the token budget.
const PASS_TOKENS: usize = 256;
/// The most logits that exist at once.
const LOGIT_VALUES: usize = 4 << 20;

pub struct Decoder {
    kernels: Kernels,
    weights: Weights,
    caches: Vec<KvCache>,
    frequencies: Tensor,
    norm_epsilon: f32,
    buffers: Buffers,
    /// The last layer's output for each token of the step that logits are wanted for.
    picked: Tensor,
    logits: Tensor,
}

/// One row for each token of a pass.
struct Buffers {
    residual: Tensor,
    normed: Tensor,
    rotations: Tensor,
    qkv: Tensor,
    attended: Tensor,
    picked_attended: Tensor,
    gate_up: Tensor,
    activated: Tensor,
}

impl Decoder {
    pub fn new(
        kernels: Kernels,
        weights: Weights,
        config: &ModelConfig,
        cache_dtype: DType,
        cache: CacheShape,
        max_step_tokens: usize,
    ) -> Result<Self> {
        let ModelConfig { hidden_size, intermediate_size, heads, vocab_size, .. } = *config;
        let buffer = |width| kernels.activations(PASS_TOKENS, width);
        Ok(Self {
            weights,
            caches: (0..config.layers).map(|_| kernels.kv_cache(cache_dtype, heads, cache)).collect::<Result<_>>()?,
            frequencies: Tensor::new(config.rope.frequencies(heads.size), kernels.device())?,
            norm_epsilon: config.norm_epsilon,
            buffers: Buffers {
                residual: buffer(hidden_size)?,
                normed: buffer(hidden_size)?,
                rotations: buffer(heads.size)?,
                qkv: buffer(heads.qkv_width())?,
                attended: buffer(heads.query_width())?,
                picked_attended: buffer(heads.query_width())?,
                gate_up: buffer(2 * intermediate_size)?,
                activated: buffer(intermediate_size)?,
            },
            picked: kernels.activations(max_step_tokens, hidden_size)?,
            logits: kernels.activations((LOGIT_VALUES / vocab_size).clamp(1, PASS_TOKENS), vocab_size)?,
            kernels,
        })
    }

    pub fn kernels(&self) -> &Kernels {
        &self.kernels
    }

    pub fn max_pass_tokens(&self) -> usize {
        PASS_TOKENS
    }

    pub fn max_logit_rows(&self) -> usize {
        self.logits.dims()[0]
    }

    /// Runs `batch`, and keeps the results of its rows `picks` as picks number `first_pick` and up.
    pub fn forward(&self, batch: &Batch, picks: &[usize], first_pick: usize) -> Result<()> {
        let (kernels, buffers) = (&self.kernels, &self.buffers);
        let rows = |buffer: &Tensor| buffer.narrow(0, 0, batch.tokens().len());
        let (residual, normed, rotations) =
            (rows(&buffers.residual)?, rows(&buffers.normed)?, rows(&buffers.rotations)?);
        let (qkv, attended) = (rows(&buffers.qkv)?, rows(&buffers.attended)?);

        kernels.embed(&residual, &self.weights.embedding, batch.tokens())?;
        kernels.rotations(&rotations, &self.frequencies, batch)?;
        for (index, (layer, cache)) in self.weights.layers.iter().zip(&self.caches).enumerate() {
            kernels.rms_norm(&normed, &residual, &layer.attention_norm, self.norm_epsilon)?;
            self.linear(&qkv, &normed, &layer.qkv, Write::Replace)?;
            kernels.attention(&attended, &qkv, &rotations, cache, batch)?;
            if index + 1 < self.caches.len() {
                self.finish_layer(layer, &residual, &attended)?;
            } else if !picks.is_empty() {
                // Past the last cache write, only the picked rows matter.
                let picked = self.picked.narrow(0, first_pick, picks.len())?;
                let picked_attended = buffers.picked_attended.narrow(0, 0, picks.len())?;
                kernels.gather_rows(&picked, &residual, picks)?;
                kernels.gather_rows(&picked_attended, &attended, picks)?;
                self.finish_layer(layer, &picked, &picked_attended)?;
            }
        }
        Ok(())
    }

    /// The logits of `count` picks, valid until the next call.
    pub fn logits(&self, first_pick: usize, count: usize) -> Result<Tensor> {
        let (normed, logits) = (self.buffers.normed.narrow(0, 0, count)?, self.logits.narrow(0, 0, count)?);
        let picked = self.picked.narrow(0, first_pick, count)?;
        self.kernels.rms_norm(&normed, &picked, &self.weights.final_norm, self.norm_epsilon)?;
        self.kernels.linear(&logits, &normed, &self.weights.head, None, Write::Replace)?;
        Ok(logits)
    }

    /// Adds attention's output and then the MLP's to `residual`.
    fn finish_layer(&self, layer: &Layer, residual: &Tensor, attended: &Tensor) -> Result<()> {
        let rows = |buffer: &Tensor| buffer.narrow(0, 0, residual.dim(0)?);
        let (normed, gate_up, activated) =
            (rows(&self.buffers.normed)?, rows(&self.buffers.gate_up)?, rows(&self.buffers.activated)?);
        self.linear(residual, attended, &layer.attention_out, Write::Add)?;
        self.kernels.rms_norm(&normed, residual, &layer.mlp_norm, self.norm_epsilon)?;
        self.linear(&gate_up, &normed, &layer.gate_up, Write::Replace)?;
        self.kernels.gated_silu(&activated, &gate_up)?;
        self.linear(residual, &activated, &layer.down, Write::Add)
    }

    fn linear(&self, out: &Tensor, input: &Tensor, linear: &Linear, write: Write) -> Result<()> {
        self.kernels.linear(out, input, &linear.matrix, linear.bias.as_ref(), write)
    }
}
