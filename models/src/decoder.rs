//! The forward pass: in-place operations on buffers that are allocated once.

use std::ops::Range;

use candle_core::{DType, Result, Tensor};
use paceline_core::BlockCopy;
use paceline_kernels::{Activation, Attention, Batch, HostCache, Kernels, KvCache};

use crate::ModelConfig;
use crate::weights::{Layer, Weights};

/// How many rows the buffers have.
#[derive(Clone, Copy)]
pub struct Capacity {
    /// The tokens of one pass. A larger step takes several.
    pub pass: usize,
    /// The picks of one step.
    pub picks: usize,
    /// The logits that exist at once.
    pub logits: usize,
}

pub struct Decoder {
    kernels: Box<dyn Kernels>,
    capacity: Capacity,
    weights: Weights,
    caches: Vec<KvCache>,
    host_cache: Option<HostCache>,
    frequencies: Tensor,
    score_scale: f32,
    buffers: Buffers,
    /// The head's input for each pick of the step.
    picked: Tensor,
    logits: Tensor,
}

/// One row for each token of a pass.
struct Buffers {
    residual: Tensor,
    /// The output of attention or the MLP, which the next norm adds to the residual.
    delta: Tensor,
    normed: Tensor,
    rotations: Tensor,
    qkv: Tensor,
    attended: Tensor,
    picked_residual: Tensor,
    picked_attended: Tensor,
    gate_up: Tensor,
    activated: Tensor,
}

impl Decoder {
    /// Its pool has one block until [`Decoder::resize_pool`].
    pub fn new(kernels: Box<dyn Kernels>, weights: Weights, config: &ModelConfig, capacity: Capacity) -> Result<Self> {
        let ModelConfig { hidden_size, intermediate_size, heads, vocab_size, .. } = *config;
        let activations = |width| kernels.buffer(kernels.activation_dtype(), capacity.pass, width);
        let exact = |width| kernels.buffer(DType::F32, capacity.pass, width);
        Ok(Self {
            capacity,
            weights,
            caches: (0..config.layers).map(|_| kernels.kv_cache(1)).collect::<Result<_>>()?,
            frequencies: Tensor::new(config.rope.frequencies(heads.size), kernels.device())?,
            host_cache: None,
            score_scale: (heads.size as f32).sqrt().recip(),
            buffers: Buffers {
                residual: exact(hidden_size)?,
                delta: activations(hidden_size)?,
                normed: activations(hidden_size)?,
                rotations: exact(heads.size)?,
                qkv: activations(heads.qkv_width())?,
                attended: activations(heads.query_width())?,
                picked_residual: exact(hidden_size)?,
                picked_attended: activations(heads.query_width())?,
                gate_up: activations(2 * intermediate_size)?,
                activated: activations(intermediate_size)?,
            },
            picked: kernels.buffer(kernels.activation_dtype(), capacity.picks, hidden_size)?,
            logits: kernels.buffer(DType::F32, capacity.logits, vocab_size)?,
            kernels,
        })
    }

    pub fn kernels(&self) -> &dyn Kernels {
        &*self.kernels
    }

    pub fn capacity(&self) -> Capacity {
        self.capacity
    }

    /// Empties the pool. It must come before any [`Decoder::record`].
    pub fn resize_pool(&mut self, blocks: usize, host_slots: usize) -> Result<()> {
        self.host_cache =
            (host_slots > 0).then(|| self.kernels.host_cache(self.caches.len(), host_slots)).transpose()?;
        self.caches.iter_mut().try_for_each(|cache| self.kernels.kv_cache(blocks).map(|new| *cache = new))
    }

    pub fn copy_blocks(&self, saves: &[BlockCopy], restores: &[BlockCopy]) -> Result<()> {
        self.host_cache.iter().try_for_each(|host| self.kernels.copy_blocks(&self.caches, host, saves, restores))
    }

    /// Makes whole steps of this form quicker to start.
    pub fn record(&self, batch: &Batch) -> Result<()> {
        self.kernels.record(batch, &|| self.pass(batch, 0))
    }

    /// Runs `batch`, whose picks become the step's picks number `first_pick` and up.
    pub fn forward(&self, batch: &Batch, first_pick: usize) -> Result<()> {
        self.kernels.run(batch, &|| self.pass(batch, first_pick))
    }

    /// Valid until the next call.
    pub fn logits(&self, picks: Range<usize>) -> Result<Tensor> {
        let logits = self.logits.narrow(0, 0, picks.len())?;
        self.kernels.linear(&logits, &self.picked.narrow(0, picks.start, picks.len())?, &self.weights.head)?;
        Ok(logits)
    }

    fn pass(&self, batch: &Batch, first_pick: usize) -> Result<()> {
        let (kernels, buffers) = (self.kernels(), &self.buffers);
        let rows = |buffer: &Tensor| buffer.narrow(0, 0, batch.rows());
        let (residual, delta, normed) = (rows(&buffers.residual)?, rows(&buffers.delta)?, rows(&buffers.normed)?);
        let (rotations, qkv, attended) = (rows(&buffers.rotations)?, rows(&buffers.qkv)?, rows(&buffers.attended)?);

        kernels.embed(&residual, &self.weights.embedding, 1.0, batch)?;
        kernels.rotations(&rotations, &self.frequencies, batch)?;
        for (index, (layer, cache)) in self.weights.layers.iter().zip(&self.caches).enumerate() {
            let earlier = (index > 0).then_some(&delta);
            kernels.add_norm(&normed, &residual, earlier, None, &layer.attention_norm)?;
            kernels.linear(&qkv, &normed, &layer.qkv)?;
            let attention = Attention { cache, group: 0, scale: self.score_scale, head_norms: None };
            kernels.attention(&attended, &qkv, &rotations, attention, batch)?;
            if index + 1 < self.caches.len() {
                self.finish_layer(layer, &residual, &attended)?;
            } else if !batch.picks().is_empty() {
                // Past the last cache write, only the picked rows matter.
                let residual = self.picks_of(&residual, &buffers.picked_residual, batch)?;
                let attended = self.picks_of(&attended, &buffers.picked_attended, batch)?;
                let delta = self.finish_layer(layer, &residual, &attended)?;
                let picked = self.picked.narrow(0, first_pick, batch.picks().len())?;
                kernels.add_norm(&picked, &residual, Some(&delta), None, &self.weights.final_norm)?;
            }
        }
        Ok(())
    }

    fn picks_of(&self, all: &Tensor, room: &Tensor, batch: &Batch) -> Result<Tensor> {
        if batch.picks().len() == batch.rows() {
            return Ok(all.clone());
        }
        let picked = room.narrow(0, 0, batch.picks().len())?;
        self.kernels.gather_picks(&picked, all, batch)?;
        Ok(picked)
    }

    /// Adds attention's output to `residual`, and returns the MLP's, which is left in the buffer `delta`.
    fn finish_layer(&self, layer: &Layer, residual: &Tensor, attended: &Tensor) -> Result<Tensor> {
        let (kernels, buffers) = (self.kernels(), &self.buffers);
        let rows = |buffer: &Tensor| buffer.narrow(0, 0, residual.dim(0)?);
        let (delta, normed, activated) = (rows(&buffers.delta)?, rows(&buffers.normed)?, rows(&buffers.activated)?);
        kernels.linear(&delta, attended, &layer.attention_out)?;
        kernels.add_norm(&normed, residual, Some(&delta), None, &layer.mlp_norm)?;
        kernels.gated_linear(&activated, &rows(&buffers.gate_up)?, &normed, &layer.gate_up, Activation::Silu)?;
        kernels.linear(&delta, &activated, &layer.down)?;
        Ok(delta)
    }
}
