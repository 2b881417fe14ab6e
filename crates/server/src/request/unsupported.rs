//! Fields of OpenAI's and vLLM's APIs that would change the reply, and that this server cannot honour.

use serde_json::{Value, json};

use super::Fields;
use crate::error::ApiError;

/// Refused unless they are empty or false.
const ALWAYS: [&str; 15] = [
    "allowed_token_ids",
    "audio",
    "bad_words",
    "chat_template",
    "documents",
    "grammar",
    "logits_processors",
    "prompt_embeds",
    "prompt_logprobs",
    "return_hidden_states",
    "return_tokens_as_token_ids",
    "structural_tag",
    "suffix",
    "truncate_prompt_tokens",
    "use_beam_search",
];

pub fn refuse_unsupported(fields: &Fields, choices: usize) -> Result<(), ApiError> {
    refuse_any(fields, &ALWAYS, "")?;
    let refuse_if =
        |refused: bool, name: &str, hint: &str| if refused { Err(ApiError::unsupported(name, hint)) } else { Ok(()) };
    refuse_if(fields.raw("web_search_options").is_some(), "web_search_options", "")?;
    refuse_calls(fields, "functions", "function_call", "; use `tools` and `tool_choice`")?;
    let modalities = fields.value("modalities")?;
    refuse_if(asks_for_something(&modalities) && modalities != json!(["text"]), "modalities", " beyond \"text\"")?;
    let best_of = fields.count("best_of", 1..=super::sampling::MAX_COUNT)?;
    refuse_if(best_of.is_some_and(|best_of| best_of > choices), "best_of", " above `n`")
}

/// Refuses those of `names` that are neither empty nor false.
pub fn refuse_any(fields: &Fields, names: &[&str], hint: &str) -> Result<(), ApiError> {
    names.iter().try_for_each(|name| match asks_for_something(&fields.value(name)?) {
        true => Err(ApiError::unsupported(&fields.path(name), hint)),
        false => Ok(()),
    })
}

/// Refuses a `list` of tools and a `choice` among them, unless they rule out any call.
pub fn refuse_calls(fields: &Fields, list: &str, choice: &str, hint: &str) -> Result<(), ApiError> {
    match fields.value(choice)? {
        chosen if chosen == "none" => Ok(()),
        chosen if chosen == "auto" || chosen.is_null() => refuse_any(fields, &[list], hint),
        _ => Err(ApiError::unsupported(choice, hint)),
    }
}

fn asks_for_something(value: &Value) -> bool {
    match value {
        Value::Null | Value::Bool(false) => false,
        Value::String(text) => !text.is_empty(),
        Value::Array(items) => !items.is_empty(),
        Value::Object(fields) => !fields.values().all(Value::is_null),
        Value::Bool(true) | Value::Number(_) => true,
    }
}
