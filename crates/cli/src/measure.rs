//! `paceline bench` and `paceline plan`.

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Result;
use paceline_bench::{Ending, bench, plan};
use paceline_models::{Files, HubOptions, find_model};

pub fn bench(flags: &bench::Flags) -> Result<ExitCode> {
    bench::run(flags, find_tokenizer).map(status)
}

pub fn plan(flags: &plan::Flags) -> Result<ExitCode> {
    plan::run(flags, find_tokenizer).map(status)
}

fn find_tokenizer(model: &str) -> Result<PathBuf> {
    find_model(model, &HubOptions::default(), Files::Tokenizer)
}

fn status(ending: Ending) -> ExitCode {
    match ending {
        Ending::Finished => ExitCode::SUCCESS,
        Ending::Interrupted => Ending::INTERRUPTED_STATUS.into(),
    }
}
