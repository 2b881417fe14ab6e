//! Which tensors of a checkpoint make up the decoder.

use std::ops::Range;

use anyhow::{Context, Result};
use candle_core::{DType, Tensor};
use paceline_kernels::{Kernels, Matrix, MatrixSource};

use crate::ModelConfig;
use crate::checkpoint::{Checkpoint, Stored};

const EMBEDDING: &str = "model.embed_tokens";
const HEAD: &str = "lm_head";

pub struct Weights {
    pub embedding: Matrix,
    pub layers: Vec<Layer>,
    pub final_norm: Tensor,
    pub head: Matrix,
}

pub struct Layer {
    pub attention_norm: Tensor,
    pub qkv: Linear,
    pub attention_out: Linear,
    pub mlp_norm: Tensor,
    pub gate_up: Linear,
    pub down: Linear,
}

pub struct Linear {
    pub matrix: Matrix,
    pub bias: Option<Tensor>,
}

/// The type that the checkpoint's matrices are stored in.
pub fn stored_dtype(checkpoint: &Checkpoint, config: &ModelConfig) -> Result<DType> {
    let shape = [config.hidden_size, config.intermediate_size];
    Ok(checkpoint.find("model.layers.0.mlp.down_proj.weight", &shape)?.dtype)
}

impl Weights {
    pub fn load(kernels: &Kernels, checkpoint: &Checkpoint, config: &ModelConfig, dtype: DType) -> Result<Self> {
        let loader = Loader { kernels, checkpoint };
        let ModelConfig { hidden_size: hidden, intermediate_size: inner, heads, attention_bias, mlp_bias, .. } =
            *config;
        let surplus = format!("model.layers.{}.input_layernorm.weight", config.layers);
        anyhow::ensure!(
            !checkpoint.has(&surplus),
            "config.json has {} layers, but the weights go on with {surplus}",
            config.layers
        );

        // In the order in which a step reads them, so that prefetching runs on from one into the next.
        let mut stacks = Vec::new();
        for layer in 0..config.layers {
            let part = |name, outputs| (format!("model.layers.{layer}.{name}"), outputs);
            let qkv = [
                part("self_attn.q_proj", heads.query_width()),
                part("self_attn.k_proj", heads.kv_width()),
                part("self_attn.v_proj", heads.kv_width()),
            ];
            stacks.push(loader.stack(&qkv, hidden, attention_bias)?);
            stacks.push(loader.stack(&[part("self_attn.o_proj", hidden)], heads.query_width(), attention_bias)?);
            stacks.push(loader.stack(&[part("mlp.gate_proj", inner), part("mlp.up_proj", inner)], hidden, mlp_bias)?);
            stacks.push(loader.stack(&[part("mlp.down_proj", hidden)], inner, mlp_bias)?);
        }
        let tables: &[&str] = if config.tied_embeddings { &[EMBEDDING] } else { &[HEAD, EMBEDDING] };
        for &name in tables {
            stacks.push(loader.stack(&[(name.to_owned(), config.vocab_size)], hidden, false)?);
        }

        let matrices = kernels.load_matrices(dtype, &stacks)?;
        let mut linears = matrices.into_iter().zip(stacks).map(|(matrix, stack)| Linear { matrix, bias: stack.bias });
        let mut next = || linears.next().context("a matrix for each stack");
        let mut layers = Vec::new();
        for layer in 0..config.layers {
            layers.push(Layer {
                attention_norm: loader.vector(&format!("model.layers.{layer}.input_layernorm.weight"), hidden)?,
                qkv: next()?,
                attention_out: next()?,
                mlp_norm: loader.vector(&format!("model.layers.{layer}.post_attention_layernorm.weight"), hidden)?,
                gate_up: next()?,
                down: next()?,
            });
        }
        let head = next()?.matrix;
        let embedding = if config.tied_embeddings { head.clone() } else { next()?.matrix };
        Ok(Self { embedding, layers, final_norm: loader.vector("model.norm.weight", hidden)?, head })
    }
}

struct Loader<'a> {
    kernels: &'a Kernels,
    checkpoint: &'a Checkpoint,
}

impl Loader<'_> {
    fn vector(&self, name: &str, len: usize) -> Result<Tensor> {
        let stored = self.checkpoint.find(name, &[len])?.read_rows(0..len)?;
        Ok(stored.flatten_all()?.to_dtype(DType::F32)?.to_device(self.kernels.device())?)
    }

    /// `parts` are the names and output counts of linear layers that take the same input.
    fn stack(&self, parts: &[(String, usize)], inputs: usize, has_bias: bool) -> Result<Stack> {
        let mut matrices = Vec::new();
        let mut biases = Vec::new();
        for (name, outputs) in parts {
            matrices.push(self.checkpoint.find(&format!("{name}.weight"), &[*outputs, inputs])?);
            if has_bias {
                biases.push(self.vector(&format!("{name}.bias"), *outputs)?);
            }
        }
        Ok(Stack { matrices, bias: has_bias.then(|| Tensor::cat(&biases, 0)).transpose()? })
    }
}

/// Linear layers on top of each other, to run as one matmul.
struct Stack {
    matrices: Vec<Stored>,
    bias: Option<Tensor>,
}

impl MatrixSource for Stack {
    fn shape(&self) -> (usize, usize) {
        (self.matrices.iter().map(|matrix| matrix.rows).sum(), self.matrices[0].columns)
    }

    fn read(&self, rows: Range<usize>) -> candle_core::Result<Tensor> {
        let mut pieces = Vec::new();
        let mut first = 0;
        for matrix in &self.matrices {
            let own = rows.start.saturating_sub(first)..rows.end.saturating_sub(first).min(matrix.rows);
            if !own.is_empty() {
                pieces.push(matrix.read_rows(own)?.to_dtype(self.matrices[0].dtype)?);
            }
            first += matrix.rows;
        }
        Tensor::cat(&pieces, 0)
    }
}
