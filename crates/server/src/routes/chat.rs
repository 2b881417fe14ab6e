//! `/v1/chat/completions`

use axum::Json;
use axum::body::Body;
use axum::extract::State;
use axum::http::HeaderMap;
use axum::response::Response;
use paceline_engine::Update;
use paceline_text::Tokenizer;
use serde::Serialize;
use serde_json::{Value, json};

use super::Shared;
use super::generate::generate;
use crate::Service;
use crate::error::ApiError;
use crate::reply::{ChatLogprobs, Format};
use crate::request::{Ask, Fields, Generation, Limit, MAX_TOP_LOGPROBS, PromptInput, chat_prompt, with_fields};

pub async fn create(State(service): Shared, headers: HeaderMap, body: Body) -> Result<Response, ApiError> {
    generate::<ChatFormat>(service, &headers, body, read).await
}

pub async fn render(State(service): Shared, body: Body) -> Result<Json<Value>, ApiError> {
    with_fields(body, move |fields| {
        service.model.name_for(fields.string("model")?.as_deref())?;
        Ok(Json(json!({"token_ids": chat_prompt(fields, &service, Limit::Context(service.model.context_len))?})))
    })
    .await
}

fn read(fields: &Fields, service: &Service) -> Result<Ask, ApiError> {
    let (wanted, top) = (fields.flag("logprobs")?, fields.count("top_logprobs", 0..=MAX_TOP_LOGPROBS)?.unwrap_or(0));
    if top > 0 && !wanted {
        return Err(ApiError::field("top_logprobs", "needs `logprobs` to be true"));
    }
    if fields.flag("echo")? {
        return Err(ApiError::field("echo", "is supported only by /v1/completions").with_code("unsupported_parameter"));
    }
    let tokens = chat_prompt(fields, service, Limit::Context(service.model.context_len))?.into();
    let prompts = vec![PromptInput { tokens, text: None }];
    Ok(Ask { param: "messages", prompts, logprobs: wanted.then_some(top), echo: false, default_max_tokens: None })
}

#[derive(Default)]
struct ChatFormat;

#[derive(Serialize)]
struct Content {
    #[serde(flatten)]
    message: Wrapped,
    logprobs: Option<ChatLogprobs>,
}

#[derive(Serialize)]
#[serde(rename_all = "lowercase")]
enum Wrapped {
    Message(Message),
    Delta(Message),
}

#[derive(Serialize)]
struct Message {
    #[serde(skip_serializing_if = "Option::is_none")]
    role: Option<&'static str>,
    content: String,
}

impl Format for ChatFormat {
    const ID_PREFIX: &str = "chatcmpl-";
    const OBJECT: &str = "chat.completion";
    const CHUNK_OBJECT: &str = "chat.completion.chunk";
    type Content = Content;

    fn content(&mut self, update: &Update, first: bool, generation: &Generation, tokenizer: &Tokenizer) -> Content {
        let message = Message { role: first.then_some("assistant"), content: update.delta.text.clone() };
        Content {
            message: if generation.presentation.stream { Wrapped::Delta(message) } else { Wrapped::Message(message) },
            logprobs: generation.request.sampling.logprobs.map(|_| ChatLogprobs::new(&update.tokens, tokenizer)),
        }
    }
}
