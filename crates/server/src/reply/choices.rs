//! The replies of chat and text completions: a list of choices, whole or with one chunk for each update.

use axum::Json;
use axum::response::{IntoResponse, Response};
use paceline_core::{EndReason, TokenId};
use paceline_engine::{Timeline, Update};
use serde::Serialize;
use serde_json::{Value, json};

use super::{Context, Events, Timings, Usage, Writer};
use crate::error::ApiError;
use crate::request::Fields;

/// How a route spells a choice. There is one value for each choice of a request.
pub trait Format: Default + Send + 'static {
    const ID_PREFIX: &str;
    const OBJECT: &str;
    const CHUNK_OBJECT: &str;
    type Content: Serialize;

    /// `first` is false only for a stream's later chunks.
    fn content(&mut self, update: &Update, first: bool, context: &Context) -> Self::Content;
}

pub struct Choices<F> {
    context: Context,
    /// `None` until a choice's first update.
    formats: Vec<Option<F>>,
    usage: Usage,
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

impl<F: Format> Writer for Choices<F> {
    const ID_PREFIX: &str = F::ID_PREFIX;
    type Settings = ();

    fn new(context: Context, _fields: &Fields, (): ()) -> Self {
        let formats = (0..context.generation.request.choices()).map(|_| None).collect();
        Self { formats, usage: Usage::new(&context.generation), context }
    }

    fn whole(mut self, choices: Vec<Update>, timeline: &Timeline) -> Response {
        let choices = choices.iter().map(|update| self.choice(update)).collect();
        Json(self.envelope(F::OBJECT, choices, true, Some(timeline))).into_response()
    }

    fn update(&mut self, update: Update, events: &mut Events) {
        let choice = self.choice(&update);
        let presentation = &self.context.generation.presentation;
        // Timings go on the last chunk, whichever that is.
        let for_usage_chunk = update.timeline.as_deref().filter(|_| presentation.usage_chunk);
        let for_this_chunk = update.timeline.as_deref().filter(|_| !presentation.usage_chunk);
        events.data(&self.envelope(F::CHUNK_OBJECT, vec![choice], presentation.usage_on_every_chunk, for_this_chunk));
        if for_usage_chunk.is_some() {
            events.data(&self.envelope(F::CHUNK_OBJECT, Vec::new(), true, for_usage_chunk));
        }
        if update.timeline.is_some() {
            events.done();
        }
    }

    fn fail(&mut self, error: ApiError, events: &mut Events) {
        events.data(&error.body());
        events.done();
    }
}

impl<F: Format> Choices<F> {
    fn choice(&mut self, update: &Update) -> Choice<F::Content> {
        self.usage.add(update);
        let generation = &self.context.generation;
        let (format, with_ids) = (&mut self.formats[update.choice], generation.presentation.token_ids);
        let first = format.is_none();
        Choice {
            index: update.choice,
            content: format.get_or_insert_default().content(update, first, &self.context),
            finish_reason: update.end.map(EndReason::name),
            token_ids: with_ids.then(|| update.tokens.iter().map(|sampled| sampled.token).collect()),
            prompt_token_ids: (with_ids && first).then(|| generation.prompt_of(update.choice).tokens.to_vec()),
        }
    }

    fn envelope(
        &self,
        object: &'static str,
        choices: Vec<Choice<F::Content>>,
        with_usage: bool,
        timeline: Option<&Timeline>,
    ) -> Envelope<'_, F::Content> {
        let generation = &self.context.generation;
        let of_only_prompt = choices.first().filter(|_| generation.prompts.len() == 1);
        Envelope {
            id: &generation.request.reply_id,
            object,
            created: self.context.created,
            model: &generation.presentation.model,
            service_tier: generation.request.tier.name(),
            usage: with_usage.then(|| self.usage()),
            prompt_token_ids: of_only_prompt.and_then(|choice| choice.prompt_token_ids.clone()),
            timings: timeline.map(|timeline| self.context.timings(timeline)),
            choices,
        }
    }

    fn usage(&self) -> Value {
        let Usage { prompt, cached, output, reasoning } = self.usage;
        json!({
            "prompt_tokens": prompt,
            "completion_tokens": output,
            "total_tokens": prompt + output,
            "prompt_tokens_details": {"cached_tokens": cached},
            "completion_tokens_details": {"reasoning_tokens": reasoning},
        })
    }
}
