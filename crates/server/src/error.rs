//! Errors in OpenAI's shape.

use std::borrow::Cow;

use axum::Json;
use axum::http::{HeaderValue, StatusCode, header};
use axum::response::{IntoResponse, Response};
use paceline_engine::{Failure, Refusal, SubmitError};
use serde_json::{Value, json};

use crate::Overload;

/// The most of a client's text that a message repeats.
const EXCERPT_BYTES: usize = 120;

#[derive(Debug)]
pub struct ApiError {
    status: StatusCode,
    message: String,
    param: Option<String>,
    code: Option<&'static str>,
}

impl ApiError {
    pub fn new(status: StatusCode, message: impl Into<String>) -> Self {
        Self { status, message: message.into(), param: None, code: None }
    }

    pub fn bad_request(message: impl Into<String>) -> Self {
        Self::new(StatusCode::BAD_REQUEST, message)
    }

    /// `problem` goes on from the field's name: "must be a number".
    pub fn field(param: &str, problem: impl std::fmt::Display) -> Self {
        Self::bad_request(format!("`{param}` {problem}")).about(param)
    }

    pub fn not_found(message: impl Into<String>) -> Self {
        Self::new(StatusCode::NOT_FOUND, message)
    }

    pub fn too_long(param: &str, message: String) -> Self {
        Self::bad_request(message).about(param).with_code("context_length_exceeded")
    }

    pub fn from_submit(error: SubmitError, overload: Overload) -> Self {
        let busy = match overload {
            Overload::TooManyRequests => StatusCode::TOO_MANY_REQUESTS,
            Overload::Unavailable => StatusCode::SERVICE_UNAVAILABLE,
        };
        match error {
            SubmitError::Refused(Refusal::QueueFull { .. }) => {
                Self::new(busy, error.to_string()).with_code("queue_full")
            }
            SubmitError::Refused(Refusal::Overloaded) => Self::new(busy, error.to_string()).with_code("overloaded"),
            SubmitError::Refused(Refusal::TooLong { .. }) => Self::too_long("prompt", error.to_string()),
            SubmitError::Refused(Refusal::Empty) => Self::bad_request(error.to_string()),
            SubmitError::Failed(_) => Self::new(StatusCode::SERVICE_UNAVAILABLE, error.to_string()),
        }
    }

    pub fn about(self, param: &str) -> Self {
        Self { param: Some(param.to_owned()), ..self }
    }

    pub fn with_code(self, code: &'static str) -> Self {
        Self { code: Some(code), ..self }
    }

    pub fn body(&self) -> Value {
        let kind = match self.status {
            StatusCode::TOO_MANY_REQUESTS => "rate_limit_error",
            status if status.is_client_error() => "invalid_request_error",
            _ => "server_error",
        };
        json!({"error": {"message": self.message, "type": kind, "param": self.param, "code": self.code}})
    }
}

impl From<Failure> for ApiError {
    fn from(failure: Failure) -> Self {
        Self::new(StatusCode::INTERNAL_SERVER_ERROR, failure.to_string())
    }
}

impl IntoResponse for ApiError {
    fn into_response(self) -> Response {
        let mut response = (self.status, Json(self.body())).into_response();
        if matches!(self.status, StatusCode::TOO_MANY_REQUESTS | StatusCode::SERVICE_UNAVAILABLE) {
            response.headers_mut().insert(header::RETRY_AFTER, HeaderValue::from_static("1"));
        }
        response
    }
}

pub fn excerpt(text: &str) -> Cow<'_, str> {
    if text.len() <= EXCERPT_BYTES {
        text.into()
    } else {
        format!("{}…", &text[..text.floor_char_boundary(EXCERPT_BYTES)]).into()
    }
}
