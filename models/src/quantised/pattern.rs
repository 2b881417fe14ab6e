//! The ways in which configs name modules.

use anyhow::{Context, Result};
use fancy_regex::Regex;

use crate::module::Role;

#[derive(Clone, Debug)]
pub enum Pattern {
    Exact(String),
    /// Whole parts of a name, with the dots around them: `.layers.1.` is not in `model.layers.10.mlp`.
    Parts(String),
    Substring(String),
    Regex(Box<Regex>),
    Linear,
    Embedding,
    Head,
    /// Routers and fused experts, which are linear layers in some versions of transformers only.
    NotAlwaysLinear,
}

impl Pattern {
    /// As Python's `re.match` takes it: from the name's start, up to anywhere.
    pub fn regex(text: &str) -> Result<Self> {
        let regex = Regex::new(&format!("^(?:{text})")).with_context(|| format!("cannot use the pattern {text:?}"))?;
        Ok(Self::Regex(Box::new(regex)))
    }

    pub fn parts(text: &str) -> Self {
        Self::Parts(format!(".{}.", text.trim_matches('.')))
    }

    /// `names` are all that one module goes by.
    pub fn matches(&self, names: &[String], role: Role) -> Result<bool> {
        Ok(match self {
            Self::Exact(text) => names.contains(text),
            Self::Parts(text) => names.iter().any(|name| format!(".{name}.").contains(text)),
            Self::Substring(text) => names.iter().any(|name| name.contains(text)),
            Self::Regex(regex) => {
                let found = names.iter().try_fold(false, |found, name| anyhow::Ok(found || regex.is_match(name)?));
                found.with_context(|| format!("cannot use the pattern {:?} of quantization_config", regex.as_str()))?
            }
            Self::Linear => role != Role::Embedding,
            Self::Embedding => role == Role::Embedding,
            Self::Head => role == Role::Head,
            Self::NotAlwaysLinear => matches!(role, Role::Router | Role::FusedExpert { .. }),
        })
    }
}
