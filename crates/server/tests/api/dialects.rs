//! Responses and messages say what chat completions say.

use serde_json::{Value, json};

use crate::chat::{QWEN, server, with};
use crate::mock::Fault;

const TURN: &str = r#"<think>Hm</think>Wait.<tool_call>{"name": "f", "arguments": {"a": 1}}</tool_call>"#;

fn response_request() -> Value {
    json!({"instructions": "Be good", "input": "Hi", "tools": [{"type": "function", "name": "f"}]})
}

fn message_request() -> Value {
    let tools = json!([{"name": "f", "input_schema": {"type": "object"}}]);
    json!({"system": "Be good", "messages": [{"role": "user", "content": "Hi"}], "tools": tools, "max_tokens": 200})
}

fn second_prompt() -> String {
    format!("T:f;system:Be good;user:Hi;assistant:{TURN};tool:Done;assistant:")
}

fn streamed(body: Value) -> Value {
    with(body, json!({"stream": true}))
}

/// Without repeats.
fn kinds(events: &[Value]) -> String {
    let mut kinds: Vec<&str> = events.iter().map(|event| event["type"].as_str().unwrap()).collect();
    kinds.retain(|&kind| kind != "ping");
    kinds.dedup();
    kinds.join(" ").replace("response.", "")
}

fn joined(events: &[Value], pointer: &str) -> String {
    events.iter().filter_map(|event| event.pointer(pointer)?.as_str()).collect()
}

#[test]
fn a_response_has_an_item_for_each_part_and_takes_them_back() {
    let server = server(QWEN);
    server.say(TURN);
    let events = server.post("/v1/responses", &streamed(response_request())).events();
    let text = |kind| format!("content_part.added {kind}_text.delta {kind}_text.done content_part.done");
    let items =
        [text("reasoning"), text("output"), "function_call_arguments.delta function_call_arguments.done".into()];
    let items = items.map(|inner| format!("output_item.added {inner} output_item.done")).join(" ");
    assert_eq!(kinds(&events), format!("created in_progress {items} completed"));
    assert!(events.iter().enumerate().all(|(index, event)| event["sequence_number"] == index));
    assert_eq!(joined(&events, "/delta"), r#"HmWait.{"a": 1}"#);
    let done = events.iter().filter(|event| event["type"] == "response.output_item.done");
    let response = &events.last().unwrap()["response"];
    assert_eq!(done.map(|event| event["item"].clone()).collect::<Value>(), response["output"]);

    for response in [response, &server.post("/v1/responses", &response_request()).json()] {
        assert_eq!(response["usage"]["output_tokens_details"]["reasoning_tokens"], "<think>Hm</think>".len());
        assert_eq!(response["timings"]["predicted_n"], TURN.len() + 1);
        let output = response["output"].as_array().unwrap();
        let result = json!({"type": "function_call_output", "call_id": output[2]["call_id"], "output": "Done"});
        let input = [&[json!({"role": "user", "content": "Hi"})], &output[..], &[result]].concat();
        assert_eq!(server.prompt("/v1/responses", with(response_request(), json!({"input": input}))), second_prompt());
    }
}

#[test]
fn a_message_has_a_block_for_each_part_and_takes_them_back() {
    let server = server(QWEN);
    server.say(TURN);
    let events = server.post("/v1/messages", &streamed(message_request())).events();
    let blocks = ["content_block_start content_block_delta content_block_stop"; 3].join(" ");
    assert_eq!(kinds(&events), format!("message_start {blocks} message_delta message_stop"));
    let deltas =
        ["thinking", "text", "partial_json", "stop_reason"].map(|key| joined(&events, &format!("/delta/{key}")));
    assert_eq!(deltas, ["Hm", "Wait.", r#"{"a": 1}"#, "tool_use"]);

    let content = &server.post("/v1/messages", &message_request()).json()["content"];
    assert_eq!(
        [&content[0]["thinking"], &content[1]["text"], &content[2]["input"]["a"]],
        [&json!("Hm"), &json!("Wait."), &json!(1)]
    );
    let messages = json!({"messages": [
        {"role": "user", "content": "Hi"},
        {"role": "assistant", "content": content},
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": content[2]["id"], "content": "Done"}]},
    ]});
    let counted = server.post("/v1/messages/count_tokens", &with(message_request(), messages)).json();
    assert_eq!(counted["input_tokens"], second_prompt().len());

    let twice = ["a", "b"].map(|text| json!({"role": "user", "content": text}));
    let counted = server.post("/v1/messages/count_tokens", &json!({"messages": twice})).json();
    assert_eq!(counted["input_tokens"], "user:a\nb;assistant:".len());

    server.say("<think>Hmmmmmmmm!");
    let capped = json!({"thinking": {"type": "enabled", "budget_tokens": "<think>H</think>".len()}});
    let content = &server.post("/v1/messages", &with(message_request(), capped)).json()["content"];
    assert_eq!([&content[0]["thinking"], &content[1]["text"]], ["H", "!"]);
}

#[test]
fn a_stream_that_is_cut_short_or_fails_says_so() {
    let server = server(QWEN);
    let last = |route, body| server.post(route, &streamed(body)).events().pop().unwrap();
    let cut = last("/v1/responses", with(response_request(), json!({"max_output_tokens": 2})));
    assert_eq!(cut["type"], "response.incomplete");
    assert_eq!(cut["response"]["output"][0]["status"], "incomplete");

    server.model.set(|model| model.fault = Some(Fault::BrokenRow));
    assert_eq!(last("/v1/responses", response_request())["response"]["status"], "failed");
    server.model.set(|model| model.fault = Some(Fault::BrokenRow));
    assert_eq!(last("/v1/messages", message_request())["error"]["type"], "api_error");
}

#[test]
fn any_field_of_any_type_gets_a_reply_or_a_400() {
    /// Each way to put `junk` in one place of `value`.
    fn spoilt(value: &Value, junk: &Value) -> Vec<Value> {
        let places: Vec<String> = match value {
            Value::Array(items) => (0..items.len()).map(|index| format!("/{index}")).collect(),
            Value::Object(fields) => fields.keys().map(|key| format!("/{key}")).collect(),
            _ => Vec::new(),
        };
        let mut all = vec![junk.clone()];
        for place in places {
            for inner in spoilt(value.pointer(&place).unwrap(), junk) {
                all.push(value.clone());
                *all.last_mut().unwrap().pointer_mut(&place).unwrap() = inner;
            }
        }
        all
    }
    let call = json!({"id": "1", "function": {"name": "f", "arguments": "{}"}});
    let chat = json!({
        "messages": [{"role": "assistant", "tool_calls": [call]}, {"role": "tool", "tool_call_id": "1"}],
        "tools": [{"function": {"name": "f", "parameters": {"required": ["a"]}}}],
        "tool_choice": {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": [{"name": "f"}]}},
    });
    let response = json!({
        "input": [
            {"type": "reasoning", "summary": [{"type": "summary_text", "text": "a"}]},
            {"type": "function_call", "call_id": "1", "name": "f", "arguments": "{}"},
            {"type": "function_call_output", "call_id": "1", "output": "a"},
        ],
        "text": {"format": {"type": "json_schema", "schema": {"type": "null"}}},
        "reasoning": {"effort": "low"},
    });
    let message = json!({
        "messages": [
            {"role": "assistant", "content": [{"type": "tool_use", "id": "1", "name": "f", "input": {}}]},
            {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "1", "content": ["a"]}]},
        ],
        "tools": [{"name": "f", "input_schema": {}}],
        "tool_choice": {"type": "tool", "name": "f"},
        "thinking": {"type": "enabled", "budget_tokens": 5},
    });
    let server = server(crate::chat::MISTRAL);
    for (route, body) in [("/v1/chat/completions", chat), ("/v1/responses", response), ("/v1/messages", message)] {
        let post = |body| server.post(route, &with(body, json!({"max_tokens": 1, "max_output_tokens": 1})));
        assert_eq!(post(body.clone()).status, 200, "{route}");
        for junk in [json!(null), json!(7), json!("x"), json!([[]]), json!({})] {
            for body in spoilt(&body, &junk).into_iter().skip(1) {
                let answer = post(body.clone());
                assert!(matches!(answer.status, 200 | 400), "{body} got {}", answer.body);
            }
        }
    }
}
