//! The forward pass: in-place operations on buffers that are allocated once.

use std::ops::Range;

use candle_core::{DType, Result, Tensor};
use paceline_core::BlockCopy;
use paceline_kernels::{Activation, AddNorm, Attention, Batch, HostCache, Kernels, KvCache, LayerCache};

use crate::ModelConfig;
use crate::groups::Grouping;
use crate::weights::{Layer, Mlp, Weights};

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
    /// Of one cache.
    block_bytes: usize,
    host_cache: Option<HostCache>,
    /// One for each layer.
    views: Vec<View>,
    rotaries: Vec<Rotary>,
    activation: Activation,
    embedding_scale: f32,
    buffers: Buffers,
    /// The head's input for each pick of the step.
    picked: Tensor,
    logits: Tensor,
}

/// How a layer attends.
struct View {
    cache: usize,
    rotary: usize,
    attention: Attention,
}

struct Rotary {
    frequencies: Tensor,
    /// One row for each token of a pass.
    rotations: Tensor,
}

/// One row for each token of a pass.
struct Buffers {
    residual: Tensor,
    /// The output of attention or the MLP, which the next norm adds to the residual.
    delta: Tensor,
    normed: Tensor,
    qkv: Tensor,
    attended: Tensor,
    picked_residual: Tensor,
    picked_attended: Tensor,
    gate_up: Tensor,
    activated: Tensor,
}

impl Decoder {
    /// Its pool has one block until [`Decoder::resize_pool`].
    pub fn new(
        kernels: Box<dyn Kernels>,
        weights: Weights,
        config: &ModelConfig,
        grouping: &Grouping,
        capacity: Capacity,
    ) -> Result<Self> {
        let ModelConfig { hidden_size, heads, vocab_size, activation, embedding_scale, .. } = *config;
        // Experts bring their own buffers.
        let intermediate_size =
            if config.layers.iter().all(|layer| layer.sparse) { 1 } else { config.intermediate_size };
        let activations = |width| kernels.buffer(kernels.activation_dtype(), capacity.pass, width);
        let exact = |width| kernels.buffer(DType::F32, capacity.pass, width);
        let ropes = &config.ropes[..if config.ropes[0] == config.ropes[1] { 1 } else { 2 }];
        let rotaries = ropes.iter().map(|rope| {
            let frequencies = Tensor::new(&rope.frequencies[..], kernels.device())?;
            Ok(Rotary { frequencies, rotations: exact(heads.size)? })
        });
        let views = config.layers.iter().zip(&grouping.places).map(|(kind, &place)| {
            let rotary = if kind.sliding { ropes.len() - 1 } else { 0 };
            let layer = kernels.attention_layer(heads, place.group)?;
            let scale = config.score_scale * ropes[rotary].gain.powi(2);
            Ok(View { cache: place.cache, rotary, attention: Attention { layer, scale } })
        });
        let views = views.collect::<Result<Vec<_>>>()?;
        let block_bytes = views[0].attention.layer.block_bytes();
        Ok(Self {
            capacity,
            weights,
            caches: (0..grouping.size).map(|_| kernels.kv_cache(block_bytes, 1)).collect::<Result<_>>()?,
            block_bytes,
            host_cache: None,
            views,
            rotaries: rotaries.collect::<Result<_>>()?,
            activation,
            embedding_scale,
            buffers: Buffers {
                residual: exact(hidden_size)?,
                delta: activations(hidden_size)?,
                normed: activations(hidden_size)?,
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

    /// What one block of the pool takes.
    pub fn block_bytes(&self) -> usize {
        self.caches.len() * self.block_bytes
    }

    /// Empties the pool. It must come before any [`Decoder::record`].
    pub fn resize_pool(&mut self, blocks: usize, host_slots: usize) -> Result<()> {
        self.host_cache = (host_slots > 0)
            .then(|| self.kernels.host_cache(self.block_bytes, self.caches.len(), host_slots))
            .transpose()?;
        self.caches
            .iter_mut()
            .try_for_each(|cache| self.kernels.kv_cache(self.block_bytes, blocks).map(|new| *cache = new))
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
        let (qkv, attended) = (rows(&buffers.qkv)?, rows(&buffers.attended)?);

        kernels.embed(&residual, &self.weights.embedding, self.embedding_scale, batch)?;
        let rotations = self.rotaries.iter().map(|rotary| {
            let rotations = rows(&rotary.rotations)?;
            kernels.rotations(&rotations, &rotary.frequencies, batch).map(|()| rotations)
        });
        let (rotations, layers) = (rotations.collect::<Result<Vec<_>>>()?, &self.weights.layers);
        for (index, (layer, view)) in layers.iter().zip(&self.views).enumerate() {
            let earlier = layers[..index].last();
            let input = AddNorm {
                normed: &normed,
                residual: &residual,
                delta: earlier.and(Some(&delta)),
                delta_norm: earlier.and_then(|earlier| earlier.norms.after_mlp.as_ref()),
                norm: &layer.norms.before_attention,
            };
            kernels.normed_linear(&qkv, input, &layer.qkv)?;
            let norms = layer.norms.heads.as_ref();
            let rotary = paceline_kernels::Rotary { norms, ..paceline_kernels::Rotary::new(&rotations[view.rotary]) };
            let cache = LayerCache { cache: &self.caches[view.cache], scales: layer.cache_scales };
            kernels.attention(&attended, &qkv, rotary, cache, view.attention, batch)?;
            if index + 1 < layers.len() {
                self.finish_layer(layer, &residual, &attended)?;
            } else if !batch.picks().is_empty() {
                // Past the last cache write, only the picked rows matter.
                let residual = self.picks_of(&residual, &buffers.picked_residual, batch)?;
                let attended = self.picks_of(&attended, &buffers.picked_attended, batch)?;
                let delta = self.finish_layer(layer, &residual, &attended)?;
                let picked = self.picked.narrow(0, first_pick, batch.picks().len())?;
                kernels.add_norm(
                    &picked,
                    &residual,
                    Some(&delta),
                    layer.norms.after_mlp.as_ref(),
                    &self.weights.final_norm,
                )?;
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
        let (delta, normed, norms) = (rows(&buffers.delta)?, rows(&buffers.normed)?, &layer.norms);
        kernels.linear(&delta, attended, &layer.attention_out)?;
        let delta_norm = norms.after_attention.as_ref();
        match &layer.mlp {
            Mlp::Dense { gate_up, down } => {
                let input =
                    AddNorm { normed: &normed, residual, delta: Some(&delta), delta_norm, norm: &norms.before_mlp };
                let mlp = paceline_kernels::Mlp {
                    gate_up,
                    down,
                    activation: self.activation,
                    gate_up_scratch: &rows(&buffers.gate_up)?,
                    activated_scratch: &rows(&buffers.activated)?,
                };
                kernels.normed_mlp(&delta, input, mlp)?;
            }
            Mlp::Sparse(mixture) => {
                kernels.add_norm(&normed, residual, Some(&delta), delta_norm, &norms.before_mlp)?;
                kernels.mix(&delta, &normed, mixture)?;
            }
        }
        Ok(delta)
    }
}
