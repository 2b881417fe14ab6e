//! The `paceline` binary: flags and wiring.

mod check;
mod device;
mod flags;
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
}

fn main() -> ExitCode {
    let cli = Cli::parse_from(std::env::args_os().map(with_dashes));
    let filter = EnvFilter::try_from_default_env().unwrap_or_else(|_| "warn,paceline=info".into());
    let log = tracing_subscriber::fmt().with_env_filter(filter).with_target(false);
    log.with_ansi(std::io::stderr().is_terminal()).with_writer(std::io::stderr).init();

    let result = match cli.command {
        Command::Serve(flags) => serve::run(&flags),
        Command::Check(flags) => check::run(&flags),
    };
    if let Err(error) = result {
        eprintln!("error: {error:#}");
        return ExitCode::FAILURE;
    }
    ExitCode::SUCCESS
}

/// Reads `--max_model_len` as `--max-model-len`, as vLLM does.
fn with_dashes(argument: OsString) -> OsString {
    let Some(flag) = argument.to_str().filter(|text| text.starts_with("--")) else { return argument };
    let (name, value) = flag.split_at(flag.find('=').unwrap_or(flag.len()));
    (name.replace('_', "-") + value).into()
}
