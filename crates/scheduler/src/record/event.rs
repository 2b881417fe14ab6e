//! What the scheduler tells the metrics, the statistics and the request log.

use std::time::Duration;

use paceline_core::RequestId;

use super::timeline::Timeline;

/// A new entry in a timeline, or the end of a step.
#[derive(Clone, Debug, PartialEq)]
pub enum Event {
    /// A request's first step has begun.
    Started {
        queue: Duration,
    },
    /// One of a request's prompts is wholly in the KV cache, or has been given up after this many tokens.
    PromptRead {
        tokens: usize,
        cached: usize,
    },
    /// A request has its first token.
    FirstToken {
        ttft: Duration,
        prefill: Duration,
    },
    /// A request has its first token that is not thinking, this long after its arrival.
    FirstVisibleToken(Duration),
    /// This many of a row's tokens are thinking.
    Reasoned(usize),
    /// `count` rows have each checked this many draft tokens.
    Drafted {
        tokens: usize,
        accepted: usize,
        count: usize,
    },
    /// A step has copied blocks to host memory and back.
    Copied {
        saved: usize,
        restored: usize,
    },
    /// `count` tokens have each come `gap` after the previous token of their sequence. When a step gives a sequence
    /// several, the later ones have a gap of zero.
    Gaps {
        gap: Duration,
        count: usize,
    },
    Preempted,
    /// A request's last choice has ended.
    Ended {
        request: RequestId,
        /// Boxed, to keep the other events small.
        timeline: Box<Timeline>,
    },
    /// `time` leaves out what overlaps the step before, so the times add up to the busy time.
    Stepped {
        time: Duration,
        sequences: usize,
        input_tokens: usize,
        output_tokens: usize,
        predicted: Option<Duration>,
        /// The sequences that were past their prompt.
        decoding: usize,
        /// The input tokens of the others.
        prompt_tokens: usize,
        spent: Spent,
    },
}

/// What a step's time went to.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Spent {
    pub prompt: Duration,
    /// Attention from computed prompt tokens to those that came from the prefix cache.
    pub cached: Duration,
    pub output: Duration,
}
