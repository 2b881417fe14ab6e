//! The shapes of request that Codex CLI and Claude Code send.

use serde_json::{Value, json};

use crate::chat::{QWEN, server, with};
use crate::harness::{Server, Setup};

const RESPONSES: &str = "/v1/responses";
const MESSAGES: &str = "/v1/messages";

fn codex_request() -> Value {
    let function = |name| json!({"type": "function", "name": name, "strict": false, "parameters": {"type": "object"}});
    let patch = json!({"type": "custom", "name": "patch", "format": {"type": "grammar", "syntax": "lark", "definition": "start: /.+/"}});
    let shed = json!({"type": "namespace", "name": "shed", "description": "Pots.", "tools": [function("count"), function("water")]});
    json!({"input": "Hi", "tools": [function("water"), shed, patch, {"type": "web_search", "external_web_access": false}]})
}

fn call(name: &str, arguments: Value) -> String {
    format!("<tool_call>{}</tool_call>", json!({"name": name, "arguments": arguments}))
}

#[test]
fn namespaces_and_custom_tools_are_called_and_taken_back() {
    let server = server(QWEN);
    let calls = [
        ("count", json!({})),
        ("shed__water", json!({})),
        ("water", json!({})),
        ("patch", json!({"input": "a\n\"é\""})),
    ];
    server.say(&calls.map(|(name, arguments)| call(name, arguments)).concat());
    let events = server.post(RESPONSES, &with(codex_request(), json!({"stream": true}))).events();
    let output = events.last().unwrap()["response"]["output"].as_array().unwrap();
    let shown: Vec<Value> = output.iter().map(|item| json!([item["type"], item["namespace"], item["name"]])).collect();
    let function = |namespace: Option<&str>, name| json!(["function_call", namespace, name]);
    let custom = json!(["custom_tool_call", null, "patch"]);
    assert_eq!(
        shown,
        [function(Some("shed"), "count"), function(Some("shed"), "water"), function(None, "water"), custom]
    );
    let deltas = events.iter().filter(|event| event["type"] == "response.custom_tool_call_input.delta");
    assert_eq!(deltas.map(|event| event["delta"].as_str().unwrap()).collect::<String>(), "a\n\"é\"");
    assert_eq!(output[3]["input"], "a\n\"é\"");

    let result = json!({"type": "custom_tool_call_output", "call_id": output[3]["call_id"], "output": "Done"});
    let input = json!([{"role": "user", "content": "Hi"}, output[1], output[3], result]);
    let expected = concat!(
        r#"T:water;T:count;T:shed__water;T:patch;user:Hi;assistant:<tool_call>{"name": "shed__water", "arguments": {}}"#,
        r#"</tool_call><tool_call>{"name": "patch", "arguments": {"input": "a\n\"é\""}}</tool_call>;tool:Done;assistant:"#,
    );
    assert_eq!(server.prompt(RESPONSES, with(codex_request(), json!({"input": input}))), expected);
}

#[test]
fn a_hosted_tool_is_refused_only_where_it_is_demanded() {
    let server = server(QWEN);
    let tools = json!([{"type": "web_search_20250305", "name": "search"}]);
    let message = json!({"messages": [{"role": "user", "content": "Hi"}], "tools": tools, "max_tokens": 1});
    let response = with(codex_request(), json!({"max_output_tokens": 1}));
    let allowed = json!({"type": "allowed_tools", "mode": "required", "tools": [{"type": "web_search"}]});
    for (route, body, choice, status) in [
        (MESSAGES, &message, json!({"type": "auto"}), 200),
        (MESSAGES, &message, json!({"type": "tool", "name": "search"}), 400),
        (RESPONSES, &response, json!({"type": "custom", "name": "patch"}), 200),
        (RESPONSES, &response, json!({"type": "web_search"}), 400),
        (RESPONSES, &response, allowed, 400),
    ] {
        assert_eq!(server.post(route, &with(body.clone(), json!({"tool_choice": choice}))).status, status, "{choice}");
    }
    assert_eq!(
        server.post(RESPONSES, &json!({"input": "Hi", "tools": [{"type": "functon", "name": "f"}]})).status,
        400
    );
}

fn counted(server: &Server, body: &Value) -> usize {
    server.post("/v1/messages/count_tokens", body).json()["input_tokens"].as_u64().unwrap() as usize
}

#[test]
fn the_billing_header_stays_out_of_the_prompt() {
    let server = server(QWEN);
    let header = "x-anthropic-billing-header: cc_version=2.1.6d8; cch=11;";
    let (user, expected) = (json!({"role": "user", "content": "Hi"}), "system:Be good; x=1;user:Hi;assistant:");
    let blocks = [header, "Be good; x=1"].map(|text| json!({"type": "text", "text": text}));
    for system in [json!(blocks), json!(format!("{header}\nBe good; x=1")), json!(format!("{header} Be good; x=1"))] {
        assert_eq!(counted(&server, &json!({"system": system, "messages": [user]})), expected.len());
        let messages = json!({"messages": [{"role": "system", "content": system}, user]});
        assert_eq!(server.prompt("/v1/chat/completions", messages), expected);
    }
}

#[test]
fn a_deferred_tool_is_described_where_it_is_loaded() {
    let server = server(QWEN);
    let tools =
        json!([{"name": "find", "input_schema": {}}, {"name": "late", "input_schema": {}, "defer_loading": true}]);
    let first = json!({"messages": [{"role": "user", "content": "Hi"}], "tools": tools, "max_tokens": 99});
    let start = "T:find;user:Hi;assistant:";
    assert_eq!(counted(&server, &first), start.len());
    let loaded = r#"The tool late is now available: {"name":"late","parameters":{}}"#;
    let reference = json!([{"type": "tool_reference", "tool_name": "late"}]);
    let addition = json!({"type": "tool_addition", "tool": {"type": "tool_reference", "name": "late"}});
    let result = json!({"type": "tool_result", "tool_use_id": "1", "content": reference});
    server.say(&call("late", json!({})));
    for (role, block, shown_as) in [("user", result, "tool"), ("system", addition, "system")] {
        let mut second = first.clone();
        let more = [json!({"role": "assistant", "content": ""}), json!({"role": role, "content": [block]})];
        second["messages"].as_array_mut().unwrap().extend(more);
        assert_eq!(counted(&server, &second), format!("{start};{shown_as}:{loaded};assistant:").len());
        assert_eq!(server.post(MESSAGES, &second).json()["content"][0]["name"], "late");
    }
}

#[test]
fn no_tokens_at_all_only_fill_the_cache() {
    let server = server(QWEN);
    let messages = json!([{"role": "user", "content": "Name three rivers, and the seas that they run into."}]);
    let body = json!({"messages": messages, "max_tokens": 0, "thinking": {"type": "between_tools"}});
    let warmed = server.post(MESSAGES, &body).json();
    assert_eq!(
        json!([warmed["content"], warmed["stop_reason"], warmed["usage"]["output_tokens"]]),
        json!([[], "max_tokens", 0])
    );
    let events = server.post(MESSAGES, &with(body, json!({"stream": true}))).events();
    assert_eq!(events[0]["message"]["usage"]["cache_read_input_tokens"], 64);
    assert_eq!(events.last().unwrap()["type"], "message_stop");
}

#[test]
fn a_full_context_is_told_in_the_words_that_agents_look_for() {
    let server = Server::start(Setup { template: Some(QWEN), context_len: 100, ..Setup::default() });
    let refusal = |route, prompt_len: usize, max_tokens: usize| {
        let messages = json!([{"role": "user", "content": "a".repeat(prompt_len - "user:;assistant:".len())}]);
        let body =
            json!({"messages": messages, "input": messages, "max_tokens": max_tokens, "max_output_tokens": max_tokens});
        server.post(route, &body).json()["error"].take()
    };
    let for_anthropic = |prompt_len, max_tokens| refusal(MESSAGES, prompt_len, max_tokens)["message"].to_string();
    assert_eq!(for_anthropic(130, 1), r#""prompt is too long: 130 tokens > 100 maximum""#);
    assert_eq!(for_anthropic(100, 1), r#""prompt is too long: 100 tokens > 99 maximum""#);
    assert!(for_anthropic(90, 20).contains("input length and `max_tokens` exceed context limit: 90 + 20 > 100"));
    for route in ["/v1/chat/completions", RESPONSES] {
        for error in [refusal(route, 130, 1), refusal(route, 90, 20)] {
            assert_eq!(error["code"], "context_length_exceeded");
            assert!(error["message"].as_str().unwrap().contains("maximum context length is 100 tokens"));
        }
    }
}
