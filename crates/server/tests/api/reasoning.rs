use serde_json::{Value, json};

use crate::chat::{QWEN, R1, server, servers, tools};

const THOUGHT: &str = "<think>\nHm, a < b.\n</think>";

fn reasoning_tokens(reply: &Value) -> &Value {
    &reply["usage"]["completion_tokens_details"]["reasoning_tokens"]
}

#[test]
fn thinking_is_split_off_counted_and_timed() {
    for (template, thought) in [(QWEN, THOUGHT), (R1, THOUGHT.strip_prefix("<think>\n").unwrap())] {
        for server in servers(template) {
            let script = format!("{thought}\n\nYes.");
            let count = server.tokens(thought).len();
            let reply = server.check(&script, json!({"token_timings": true}), "Hm, a < b.|Yes.||stop");
            assert_eq!(reasoning_tokens(&reply), count);
            assert_eq!(reply["timings"]["first_visible_ms"], reply["timings"]["tokens"][count]["ms"]);

            let hidden = server.check(&script, json!({"include_reasoning": false}), "|Yes.||stop");
            assert_eq!(reasoning_tokens(&hidden), count);
            server.check(&script, json!({"stop": [",", "s"]}), "Hm, a < b.|Ye||stop");
            let short = server.tokens(thought.split_once(',').unwrap().0).len();
            let cut_off = server.check(&script, json!({"max_tokens": short}), "Hm|||length");
            assert!(cut_off["timings"]["first_visible_ms"].is_null());
        }
    }
}

#[test]
fn a_reply_need_not_think_and_thinking_can_be_turned_off() {
    let server = server(QWEN);
    assert_eq!(reasoning_tokens(&server.check("<thing>", json!({}), "|<thing>||stop")), 0);
    for off in [json!({"chat_template_kwargs": {"enable_thinking": false}}), json!({"reasoning_effort": "none"})] {
        server.check(THOUGHT, off, &format!("|{THOUGHT}||stop"));
    }
}

#[test]
fn a_cap_forces_the_closing_marker_even_when_a_step_yields_several_tokens() {
    for (server, extra_tokens) in servers(R1).zip([0, 0]).chain([(server(R1), 4)]) {
        server.model.set(|model| model.extra_tokens = extra_tokens);
        let marker = server.tokens("</think>").len();
        let script = format!("abc{}Yes.", "x".repeat(marker));
        let reply = server.check(&script, json!({"thinking_token_budget": 3 + marker}), "abc|Yes.||stop");
        assert_eq!(reasoning_tokens(&reply), 3 + marker);
    }
}

#[test]
fn a_grammar_applies_after_the_thinking_and_to_a_reply_without_any() {
    for server in servers(QWEN) {
        let choice = || json!({"structured_outputs": {"choice": ["<b>", "<b>!"]}});
        server.check(&format!("{THOUGHT}xyz"), choice(), "Hm, a < b.|<b>||stop");
        assert_eq!(reasoning_tokens(&server.check("<b>!", choice(), "|<b>!||stop")), 0);
        let named = json!({"tools": tools(), "tool_choice": {"type": "function", "function": {"name": "g"}}});
        server.check(THOUGHT, named, "Hm, a < b.||g{}|tool_calls");
    }
    // The model may not end while it thinks. The token that takes the end's place has no text.
    server(R1).check("a<|end|>b</think>", json!({"guided_regex": "7"}), "ab|7||stop");
}

#[test]
fn earlier_reasoning_reaches_the_template_under_either_name() {
    let server = server(QWEN);
    for key in ["reasoning", "reasoning_content"] {
        let body = json!({"messages": [{"role": "assistant", "content": "Yes.", key: "Hm"}]});
        assert_eq!(server.prompt("/v1/chat/completions", body), "assistant:<think>Hm</think>Yes.;assistant:");
    }
}
