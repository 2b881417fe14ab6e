//! One repository in the cache that Hugging Face's tools share.
//!
//! `blobs/ETAG` holds a file's bytes, `snapshots/COMMIT/NAME` links to them, `refs/REVISION` holds a commit, and
//! `.no_exist/COMMIT/NAME` records a file that the commit lacks.

use std::fs::{self, File, TryLockError};
use std::io;
use std::os::unix::fs::symlink;
use std::path::{Component, Path, PathBuf};

use anyhow::{Context, Result};

pub struct Cache {
    folder: PathBuf,
    locks: PathBuf,
}

impl Cache {
    pub fn new(root: &Path, owner: &str, name: &str) -> Self {
        let repository = format!("models--{owner}--{name}");
        Self { folder: root.join(&repository), locks: root.join(".locks").join(repository) }
    }

    /// What `revision` was when it was last fetched.
    pub fn commit(&self, revision: &str) -> Option<String> {
        let noted = || Some(fs::read_to_string(self.folder.join("refs").join(revision)).ok()?.trim().to_owned());
        if is_commit(revision) { Some(revision.to_lowercase()) } else { noted() }
    }

    pub fn set_commit(&self, revision: &str, commit: &str) -> Result<()> {
        if is_commit(revision) {
            return Ok(());
        }
        // Others read it without a lock.
        let draft = self.folder.join("ref.paceline.incomplete");
        create(&draft, |path| fs::write(path, commit))?;
        create(&self.folder.join("refs").join(revision), |path| fs::rename(&draft, path))
    }

    pub fn snapshot(&self, commit: &str) -> PathBuf {
        self.folder.join("snapshots").join(commit)
    }

    pub fn blob(&self, etag: &str) -> PathBuf {
        self.folder.join("blobs").join(etag)
    }

    /// Whether the file is here, or is known not to exist.
    pub fn knows(&self, commit: &str, file: &str) -> bool {
        self.snapshot(commit).join(file).exists() || self.absence(commit, file).exists()
    }

    pub fn note_absence(&self, commit: &str, file: &str) -> Result<()> {
        create(&self.absence(commit, file), |path| fs::write(path, ""))
    }

    pub fn link(&self, commit: &str, file: &str, etag: &str) -> Result<()> {
        let depth = Path::new(file).components().filter(|part| matches!(part, Component::Normal(_))).count();
        let target = format!("{}blobs/{etag}", "../".repeat(depth + 1));
        create(&self.snapshot(commit).join(file), |path| {
            if path.exists() {
                return Ok(());
            }
            // A link to another blob, which has been deleted.
            if path.is_symlink() {
                fs::remove_file(path)?;
            }
            symlink(target, path)
        })
    }

    /// Held until the file is dropped or the process ends. Hugging Face's tools take one that is named by the ETag.
    pub fn lock(&self, name: &str, purpose: &str) -> Result<File> {
        create(&self.locks.join(format!("{name}.lock")), |path| {
            let file = File::create(path)?;
            if let Err(TryLockError::WouldBlock) = file.try_lock() {
                tracing::info!("waiting for another process to fetch {purpose}");
            }
            file.lock().map(|()| file)
        })
    }

    fn absence(&self, commit: &str, file: &str) -> PathBuf {
        self.folder.join(".no_exist").join(commit).join(file)
    }
}

fn is_commit(revision: &str) -> bool {
    revision.len() == 40 && revision.bytes().all(|byte| byte.is_ascii_hexdigit())
}

/// Makes the folders that lead to `path` first.
pub fn create<T>(path: &Path, write: impl FnOnce(&Path) -> io::Result<T>) -> Result<T> {
    let written = path.parent().map_or(Ok(()), fs::create_dir_all).and_then(|()| write(path));
    written.with_context(|| format!("cannot write {}", path.display()))
}
