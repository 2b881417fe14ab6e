//! Finds a model's folder, and fetches it from the Hugging Face Hub into the shared cache if need be.

mod cache;
mod client;
mod download;
mod progress;
mod settings;

use std::path::{Component, Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use serde_json::{Map, Value};

use self::cache::Cache;
use self::download::{Download, Source};
use crate::ModelConfig;
use crate::checkpoint::{INDEX_FILE, SINGLE_FILE, shard_names};
use crate::config::{CONFIG_FILE, QUANTISATION_FILES};

const TOKENIZER_FILE: &str = "tokenizer.json";
const ADAPTER_FILE: &str = "adapter_config.json";
const OPTIONAL_FILES: [&str; 5] = [
    "tokenizer_config.json",
    "generation_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
];
/// So many of those come with nearly every model.
const USUAL_FILES: usize = 2;

/// What must be on disk.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Files {
    All,
    WithoutWeights,
    WithoutTokenizer,
    Tokenizer,
}

impl Files {
    fn include_weights(self) -> bool {
        matches!(self, Self::All | Self::WithoutTokenizer)
    }
}

#[derive(Clone, Default)]
pub struct HubOptions {
    /// A branch, a tag or a commit, in place of `main`.
    pub revision: Option<String>,
    /// In place of the shared cache.
    pub cache: Option<PathBuf>,
    /// In place of `HF_TOKEN` and the stored login.
    pub token: Option<String>,
    /// As for [`ModelConfig::read_with`].
    pub config_overrides: Map<String, Value>,
}

/// `model` is a folder or a Hub id. A model that is whole in the cache needs no network.
pub fn find_model(model: &str, options: &HubOptions, files: Files) -> Result<PathBuf> {
    let path = Path::new(model);
    ensure!(
        path.is_dir() || !path.exists(),
        "{model} is a file; give the folder that holds {CONFIG_FILE} and the safetensors weights",
    );
    let folder = if path.is_dir() { path.to_owned() } else { find_on_hub(model, options, files)? };
    if files.include_weights() && folder.join(ADAPTER_FILE).exists() {
        ensure!(folder.join(CONFIG_FILE).exists() && has_weights(&folder), "{model} {}", only_an_adapter());
        tracing::warn!(
            "{model} has an adapter ({ADAPTER_FILE}), which is not applied: the weights beside it are served as they \
             are. To serve the adapter, merge it into them first"
        );
    }
    Ok(folder)
}

fn find_on_hub(model: &str, options: &HubOptions, files: Files) -> Result<PathBuf> {
    let Some((owner, name)) = split_id(model) else {
        bail!("there is no folder {model}, and it is no Hugging Face id (owner/name)");
    };
    let revision = options.revision.as_deref().unwrap_or("main");
    let is_name =
        !revision.is_empty() && Path::new(revision).components().all(|part| matches!(part, Component::Normal(_)));
    ensure!(is_name, "--revision is {revision:?}, which cannot be a branch, a tag or a commit");
    let cache_root = options.cache.clone().unwrap_or_else(hf_hub::resolve_cache_dir);
    let cache = Cache::new(&cache_root, owner, name);
    let whole_commit = || cache.commit(revision).filter(|commit| is_whole(&cache.snapshot(commit), files));
    let usable = || whole_commit().map(|commit| cache.snapshot(&commit));
    // Another program may have cached only what it needed.
    let knows_usual_files =
        |commit: &String| OPTIONAL_FILES[..USUAL_FILES].iter().all(|file| cache.knows(commit, file));
    let complete = || whole_commit().filter(knows_usual_files).map(|commit| cache.snapshot(&commit));

    if let Some(variable) = settings::offline() {
        return usable().with_context(|| {
            format!(
                "there is no folder {model}, its revision {revision:?} is not whole in the Hugging Face cache, and \
                 {variable} is set"
            )
        });
    }
    if let Some(folder) = complete() {
        return Ok(folder);
    }
    let fetch = || {
        // Servers that start together take turns, and the later ones find the files there.
        let _lock = cache.lock("paceline", model)?;
        if let Some(folder) = complete() {
            return Ok(folder);
        }
        tracing::info!("fetching {model}");
        let token = options.token.clone().or_else(settings::token);
        let source = Source { owner, name, revision, token, cache_root: &cache_root };
        let mut download = Download::new(source, &cache, usable().is_none())?;
        fetch_all(&mut download, options, files)?;
        download.finish()
    };
    fetch().or_else(|error| match usable() {
        Some(folder) => {
            tracing::warn!("using the files of {model} that are cached, since no others can be fetched: {error:#}");
            Ok(folder)
        }
        None => Err(error.context(format!("there is no folder {model}, and it cannot be fetched from Hugging Face"))),
    })
}

fn split_id(model: &str) -> Option<(&str, &str)> {
    let is_name = |part: &str| {
        part.starts_with(|first: char| first.is_ascii_alphanumeric() || first == '_')
            && part.chars().all(|letter| letter.is_ascii_alphanumeric() || "-_.".contains(letter))
    };
    model.split_once('/').filter(|(owner, name)| is_name(owner) && is_name(name))
}

/// The tokenizer and the weights are fetched last, so a fetch that broke off leaves one of them missing.
fn is_whole(folder: &Path, files: Files) -> bool {
    let has = |file: &str| folder.join(file).exists();
    (files == Files::WithoutTokenizer || has(TOKENIZER_FILE))
        && (files == Files::Tokenizer || has(CONFIG_FILE))
        && (!files.include_weights() || has_weights(folder))
}

fn has_weights(folder: &Path) -> bool {
    let has = |file: &str| folder.join(file).exists();
    has(SINGLE_FILE) || shard_names(&folder.join(INDEX_FILE)).is_ok_and(|names| names.iter().all(|name| has(name)))
}

fn only_an_adapter() -> String {
    format!("holds an adapter ({ADAPTER_FILE}) and no whole model; merge it into its base model, and serve that")
}

fn fetch_all(download: &mut Download, options: &HubOptions, files: Files) -> Result<()> {
    if files != Files::Tokenizer {
        let config = download.fetch(CONFIG_FILE)?;
        let has_adapter = download.fetch(ADAPTER_FILE)?.is_some();
        ensure!(config.is_some() || !has_adapter, "it {}", only_an_adapter());
        let config = config.with_context(|| not_found(download, CONFIG_FILE))?;
        for file in QUANTISATION_FILES {
            download.fetch(file)?;
        }
        // A model that cannot run is refused before its weights are fetched.
        ModelConfig::read_with(config.parent().context("a cached file's folder")?, &options.config_overrides)?;
    }
    for file in OPTIONAL_FILES {
        download.fetch(file)?;
    }
    let has_tokenizer = download.fetch(TOKENIZER_FILE)?.is_some();
    ensure!(
        has_tokenizer || matches!(files, Files::WithoutWeights | Files::WithoutTokenizer),
        not_found(download, TOKENIZER_FILE)
    );
    if files.include_weights() && download.fetch(SINGLE_FILE)?.is_none() {
        let index = download.fetch(INDEX_FILE)?.context("it has no safetensors weights")?;
        for shard in shard_names(&index)? {
            download.fetch(&shard)?.with_context(|| not_found(download, &shard))?;
        }
    }
    Ok(())
}

fn not_found(download: &Download, file: &str) -> String {
    format!("{file} was not found there, at the revision {:?}", download.revision)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_missing_folder_is_not_taken_for_a_hub_id() {
        assert_eq!(split_id("Org-1/model_2.5"), Some(("Org-1", "model_2.5")));
        for path in ["/models/llama", "./llama", "../llama", "~/llama", "a/b/c", "llama", "llama/", ""] {
            assert!(
                find_model(path, &HubOptions::default(), Files::All)
                    .unwrap_err()
                    .to_string()
                    .contains("there is no folder"),
                "{path}"
            );
        }
    }
}
