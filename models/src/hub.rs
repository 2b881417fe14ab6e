//! Finds a model's folder, and fetches it from the Hugging Face Hub into the shared cache if need be.

use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use hf_hub::progress::{DownloadEvent, ProgressEvent, ProgressHandler};
use hf_hub::{HFClient, HFClientSync, HFError, HFRepositorySync, RepoTypeModel};
use indicatif::{ProgressBar, ProgressStyle};

use crate::ModelConfig;
use crate::checkpoint::{INDEX_FILE, SINGLE_FILE, shard_names};
use crate::config::{CONFIG_FILE, QUANTISATION_FILES};

const TOKENIZER_FILE: &str = "tokenizer.json";
const OPTIONAL_FILES: [&str; 5] = [
    "tokenizer_config.json",
    "generation_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
];
/// So many of those come with nearly every model.
const USUAL_FILES: usize = 2;
const USUAL_PATIENCE_SECONDS: u64 = 30;
const MAX_BREAKS: usize = 3;

/// What must be on disk.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Files {
    All,
    WithoutWeights,
}

/// `model` is a folder or a Hub id. A model that is whole in the cache needs no network.
pub fn find_model(model: &str, revision: Option<&str>, cache: Option<&Path>, files: Files) -> Result<PathBuf> {
    let path = Path::new(model);
    if path.is_dir() {
        return Ok(path.to_owned());
    }
    ensure!(!path.exists(), "{model} is a file; give the folder that holds {CONFIG_FILE} and the safetensors weights");
    let Some((owner, name)) = split_id(model) else {
        bail!("there is no folder {model}, and it is no Hugging Face id (owner/name)");
    };
    let repository = Repository { remote: client(cache)?.model(owner, name), revision: revision.map(str::to_owned) };
    let offline = ["HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"].into_iter().find(|name| {
        std::env::var(name).is_ok_and(|value| matches!(&*value.to_lowercase(), "1" | "true" | "yes" | "on"))
    });
    let cached = repository.cached().filter(|folder| is_whole(folder, files));
    match (&cached, offline) {
        (Some(folder), _) if offline.is_some() || repository.knows_usual_files() => return Ok(folder.clone()),
        (None, Some(name)) => {
            bail!("there is no folder {model}, it is not whole in the Hugging Face cache, and {name} is set")
        }
        _ => tracing::info!("fetching {model}"),
    }
    match (fetch_all(|file| repository.fetch(file), files), cached) {
        (Err(error), Some(folder)) => {
            tracing::warn!("using the files of {model} that are cached, since no others can be fetched: {error:#}");
            Ok(folder)
        }
        (fetched, _) => {
            fetched.with_context(|| format!("there is no folder {model}, and it cannot be fetched from Hugging Face"))
        }
    }
}

fn client(cache: Option<&Path>) -> Result<HFClientSync> {
    let given = std::env::var("HF_HUB_DOWNLOAD_TIMEOUT").ok().and_then(|seconds| seconds.parse().ok());
    let patience = Duration::from_secs(given.unwrap_or(USUAL_PATIENCE_SECONDS));
    let http = reqwest::Client::builder().user_agent(concat!("paceline/", env!("CARGO_PKG_VERSION")));
    let builder = HFClient::builder().client(http.read_timeout(patience).build()?);
    Ok(cache.into_iter().fold(builder, |builder, cache| builder.cache_dir(cache)).build_sync()?)
}

struct Repository {
    remote: HFRepositorySync<RepoTypeModel>,
    revision: Option<String>,
}

impl Repository {
    fn cached(&self) -> Option<PathBuf> {
        self.remote.snapshot_download().maybe_revision(self.revision.clone()).local_files_only(true).send().ok()
    }

    /// Another program may have cached only what it needed. The cache also records files that do not exist.
    fn knows_usual_files(&self) -> bool {
        OPTIONAL_FILES[..USUAL_FILES].iter().all(|&file| {
            let download = self.remote.download_file().filename(file).maybe_revision(self.revision.clone());
            matches!(download.local_files_only(true).send(), Ok(_) | Err(HFError::EntryNotFound { .. }))
        })
    }

    /// `None` for a file that the repository lacks.
    fn fetch(&self, file: &str) -> Result<Option<PathBuf>> {
        let mut breaks = 0;
        loop {
            let (bar, download) = (Bar::new(file), self.remote.download_file().filename(file));
            let progress = bar.0.clone();
            match download.maybe_revision(self.revision.clone()).progress(bar).send() {
                Ok(path) => return Ok(Some(path)),
                Err(HFError::EntryNotFound { .. }) => return Ok(None),
                Err(
                    error @ (HFError::AuthRequired { .. } | HFError::Forbidden { .. } | HFError::RepoNotFound { .. }),
                ) => {
                    bail!("{error}; check the name, and set HF_TOKEN for a private or gated model")
                }
                Err(HFError::CacheLockTimeout { .. }) => tracing::info!("waiting for another process to fetch {file}"),
                // The library tries again only until the first byte.
                Err(error) if progress.length().is_some() && breaks < MAX_BREAKS => {
                    tracing::warn!("fetching {file} again, since its download broke off: {error}");
                    breaks += 1;
                }
                Err(error) => return Err(error).with_context(|| format!("cannot fetch {file}")),
            }
        }
    }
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
    let has_shards = || shard_names(&folder.join(INDEX_FILE)).is_ok_and(|names| names.iter().all(|name| has(name)));
    has(CONFIG_FILE) && has(TOKENIZER_FILE) && (files == Files::WithoutWeights || has(SINGLE_FILE) || has_shards())
}

/// `fetch` gives `None` for a file that the repository lacks.
fn fetch_all(fetch: impl Fn(&str) -> Result<Option<PathBuf>>, files: Files) -> Result<PathBuf> {
    let require = |file: &str| fetch(file)?.with_context(|| format!("{file} was not found there"));
    let folder = require(CONFIG_FILE)?.parent().context("a cached file's folder")?.to_owned();
    for file in QUANTISATION_FILES {
        fetch(file)?;
    }
    // A model that cannot run is refused before its weights are fetched.
    ModelConfig::read(&folder)?;
    for file in OPTIONAL_FILES {
        fetch(file)?;
    }
    if files == Files::WithoutWeights {
        return fetch(TOKENIZER_FILE).map(|_| folder);
    }
    require(TOKENIZER_FILE)?;
    if fetch(SINGLE_FILE)?.is_none() {
        let index = fetch(INDEX_FILE)?.context("it has no safetensors weights")?;
        for shard in shard_names(&index)? {
            require(&shard)?;
        }
    }
    Ok(folder)
}

/// Shows on a terminal, and only once bytes flow.
struct Bar(ProgressBar);

impl Bar {
    fn new(file: &str) -> Self {
        let style = ProgressStyle::with_template("{msg} {wide_bar} {bytes}/{total_bytes}, {bytes_per_sec}, {eta} left");
        Self(ProgressBar::no_length().with_style(style.expect("a valid template")).with_message(file.to_owned()))
    }

    fn show(&self, done: u64, total: u64) {
        self.0.set_length(total);
        self.0.set_position(done);
    }
}

impl ProgressHandler for Bar {
    fn on_progress(&self, event: &ProgressEvent) {
        match event {
            ProgressEvent::Download(DownloadEvent::Progress { files }) => {
                files.iter().for_each(|file| self.show(file.bytes_completed, file.total_bytes));
            }
            ProgressEvent::Download(DownloadEvent::AggregateProgress { bytes_completed, total_bytes, .. }) => {
                self.show(*bytes_completed, *total_bytes);
            }
            ProgressEvent::Download(DownloadEvent::Complete) => self.0.finish_and_clear(),
            _ => {}
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_missing_folder_is_not_taken_for_a_hub_id() {
        assert_eq!(split_id("Org-1/model_2.5"), Some(("Org-1", "model_2.5")));
        for path in ["/models/llama", "./llama", "../llama", "~/llama", "a/b/c", "llama", "llama/", ""] {
            assert!(
                find_model(path, None, None, Files::All).unwrap_err().to_string().contains("there is no folder"),
                "{path}"
            );
        }
    }
}
