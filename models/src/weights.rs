//! The decoder's weights on their device.

use anyhow::{Context, Result};
use candle_core::{DType, Tensor};
use paceline_kernels::{
    CacheScales, Experts, HeadNorms, Kernels, Linear, Matrix, MatrixSource, Mixture, Norm, Quantiser,
};

use crate::ModelConfig;
use crate::config::ExpertShape;
use crate::plan::{LinearPlan, Part, Plan, Purpose};
use crate::precision::Width;
use crate::source::{TensorSource, Weight};
use crate::stack::stack;

pub struct Weights {
    pub embedding: Matrix,
    pub layers: Vec<Layer>,
    pub final_norm: Norm,
    pub head: Linear,
    /// What the matrices take.
    pub bytes: usize,
}

pub struct Layer {
    pub norms: Norms,
    pub qkv: Linear,
    pub cache_scales: CacheScales,
    pub attention_out: Linear,
    pub mlp: Mlp,
}

pub struct Norms {
    pub before_attention: Norm,
    pub heads: Option<HeadNorms>,
    pub after_attention: Option<Norm>,
    pub before_mlp: Norm,
    pub after_mlp: Option<Norm>,
}

pub enum Mlp {
    Dense { gate_up: Linear, down: Linear },
    Sparse(Mixture),
}

impl Weights {
    pub fn load(
        kernels: &dyn Kernels,
        source: &dyn TensorSource,
        config: &ModelConfig,
        linears: Vec<Stacked>,
        fp8_cache: bool,
    ) -> Result<Self> {
        let loader = Loader { kernels, source, config };
        let norms = (0..config.layers.len()).map(|layer| loader.norms(layer)).collect::<Result<Vec<_>>>()?;
        let final_norm = loader.norm("model.norm", config.hidden_size)?;
        let cache_scales = loader.cache_scales(fp8_cache)?;
        source.check_nothing_is_left()?;

        let linears = loader.linears(linears)?;
        let bytes = linears.iter().flat_map(|linear| &linear.parts).map(Matrix::bytes).sum();
        let mut linears = linears.into_iter();
        let mut next = || linears.next().context("a linear layer for each that was planned");
        let mut layers = Vec::new();
        for ((kind, norms), cache_scales) in config.layers.iter().zip(norms).zip(cache_scales) {
            let (qkv, attention_out) = (next()?, next()?);
            let mlp = match kind.sparse {
                true => Mlp::Sparse(kernels.mixture(experts(config.experts, &mut next)?)?),
                false => Mlp::Dense { gate_up: next()?, down: next()? },
            };
            layers.push(Layer { norms, qkv, cache_scales, attention_out, mlp });
        }
        let head = next()?;
        let embedding = linears.next().as_ref().unwrap_or(&head).parts[0].clone();
        Ok(Self { embedding, layers, final_norm, head, bytes })
    }
}

fn experts(shape: ExpertShape, next: &mut impl FnMut() -> Result<Linear>) -> Result<Experts> {
    let router = next()?.parts.remove(0);
    let (gate_up, down) = (0..shape.count).map(|_| Ok((next()?, next()?))).collect::<Result<_>>()?;
    Ok(Experts { router, gate_up, down, chosen: shape.chosen, normalise: shape.normalise })
}

struct Loader<'a> {
    kernels: &'a dyn Kernels,
    source: &'a dyn TensorSource,
    config: &'a ModelConfig,
}

impl Loader<'_> {
    fn norms(&self, layer: usize) -> Result<Norms> {
        let ModelConfig { family, hidden_size, heads, .. } = *self.config;
        let norm = |name: &str, len| self.norm(&format!("model.layers.{layer}.{name}"), len);
        let of_output = |name| family.output_norms.then(|| norm(name, hidden_size)).transpose();
        let of_heads = || {
            anyhow::Ok(HeadNorms {
                query: norm("self_attn.q_norm", heads.size)?,
                key: norm("self_attn.k_norm", heads.size)?,
            })
        };
        let before_mlp = if family.output_norms { "pre_feedforward_layernorm" } else { "post_attention_layernorm" };
        Ok(Norms {
            before_attention: norm("input_layernorm", hidden_size)?,
            heads: family.head_norms.then(of_heads).transpose()?,
            after_attention: of_output("post_attention_layernorm")?,
            before_mlp: norm(before_mlp, hidden_size)?,
            after_mlp: of_output("post_feedforward_layernorm")?,
        })
    }

    fn norm(&self, name: &str, len: usize) -> Result<Norm> {
        let stored = read_vector(&*self.source.vector(&format!("{name}.weight"), len)?)?;
        let weight = (stored + self.config.family.norm_offset)?.to_device(self.kernels.device())?;
        Ok(Norm { weight, epsilon: self.config.norm_epsilon })
    }

    /// For each layer.
    fn cache_scales(&self, fp8_cache: bool) -> Result<Vec<CacheScales>> {
        let layers = self.config.layers.len();
        if !fp8_cache {
            return Ok(vec![CacheScales::ONE; layers]);
        }
        let all = (0..layers).map(|layer| self.source.cache_scales(layer)).collect::<Result<Vec<_>>>()?;
        match all.iter().filter(|&&scales| scales != CacheScales::ONE).count() {
            0 => tracing::info!("the FP8 cache is unscaled: the checkpoint has no k_scale or v_scale other than 1"),
            scaled => tracing::info!("the FP8 cache uses the checkpoint's scales in {scaled} of {layers} layers"),
        }
        Ok(all)
    }

    fn linears(&self, stacked: Vec<Stacked>) -> Result<Vec<Linear>> {
        let sources: Vec<_> = stacked.iter().flat_map(|linear| &linear.parts).map(Weight::source).collect();
        let mut matrices = self.kernels.load_matrices(&sources)?.into_iter();
        let linear = |Stacked { parts, bias, .. }| {
            let upload =
                |bias: Tensor| bias.to_dtype(self.kernels.activation_dtype())?.to_device(self.kernels.device());
            Ok(Linear { parts: matrices.by_ref().take(parts.len()).collect(), bias: bias.map(upload).transpose()? })
        };
        stacked.into_iter().map(linear).collect()
    }
}

/// A linear layer as the kernels will get it, in as few matrices as the formats allow. They have not been read yet.
pub struct Stacked {
    pub purpose: Purpose,
    pub parts: Vec<Weight>,
    /// On the CPU.
    pub bias: Option<Tensor>,
}

impl Stacked {
    pub fn all(plan: Plan) -> Result<Vec<Self>> {
        plan.linears.into_iter().map(Self::new).collect()
    }

    fn new(LinearPlan { purpose, parts, biases }: LinearPlan) -> Result<Self> {
        let convert = |Part { name, weight, convert_to }| match (weight, convert_to) {
            (Weight::Floats(floats), Some(Width::Fp8)) => (name, Weight::Quantised(Box::new(Quantiser::fp8(floats)))),
            (Weight::Floats(floats), Some(Width::Int4)) => (name, Weight::Quantised(Box::new(Quantiser::int4(floats)))),
            (weight, _) => (name, weight),
        };
        let biases = biases.iter().map(|bias| read_vector(&**bias)).collect::<Result<Vec<_>>>()?;
        let bias = (!biases.is_empty()).then(|| Tensor::cat(&biases, 0)).transpose()?;
        Ok(Self { purpose, parts: stack(parts.into_iter().map(convert).collect()), bias })
    }
}

/// As `f32`, on the CPU.
fn read_vector(source: &dyn MatrixSource) -> Result<Tensor> {
    Ok(source.read(0..source.shape().0)?.flatten_all()?.to_dtype(DType::F32)?)
}
