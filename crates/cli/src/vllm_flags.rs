//! vLLM's flags that have no effect of their own here. One that changes nothing is accepted, so that
//! command lines carry over; one that cannot be honoured stops the start.

use anyhow::{Result, ensure};
use clap::{Arg, ArgAction, ArgMatches, Args, Command, FromArgMatches};

const SWITCHES_WITHOUT_EFFECT: [&str; 11] = [
    "disable-custom-all-reduce",
    "disable-log-requests",
    "disable-log-stats",
    "disable-uvicorn-access-log",
    "enable-auto-tool-choice",
    "enable-chunked-prefill",
    "enable-prompt-tokens-details",
    "enable-tokenizer-info-endpoint",
    "no-enable-log-requests",
    "no-trust-remote-code",
    "trust-remote-code",
];

/// Flags with a value, and the values that describe what this server does anyway.
const OPTIONS: [(&str, &[&str]); 9] = [
    ("api-key", &[]),
    ("cpu-offload-gb", &["0"]),
    ("data-parallel-size", &["1"]),
    ("generation-config", &["auto"]),
    ("max-logprobs", &["20"]),
    ("pipeline-parallel-size", &["1"]),
    ("scheduling-policy", &["fcfs", "priority"]),
    ("tensor-parallel-size", &["1"]),
    ("tokenizer-mode", &["auto"]),
];

#[derive(Default)]
pub struct VllmFlags {
    /// The first flag that cannot be honoured, and the values that can.
    refused: Option<(&'static str, &'static [&'static str])>,
}

impl VllmFlags {
    pub fn check(&self) -> Result<()> {
        let Some((name, honoured)) = self.refused else { return Ok(()) };
        // The value is left out, since it may be a key.
        ensure!(honoured.is_empty(), "--{name} is supported only as {}", honoured.join(" or "));
        anyhow::bail!("--{name} is not supported by this version of Paceline")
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
            matches.get_one::<String>(name).is_some_and(|value| !honoured.contains(&value.to_lowercase().as_str()))
        };
        Ok(Self { refused: OPTIONS.into_iter().find(refused) })
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        *self = Self::from_arg_matches(matches)?;
        Ok(())
    }
}
