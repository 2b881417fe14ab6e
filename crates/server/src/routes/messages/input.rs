//! Anthropic's messages, tools and thinking as a conversation.

use paceline_text::Ending;
use serde_json::{Value, json};

use crate::error::ApiError;
use crate::request::{
    Conversation, Fields, MAX_COUNT, Mode, PART_SEPARATOR, Thinking, Tools, function, normalize, required_string,
    text_of,
};

pub fn conversation(fields: &Fields) -> Result<Conversation, ApiError> {
    let given: Vec<Value> = fields.get("messages", "a list of messages")?.unwrap_or_default();
    let system = Some(text_of(fields.value("system")?, "system")?).filter(|text| !text.is_empty() && !given.is_empty());
    let mut messages = Vec::from_iter(system.map(|text| json!({"role": "system", "content": text})));
    for (index, message) in given.into_iter().enumerate() {
        let path = format!("messages[{index}]");
        for part in split(message, &path)? {
            let part = normalize(part, &path)?;
            let is_user = |message: &Value| message["role"] == "user";
            // The API lets the user speak twice in a row, which many templates refuse.
            match messages.last_mut().filter(|last| is_user(last) && is_user(&part)).map(|last| &mut last["content"]) {
                Some(Value::String(text)) => {
                    text.extend([PART_SEPARATOR, part["content"].as_str().unwrap_or_default()])
                }
                _ => messages.push(part),
            }
        }
    }
    let is_prefill = messages.last().is_some_and(|last| last["role"] == "assistant" && last["tool_calls"].is_null());
    let ending = if is_prefill { Ending::InsideLastMessage } else { Ending::NewTurn };
    Ok(Conversation { param: "messages", messages, tools: tools(fields)?, ending, thinking: thinking(fields)? })
}

/// A message for each tool result in it, then one for the rest.
fn split(mut message: Value, path: &str) -> Result<Vec<Value>, ApiError> {
    let Some(role) = ["user", "assistant", "system"].into_iter().find(|role| message["role"] == *role) else {
        return Err(ApiError::wrong(&format!("{path}.role"), "\"user\" or \"assistant\"", &message["role"]));
    };
    let blocks = match message["content"].take() {
        Value::String(text) => vec![json!({"type": "text", "text": text})],
        Value::Array(blocks) => blocks,
        other => return Err(ApiError::wrong(&format!("{path}.content"), "a string or a list of blocks", &other)),
    };
    let (mut messages, mut texts, mut thoughts, mut calls) = (Vec::new(), Vec::new(), Vec::new(), Vec::new());
    for (index, block) in blocks.iter().enumerate() {
        let path = format!("{path}.content[{index}]");
        let string = |key| required_string(block, key, &path);
        match (string("type")?, role) {
            ("text", _) => texts.push(string("text")?),
            ("thinking", "assistant") => thoughts.push(string("thinking")?),
            ("redacted_thinking", "assistant") => {}
            ("tool_use", "assistant") => {
                let function = json!({"name": string("name")?, "arguments": block["input"]});
                calls.push(json!({"id": string("id")?, "type": "function", "function": function}));
            }
            ("tool_result", "user") => {
                // Templates have no other place for `is_error`.
                let label = if block["is_error"] == true { "Error: " } else { "" };
                let content = label.to_owned() + &text_of(block["content"].clone(), &format!("{path}.content"))?;
                messages.push(json!({"role": "tool", "tool_call_id": string("tool_use_id")?, "content": content}));
            }
            _ => {
                let expected =
                    if role == "assistant" { "text, thinking or tool_use" } else { "text, or a user's tool_result" };
                return Err(ApiError::wrong(&format!("{path}.type"), expected, &block["type"]));
            }
        }
    }
    if messages.is_empty() || !texts.is_empty() {
        let (content, reasoning) =
            (texts.join(PART_SEPARATOR), (!thoughts.is_empty()).then(|| thoughts.join(PART_SEPARATOR)));
        messages.push(json!({"role": role, "content": content, "reasoning": reasoning, "tool_calls": calls}));
    }
    Ok(messages)
}

fn tools(fields: &Fields) -> Result<Tools, ApiError> {
    let given: Vec<Value> = fields.get("tools", "a list of objects")?.unwrap_or_default();
    let define = |(index, tool): (usize, &Value)| match (&tool["type"], &tool["input_schema"]) {
        (kind, _) if !kind.is_null() && kind != "custom" => {
            Err(ApiError::wrong(&format!("tools[{index}].type"), "\"custom\", since this server runs no tools", kind))
        }
        (_, Value::Object(_)) => Ok(function(tool, "input_schema")),
        (_, other) => Err(ApiError::wrong(&format!("tools[{index}].input_schema"), "a JSON schema", other)),
    };
    let choice = fields.object("tool_choice")?;
    let definitions = given.iter().enumerate().map(define).collect::<Result<_, _>>()?;
    let tools = Tools::new(definitions, !choice.flag("disable_parallel_tool_use")?)?;
    match choice.string("type")?.as_deref() {
        None | Some("auto") => Ok(tools),
        Some("none") => tools.with_mode(Mode::None),
        Some("any") => tools.with_mode(Mode::Required),
        Some("tool") => tools.named(&choice.string("name")?.ok_or_else(|| choice.wrong("name", "a string"))?),
        Some(_) => Err(choice.wrong("type", "\"auto\", \"any\", \"tool\" or \"none\"")),
    }
}

fn thinking(fields: &Fields) -> Result<Thinking, ApiError> {
    let (mut thinking, given) =
        (Thinking::new(fields, &fields.object("output_config")?, "effort")?, fields.object("thinking")?);
    match given.string("type")?.as_deref() {
        None if fields.raw("thinking").is_none() => {}
        Some("disabled") => (thinking.enabled, thinking.budget) = (Some(false), Some(0)),
        Some("adaptive") => thinking.enabled = Some(true),
        Some("enabled") => {
            let budget = given.count("budget_tokens", 0..=MAX_COUNT)?;
            thinking.budget = Some(budget.ok_or_else(|| given.wrong("budget_tokens", "a whole number"))?);
            thinking.enabled = Some(true);
        }
        _ => return Err(given.wrong("type", "\"enabled\", \"adaptive\" or \"disabled\"")),
    }
    thinking.hidden |= given.string("display")?.is_some_and(|display| display == "omitted");
    Ok(thinking)
}
