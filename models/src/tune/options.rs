//! What the operator says about the choice of kernels.

use std::path::PathBuf;
use std::str::FromStr;

use paceline_kernels::Operation;

#[derive(Clone, Debug, Default)]
pub struct TuneOptions {
    /// The last for an operation counts.
    pub forced: Vec<Forced>,
    /// Without it, the first candidate that passes its check is taken.
    pub autotune: bool,
    pub cache_dir: Option<PathBuf>,
    /// Runs every trial again, and replaces what was cached.
    pub retune: bool,
    /// Leaves out the trials that do not fit in a minute.
    pub has_time_limit: bool,
    /// The arguments with which this program calls [`super::run_worker`]. Without any, trials run in this process.
    pub worker_arguments: Vec<String>,
}

impl TuneOptions {
    pub(super) fn forced_for(&self, operation: Operation) -> Option<&'static str> {
        self.forced.iter().rfind(|forced| forced.operation == operation).map(|forced| forced.candidate)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Forced {
    pub operation: Operation,
    pub candidate: &'static str,
}

impl FromStr for Forced {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let spells = |text: &str, name: &str| text.trim().replace('-', "_").eq_ignore_ascii_case(name);
        let (operation, candidate) = text.split_once('=').unwrap_or((text, ""));
        let Some(operation) = Operation::ALL.into_iter().find(|known| spells(operation, known.name())) else {
            let names = Operation::ALL.map(Operation::name).join(", ");
            return Err(format!("expected OPERATION=NAME, where the operations are {names}"));
        };
        match operation.candidates().into_iter().find(|name| spells(candidate, name)) {
            Some(candidate) => Ok(Self { operation, candidate }),
            None => {
                Err(format!("expected {operation}=NAME, where the names are {}", operation.candidates().join(", ")))
            }
        }
    }
}
