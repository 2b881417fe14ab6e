//! The `paceline` binary: flags and wiring.

mod check;
mod device;
mod flags;
mod measure;
mod pace;
mod precision;
mod serve;
mod speculation;
mod text_flags;
mod vllm_flags;

use std::ffi::OsString;
use std::io::IsTerminal;
use std::process::ExitCode;

use clap::{Parser, Subcommand};
use tracing_subscriber::EnvFilter;

#[derive(Parser)]
#[command(version, about, args_override_self = true)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Serve a model over OpenAI's API
    Serve(Box<flags::Serve>),
    /// Compare each kernel with the portable CPU one, and time a GPU's against its limits
    Check(check::Flags),
    /// Measure any OpenAI-compatible server under load
    Bench(Box<paceline_bench::bench::Flags>),
    /// Predict a server's latency, capacity and cost from its step costs
    Plan(Box<paceline_bench::plan::Flags>),
}

fn main() -> ExitCode {
    let cli = Cli::parse_from(std::env::args_os().map(with_dashes));
    let filter = EnvFilter::try_from_default_env().unwrap_or_else(|_| "warn,paceline=info".into());
    let log = tracing_subscriber::fmt().with_env_filter(filter).with_target(false);
    log.with_ansi(std::io::stderr().is_terminal()).with_writer(std::io::stderr).init();

    let result = match cli.command {
        Command::Serve(flags) => serve::run(&flags).map(|()| ExitCode::SUCCESS),
        Command::Check(flags) => check::run(&flags).map(|()| ExitCode::SUCCESS),
        Command::Bench(flags) => measure::bench(&flags),
        Command::Plan(flags) => measure::plan(&flags),
    };
    result.unwrap_or_else(|error| {
        eprintln!("error: {error:#}");
        ExitCode::FAILURE
    })
}

/// Reads `--max_model_len` as `--max-model-len`, as vLLM does.
fn with_dashes(argument: OsString) -> OsString {
    let Some(flag) = argument.to_str().filter(|text| text.starts_with("--")) else { return argument };
    let (name, value) = flag.split_at(flag.find('=').unwrap_or(flag.len()));
    (name.replace('_', "-") + value).into()
}
