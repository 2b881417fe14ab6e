//! Fields of OpenAI's and vLLM's APIs that would change the reply, and that this server cannot honour.

use serde_json::{Value, json};

use super::Fields;
use crate::error::ApiError;

/// Refused unless they are empty or false.
const ALWAYS: [&str; 19] = [
    "allowed_token_ids",
    "audio",
    "bad_words",
    "chat_template",
    "documents",
    "grammar",
    "guided_choice",
    "guided_grammar",
    "guided_json",
    "guided_regex",
    "logits_processors",
    "prompt_embeds",
    "prompt_logprobs",
    "return_hidden_states",
    "return_tokens_as_token_ids",
    "structured_outputs",
    "suffix",
    "truncate_prompt_tokens",
    "use_beam_search",
];

pub fn refuse_unsupported(fields: &Fields, choices: usize) -> Result<(), ApiError> {
    let value = |name| Ok::<Value, ApiError>(fields.get(name, "JSON")?.unwrap_or_default());
    let refuse_if = |refused: bool, name: &str, hint: &str| match refused {
        true => Err(ApiError::field(name, format_args!("is not supported{hint}")).with_code("unsupported_parameter")),
        false => Ok(()),
    };
    for name in ALWAYS {
        refuse_if(asks_for_something(&value(name)?), name, "")?;
    }
    refuse_if(fields.raw("web_search_options").is_some(), "web_search_options", "")?;
    for (list, choice) in [("tools", "tool_choice"), ("functions", "function_call")] {
        let chosen = value(choice)?;
        refuse_if(
            !chosen.is_null() && chosen != "none" && chosen != "auto",
            choice,
            " other than as \"none\" or \"auto\"",
        )?;
        let hint = format!(" unless `{choice}` is \"none\": this server does not parse calls");
        refuse_if(asks_for_something(&value(list)?) && chosen != "none", list, &hint)?;
    }
    let format = value("response_format")?;
    refuse_if(!format.is_null() && format["type"] != "text", "response_format", " with a type other than \"text\"")?;
    let modalities = value("modalities")?;
    refuse_if(asks_for_something(&modalities) && modalities != json!(["text"]), "modalities", " beyond \"text\"")?;
    let best_of = fields.count("best_of", 1..=super::sampling::MAX_COUNT)?;
    refuse_if(best_of.is_some_and(|best_of| best_of > choices), "best_of", " above `n`")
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
