//! The outcomes of earlier trials, in one file for each kind of GPU and driver. A file that cannot be used is as good
//! as none.

use std::collections::BTreeMap;
use std::fs::{self, Permissions};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::io::Write;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::Result;
use serde::{Deserialize, Serialize};

use super::trial::Outcome;

pub struct Cache {
    path: Option<PathBuf>,
    contents: Contents,
    new: BTreeMap<String, Outcome>,
}

#[derive(Serialize, Deserialize)]
struct Contents {
    device: String,
    build: String,
    outcomes: BTreeMap<String, Outcome>,
}

impl Cache {
    pub fn open(folder: Option<&Path>, device: &str, ignore_contents: bool) -> Self {
        let mut hasher = DefaultHasher::new();
        device.hash(&mut hasher);
        let path = folder.map(|folder| folder.join(format!("kernels-{:016x}.json", hasher.finish())));
        let contents = Contents { device: device.into(), build: build(), outcomes: BTreeMap::new() };
        let mut cache = Self { path, contents, new: BTreeMap::new() };
        if !ignore_contents {
            cache.read();
        }
        cache
    }

    pub fn get(&self, key: &str) -> Option<&Outcome> {
        self.new.get(key).or_else(|| self.contents.outcomes.get(key))
    }

    pub fn insert(&mut self, key: String, outcome: Outcome) {
        self.new.insert(key, outcome);
    }

    /// Returns the file, if it now holds the outcomes that `keep` accepts.
    pub fn save(mut self, keep: impl Fn(&Outcome) -> bool) -> Option<PathBuf> {
        self.new.retain(|_, outcome| keep(outcome));
        if self.new.is_empty() {
            return self.path;
        }
        let advice = "so the next start will try the kernels again; set --cache-dir or PACELINE_CACHE_DIR";
        let Some(path) = self.path.clone() else {
            tracing::warn!("this user has no cache folder, {advice}");
            return None;
        };
        // Another server may have written meanwhile.
        self.read();
        self.contents.outcomes.append(&mut self.new);
        let written = self.write(&path);
        written.inspect_err(|error| tracing::warn!("cannot write {}: {error:#}, {advice}", path.display())).ok()?;
        Some(path)
    }

    fn read(&mut self) {
        let Some(bytes) = self.path.as_ref().and_then(|path| fs::read(path).ok()) else { return };
        match serde_json::from_slice::<Contents>(&bytes) {
            Ok(found) if found.device == self.contents.device && found.build == self.contents.build => {
                self.contents = found;
            }
            _ => tracing::debug!("the cache of kernels is damaged or from another build"),
        }
    }

    /// By renaming, so that a reader sees the old file or the new one.
    fn write(&self, path: &Path) -> Result<()> {
        let folder = path.parent().unwrap_or(path);
        fs::create_dir_all(folder)?;
        let mut file = tempfile::Builder::new().permissions(Permissions::from_mode(0o644)).tempfile_in(folder)?;
        file.write_all(&serde_json::to_vec_pretty(&self.contents)?)?;
        file.persist(path)?;
        Ok(())
    }
}

/// Builds of one version can differ in their kernels, so the program's size and date count too.
fn build() -> String {
    let program = std::env::current_exe().and_then(fs::metadata).ok();
    let stamp = program.map(|program| (program.len(), program.modified().ok()));
    let mut hasher = DefaultHasher::new();
    stamp.hash(&mut hasher);
    format!("{} {:016x}", env!("CARGO_PKG_VERSION"), hasher.finish())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn two_writers_keep_each_others_outcomes_and_another_build_or_device_sees_none() {
        let folder = tempfile::tempdir().unwrap();
        let open = |device| Cache::open(Some(folder.path()), device, false);
        let mut path = None;
        for (mut cache, key) in [(open("H100"), "first"), (open("H100"), "second")] {
            cache.insert(key.into(), Outcome::Seconds(0.5));
            path = cache.save(|_| true);
        }
        assert_eq!(
            ["first", "second"].map(|key| open("H100").get(key).cloned()),
            [const { Some(Outcome::Seconds(0.5)) }; 2]
        );
        assert_eq!(open("L4").get("first"), None);
        let path = path.unwrap();
        fs::write(&path, fs::read_to_string(&path).unwrap().replace(&build(), "0.0.1")).unwrap();
        assert_eq!(open("H100").get("first"), None);
    }
}
