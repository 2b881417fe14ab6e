//! A folder's safetensors files, as the tensors of a text model.

mod cache_scales;
mod stored;

use std::cell::Cell;
use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::path::{Component, Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use candle_core::DType;
use paceline_core::read_text_file;
use paceline_kernels::{CacheScales, MatrixSource};
use serde::Deserialize;

pub use self::stored::{FLOATS, Stored};
use crate::ModelConfig;
use crate::module::{EMBEDDING, HEAD, Module, Role, text_name};
use crate::source::{TensorSource, Weight};

pub const SINGLE_FILE: &str = "model.safetensors";
pub const INDEX_FILE: &str = "model.safetensors.index.json";
/// What is computed anew here, the scales of activations, and those of keys and values, which only an FP8 cache reads.
const NOT_NEEDED: [&str; 14] = [
    "inv_freq",
    "cos_cached",
    "sin_cached",
    "weight_shape",
    "activation_scale",
    "input_scale",
    "input_scale_ub",
    "input_zero_point",
    "output_scale",
    "q_scale",
    "k_scale",
    "v_scale",
    "kv_scale",
    "prob_scale",
];

pub struct Checkpoint<'a> {
    folder: PathBuf,
    config: &'a ModelConfig,
    /// By their names in a text model, each with whether it has been asked for.
    tensors: BTreeMap<String, (Stored, Cell<bool>)>,
}

/// The files that an index names.
pub fn shard_names(index: &Path) -> Result<BTreeSet<String>> {
    #[derive(Deserialize)]
    struct Index {
        weight_map: HashMap<String, String>,
    }
    let parsed: Index =
        serde_json::from_str(&read_text_file(index)?).with_context(|| format!("cannot use {}", index.display()))?;
    let names: BTreeSet<String> = parsed.weight_map.into_values().collect();
    for name in &names {
        let inside = Path::new(name).components().all(|part| matches!(part, Component::Normal(_) | Component::CurDir));
        ensure!(inside, "{} names {name:?}, which is outside its folder", index.display());
    }
    Ok(names)
}

impl<'a> Checkpoint<'a> {
    pub fn open(folder: &Path, config: &'a ModelConfig) -> Result<Self> {
        let names = if folder.join(SINGLE_FILE).exists() {
            BTreeSet::from([SINGLE_FILE.to_owned()])
        } else if folder.join(INDEX_FILE).exists() {
            shard_names(&folder.join(INDEX_FILE))?
        } else {
            bail!("{} has no weights: neither {SINGLE_FILE} nor {INDEX_FILE} is there", folder.display());
        };
        let mut tensors = BTreeMap::new();
        for path in names.iter().map(|name| folder.join(name)) {
            let cannot_use = || format!("cannot use the weight file {}", path.display());
            for stored in stored::tensors_in(&path).with_context(cannot_use)? {
                let name =
                    if config.family.can_be_multimodal() { text_name(&stored.name) } else { Some(stored.name.clone()) };
                tensors.extend(name.map(|name| (name, (stored, Cell::new(false)))));
            }
        }
        Ok(Self { folder: folder.to_owned(), config, tensors })
    }

    fn stored(&self, name: &str) -> Result<Stored> {
        let lacking = || format!("the weights in {} lack the tensor {name}", self.folder.display());
        let (stored, is_used) = self.tensors.get(name).with_context(lacking)?;
        is_used.set(true);
        Ok(stored.clone())
    }

    /// `part` is such as `weight` or `qzeros`.
    pub fn tensor(&self, module: &Module, part: &str) -> Result<Stored> {
        let stored = self.stored(&module.tensor_name(part))?;
        match module.role {
            Role::FusedExpert(index) => stored.part(index, self.config.experts.count),
            _ => Ok(stored),
        }
    }

    pub fn optional(&self, module: &Module, part: &str) -> Result<Option<Stored>> {
        self.has(&module.tensor_name(part)).then(|| self.tensor(module, part)).transpose()
    }

    pub fn has_awq_or_gptq_codes(&self) -> bool {
        self.tensors.keys().any(|name| name.ends_with(".qweight"))
    }

    /// The tensor with a matrix's values or codes, in whatever format.
    fn values(&self, name: &str) -> Option<&Stored> {
        let names = [".qweight", ".weight_packed", ".weight", ""].map(|part| format!("{name}{part}"));
        names.iter().find_map(|name| self.tensors.get(name)).map(|(stored, _)| stored)
    }
}

impl TensorSource for Checkpoint<'_> {
    fn dtype(&self) -> DType {
        let telling = ["model.layers.0.self_attn.v_proj", EMBEDDING];
        telling.iter().find_map(|name| self.values(name)?.float_type()).unwrap_or(self.config.dtype)
    }

    fn has(&self, name: &str) -> bool {
        self.tensors.contains_key(name)
    }

    /// As in transformers, a head that differs from the embedding counts, whatever the config says.
    fn shared_table(&self) -> Result<Option<&'static str>> {
        match (self.config.tied_embeddings, self.values(EMBEDDING), self.values(HEAD)) {
            (false, ..) => Ok(None),
            (true, _, None) => Ok(Some(EMBEDDING)),
            (true, None, Some(_)) => Ok(Some(HEAD)),
            (true, Some(embedding), Some(head)) if head.float_type().is_some() && head.equals(embedding)? => {
                self.stored(&format!("{HEAD}.weight")).map(|_| Some(EMBEDDING))
            }
            _ => Ok(None),
        }
    }

    fn vector(&self, name: &str, len: usize) -> Result<Box<dyn MatrixSource>> {
        Ok(Box::new(self.stored(name)?.checked(FLOATS, &[len])?))
    }

    fn matrix(&self, module: &Module) -> Result<Weight> {
        let Some(values) = self.values(&module.name) else {
            bail!("the weights in {} lack the tensor {}", self.folder.display(), module.tensor_name("weight"));
        };
        let (is_plain, dtype) = (values.float_type().is_some(), values.dtype);
        let verdict = self.config.quantisation.as_ref().map(|rules| rules.verdict(module)).transpose()?;
        match verdict.map(|verdict| (verdict.scheme, verdict.may_be_plain)) {
            None | Some((_, true)) if is_plain => {
                let weight = self.tensor(module, "weight")?.checked(FLOATS, &[module.outputs, module.inputs])?;
                Ok(Weight::Floats(Box::new(weight)))
            }
            None => bail!("{values} is {dtype:?}, but config.json has no quantization_config to say how to read that"),
            Some((None, _)) => bail!("{values} is quantised, but quantization_config ignores it or does not target it"),
            Some(_) if is_plain => {
                bail!("{values} is {dtype:?}, but quantization_config does not leave it unquantised")
            }
            Some((Some(scheme), _)) => scheme.open(self, module),
        }
    }

    fn cache_scales(&self, layer: usize) -> Result<CacheScales> {
        cache_scales::read(self, layer)
    }

    fn check_nothing_is_left(&self) -> Result<()> {
        for (name, (stored, _)) in self.tensors.iter().filter(|(_, (_, is_used))| !is_used.get()) {
            let part = name.rsplit('.').next().unwrap_or(name);
            // Old AutoGPTQ gives every layer a bias.
            let is_empty = (part == "bias" || part.ends_with("zero_point")) && stored.is_zero()?;
            ensure!(
                is_empty || NOT_NEEDED.contains(&part) || part.ends_with("_activation_scale"),
                "{stored} has no place in the {} that config.json describes, and would be left out",
                self.config.family.name(),
            );
        }
        Ok(())
    }
}
