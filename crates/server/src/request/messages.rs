//! OpenAI's messages, in the one form that chat templates are written for.

use paceline_core::TokenId;
use paceline_text::{Chat, Ending};
use serde_json::{Map, Value};

use super::{Fields, Limit};
use crate::Service;
use crate::error::{ApiError, excerpt};

const ROLES: [&str; 7] = ["system", "developer", "user", "assistant", "tool", "function", "ipython"];
/// Between the text parts of one message.
const PART_SEPARATOR: &str = "\n";

pub fn chat_prompt(fields: &Fields, service: &Service, limit: Limit) -> Result<Vec<TokenId>, ApiError> {
    let messages: Vec<Value> = fields.get("messages", "a list of messages")?.unwrap_or_default();
    if messages.is_empty() {
        return Err(ApiError::field("messages", "is required, with at least one message"));
    }
    let normalize = |(index, message)| normalize(message, &format!("messages[{index}]"));
    let tools: Option<Vec<Map<String, Value>>> = fields.get("tools", "a list of objects")?;
    let chat = Chat {
        messages: messages.into_iter().enumerate().map(normalize).collect::<Result<_, _>>()?,
        tools: tools.filter(|tools| !tools.is_empty()).map(|tools| tools.into_iter().map(Value::Object).collect()),
        ending: ending(fields)?,
        variables: fields.get("chat_template_kwargs", "an object")?.unwrap_or_default(),
        add_special_tokens: fields.flag("add_special_tokens")?,
    };
    limit.apply("messages", |limit| service.text.encode_chat(chat, limit))
}

fn ending(fields: &Fields) -> Result<Ending, ApiError> {
    match (fields.flag("continue_final_message")?, fields.boolean("add_generation_prompt")?) {
        (true, Some(true)) => Err(ApiError::field("continue_final_message", "cannot go with `add_generation_prompt`")),
        (true, _) => Ok(Ending::InsideLastMessage),
        (false, Some(false)) => Ok(Ending::AfterLastMessage),
        (false, _) => Ok(Ending::NewTurn),
    }
}

fn normalize(message: Value, path: &str) -> Result<Value, ApiError> {
    let Value::Object(mut message) = message else { return Err(wrong(path, "an object", &message)) };
    // Templates ask whether a key is there, and clients send back every key of a reply, null or empty.
    message.retain(|_, value| !value.is_null() && value.as_array().is_none_or(|items| !items.is_empty()));

    let role = message.get("role").unwrap_or(&Value::Null);
    let role = match ROLES.into_iter().find(|known| role == known) {
        Some("developer") => "system",
        Some(known) => known,
        None => return Err(wrong(&format!("{path}.role"), "system, developer, user, assistant or tool", role)),
    };
    message.insert("role".into(), role.into());
    let content = message.entry("content").or_insert(Value::Null);
    *content = text_of(content.take(), &format!("{path}.content"))?.into();
    match message.get_mut("tool_calls") {
        Some(Value::Array(calls)) => calls.iter_mut().for_each(parse_arguments),
        Some(other) => return Err(wrong(&format!("{path}.tool_calls"), "a list", other)),
        None => {}
    }
    Ok(message.into())
}

fn text_of(content: Value, path: &str) -> Result<String, ApiError> {
    let part_text = |(index, part): (usize, &Value)| {
        let text = match part["type"].as_str() {
            Some("text" | "input_text" | "output_text") => &part["text"],
            Some("refusal") => &part["refusal"],
            Some(_) => return Err(wrong(&format!("{path}[{index}].type"), "\"text\" for this model", &part["type"])),
            None => part,
        };
        text.as_str()
            .map(str::to_owned)
            .ok_or_else(|| wrong(&format!("{path}[{index}]"), "an object with `type` and `text`", part))
    };
    match content {
        Value::Null => Ok(String::new()),
        Value::String(text) => Ok(text),
        Value::Array(parts) => {
            Ok(parts.iter().enumerate().map(part_text).collect::<Result<Vec<_>, _>>()?.join(PART_SEPARATOR))
        }
        other => Err(wrong(path, "a string or a list of text parts", &other)),
    }
}

/// The API has a call's arguments as JSON text; templates expect an object.
fn parse_arguments(call: &mut Value) {
    if let Some(arguments) = call.pointer_mut("/function/arguments")
        && let Some(Ok(parsed)) = arguments.as_str().map(serde_json::from_str::<Map<String, Value>>)
    {
        *arguments = parsed.into();
    }
}

fn wrong(path: &str, expected: &str, found: &Value) -> ApiError {
    ApiError::field(path, format_args!("must be {expected}, not {}", excerpt(&found.to_string())))
}
