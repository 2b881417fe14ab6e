//! Which tensors of a checkpoint make up the decoder.

use std::ops::Range;

use anyhow::{Context, Result};
use candle_core::{DType, Tensor};
use paceline_kernels::{Kernels, Linear, Matrix, MatrixSource, Norm, Source};

use crate::ModelConfig;

const EMBEDDING: &str = "model.embed_tokens";
const HEAD: &str = "lm_head";

pub struct Weights {
    pub embedding: Matrix,
    pub layers: Vec<Layer>,
    pub final_norm: Norm,
    pub head: Linear,
}

pub struct Layer {
    pub attention_norm: Norm,
    pub qkv: Linear,
    pub attention_out: Linear,
    pub mlp_norm: Norm,
    pub gate_up: Linear,
    pub down: Linear,
}

/// Where named tensors come from.
pub trait TensorSource {
    /// The type that the matrices are stored in.
    fn dtype(&self, config: &ModelConfig) -> Result<DType>;

    /// About how many values there are to load.
    fn parameters(&self, config: &ModelConfig) -> f64 {
        config.parameters()
    }

    fn has(&self, name: &str) -> bool;

    /// A vector is a matrix of one column.
    fn find(&self, name: &str, shape: &[usize]) -> Result<Box<dyn MatrixSource>>;
}

impl Weights {
    pub fn load(kernels: &dyn Kernels, source: &dyn TensorSource, config: &ModelConfig) -> Result<Self> {
        let loader = Loader { kernels, source };
        let ModelConfig { hidden_size: hidden, intermediate_size: inner, heads, attention_bias, mlp_bias, .. } =
            *config;
        let surplus = format!("model.layers.{}.input_layernorm.weight", config.layers);
        anyhow::ensure!(
            !source.has(&surplus),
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

        let matrices = kernels.load_matrices(&stacks.iter().map(|stack| Source::Floats(stack)).collect::<Vec<_>>())?;
        let mut linears =
            matrices.into_iter().zip(stacks).map(|(matrix, stack)| Linear { parts: vec![matrix], bias: stack.bias });
        let mut next = || linears.next().context("a matrix for each stack");
        let norm = |name: &str| anyhow::Ok(Norm { weight: loader.vector(name, hidden)?, epsilon: config.norm_epsilon });
        let mut layers = Vec::new();
        for layer in 0..config.layers {
            layers.push(Layer {
                attention_norm: norm(&format!("model.layers.{layer}.input_layernorm.weight"))?,
                qkv: next()?,
                attention_out: next()?,
                mlp_norm: norm(&format!("model.layers.{layer}.post_attention_layernorm.weight"))?,
                gate_up: next()?,
                down: next()?,
            });
        }
        let head = next()?;
        let embedding = if config.tied_embeddings { head.parts[0].clone() } else { next()?.parts.remove(0) };
        Ok(Self { embedding, layers, final_norm: norm("model.norm.weight")?, head })
    }
}

struct Loader<'a> {
    kernels: &'a dyn Kernels,
    source: &'a dyn TensorSource,
}

impl Loader<'_> {
    fn vector(&self, name: &str, len: usize) -> Result<Tensor> {
        let stored = self.source.find(name, &[len])?.read(0..len)?;
        Ok(stored.flatten_all()?.to_device(self.kernels.device())?.to_dtype(DType::F32)?)
    }

    /// `parts` are the names and output counts of linear layers that take the same input.
    fn stack(&self, parts: &[(String, usize)], inputs: usize, has_bias: bool) -> Result<Stack> {
        let mut matrices = Vec::new();
        let mut biases = Vec::new();
        for (name, outputs) in parts {
            matrices.push(self.source.find(&format!("{name}.weight"), &[*outputs, inputs])?);
            if has_bias {
                biases.push(self.vector(&format!("{name}.bias"), *outputs)?);
            }
        }
        Ok(Stack { matrices, bias: has_bias.then(|| Tensor::cat(&biases, 0)).transpose()? })
    }
}

/// Linear layers on top of each other, to run as one matmul.
struct Stack {
    matrices: Vec<Box<dyn MatrixSource>>,
    bias: Option<Tensor>,
}

impl MatrixSource for Stack {
    fn shape(&self) -> (usize, usize) {
        (self.matrices.iter().map(|matrix| matrix.shape().0).sum(), self.matrices[0].shape().1)
    }

    fn read(&self, rows: Range<usize>) -> candle_core::Result<Tensor> {
        let mut pieces: Vec<Tensor> = Vec::new();
        let mut first = 0;
        for matrix in &self.matrices {
            let own = rows.start.saturating_sub(first)..rows.end.saturating_sub(first).min(matrix.shape().0);
            if !own.is_empty() {
                pieces.push(matrix.read(own)?);
            }
            first += matrix.shape().0;
        }
        if pieces.iter().any(|piece| piece.dtype() != pieces[0].dtype()) {
            pieces = pieces.iter().map(|piece| piece.to_dtype(DType::F32)).collect::<Result<_, _>>()?;
        }
        Tensor::cat(&pieces, 0)
    }
}
