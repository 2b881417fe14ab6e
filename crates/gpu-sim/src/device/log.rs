//! The files of `GPU_SIM_REPORT` and `GPU_SIM_CALLS`.

use std::fs::File;
use std::io::Write;
use std::path::Path;

use serde_json::{Value, json};

use crate::exec::Launch;
use crate::{Counters, Result};

pub struct Log(Option<File>);

impl Log {
    pub fn open(path: Option<&Path>) -> Result<Self> {
        let open = |path: &Path| {
            let file = File::options().create(true).append(true).open(path);
            file.map_err(|error| error!(InvalidValue, "cannot open {}: {error}", path.display()))
        };
        path.map(open).transpose().map(Self)
    }

    pub fn is_on(&self) -> bool {
        self.0.is_some()
    }

    /// One write for the whole line, so that a reader never sees half of it.
    fn append(&mut self, line: impl FnOnce() -> Value) -> Result {
        let Some(file) = &mut self.0 else { return Ok(()) };
        file.write_all(format!("{}\n", line()).as_bytes()).map_err(|error| error!(Unknown, "cannot log: {error}"))
    }

    pub fn call(&mut self, name: &str, waits: bool) -> Result {
        self.append(|| if waits { json!({"call": name, "waits": true}) } else { json!({"call": name}) })
    }

    /// `launch` is `None` for a library call.
    pub fn kernel(&mut self, name: &str, in_graph: bool, launch: Option<&Launch>, counters: &Counters) -> Result {
        self.append(|| {
            json!({
                "kernel": name,
                "device": 0,
                "in_graph": in_graph,
                "dependent": launch.is_some_and(|launch| launch.dependent),
                "mma": counters.mma,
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
