//! The matrices that make up the decoder, found and checked before any is read.

use anyhow::Result;
use candle_core::DType;
use paceline_kernels::{Format, MatrixSource};

use crate::ModelConfig;
use crate::module::{EMBEDDING, HEAD, Module, Role};
use crate::precision::Width;
use crate::quantised::Dequantised;
use crate::source::{TensorSource, Weight};

pub struct Plan {
    /// In the order in which a step reads them, so that prefetching runs on from one into the next. A layer has
    /// its queries, keys and values, attention's output, any router, and gate with up and down for each MLP. Then
    /// come the head and, if it is another matrix, the embedding.
    pub linears: Vec<LinearPlan>,
}

/// Matrices that take the same input.
pub struct LinearPlan {
    pub purpose: Purpose,
    pub parts: Vec<Part>,
    pub biases: Vec<Box<dyn MatrixSource>>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Purpose {
    Projection,
    /// Of a dense MLP.
    GateUp,
    /// Its experts follow it.
    Router,
    Expert,
    /// It is the embedding too if none follows.
    Head,
    Embedding,
}

pub struct Part {
    pub name: String,
    pub weight: Weight,
    pub convert_to: Option<Width>,
}

impl Plan {
    pub fn new(source: &dyn TensorSource, config: &ModelConfig, conversion: Option<Width>) -> Result<Self> {
        let mut planner = Planner { source, config, conversion, linears: Vec::new(), unaligned: Vec::new() };
        for (index, kind) in config.layers.iter().enumerate() {
            let layer = format!("model.layers.{index}");
            planner.attention(&layer)?;
            match kind.sparse {
                true => planner.experts(&format!("{layer}.mlp"))?,
                false => planner.mlp(
                    &format!("{layer}.mlp"),
                    config.intermediate_size,
                    config.mlp_bias,
                    [Purpose::GateUp, Purpose::Projection],
                )?,
            }
        }
        let tables = match source.shared_table()? {
            Some(name) => vec![(name, Role::Embedding)],
            None => vec![(HEAD, Role::Head), (EMBEDDING, Role::Embedding)],
        };
        for ((name, role), purpose) in tables.into_iter().zip([Purpose::Head, Purpose::Embedding]) {
            planner.add(&[(name.into(), config.vocab_size)], config.hidden_size, role, purpose, false)?;
        }
        if let Some(first) = planner.unaligned.first() {
            let (count, unit) = (planner.unaligned.len(), Format::ALIGNMENT);
            tracing::warn!(
                "{count} matrices, such as {first}, are kept as floats: their widths are no multiple of {unit}"
            );
        }
        Ok(Self { linears: planner.linears })
    }

    pub fn parameters(&self) -> f64 {
        self.parts().map(Part::parameters).sum()
    }

    /// About how much memory the matrices will take.
    pub fn bytes(&self, dtype: DType) -> f64 {
        self.parts().map(|part| part.parameters() * part.bytes_per_weight(dtype)).sum()
    }

    fn parts(&self) -> impl Iterator<Item = &Part> {
        self.linears.iter().flat_map(|linear| &linear.parts)
    }
}

impl Part {
    fn parameters(&self) -> f64 {
        let (outputs, inputs) = self.weight.source().shape();
        outputs as f64 * inputs as f64
    }

    fn bytes_per_weight(&self, dtype: DType) -> f64 {
        let format = match (&self.weight, self.convert_to) {
            (Weight::Floats(_), None) => return dtype.size_in_bytes() as f64,
            (Weight::Floats(source), Some(Width::Fp8)) => Format::Fp8 { group: source.shape().1 },
            (Weight::Floats(_), Some(Width::Int4)) => Format::Int4 { group: Format::ALIGNMENT, zero_points: true },
            (Weight::Quantised(source), _) => source.format(),
        };
        match format {
            Format::Fp8 { group } => 1.0 + 4.0 / group as f64,
            Format::Int4 { group, .. } => 0.5 + 2.5 / group as f64,
        }
    }
}

struct Planner<'a> {
    source: &'a dyn TensorSource,
    config: &'a ModelConfig,
    conversion: Option<Width>,
    linears: Vec<LinearPlan>,
    /// Matrices that would be quantised if the kernels took their width.
    unaligned: Vec<String>,
}

impl Planner<'_> {
    fn attention(&mut self, layer: &str) -> Result<()> {
        let ModelConfig { hidden_size: hidden, heads, qkv_bias, attention_out_bias, .. } = *self.config;
        let part = |name, outputs| (format!("{layer}.self_attn.{name}_proj"), outputs);
        let qkv = [part("q", heads.query_width()), part("k", heads.kv_width()), part("v", heads.kv_width())];
        self.add(&qkv, hidden, Role::Projection, Purpose::Projection, qkv_bias)?;
        self.add(&[part("o", hidden)], heads.query_width(), Role::Projection, Purpose::Projection, attention_out_bias)
    }

    fn mlp(&mut self, mlp: &str, inner: usize, has_bias: bool, [first, second]: [Purpose; 2]) -> Result<()> {
        let (part, hidden) = (|name, outputs| (format!("{mlp}.{name}_proj"), outputs), self.config.hidden_size);
        self.add(&[part("gate", inner), part("up", inner)], hidden, Role::Projection, first, has_bias)?;
        self.add(&[part("down", hidden)], inner, Role::Projection, second, has_bias)
    }

    fn experts(&mut self, mlp: &str) -> Result<()> {
        let ModelConfig { hidden_size: hidden, experts, .. } = *self.config;
        let (inner, all) = (experts.intermediate_size, format!("{mlp}.experts"));
        self.add(&[(format!("{mlp}.gate"), experts.count)], hidden, Role::Router, Purpose::Router, false)?;
        let (gate_up, down) = ([(format!("{all}.gate_up_proj"), 2 * inner)], [(format!("{all}.down_proj"), hidden)]);
        for expert in 0..experts.count {
            if self.source.has(&gate_up[0].0) {
                self.add(&gate_up, hidden, Role::FusedExpert(expert), Purpose::Expert, false)?;
                self.add(&down, inner, Role::FusedExpert(expert), Purpose::Expert, false)?;
            } else {
                self.mlp(&format!("{all}.{expert}"), inner, false, [Purpose::Expert; 2])?;
            }
        }
        Ok(())
    }

    /// `parts` are names and numbers of outputs.
    fn add(
        &mut self,
        parts: &[(String, usize)],
        inputs: usize,
        role: Role,
        purpose: Purpose,
        has_bias: bool,
    ) -> Result<()> {
        let mut linear = LinearPlan { purpose, parts: Vec::new(), biases: Vec::new() };
        for (name, outputs) in parts {
            linear.parts.push(self.part(Module { name: name.clone(), role, outputs: *outputs, inputs })?);
            if has_bias {
                linear.biases.push(self.source.vector(&format!("{name}.bias"), *outputs)?);
            }
        }
        self.linears.push(linear);
        Ok(())
    }

    fn part(&mut self, module: Module) -> Result<Part> {
        let (weight, is_aligned) = (self.source.matrix(&module)?, module.inputs.is_multiple_of(Format::ALIGNMENT));
        let convert_to = self.conversion.and_then(|width| width.for_module(&module, self.config));
        if !is_aligned && (convert_to.is_some() || matches!(weight, Weight::Quantised(_))) {
            self.unaligned.push(module.name.clone());
        }
        let kernels_take = |format| match (module.role, format) {
            (Role::Router, _) | (Role::Embedding, Format::Int4 { .. }) => false,
            _ => is_aligned,
        };
        let weight = match weight {
            Weight::Quantised(codes) if !kernels_take(codes.format()) => Weight::Floats(Box::new(Dequantised(codes))),
            weight => weight,
        };
        Ok(Part { name: module.name, weight, convert_to: convert_to.filter(|_| is_aligned) })
    }
}
