//! A response's input items as messages.

use paceline_text::Ending;
use serde_json::{Value, json};

use crate::error::ApiError;
use crate::request::{Conversation, Fields, Thinking, Tools, normalize, refuse_any, required_string, text_of};

const STATELESS: &str = ": this server stores nothing, so send the whole conversation in `input`";

pub fn conversation(fields: &Fields) -> Result<Conversation, ApiError> {
    refuse_any(fields, &["previous_response_id", "conversation", "prompt", "background"], STATELESS)?;
    let items = match fields.value("input")? {
        Value::String(text) => vec![json!({"role": "user", "content": text})],
        Value::Array(items) if !items.is_empty() => items,
        _ => return Err(fields.wrong("input", "a string or a list of at least one item")),
    };
    let instructions = fields.string("instructions")?.filter(|text| !text.is_empty());
    let mut messages = Vec::from_iter(instructions.map(|text| json!({"role": "system", "content": text})));
    for (index, item) in items.into_iter().enumerate() {
        let path = format!("input[{index}]");
        let message = normalize(as_message(item, &path)?, &path)?;
        match messages.last_mut().filter(|last| continues_turn(last, &message)) {
            Some(last) => join(last, message),
            None => messages.push(message),
        }
    }
    Ok(Conversation {
        param: "input",
        messages,
        tools: Tools::from_openai(fields)?,
        ending: Ending::NewTurn,
        thinking: Thinking::new(fields, &fields.object("reasoning")?, "effort")?,
    })
}

fn as_message(mut item: Value, path: &str) -> Result<Value, ApiError> {
    if !item.is_object() {
        return Err(ApiError::wrong(path, "an object", &item));
    }
    let string = |key| required_string(&item, key, path);
    match item["type"].as_str() {
        None | Some("message") => Ok(json!({"role": item["role"].take(), "content": item["content"].take()})),
        Some("function_call") => {
            let function = json!({"name": string("name")?, "arguments": item["arguments"]});
            let call = json!({"id": string("call_id")?, "type": "function", "function": function});
            Ok(json!({"role": "assistant", "tool_calls": [call]}))
        }
        Some("function_call_output") => {
            let id = string("call_id")?.to_owned();
            let output = text_of(item["output"].take(), &format!("{path}.output"))?;
            Ok(json!({"role": "tool", "tool_call_id": id, "content": output}))
        }
        Some("reasoning") => {
            let has_content = item["content"].as_array().is_some_and(|parts| !parts.is_empty());
            let key = if has_content { "content" } else { "summary" };
            Ok(json!({"role": "assistant", "reasoning": text_of(item[key].take(), &format!("{path}.{key}"))?}))
        }
        Some("item_reference") => Err(ApiError::unsupported(path, &format!(" as a reference{STATELESS}"))),
        Some(_) => {
            let expected = "message, function_call, function_call_output or reasoning";
            Err(ApiError::wrong(&format!("{path}.type"), expected, &item["type"]))
        }
    }
}

/// One turn of the assistant comes as several items: its reasoning, its text, and each of its calls.
fn continues_turn(last: &Value, next: &Value) -> bool {
    let is_more = !next["tool_calls"].is_null() || !last["tool_calls"].is_null() || last["content"] == "";
    last["role"] == "assistant" && next["role"] == "assistant" && next["reasoning"].is_null() && is_more
}

fn join(last: &mut Value, mut next: Value) {
    if let (Value::String(text), Some(more)) = (&mut last["content"], next["content"].as_str()) {
        text.push_str(more);
    }
    if let Value::Array(more) = next["tool_calls"].take() {
        match &mut last["tool_calls"] {
            Value::Array(calls) => calls.extend(more),
            none => *none = more.into(),
        }
    }
}
