//! `/v1/completions`

use axum::body::Body;
use axum::extract::State;
use axum::response::Response;
use axum::{Extension, Json};
use paceline_core::TokenId;
use paceline_engine::Update;
use paceline_text::{Reading, Tokenizer, Utf8Stream};
use serde::Serialize;
use serde_json::{Value, json};

use super::generate::generate;
use super::{Arrived, Shared};
use crate::Service;
use crate::error::ApiError;
use crate::reply::{Choices, Context, Format, TextLogprobs};
use crate::request::{
    Ask, Dialect, Fields, MAX_TOP_LOGPROBS, PromptInput, compile, completion_prompts, refuse_calls, response_format,
    with_fields,
};

/// OpenAI's default.
const DEFAULT_MAX_TOKENS: usize = 16;

pub async fn create(State(service): Shared, Extension(arrival): Arrived, body: Body) -> Result<Response, ApiError> {
    generate::<Choices<TextFormat>>(service, arrival, body, |fields, service, _| Ok((read(fields, service)?, ()))).await
}

pub async fn render(State(service): Shared, body: Body) -> Result<Json<Value>, ApiError> {
    with_fields(body, service.overload, move |fields| {
        service.model.name_for(fields.string("model")?.as_deref())?;
        Ok(Json(
            completion_prompts(fields, &service)?.iter().map(|prompt| json!({"token_ids": *prompt.tokens})).collect(),
        ))
    })
    .await
}

fn read(fields: &Fields, service: &Service) -> Result<Ask, ApiError> {
    // Routers add chat's `logprobs: false` to every request.
    let logprobs =
        if fields.raw("logprobs") == Some("false") { None } else { fields.count("logprobs", 0..=MAX_TOP_LOGPROBS)? };
    let (echo, prompts) = (fields.flag("echo")?, completion_prompts(fields, service)?);
    refuse_calls(fields, "tools", "tool_choice", " by /v1/completions")?;
    let reading = Reading { grammar: compile(service, response_format(fields)?, None)?, ..Reading::default() };
    let (dialect, default_max_tokens) = (Dialect::COMPLETIONS, Some(DEFAULT_MAX_TOKENS));
    Ok(Ask { dialect, param: "prompt", prompts, logprobs, echo, default_max_tokens, reading })
}

#[derive(Default)]
struct TextFormat {
    /// Characters of this choice's text that its tokens so far have begun.
    offset: usize,
}

#[derive(Serialize)]
struct Content {
    text: String,
    logprobs: Option<TextLogprobs>,
}

impl Format for TextFormat {
    const ID_PREFIX: &str = "cmpl-";
    const OBJECT: &str = "text_completion";
    const CHUNK_OBJECT: &str = "text_completion";
    type Content = Content;

    fn content(&mut self, update: &Update, first: bool, context: &Context) -> Content {
        let (generation, tokenizer) = (&context.generation, &*context.service.text.tokenizer);
        let echoed = (first && generation.presentation.echo).then(|| generation.prompt_of(update.choice));
        let mut text = echoed.map_or_else(String::new, |prompt| prompt_text(prompt, tokenizer));
        let logprobs = generation.request.sampling.logprobs.map(|_| {
            let mut logprobs = TextLogprobs::default();
            if let Some(prompt) = echoed {
                self.list_prompt(&mut logprobs, prompt, update, tokenizer);
            }
            for sampled in &update.tokens {
                logprobs.push(sampled.token, sampled.scores.as_ref(), self.offset, tokenizer);
                if generation.rules.shows(sampled.token, tokenizer) {
                    self.offset += characters_begun(sampled.token, tokenizer);
                }
            }
            logprobs
        });
        text.push_str(&update.delta.text());
        Content { text, logprobs }
    }
}

impl TextFormat {
    fn list_prompt(
        &mut self,
        logprobs: &mut TextLogprobs,
        prompt: &PromptInput,
        update: &Update,
        tokenizer: &Tokenizer,
    ) {
        let lengths: Vec<usize> = prompt.tokens.iter().map(|&token| characters_begun(token, tokenizer)).collect();
        let spelt: usize = lengths.iter().sum();
        self.offset = prompt.text.as_ref().map_or(spelt, |text| text.chars().count());
        // What the tokenizer put before the text, such as a first token, takes no room in it.
        let (added, mut begun) = (spelt.saturating_sub(self.offset), 0usize);
        let scores = [None].into_iter().chain(update.prompt_scores.iter().map(Some));
        for ((&token, scores), length) in prompt.tokens.iter().zip(scores).zip(lengths) {
            logprobs.push(token, scores, begun.saturating_sub(added), tokenizer);
            begun += length;
        }
    }
}

/// A character that token ids leave unfinished is left to the completion.
fn prompt_text(prompt: &PromptInput, tokenizer: &Tokenizer) -> String {
    prompt.text.clone().unwrap_or_else(|| {
        let (mut stream, mut text) = (Utf8Stream::default(), String::new());
        prompt.tokens.iter().for_each(|&token| stream.push(&tokenizer.bytes(token), &mut text));
        text
    })
}

fn characters_begun(token: TokenId, tokenizer: &Tokenizer) -> usize {
    tokenizer.bytes(token).iter().filter(|&&byte| byte & 0xC0 != 0x80).count()
}
