//! Puts tools, earlier calls and their results into the messages, as far as the chat template does not.
//!
//! Later turns do not change how earlier ones are rewritten, so each turn's prompt extends the last.

use std::hash::{DefaultHasher, Hash, Hasher};

use serde_json::{Value, json};

use super::{MISTRAL_ARGUMENTS, ToolFormat};
use crate::Chat;
use crate::template::Templates;
use crate::tojson::dumps;

const RESULT_ROLES: [&str; 3] = ["tool", "function", "ipython"];
/// A small model copies a result that is in tags, and repeats its call unless it is asked something.
const BEFORE_RESULT: &str = "Here is the result: ";
const AFTER_RESULTS: &str = "What does it tell you?";

pub struct ToolSupport {
    pub format: ToolFormat,
    template_describes_tools: bool,
    template_writes_calls: bool,
}

impl ToolSupport {
    pub fn new(templates: &Templates, named: Option<ToolFormat>) -> Self {
        let source = templates.source_for_tools();
        let (detected, describes) = (ToolFormat::detect(source), templates.describe_tools());
        let format = match named.or(detected).unwrap_or(ToolFormat::Hermes) {
            ToolFormat::MistralList if source.contains(MISTRAL_ARGUMENTS) => ToolFormat::MistralNamed,
            format => format,
        };
        // Earlier calls must not look different from those that our own description asks for.
        let writes = source.contains("tool_calls") && (describes || detected.is_some());
        Self { format, template_describes_tools: describes, template_writes_calls: writes }
    }

    /// What stands between two calls.
    pub fn separator(&self) -> &'static str {
        match self.format {
            ToolFormat::Hermes | ToolFormat::QwenXml if self.template_writes_calls => "\n",
            // A model that has not learnt the format would take the line break, and so never stop calling.
            ToolFormat::Hermes | ToolFormat::QwenXml | ToolFormat::MistralNamed => "",
            ToolFormat::Llama => "; ",
            ToolFormat::MistralList => ", ",
        }
    }

    /// Gives calls and results ids of the form that the template takes.
    pub fn fit_ids(&self, messages: &mut [Value]) {
        for message in messages.iter_mut().filter(|_| self.format.is_mistral()) {
            if message["role"] == "tool" {
                shorten_id(&mut message["tool_call_id"]);
            }
            let calls = message.get_mut("tool_calls").and_then(Value::as_array_mut).into_iter().flatten();
            calls.filter(|call| call.is_object()).for_each(|call| shorten_id(&mut call["id"]));
        }
    }

    /// A request without tools is left to the template.
    pub fn write_in(&self, chat: &mut Chat, shows_system_messages: impl FnOnce() -> bool) {
        let Some(tools) = &chat.tools else { return };
        if !self.template_writes_calls {
            chat.messages = self.as_plain_turns(std::mem::take(&mut chat.messages));
        }
        if !self.template_describes_tools {
            let description = self.describe(tools);
            match chat.messages.first_mut() {
                Some(first) if first["role"] == "system" => append(first, "\n\n", &description),
                Some(first) if !shows_system_messages() => {
                    first["content"] = format!("{description}\n\n{}", text_of(first)).into();
                }
                _ => chat.messages.insert(0, json!({"role": "system", "content": description})),
            }
        }
    }

    /// What to try if the template refuses `chat`: many know no tool's role, and Llama's takes one call in a message.
    pub fn simplified(&self, chat: &Chat) -> Option<Chat> {
        let call_count = |message: &Value| message["tool_calls"].as_array().map_or(0, Vec::len);
        let most_calls = chat.messages.iter().map(call_count).max()?;
        let messages = match (self.template_writes_calls, most_calls) {
            (false, 1..) => self.as_plain_turns(chat.messages.clone()),
            (true, 2..) => chat.messages.iter().flat_map(one_for_each_call).collect(),
            _ => return None,
        };
        Some(Chat { messages, tools: chat.tools.clone(), variables: chat.variables.clone(), ..*chat })
    }

    fn describe(&self, tools: &[Value]) -> String {
        let list: Vec<String> = tools.iter().map(|tool| dumps(&tool["function"])).collect();
        let example = self.write_calls(&[json!({"function": {"name": "tool_name", "arguments": {"key": "value"}}})]);
        format!(
            "You can call these tools:\n{}\n\nTo call a tool, reply in this form:\n{example}\n\
             You will then get its result. If you need no tool, answer in plain text.",
            list.join("\n"),
        )
    }

    /// Calls become the assistant's text, and results the user's.
    fn as_plain_turns(&self, messages: Vec<Value>) -> Vec<Value> {
        let is_result = |message: &Value| RESULT_ROLES.iter().any(|role| message["role"] == *role);
        let (mut turns, mut after_result, mut messages) = (Vec::<Value>::new(), false, messages.into_iter().peekable());
        while let Some(mut message) = messages.next() {
            if let Some(Value::Array(calls)) = message.as_object_mut().and_then(|fields| fields.remove("tool_calls")) {
                append(&mut message, "\n", &self.write_calls(&calls));
            }
            let was_result = is_result(&message);
            if was_result {
                message = json!({"role": "user", "content": format!("{BEFORE_RESULT}{}", text_of(&message))});
                if !messages.peek().is_some_and(|next| is_result(next) || next["role"] == "user") {
                    append(&mut message, "\n", AFTER_RESULTS);
                }
            }
            // Many templates insist that the user and the assistant take turns.
            match turns.last_mut().filter(|_| after_result && message["role"] == "user") {
                Some(last) => append(last, "\n", text_of(&message)),
                None => turns.push(message),
            }
            after_result = was_result;
        }
        turns
    }

    fn write_calls(&self, calls: &[Value]) -> String {
        self.format.write(calls, self.separator())
    }
}

fn text_of(message: &Value) -> &str {
    message["content"].as_str().unwrap_or_default()
}

fn append(message: &mut Value, separator: &str, more: &str) {
    if let Value::String(text) = &mut message["content"] {
        text.extend([if text.is_empty() { "" } else { separator }, more]);
    }
}

/// The first keeps the message's text.
fn one_for_each_call(message: &Value) -> Vec<Value> {
    let mut first = message.clone();
    let calls = first.get_mut("tool_calls").and_then(Value::as_array_mut).filter(|calls| !calls.is_empty());
    let later = calls.map_or_else(Vec::new, |calls| calls.split_off(1));
    let alone = |call| json!({"role": "assistant", "content": "", "tool_calls": [call]});
    [first].into_iter().chain(later.into_iter().map(alone)).collect()
}

fn shorten_id(id: &mut Value) {
    let text = id.as_str().unwrap_or_default();
    if text.len() != ToolFormat::SHORT_ID_LEN || !text.bytes().all(|byte| byte.is_ascii_alphanumeric()) {
        let mut hasher = DefaultHasher::new();
        text.hash(&mut hasher);
        *id = format!("{:016x}", hasher.finish())[..ToolFormat::SHORT_ID_LEN].into();
    }
}
