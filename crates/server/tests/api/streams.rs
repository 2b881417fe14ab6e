use serde_json::json;

use crate::chat::{QWEN, server};
use crate::harness::{Server, Setup};

#[test]
fn a_character_in_four_tokens_comes_whole_after_three_empty_chunks() {
    for server in Server::both(Setup::default()) {
        let script = server.tokens("🦩");
        server.model.set(|model| model.script = script);
        assert_eq!(server.complete("x", 4, true).answer().deltas(), ["", "", "", "🦩"]);
        assert_eq!(server.complete("x", 4, false).answer().json()["choices"][0]["text"], "🦩");
        assert_eq!(server.complete("x", 6, true).answer().deltas().concat(), "🦩\u{FFFD}");
    }
}

#[test]
fn a_character_that_the_prompt_began_is_finished_without_repeating_the_prompt() {
    let server = Server::start(Setup::default());
    let mut prompt = server.tokens("Lunch was🦩!");
    let script = prompt.split_off(prompt.len() - 2);
    server.model.set(|model| model.script = script);
    let deltas = |echo| {
        let body = json!({"prompt": prompt, "max_tokens": 2, "stream": true, "echo": echo});
        server.send("POST", "/v1/completions", &body).answer().deltas()
    };
    assert_eq!(deltas(false), ["🦩", "!"]);
    assert_eq!(deltas(true), ["Lunch was🦩", "!"]);
}

#[test]
fn a_stop_ends_a_sequence_whose_next_step_is_in_flight_already() {
    for server in Server::both(Setup::default()) {
        let script = server.tokens("abcd");
        server.model.set(|model| model.script = script);
        let answer =
            server.send("POST", "/v1/completions", &json!({"prompt": "x", "stop": "cd", "stream": true})).answer();
        assert_eq!(answer.deltas(), ["a", "b", "", ""]);
        assert_eq!(answer.chunks()[3]["timings"]["predicted_n"], 4);
        server.await_metrics(
            ["output_tokens_total", "kv_cache_usage_ratio", "requests_total{outcome=\"stop\"}"],
            [4.0, 0.0, 1.0],
        );
    }
}

#[test]
fn a_client_that_stops_reading_holds_up_no_one_and_loses_nothing() {
    // Some 20 MB of chunks, far more than the sockets buffer.
    const TOKENS: usize = 100_000;
    let server = Server::start(Setup { slots: 1, ..Setup::default() });
    let stalled = server.complete("x", TOKENS, true);
    server.await_metrics(["ttft_seconds_count"], [1.0]);
    assert_eq!(server.complete("y", 2, false).answer().json()["choices"][0]["text"], "aa");
    assert_eq!(stalled.answer().deltas().concat(), "a".repeat(TOKENS));
}

#[test]
fn a_stream_that_waits_for_its_first_token_shows_signs_of_life() {
    let server = server(QWEN);
    server.model.set(|model| model.paused = true);
    let messages = json!([{"role": "user", "content": "Hi"}]);
    let body = json!({"messages": messages, "input": "Hi", "max_tokens": 1, "max_output_tokens": 1, "stream": true});
    let [chat, mut response, mut message] =
        ["/v1/chat/completions", "/v1/responses", "/v1/messages"].map(|route| server.send("POST", route, &body));
    for mut call in [chat, server.complete("x", 1, true)] {
        assert_eq!(call.first_line(), ": keep-alive");
    }
    assert_eq!([response.first_line(), message.first_line()], ["event: response.created", "event: ping"]);
}
