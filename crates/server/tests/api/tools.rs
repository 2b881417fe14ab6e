use serde_json::{Value, json};

use crate::chat::{LLAMA, MISTRAL, MISTRAL_NAMED, QWEN, STRICT, server, servers, tools, with};

const CHAT: &str = "/v1/chat/completions";
/// Each template, with a call of `f` and then one of `g` in its format.
const TWO_CALLS: [(&str, &str); 5] = [
    (QWEN, HERMES_CALLS),
    (STRICT, JOINED_CALLS),
    (LLAMA, r#"{"name": "f", "parameters": {"a": 1}}; {"name": "g", "parameters": {}}"#),
    (MISTRAL, r#"[TOOL_CALLS][{"name": "f", "arguments": {"a": 1}}, {"name": "g", "arguments": {}}]"#),
    (MISTRAL_NAMED, r#"[TOOL_CALLS]f[ARGS]{"a": 1}[TOOL_CALLS]g[ARGS]{}"#),
];
const HERMES_CALLS: &str = "<tool_call>\n{\"name\": \"f\", \"arguments\": {\"a\": 1}}\n</tool_call>\n\
                            <tool_call>\n{\"name\": \"g\", \"arguments\": {}}\n</tool_call>";
const JOINED_CALLS: &str = "<tool_call>\n{\"name\": \"f\", \"arguments\": {\"a\": 1}}\n</tool_call>\
                            <tool_call>\n{\"name\": \"g\", \"arguments\": {}}\n</tool_call>";

fn offer(more: Value) -> Value {
    with(json!({"tools": tools()}), more)
}

#[test]
fn each_format_is_detected_parsed_and_forced() {
    let (both, first) = (r#"||f{"a": 1}g{}|tool_calls"#, r#"||f{"a": 1}|tool_calls"#);
    let json_object = json!({"response_format": {"type": "json_object"}});
    for (template, calls) in TWO_CALLS {
        for server in servers(template) {
            let reply = server.check(calls, offer(json!({})), both);
            let ids = [0, 1].map(|at| reply["choices"][0]["message"]["tool_calls"][at]["id"].as_str().unwrap());
            assert!(ids[0] != ids[1] && (ids[0].len() == 9) == template.contains("[TOOL_CALLS]"));
            assert_eq!(server.metrics(["requests_total{outcome=\"tool_calls\"}"]), [2.0]);

            server.check(calls, offer(json!({"parallel_tool_calls": false})), first);
            server.check(calls, offer(json!({"tool_choice": "required"})), both);
            server.check(calls, offer(json_object.clone()), both);
            server.check(r#"{"b": 2}"#, offer(json_object.clone()), r#"|{"b": 2}||stop"#);
            let named =
                json!({"tool_choice": {"type": "function", "function": {"name": "f"}}, "reasoning_effort": "none"});
            server.check("I will not.", offer(named), first);
        }
    }
}

#[test]
fn text_around_calls_is_kept_and_what_is_no_call_is_content() {
    for server in servers(QWEN) {
        server.check(&format!("Wait.\n{HERMES_CALLS}"), offer(json!({})), r#"|Wait.|f{"a": 1}g{}|tool_calls"#);
        let broken = r#"<tool_call>{"name": "f", "arguments": {"a": }}</tool_call>"#;
        server.check(broken, offer(json!({})), &format!("|{broken}||stop"));
        let start = "<tool_call>\n{\"name\": \"f\"";
        for choice in ["auto", "required"] {
            let fields = offer(json!({"tool_choice": choice, "max_tokens": server.tokens(start).len()}));
            server.check(HERMES_CALLS, fields, &format!("|{start}||length"));
        }
    }
    server(QWEN).check(HERMES_CALLS, offer(json!({"tool_choice": "none"})), &format!("|{HERMES_CALLS}||stop"));
    for server in servers(LLAMA) {
        server.check(r#"<|python_tag|>{"name": "g", "parameters": {}}"#, offer(json!({})), "||g{}|tool_calls");
    }
}

fn after_two_calls() -> Value {
    let call = |id, name, arguments| json!({"id": id, "function": {"name": name, "arguments": arguments}});
    json!({"messages": [
        {"role": "user", "content": "Hi"},
        {"role": "assistant", "tool_calls": [call("call_1", "f", r#"{"a":1}"#), call("abcDEF123", "g", "")]},
        {"role": "tool", "tool_call_id": "call_1", "content": "one"},
        {"role": "tool", "tool_call_id": "abcDEF123", "content": "two"},
    ]})
}

#[test]
fn earlier_calls_reach_each_template_in_a_form_that_it_takes() {
    let prompt = |template| server(template).prompt(CHAT, offer(after_two_calls()));
    assert_eq!(prompt(LLAMA), r#"T:f;T:g;user:Hi;assistant:{"a": 1};assistant:{};ipython:one;ipython:two;"#);
    let mistral = prompt(MISTRAL);
    let id = &mistral.split_once("[TOOL_CALLS]").unwrap().1[..9];
    assert_eq!(mistral, format!("T:f;T:g;Hi;[TOOL_CALLS]{id}[TOOL_CALLS]abcDEF123;one{id};twoabcDEF123;"));
}

#[test]
fn a_template_without_tools_gets_them_as_text_and_each_prompt_extends_the_last() {
    let server = server(STRICT);
    let first = server.prompt(CHAT, offer(json!({"messages": [{"role": "user", "content": "Hi"}]})));
    assert!(first.contains(r#"{"name": "g"}"#) && first.ends_with("Hi;assistant:"));
    let results = "Here is the result: one\nHere is the result: two\nWhat does it tell you?";
    let rest = format!("{JOINED_CALLS};user:{results};assistant:");
    assert_eq!(server.prompt(CHAT, offer(after_two_calls())), first + &rest);
    assert_eq!(server.prompt(CHAT, after_two_calls()), format!("user:Hi;assistant:{rest}"));
}
