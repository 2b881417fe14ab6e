//! The files of `GPU_SIM_REPORT` and `GPU_SIM_CALLS`.

use std::fs::File;
use std::io::Write;
use std::path::Path;

use serde_json::{Value, json};

use crate::exec::Launch;
use crate::{Counters, Result};

pub struct Log {
    file: Option<File>,
    device: usize,
}

impl Log {
    pub fn open(path: Option<&Path>, device: usize) -> Result<Self> {
        let open = |path: &Path| {
            let file = File::options().create(true).append(true).open(path);
            file.map_err(|error| error!(InvalidValue, "cannot open {}: {error}", path.display()))
        };
        path.map(open).transpose().map(|file| Self { file, device })
    }

    pub fn is_on(&self) -> bool {
        self.file.is_some()
    }

    /// One write for the whole line, so that a reader never sees half of it.
    fn append(&mut self, line: impl FnOnce() -> Value) -> Result {
        let Some(file) = &mut self.file else { return Ok(()) };
        let mut line = line();
        line["device"] = self.device.into();
        file.write_all(format!("{line}\n").as_bytes()).map_err(|error| error!(Unknown, "cannot log: {error}"))
    }

    pub fn call(&mut self, name: &str, waits: bool) -> Result {
        self.append(|| if waits { json!({"call": name, "waits": true}) } else { json!({"call": name}) })
    }

    /// A copy from the host.
    pub fn upload(&mut self, name: &str, waits: bool, bytes: usize) -> Result {
        self.append(|| match waits {
            true => json!({"call": name, "waits": true, "bytes": bytes}),
            false => json!({"call": name, "bytes": bytes}),
        })
    }

    /// `launch` is `None` for a library call.
    pub fn kernel(&mut self, name: &str, in_graph: bool, launch: Option<&Launch>, counters: &Counters) -> Result {
        self.append(|| {
            json!({
                "kernel": name,
                "in_graph": in_graph,
                "dependent": launch.is_some_and(|launch| launch.dependent),
                "mma": counters.mma,
                "warpgroup_mma": counters.warpgroup_mma,
                "bulk_copies": counters.bulk_copies,
                "global_bytes_read": counters.global_bytes_read,
                "global_sector_bytes_read": counters.global_sector_bytes_read,
                "global_bytes_written": counters.global_bytes_written,
                "shared_accesses": counters.shared_accesses,
                "bank_conflicts": counters.bank_conflicts,
                "grid": launch.map(|launch| launch.shape.grid),
                "block": launch.map(|launch| launch.shape.block),
            })
        })
    }
}
