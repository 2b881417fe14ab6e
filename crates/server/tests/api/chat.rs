//! Small templates that behave as those of the model families do, and ways to chat with them.

use serde_json::{Value, json};

use crate::harness::{Server, Setup};

pub const QWEN: &str = "\
{% for tool in tools or [] %}T:{{ tool.function.name }};{% endfor %}\
{% for m in messages %}{{ m.role }}:\
{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}\
{% for call in m.tool_calls %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %};{% endfor %}\
assistant:{% if enable_thinking is false %}<think></think>{% endif %}";

pub const R1: &str = "{% for m in messages %}{{ m.role }}:{{ m.content }};{% endfor %}assistant:<think>\n\n";

pub const LLAMA: &str = "\
{% if custom_tools is defined %}{% set tools = custom_tools %}{% endif %}\
{% if not tools is defined %}{% set tools = none %}{% endif %}\
{% for tool in tools or [] %}T:{{ tool.function.name }};{% endfor %}\
{% for m in messages %}{{ 'ipython' if m.role == 'tool' else m.role }}:{{ m.content }}\
{% if 'tool_calls' in m %}{% if m.tool_calls | length > 1 %}{{ raise_exception('one call at most') }}{% endif %}\
{{ m.tool_calls[0].function.arguments | tojson }}{% endif %};{% endfor %}";

pub const MISTRAL: &str = "\
{% set tools = tools or [] %}{% for tool in tools %}T:{{ tool.function.name }};{% endfor %}\
{% for m in messages %}{{ m.content }}{{ m.tool_call_id }}\
{% for call in m.tool_calls %}{% if call.id | length != 9 %}{{ raise_exception('bad id') }}{% endif %}\
[TOOL_CALLS]{{ call.id }}{% endfor %};{% endfor %}";

pub const MISTRAL_NAMED: &str = "\
{{ tools | length if tools }}{% for m in messages %}{{ m.content }}\
{% for call in m.tool_calls %}[TOOL_CALLS]{{ call.function.name }}[ARGS]{% endfor %}{% endfor %}";

pub const QWEN_XML: &str = "\
{% for tool in tools or [] %}T:{{ tool.function.name }};{% endfor %}\
{% for m in messages %}{{ m.role }}:{{ m.content }}{% for call in m.tool_calls %}<tool_call><function={{ call.function.name }}>\
{% for key, value in call.function.arguments | items %}<parameter={{ key }}>{{ value }}{% endfor %}{% endfor %};{% endfor %}";

/// It knows no tools and no system messages, and insists on turns.
pub const STRICT: &str = "\
{% for m in messages %}{% if m.role != loop.cycle('user', 'assistant') %}{{ raise_exception('take turns') }}{% endif %}\
{{ m.role }}:{{ m.content }};{% endfor %}assistant:";

const MARKERS: &[&str] =
    &["<tool_call>", "</tool_call>", "<|python_tag|>", "[TOOL_CALLS]", "[ARGS]", "<think>", "</think>"];

/// One whose markers take a token for each letter, and one, with two steps in flight, whose markers are control tokens.
pub fn servers(template: &'static str) -> impl Iterator<Item = Server> {
    let setup = Setup { template: Some(template), ..Setup::default() };
    [setup, Setup { control_tokens: MARKERS, overlap: true, ..setup }].into_iter().map(Server::start)
}

pub fn server(template: &'static str) -> Server {
    servers(template).next().unwrap()
}

pub fn tools() -> Value {
    let parameters = json!({"type": "object", "properties": {"a": {"enum": [1]}}, "required": ["a"]});
    json!([
        {"type": "function", "function": {"name": "f", "parameters": parameters}},
        {"type": "function", "function": {"name": "g"}},
    ])
}

pub fn with(mut body: Value, more: Value) -> Value {
    body.as_object_mut().unwrap().extend(more.as_object().unwrap().clone());
    body
}

/// A choice as `reasoning|content|calls|finish_reason`.
fn summary<'a>(messages: impl Iterator<Item = &'a Value> + Clone, finish_reason: &Value) -> String {
    let joined = |key| messages.clone().filter_map(|message| message[key].as_str()).collect::<String>();
    assert_eq!(joined("reasoning"), joined("reasoning_content"));
    let mut begun = 0;
    let show = |call: &Value| {
        begun += usize::from(call["id"].is_string());
        assert!(call["index"].is_null() || call["index"] == begun - 1);
        ["name", "arguments"].map(|key| call["function"][key].as_str().unwrap_or_default()).concat()
    };
    let calls: String =
        messages.clone().filter_map(|message| message["tool_calls"].as_array()).flatten().map(show).collect();
    [&joined("reasoning"), &joined("content"), &calls, finish_reason.as_str().unwrap()].join("|")
}

impl Server {
    /// Has the model try to say `script`, and checks the reply's summary, streamed and not. Returns the whole reply.
    #[track_caller]
    pub fn check(&self, script: &str, fields: Value, expected: &str) -> Value {
        self.say(script);
        let body = with(json!({"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 400}), fields);
        let reply = self.post("/v1/chat/completions", &body).json();
        let choice = reply.pointer("/choices/0").unwrap_or_else(|| panic!("{reply}"));
        assert_eq!(summary([&choice["message"]].into_iter(), &choice["finish_reason"]), expected);

        let chunks = self.post("/v1/chat/completions", &with(body, json!({"stream": true}))).chunks();
        let choices = chunks.iter().map(|chunk| &chunk["choices"][0]);
        let finish_reason = &choices.clone().next_back().unwrap()["finish_reason"];
        assert_eq!(summary(choices.map(|choice| &choice["delta"]), finish_reason), expected);
        reply
    }

    /// The text of the prompt that `body` would get from `route`.
    pub fn prompt(&self, route: &str, body: Value) -> String {
        let reply = self.post(&format!("{route}/render"), &body).json();
        let tokens = reply.get("token_ids").unwrap_or_else(|| panic!("{reply}"));
        self.post("/detokenize", &json!({"tokens": tokens})).json()["prompt"].as_str().unwrap().to_owned()
    }
}
