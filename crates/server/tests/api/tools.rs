use serde_json::{Value, json};

use crate::chat::{LLAMA, MISTRAL, MISTRAL_NAMED, QWEN, QWEN_XML, STRICT, server, servers, tools, with};

const CHAT: &str = "/v1/chat/completions";
/// Each template, with a call of `f` and then one of `g` in its format.
const TWO_CALLS: [(&str, &str); 6] = [
    (QWEN_XML, XML_CALLS),
    (QWEN, HERMES_CALLS),
    (STRICT, JOINED_CALLS),
    (LLAMA, r#"{"name": "f", "parameters": {"a": 1}}; {"name": "g", "parameters": {}}"#),
    (MISTRAL, r#"[TOOL_CALLS][{"name": "f", "arguments": {"a": 1}}, {"name": "g", "arguments": {}}]"#),
    (MISTRAL_NAMED, r#"[TOOL_CALLS]f[ARGS]{"a": 1}[TOOL_CALLS]g[ARGS]{}"#),
];
const HERMES_CALLS: &str = "<tool_call>\n{\"name\": \"f\", \"arguments\": {\"a\": 1}}\n</tool_call>\n\
                            <tool_call>\n{\"name\": \"g\", \"arguments\": {}}\n</tool_call>";
const XML_CALLS: &str = "<tool_call>\n<function=f>\n<parameter=a>\n1\n</parameter>\n</function>\n</tool_call>\n\
                         <tool_call>\n<function=g>\n</function>\n</tool_call>";
const JOINED_CALLS: &str = "<tool_call>\n{\"name\": \"f\", \"arguments\": {\"a\": 1}}\n</tool_call>\
                            <tool_call>\n{\"name\": \"g\", \"arguments\": {}}\n</tool_call>";

fn offer(more: Value) -> Value {
    with(json!({"tools": tools()}), more)
}

#[test]
fn each_format_is_detected_parsed_and_forced() {
    let both = r#"||f{"a": 1}g{}|tool_calls"#;
    let first = r#"||f{"a": 1}|tool_calls"#;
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
            let mut strict = offer(json!({}));
            strict["tools"][0]["function"]["strict"] = true.into();
            server.check(calls, strict.clone(), both);
            server.check("No <call> {here}.", strict, "|No <call> {here}.||stop");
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
        let unknown = r#"<tool_call>{"name": "h", "arguments": {}}</tool_call>"#;
        server.check(unknown, offer(json!({})), &format!("|{unknown}||stop"));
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

#[test]
fn arguments_stream_in_each_api_and_a_broken_call_is_never_reported_as_done() {
    let server = server(QWEN);
    let start = r#"<tool_call>{"name": "f", "arguments": "#;
    let messages = json!([{"role": "user", "content": "Hi"}]);
    let chat = offer(json!({"messages": messages}));
    let response = json!({"input": "Hi", "tools": [{"type": "function", "name": "f"}], "stream": true});
    let message =
        json!({"messages": messages, "tools": [{"name": "f", "input_schema": {}}], "max_tokens": 99, "stream": true});
    let pieces = |events: &[Value], pointer| {
        let pieces = events.iter().filter_map(|event| event.pointer(pointer)?.as_str());
        pieces.filter(|piece| !piece.is_empty()).collect::<Vec<_>>().join("|")
    };
    let streamed_chat = || server.post(CHAT, &with(chat.clone(), json!({"stream": true}))).chunks();

    server.say(&format!(r#"{start}{{"a":"bc"}}}}</tool_call>"#));
    let expected = r#"{|"|a|"|:|"|b|c|"|}"#;
    assert_eq!(pieces(&streamed_chat(), "/choices/0/delta/tool_calls/0/function/arguments"), expected);
    assert_eq!(pieces(&server.post("/v1/responses", &response).events(), "/delta"), expected);
    assert_eq!(pieces(&server.post("/v1/messages", &message).events(), "/delta/partial_json"), expected);

    let broken = format!(r#"{start}{{"a": }}}}</tool_call>"#);
    server.say(&broken);
    let whole = &server.post(CHAT, &chat).json()["choices"][0];
    assert_eq!([&whole["message"]["content"], &whole["finish_reason"]], [&*broken, "stop"]);
    assert_eq!(pieces(&streamed_chat(), "/choices/0/finish_reason"), "stop");
    let events = server.post("/v1/responses", &response).events();
    let output = &events.last().unwrap()["response"]["output"];
    assert_eq!([&output[0]["status"], &output[1]["content"][0]["text"]], ["incomplete", "}}</tool_call>"]);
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
