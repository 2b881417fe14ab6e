//! Anthropic's `/v1/messages`.

mod input;
mod output;
mod tools;

use axum::body::Body;
use axum::extract::State;
use axum::response::Response;
use axum::{Extension, Json};
use serde_json::{Value, json};

use self::output::MessageWriter;
use super::generate::generate;
use super::{Arrived, Shared};
use crate::Service;
use crate::error::ApiError;
use crate::request::{Ask, Dialect, Fields, Limit, constraint, refuse_any, with_fields};

const DIALECT: Dialect =
    Dialect { max_tokens: &["max_tokens"], stop: "stop_sequences", max_choices: 1, takes_zero_tokens: true };

pub async fn create(State(service): Shared, Extension(arrival): Arrived, body: Body) -> Result<Response, ApiError> {
    generate::<MessageWriter>(service, arrival, body, |fields, service, _| Ok((read(fields, service)?, ())))
        .await
        .map_err(ApiError::for_anthropic)
}

pub async fn count_tokens(State(service): Shared, body: Body) -> Result<Json<Value>, ApiError> {
    let counted = with_fields(body, service.overload, move |fields| {
        service.model.name_for(fields.string("model")?.as_deref())?;
        let tokens = input::conversation(fields)?.tokens(fields, &service, Limit::Tokenize)?;
        Ok(Json(json!({"input_tokens": tokens.len()})))
    });
    counted.await.map_err(ApiError::for_anthropic)
}

fn read(fields: &Fields, service: &Service) -> Result<Ask, ApiError> {
    if fields.raw("max_tokens").is_none() {
        return Err(ApiError::field("max_tokens", "is required"));
    }
    refuse_any(fields, &["container", "mcp_servers", "response_format"], "")?;
    let format = match fields.raw("output_format") {
        Some(_) => fields.object("output_format")?,
        None => fields.object("output_config")?.object("format")?,
    };
    input::conversation(fields)?.ask(fields, service, DIALECT, constraint(fields, format)?)
}
