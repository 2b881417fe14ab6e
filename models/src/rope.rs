//! The frequencies of rotary position embeddings.

use std::f32::consts::TAU;

use anyhow::{Context, Result, bail, ensure};
use serde_json::Value;

#[derive(Clone, Copy, Debug)]
pub struct Rope {
    base: f32,
    scaling: Scaling,
}

#[derive(Clone, Copy, Debug)]
enum Scaling {
    None,
    Linear {
        factor: f32,
    },
    /// Slows the frequencies that turn less than `low` times in the original context, keeps those
    /// that turn more than `high` times, and blends between.
    Llama3 {
        factor: f32,
        low: f32,
        high: f32,
        original_context: f32,
    },
}

impl Rope {
    /// Reads either layout of `config.json`: `rope_theta` with `rope_scaling`, or `rope_parameters`.
    pub fn new(config: &Value) -> Result<Self> {
        let sections = [&config["rope_scaling"], &config["rope_parameters"]];
        ensure!(
            sections.iter().all(|section| section.is_null() || section.is_object()),
            "rope_scaling and rope_parameters must be objects"
        );
        let field = |name: &str| {
            sections.into_iter().chain([config]).map(|section| &section[name]).find(|value| !value.is_null())
        };
        let number = |name: &str| -> Result<f32> {
            let value = field(name).with_context(|| format!("the RoPE scaling lacks {name}"))?;
            let number =
                value.as_f64().map(|number| number as f32).filter(|number| number.is_normal() && *number > 0.0);
            number.with_context(|| format!("{name} is {value}; it must be a positive number"))
        };

        if field("partial_rotary_factor").is_some() {
            ensure!(number("partial_rotary_factor")? == 1.0, "a partial_rotary_factor other than 1 is not supported");
        }
        let kind =
            sections.iter().flat_map(|section| [&section["rope_type"], &section["type"]]).find(|kind| !kind.is_null());
        let scaling = match kind {
            None => Scaling::None,
            Some(kind) if kind == "default" => Scaling::None,
            Some(kind) if kind == "linear" => Scaling::Linear { factor: number("factor")? },
            Some(kind) if kind == "llama3" => Scaling::Llama3 {
                factor: number("factor")?,
                low: number("low_freq_factor")?,
                high: number("high_freq_factor")?,
                original_context: number("original_max_position_embeddings")?,
            },
            Some(kind) => bail!("the RoPE type {kind} is not supported; default, linear and llama3 are"),
        };
        let base = if field("rope_theta").is_some() { number("rope_theta")? } else { 10_000.0 };
        Ok(Self { base, scaling })
    }

    /// Radians per position, for each pair of a head's dimensions.
    pub fn frequencies(self, head_size: usize) -> Vec<f32> {
        let unscaled = (0..head_size / 2).map(|pair| self.base.powf((2 * pair) as f32 / head_size as f32).recip());
        unscaled.map(|frequency| self.scaling.apply(frequency)).collect()
    }
}

impl Scaling {
    fn apply(self, frequency: f32) -> f32 {
        match self {
            Self::None => frequency,
            Self::Linear { factor } => frequency / factor,
            Self::Llama3 { factor, low, high, original_context } => {
                let turns = original_context * frequency / TAU;
                let kept = ((turns - low) / (high - low)).clamp(0.0, 1.0);
                (1.0 - kept) * frequency / factor + kept * frequency
            }
        }
    }
}
