//! A request's updates as one JSON reply, or as a stream of chunks.

mod logprobs;
mod stream;
mod timings;

use std::sync::Arc;

use axum::Json;
use axum::response::{IntoResponse, Response};
use paceline_core::{EndReason, TokenId};
use paceline_engine::{Failure, Timeline, Update, Updates};
use paceline_text::Tokenizer;
use serde::Serialize;
use serde_json::{Value, json};

pub use self::logprobs::{ChatLogprobs, TextLogprobs};
use self::timings::Timings;
use crate::error::ApiError;
use crate::request::{Generation, blocking};
use crate::service::unix_seconds;

/// How a route spells a choice. There is one value for each choice of a request.
pub trait Format: Default + Send + 'static {
    const ID_PREFIX: &str;
    const OBJECT: &str;
    const CHUNK_OBJECT: &str;
    type Content: Serialize;

    /// `first` is false only for a stream's later chunks.
    fn content(
        &mut self,
        update: &Update,
        first: bool,
        generation: &Generation,
        tokenizer: &Tokenizer,
    ) -> Self::Content;
}

pub struct Reply<F> {
    generation: Generation,
    tokenizer: Arc<Tokenizer>,
    hourly_cost: Option<f64>,
    created: u64,
    /// `None` until a choice's first update.
    formats: Vec<Option<F>>,
    completion_tokens: usize,
    cached_tokens: usize,
}

#[derive(Serialize)]
struct Envelope<'a, C> {
    id: &'a str,
    object: &'static str,
    created: u64,
    model: &'a str,
    service_tier: &'static str,
    choices: Vec<Choice<C>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    usage: Option<Value>,
    #[serde(skip_serializing_if = "Option::is_none")]
    prompt_token_ids: Option<Vec<TokenId>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    timings: Option<Timings>,
}

#[derive(Serialize)]
struct Choice<C> {
    index: usize,
    #[serde(flatten)]
    content: C,
    finish_reason: Option<&'static str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    token_ids: Option<Vec<TokenId>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    prompt_token_ids: Option<Vec<TokenId>>,
}

impl<F: Format> Reply<F> {
    pub fn new(generation: Generation, tokenizer: Arc<Tokenizer>, hourly_cost: Option<f64>) -> Self {
        Self {
            hourly_cost,
            created: unix_seconds(),
            formats: (0..generation.request.choices()).map(|_| None).collect(),
            completion_tokens: 0,
            cached_tokens: 0,
            generation,
            tokenizer,
        }
    }

    pub async fn send(self, updates: Updates) -> Result<Response, ApiError> {
        if self.generation.presentation.stream { Ok(self.stream(updates)) } else { self.whole(updates).await }
    }

    async fn whole(mut self, mut updates: Updates) -> Result<Response, ApiError> {
        let mut merged = vec![Update::default(); self.formats.len()];
        let timeline = loop {
            let mut update = next_update(&mut updates).await?;
            let timeline = update.timeline.take();
            merged[update.choice].extend(update);
            if let Some(timeline) = timeline {
                break timeline;
            }
        };
        // With log-probabilities, a reply can run to many megabytes.
        blocking(move || {
            let choices = merged.iter().map(|update| self.choice(update)).collect();
            Json(self.envelope(F::OBJECT, choices, true, Some(&timeline))).into_response()
        })
        .await
    }

    fn choice(&mut self, update: &Update) -> Choice<F::Content> {
        self.completion_tokens += update.tokens.len();
        self.cached_tokens = self.cached_tokens.max(update.cached_tokens);
        let (format, with_ids) = (&mut self.formats[update.choice], self.generation.presentation.token_ids);
        let first = format.is_none();
        Choice {
            index: update.choice,
            content: format.get_or_insert_default().content(update, first, &self.generation, &self.tokenizer),
            finish_reason: update.end.map(EndReason::name),
            token_ids: with_ids.then(|| update.tokens.iter().map(|sampled| sampled.token).collect()),
            prompt_token_ids: (with_ids && first).then(|| self.generation.prompt_of(update.choice).tokens.to_vec()),
        }
    }

    fn envelope(
        &self,
        object: &'static str,
        choices: Vec<Choice<F::Content>>,
        with_usage: bool,
        timeline: Option<&Timeline>,
    ) -> Envelope<'_, F::Content> {
        let presentation = &self.generation.presentation;
        let of_only_prompt = choices.first().filter(|_| self.generation.prompts.len() == 1);
        Envelope {
            id: &self.generation.request.reply_id,
            object,
            created: self.created,
            model: &presentation.model,
            service_tier: self.generation.request.tier.name(),
            usage: with_usage.then(|| self.usage()),
            prompt_token_ids: of_only_prompt.and_then(|choice| choice.prompt_token_ids.clone()),
            timings: timeline.map(|timeline| Timings::new(timeline, presentation.token_timings, self.hourly_cost)),
            choices,
        }
    }

    fn usage(&self) -> Value {
        let prompt_tokens: usize = self.generation.prompts.iter().map(|prompt| prompt.tokens.len()).sum();
        json!({
            "prompt_tokens": prompt_tokens,
            "completion_tokens": self.completion_tokens,
            "total_tokens": prompt_tokens + self.completion_tokens,
            "prompt_tokens_details": {"cached_tokens": self.cached_tokens},
        })
    }
}

/// For use until an update has brought the timeline.
async fn next_update(updates: &mut Updates) -> Result<Update, Failure> {
    updates.next().await.unwrap_or_else(|| Err(Failure::EngineStopped("it dropped the request".into())))
}
