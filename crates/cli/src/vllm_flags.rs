//! vLLM's flags that have no effect of their own here. One that changes nothing is accepted, so that
//! command lines carry over; one that cannot be honoured stops the start.

use std::ffi::OsString;

use anyhow::{Result, ensure};
use clap::{Arg, ArgAction, ArgMatches, Args, Command, FromArgMatches};

const SHORT_NAMES: [(&str, &str); 4] = [
    ("-asc", "--api-server-count"),
    ("-dp", "--data-parallel-size"),
    ("-pp", "--pipeline-parallel-size"),
    ("-tp", "--tensor-parallel-size"),
];

const SWITCHES_WITHOUT_EFFECT: [&str; 22] = [
    "async-scheduling",
    "disable-cascade-attn",
    "disable-custom-all-reduce",
    "disable-fastapi-docs",
    "disable-frontend-multiprocessing",
    "disable-log-requests",
    "disable-log-stats",
    "enable-auto-tool-choice",
    "enable-chunked-prefill",
    "enable-log-requests",
    "enable-prompt-tokens-details",
    "enable-reasoning",
    "enable-request-id-headers",
    "enable-tokenizer-info-endpoint",
    "language-model-only",
    "no-async-scheduling",
    "no-enable-log-requests",
    "no-trust-remote-code",
    "no-use-tqdm-on-load",
    "skip-mm-profiling",
    "trust-remote-code",
    "use-v2-block-manager",
];

const ANY: &[&str] = &["*"];

/// Flags with a value, and the values that describe what this server does anyway.
const OPTIONS: [(&str, &[&str]); 27] = [
    ("allowed-headers", &[r#"["*"]"#]),
    ("allowed-methods", &[r#"["*"]"#]),
    ("api-server-count", &["1"]),
    ("chat-template-content-format", &["auto", "string"]),
    ("config", &[]),
    ("config-format", &["auto", "hf"]),
    ("cpu-offload-gb", &["0"]),
    ("data-parallel-size", &["1"]),
    ("distributed-executor-backend", &["mp", "uni"]),
    ("generation-config", &["auto"]),
    ("guided-decoding-backend", &["auto", "guidance"]),
    ("hf-token", &[]),
    ("limit-mm-per-prompt", ANY),
    ("logprobs-mode", &["raw_logprobs"]),
    ("max-log-len", ANY),
    ("max-logprobs", &["20"]),
    ("max-parallel-loading-workers", ANY),
    ("max-seq-len-to-capture", ANY),
    ("model-impl", &["auto", "vllm"]),
    ("pipeline-parallel-size", &["1"]),
    ("runner", &["auto", "generate"]),
    ("scheduling-policy", &["fcfs", "priority"]),
    // A preempted sequence is computed again, as in vLLM, which ignores this too.
    ("swap-space", ANY),
    ("task", &["auto", "generate"]),
    ("tensor-parallel-size", &["1"]),
    ("tokenizer-mode", &["auto", "hf"]),
    ("uvicorn-log-level", ANY),
];

/// Reads `--max_model_len` as `--max-model-len`, and `-tp` as `--tensor-parallel-size`.
pub fn respell(argument: OsString) -> OsString {
    let Some(flag) = argument.to_str().filter(|text| text.starts_with('-')) else { return argument };
    let (name, value) = flag.split_at(flag.find('=').unwrap_or(flag.len()));
    match SHORT_NAMES.into_iter().find(|(short, _)| *short == name) {
        Some((_, long)) => format!("{long}{value}").into(),
        None if name.starts_with("--") => (name.replace('_', "-") + value).into(),
        None => argument,
    }
}

#[derive(Default)]
pub struct VllmFlags {
    /// The first flag that cannot be honoured, and the values that can.
    refused: Option<(&'static str, &'static [&'static str])>,
}

impl VllmFlags {
    pub fn check(&self) -> Result<()> {
        let Some((name, honoured)) = self.refused else { return Ok(()) };
        // The value is left out, since it may be a secret.
        ensure!(honoured.is_empty(), "--{name} is supported only as {}", honoured.join(" or "));
        let instead = if name == "hf-token" { "set HF_TOKEN" } else { "give the file's settings as flags" };
        anyhow::bail!("--{name} is not supported; {instead}")
    }
}

impl Args for VllmFlags {
    fn augment_args(command: Command) -> Command {
        let hidden = |name: &'static str| Arg::new(name).long(name).hide(true);
        command
            .args(SWITCHES_WITHOUT_EFFECT.map(|name| hidden(name).action(ArgAction::SetTrue)))
            .args(OPTIONS.map(|(name, _)| hidden(name)))
    }

    fn augment_args_for_update(command: Command) -> Command {
        Self::augment_args(command)
    }
}

impl FromArgMatches for VllmFlags {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        let refused = |(name, honoured): &(&str, &[&str])| {
            matches
                .get_one::<String>(name)
                .is_some_and(|value| *honoured != ANY && !honoured.contains(&value.to_lowercase().as_str()))
        };
        Ok(Self { refused: OPTIONS.into_iter().find(refused) })
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        *self = Self::from_arg_matches(matches)?;
        Ok(())
    }
}
