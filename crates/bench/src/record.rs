//! What happened to one request, by the client's clock. Every figure comes from these records.

use std::time::Duration;

use serde::ser::Error;
use serde::{Deserialize, Serialize, Serializer};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Record {
    /// Since the run's start: when it was due in an open loop, and when it was sent in a closed one.
    pub start_ms: f64,
    /// How long after it was due the client sent it.
    pub late_ms: f64,
    pub total_ms: f64,
    pub outcome: Outcome,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub error: Option<String>,
    pub input_tokens: usize,
    pub cached_tokens: usize,
    pub output_tokens: usize,
    pub asked_output_tokens: usize,
    pub counted_by: CountedBy,
    /// Each token's time since `start_ms`. Tokens that came together have the same time.
    #[serde(serialize_with = "on_one_line")]
    pub token_ms: Vec<f64>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Outcome {
    #[default]
    Completed,
    Error,
    /// Still running at Ctrl-C.
    Interrupted,
}

/// Where token counts come from, best first.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum CountedBy {
    #[default]
    Simulation,
    ContinuousUsage,
    Usage,
    Tokenizer,
    Chunks,
}

impl CountedBy {
    pub fn describe(self) -> &'static str {
        match self {
            Self::Simulation => "the simulation",
            Self::ContinuousUsage => "the server's usage on each chunk",
            Self::Usage => "the server's usage",
            Self::Tokenizer => "the tokenizer",
            Self::Chunks => "counting chunks",
        }
    }
}

/// All that a driver saw of one run.
#[derive(Default)]
pub struct Observed {
    pub records: Vec<Record>,
    /// The server's waiting requests, sampled at even times.
    pub queue_depths: Vec<f64>,
    /// How late the client woke for a timer, and so for a chunk.
    pub client_lags_ms: Vec<f64>,
}

impl Record {
    pub fn end_ms(&self) -> f64 {
        self.start_ms + self.total_ms
    }

    pub fn ttft_ms(&self) -> Option<f64> {
        self.token_ms.first().copied()
    }

    /// Each wait after the first token, and how many tokens ended it.
    pub fn waits(&self) -> impl Iterator<Item = (f64, usize)> {
        let chunks = self.token_ms.chunk_by(|a, b| a == b);
        chunks.clone().zip(chunks.skip(1)).map(|(before, chunk)| (chunk[0] - before[0], chunk.len()))
    }

    /// Tokens that came together share the wait for them.
    pub fn gaps_ms(&self) -> impl Iterator<Item = f64> {
        self.waits().flat_map(|(wait, tokens)| std::iter::repeat_n(wait / tokens as f64, tokens))
    }

    /// From the first token to the last. The first chunk's tokens were made before that time began.
    pub fn tokens_per_second(&self) -> Option<f64> {
        let (time, tokens) = self.waits().fold((0.0, 0), |(time, tokens), wait| (time + wait.0, tokens + wait.1));
        (tokens > 0).then(|| 1000.0 * tokens as f64 / time)
    }
}

/// To the microsecond.
pub fn ms(time: Duration) -> f64 {
    time.as_micros() as f64 / 1000.0
}

fn on_one_line<S: Serializer>(times: &[f64], serializer: S) -> Result<S::Ok, S::Error> {
    serde_json::value::to_raw_value(times).map_err(S::Error::custom)?.serialize(serializer)
}
