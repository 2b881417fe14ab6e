//! The tokenizer's routes, in vLLM's shapes.

use axum::Json;
use axum::body::Body;
use axum::extract::State;
use serde_json::{Value, json};

use super::Shared;
use crate::error::ApiError;
use crate::request::{Limit, chat_conversation, token_ids, with_fields};

pub async fn tokenize(State(service): Shared, body: Body) -> Result<Json<Value>, ApiError> {
    with_fields(body, service.overload, move |fields| {
        service.model.name_for(fields.string("model")?.as_deref())?;
        let tokens = match (fields.string("prompt")?, fields.raw("messages")) {
            (Some(text), None) => {
                let add_special_tokens = fields.boolean("add_special_tokens")?.unwrap_or(true);
                Limit::Tokenize
                    .apply("prompt", |limit| service.text.tokenizer.encode(&text, add_special_tokens, limit))?
            }
            (None, Some(_)) => chat_conversation(fields)?.tokens(fields, &service, Limit::Tokenize)?,
            _ => return Err(ApiError::field("prompt", "or `messages` is required, and not both")),
        };
        Ok(Json(json!({"count": tokens.len(), "max_model_len": service.model.context_len, "tokens": tokens})))
    })
    .await
}

pub async fn detokenize(State(service): Shared, body: Body) -> Result<Json<Value>, ApiError> {
    with_fields(body, service.overload, move |fields| {
        service.model.name_for(fields.string("model")?.as_deref())?;
        let tokens = token_ids(fields, "tokens", service.model.vocab_size)?
            .ok_or_else(|| ApiError::field("tokens", "is required"))?;
        let text = service.text.tokenizer.decode(&tokens).map_err(|error| ApiError::bad_request(error.to_string()))?;
        Ok(Json(json!({"prompt": text})))
    })
    .await
}

pub async fn info(State(service): Shared) -> Json<Value> {
    let mut info = json!({
        "bos_token": null,
        "eos_token": null,
        "chat_template": service.text.chat_template(),
        "model_max_length": service.model.context_len,
        "vocab_size": service.model.vocab_size,
    });
    for (name, token) in &service.text.named_tokens {
        info[name] = token.clone();
    }
    Json(info)
}
