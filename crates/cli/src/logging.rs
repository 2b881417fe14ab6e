//! The log, on standard error.

use std::io::{IsTerminal, stderr};

use clap::ValueEnum;
use tracing_appender::non_blocking::{NonBlockingBuilder, WorkerGuard};
use tracing_subscriber::EnvFilter;

/// Lines are dropped while this many wait, so that a full pipe or disk holds up no request.
const BACKLOG_LINES: usize = 8192;

#[derive(Clone, Copy, ValueEnum)]
pub enum LogFormat {
    Text,
    Json,
}

/// Python's names are taken too, as vLLM has them.
#[derive(Clone, Copy, ValueEnum)]
pub enum LogLevel {
    #[value(alias = "critical")]
    Error,
    #[value(alias = "warn")]
    Warning,
    Info,
    #[value(alias = "notset")]
    Debug,
}

/// Dropping the guard writes what is left. Without a `level`, `RUST_LOG` chooses.
pub fn start(format: LogFormat, level: Option<LogLevel>) -> WorkerGuard {
    let (writer, guard) = NonBlockingBuilder::default().buffered_lines_limit(BACKLOG_LINES).finish(stderr());
    let filter: EnvFilter = match level {
        None => EnvFilter::try_from_default_env().unwrap_or_else(|_| "warn,paceline=info".into()),
        Some(LogLevel::Error) => "error".into(),
        Some(LogLevel::Warning) => "warn".into(),
        Some(LogLevel::Info) => "warn,paceline=info".into(),
        Some(LogLevel::Debug) => "warn,paceline=debug".into(),
    };
    let log = tracing_subscriber::fmt().with_env_filter(filter).with_target(false).with_writer(writer);
    match format {
        LogFormat::Text => log.with_ansi(stderr().is_terminal()).init(),
        LogFormat::Json => log.json().flatten_event(true).init(),
    }
    guard
}
