//! A causal language model: an embedding, decoder layers, a norm and a head.

use candle_core::{Result, Tensor};
use paceline_kernels::{Kernels, Linear, Matrix, Norm};

use super::Pass;
use super::decoder_layer::{DecoderLayer, Hidden};
use crate::kv_pool::{CacheSpec, KvPool};
use crate::manifest::{Buffer, EmbeddingWeights, RotaryTable, Scope, Slot};
use crate::module::{Module, Role};
use crate::parallel::Split;

#[derive(Clone, Copy)]
pub struct ModelShape {
    pub vocab_size: usize,
    pub hidden_size: usize,
    /// The longest sequence that the model was made for.
    pub context_len: usize,
    pub tied_embeddings: bool,
    pub embedding_scale: f32,
}

pub struct Model {
    pub shape: ModelShape,
    embedding: Slot<Matrix>,
    rotary_tables: Vec<RotaryTable>,
    layers: Vec<DecoderLayer>,
    norm: Slot<Norm>,
    head: Slot<Linear>,
    residual: Buffer,
    delta: Buffer,
    normed: Buffer,
    picked_residual: Buffer,
    picked_mixed: Buffer,
}

impl Model {
    /// `embedding` and `head` are names. There is at least one layer.
    pub fn new(
        root: &Scope,
        shape: ModelShape,
        embedding: &str,
        layers: Vec<DecoderLayer>,
        norm: Slot<Norm>,
        head: &str,
    ) -> Self {
        let ModelShape { vocab_size, hidden_size, .. } = shape;
        let table = |name, role| Module {
            name: root.name_of(name),
            role,
            split: Split::Replicated,
            outputs: vocab_size,
            inputs: hidden_size,
        };
        let (embedding, head) = root.embeddings(EmbeddingWeights {
            embedding: table(embedding, Role::Embedding),
            head: table(head, Role::Head),
            tied: shape.tied_embeddings,
        });
        let mut activations = root.activations();
        Self {
            shape,
            embedding,
            rotary_tables: activations.rotary_tables().into(),
            norm,
            head,
            residual: activations.f32_buffer("residual", hidden_size),
            delta: activations.buffer("delta", hidden_size),
            normed: activations.buffer("normed", hidden_size),
            picked_residual: activations.f32_buffer("picked_residual", hidden_size),
            picked_mixed: activations.buffer("picked_mixed", layers[layers.len() - 1].mixer.output().inputs),
            layers,
        }
    }

    /// One for each layer.
    pub fn caches(&self) -> Vec<CacheSpec> {
        self.layers.iter().map(|layer| layer.mixer.cache()).collect()
    }

    /// Fills `out` with the head's input for each token that the batch picks.
    pub fn forward(&self, pass: Pass, pool: &KvPool, out: &Tensor) -> Result<()> {
        let Pass { kernels, batch, .. } = pass;
        let hidden = self.hidden(self.residual.rows(batch.rows())?)?;
        kernels.embed(&hidden.residual, &self.embedding, self.shape.embedding_scale, batch)?;
        self.rotary_tables.iter().try_for_each(|table| table.compute(kernels, batch))?;
        for (index, layer) in self.layers.iter().enumerate() {
            let mixed = layer.mix(pass, &hidden, self.layers[..index].last(), pool.view(index))?;
            if index + 1 < self.layers.len() {
                layer.feed_forward(pass, &hidden, &mixed)?;
            } else if !batch.picks().is_empty() {
                // After the last write to the cache, only the picked tokens matter.
                let picked = self.hidden(picks_of(pass, &hidden.residual, &self.picked_residual)?)?;
                layer.feed_forward(pass, &picked, &picks_of(pass, &mixed, &self.picked_mixed)?)?;
                kernels.add_norm(
                    out,
                    &picked.residual,
                    Some(&picked.delta),
                    layer.post_mlp_norm.as_deref(),
                    &self.norm,
                )?;
            }
        }
        Ok(())
    }

    pub fn logits(&self, kernels: &dyn Kernels, out: &Tensor, hidden: &Tensor) -> Result<()> {
        kernels.linear(out, hidden, &self.head)
    }

    fn hidden(&self, residual: Tensor) -> Result<Hidden> {
        let rows = residual.dim(0)?;
        Ok(Hidden { residual, delta: self.delta.rows(rows)?, normed: self.normed.rows(rows)? })
    }
}

fn picks_of(Pass { kernels, batch, .. }: Pass, all: &Tensor, room: &Buffer) -> Result<Tensor> {
    if batch.picks().len() == batch.rows() {
        return Ok(all.clone());
    }
    let picked = room.rows(batch.picks().len())?;
    kernels.gather_picks(&picked, all, batch)?;
    Ok(picked)
}
