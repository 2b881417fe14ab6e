//! `/v1/responses`, without stored state.

mod input;
mod output;

use axum::body::Body;
use axum::extract::State;
use axum::response::Response;
use axum::{Extension, Json};
use serde_json::{Value, json};

use self::output::ResponseWriter;
use super::generate::generate;
use super::{Arrived, Shared};
use crate::Service;
use crate::error::ApiError;
use crate::request::{Ask, Dialect, Fields, Limit, constraint, refuse_any, with_fields};

const DIALECT: Dialect = Dialect { max_tokens: &["max_output_tokens"], stop: "stop", max_choices: 1 };

pub async fn create(State(service): Shared, Extension(arrival): Arrived, body: Body) -> Result<Response, ApiError> {
    generate::<ResponseWriter>(service, arrival, body, read).await
}

pub async fn render(State(service): Shared, body: Body) -> Result<Json<Value>, ApiError> {
    with_fields(body, service.overload, move |fields| {
        service.model.name_for(fields.string("model")?.as_deref())?;
        let limit = Limit::Context(service.model.context_len);
        Ok(Json(json!({"token_ids": input::conversation(fields)?.tokens(fields, &service, limit)?})))
    })
    .await
}

fn read(fields: &Fields, service: &Service) -> Result<Ask, ApiError> {
    refuse_any(fields, &["response_format"], " here; use `text.format`")?;
    if fields.string("truncation")?.is_some_and(|truncation| truncation != "disabled") {
        return Err(ApiError::unsupported("truncation", " other than as \"disabled\""));
    }
    let for_scores = " for log-probabilities; use /v1/chat/completions";
    if fields.count("top_logprobs", 0..=usize::MAX)?.is_some_and(|count| count > 0) {
        return Err(ApiError::unsupported("top_logprobs", for_scores));
    }
    let included: Vec<String> = fields.get("include", "a list of strings")?.unwrap_or_default();
    if included.iter().any(|name| name == "message.output_text.logprobs") {
        return Err(ApiError::unsupported("include", for_scores));
    }
    let answer = constraint(fields, fields.object("text")?.object("format")?)?;
    input::conversation(fields)?.ask(fields, service, DIALECT, answer)
}
