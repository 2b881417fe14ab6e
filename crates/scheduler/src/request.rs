use std::sync::Arc;

use paceline_core::{Sampling, TokenId};

use crate::Tier;

/// Prompts that each get the same number of choices. Choice `k` of prompt `p` is number `p * n + k`.
#[derive(Clone, Debug)]
pub struct Request {
    pub prompts: Vec<Prompt>,
    /// One for each choice of a prompt.
    pub seeds: Vec<u64>,
    pub sampling: Sampling,
    /// Score each prompt's own tokens, beside this many of the likeliest. Only its first choice gets the scores.
    pub score_prompt: Option<usize>,
    pub tier: Tier,
    /// Within a tier, lower goes first.
    pub priority: i64,
    /// Only requests with the same salt share KV blocks.
    pub cache_salt: String,
    /// Who shares a tier with others. It is shown and logged, so it is no secret.
    pub tenant: Arc<str>,
    /// Who shares the tenant's part with others.
    pub user: Arc<str>,
    /// What its client knows it by.
    pub reply_id: Arc<str>,
    /// What logs call the request.
    pub trace_id: Arc<str>,
}

#[derive(Clone, Debug)]
pub struct Prompt {
    pub tokens: Arc<[TokenId]>,
    pub max_tokens: usize,
}

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum Refusal {
    #[error(
        "the queue is full: {waiting} requests are waiting (--max-queue, --max-num-queued-reqs); try again shortly"
    )]
    QueueFull { waiting: usize },
    #[error("the server is too busy to serve this request on target (--on-overload reject); try again shortly")]
    Overloaded,
    #[error("the prompt and its reply need {tokens} tokens; the KV cache holds {pool} (--kv-cache-tokens)")]
    TooLong { tokens: usize, pool: usize },
    #[error("a request needs at least one prompt token and one choice")]
    Empty,
}

impl Request {
    /// One greedy choice for one prompt.
    pub fn greedy(prompt: &[TokenId], max_tokens: usize) -> Self {
        Self {
            prompts: vec![Prompt { tokens: prompt.into(), max_tokens }],
            seeds: vec![0],
            sampling: Sampling::greedy(),
            score_prompt: None,
            tier: Tier::Default,
            priority: 0,
            tenant: Arc::default(),
            user: Arc::default(),
            reply_id: Arc::default(),
            trace_id: Arc::default(),
            cache_salt: String::new(),
        }
    }

    pub fn choices(&self) -> usize {
        self.prompts.len() * self.seeds.len()
    }

    /// The same request, with nothing that could put it before or after others.
    pub(crate) fn unranked(&self) -> Self {
        Self { tier: Tier::Default, priority: 0, tenant: Arc::default(), user: Arc::default(), ..self.clone() }
    }

    /// Refuses what could never run, even alone.
    pub(crate) fn check(&self, pool: usize) -> Result<(), Refusal> {
        if self.choices() == 0 || self.prompts.iter().any(|prompt| prompt.tokens.is_empty()) {
            return Err(Refusal::Empty);
        }
        let mut lengths = self.prompts.iter().map(|prompt| prompt.tokens.len().saturating_add(prompt.max_tokens));
        lengths.find(|&tokens| tokens > pool).map_or(Ok(()), |tokens| Err(Refusal::TooLong { tokens, pool }))
    }
}
