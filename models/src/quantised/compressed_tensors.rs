//! The settings of `quant_method: compressed-tensors`.

use anyhow::{Context, Result, bail, ensure};
use serde::Deserialize;
use serde_json::{Map, Value};

use super::{Pattern, Rules, Scheme, WHOLE, block_size, group_size, refuse};
use crate::json::fields;

#[derive(Deserialize)]
struct Settings {
    #[serde(default)]
    config_groups: Map<String, Value>,
    #[serde(default)]
    ignore: Vec<String>,
    format: Option<String>,
}

/// What a group says of activations is not needed: they are at least as exact here.
#[derive(Deserialize)]
struct Group {
    targets: Vec<String>,
    format: Option<String>,
    weights: Option<Weights>,
}

#[derive(Default, Deserialize)]
struct Weights {
    num_bits: Option<u32>,
    r#type: Option<String>,
    strategy: Option<String>,
    group_size: Option<i64>,
    block_structure: Option<[i64; 2]>,
    symmetric: Option<bool>,
    #[serde(default)]
    actorder: Value,
}

pub fn rules(json: &Value) -> Result<Rules> {
    refuse(json, &["transform_config", "moe_sparsity_config"])?;
    // Weights that are pruned but stored densely are like any others.
    if json["sparsity_config"]["format"] != "dense" {
        refuse(json, &["sparsity_config"])?;
    }
    let settings: Settings = fields(json)?;
    let mut targets = Vec::new();
    for (name, group) in &settings.config_groups {
        let in_group = || format!("in the config group {name:?}");
        let group = if group.is_array() { Group::preset(name, group) } else { fields(group) };
        let Group { targets: names, format, weights } = group.with_context(in_group)?;
        let format = format.as_deref().or(settings.format.as_deref());
        let scheme = weights.map(|weights| weights.scheme(format)).transpose().with_context(in_group)?;
        targets.extend(names.into_iter().map(|target| (target, scheme)));
    }
    // A name outranks a regular expression, which outranks a class. The last group to list a target has it.
    targets.reverse();
    targets.sort_by_cached_key(|(target, _)| (class(target).is_some(), target.starts_with("re:"), target.clone()));
    let all = settings.ignore.into_iter().map(|name| (name, None)).chain(targets);
    let ordered = all.map(|(name, scheme)| Ok((pattern(name)?, scheme))).collect::<Result<_>>()?;
    Ok(Rules { ordered, unsure: Vec::new() })
}

fn class(name: &str) -> Option<Pattern> {
    match name {
        "Linear" => Some(Pattern::Linear),
        "Embedding" | "Gemma3TextScaledWordEmbedding" => Some(Pattern::Embedding),
        _ => None,
    }
}

fn pattern(name: String) -> Result<Pattern> {
    match name.strip_prefix("re:") {
        Some(regex) => Pattern::regex(regex),
        None => Ok(class(&name).unwrap_or(Pattern::Exact(name))),
    }
}

impl Group {
    /// A group that is only a list of targets has the name of one of compressed-tensors' presets.
    fn preset(name: &str, targets: &Value) -> Result<Self> {
        let weights = |kind: &str, bits, strategy: &str| Weights {
            r#type: Some(kind.into()),
            num_bits: Some(bits),
            strategy: Some(strategy.into()),
            ..Weights::default()
        };
        let int4 = || Weights { group_size: Some(128), ..weights("int", 4, "group") };
        let weights = match name.to_uppercase().as_str() {
            "UNQUANTIZED" => None,
            "FP8" => Some(weights("float", 8, "tensor")),
            "FP8_DYNAMIC" => Some(weights("float", 8, "channel")),
            "FP8_BLOCK" => Some(Weights { block_structure: Some([128, 128]), ..weights("float", 8, "block") }),
            "W4A16" | "W4A8" | "W4A4" | "W4AFP8" => Some(int4()),
            "W4A16_ASYM" => Some(Weights { symmetric: Some(false), ..int4() }),
            // The other presets have other widths, codebooks, or scales that are stored as exponents.
            _ => bail!(
                "the preset {name} is not supported; FP8, FP8_DYNAMIC, FP8_BLOCK, W4A16, W4A16_ASYM, W4A8, W4A4, \
                 W4AFP8 and UNQUANTIZED are"
            ),
        };
        Ok(Self { targets: fields(targets)?, format: None, weights })
    }
}

impl Weights {
    fn scheme(self, format: Option<&str>) -> Result<Scheme> {
        let kind = self.r#type.as_deref().unwrap_or("int");
        let bits = self.num_bits.unwrap_or(8);
        let implied = self.group_size.map_or("tensor", |size| if size > 0 { "group" } else { "channel" });
        let strategy = self.strategy.as_deref().unwrap_or(implied);
        let symmetric = self.symmetric.unwrap_or(true);
        let group = || group_size("group_size", self.group_size.context("it lacks group_size")?);
        let unsupported = || format!("the strategy {strategy:?} is not supported for {bits}-bit weights");
        match (kind, bits, format) {
            ("float", 8, None | Some("float-quantized" | "naive-quantized" | "mixed-precision")) => {
                ensure!(symmetric, "FP8 weights that are not symmetric are not supported");
                let block = match strategy {
                    "tensor" | "channel" => None,
                    "group" => Some([1, group()?]),
                    "block" => {
                        Some(block_size("block_structure", self.block_structure.context("it lacks block_structure")?)?)
                    }
                    _ => bail!(unsupported()),
                };
                Ok(Scheme::Fp8 { block })
            }
            ("int", 4, None | Some("pack-quantized" | "mixed-precision")) => {
                let group = match strategy {
                    "channel" => WHOLE,
                    "group" => group()?,
                    _ => bail!(unsupported()),
                };
                Ok(Scheme::Packed { group, symmetric, reordered: self.actorder == "group" || self.actorder == true })
            }
            _ => bail!(
                "weights of type {kind:?} with num_bits {bits} in the format {:?} are not supported; 8-bit float \
                 (float-quantized) and 4-bit int (pack-quantized) are",
                format.unwrap_or_default(),
            ),
        }
    }
}
