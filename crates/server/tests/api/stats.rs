//! `/stats` and the dashboard's files, with steps that the tests control.

use std::time::Duration;

use serde_json::{Value, json};

use crate::harness::{Server, Setup, eventually};

fn stats(server: &Server) -> Value {
    server.get("/stats").json()
}

#[test]
fn a_window_is_a_time_within_the_stated_limits() {
    let server = Server::start(Setup::default());
    for (window, span) in [("1s", 1), ("90", 90), ("2500ms", 2), ("1.5m", 90), ("15m", 900)] {
        assert_eq!(server.get(&format!("/stats?window={window}")).json()["series"]["span_s"], span);
    }
    for window in ["", "s", "0s", "-5s", "901s", "1h", "NaNs", "infm", "1e99s", "ten", "%ff"] {
        let answer = server.get(&format!("/stats?window={window}"));
        assert!(answer.status == 400 && answer.body.contains("from 1s to 15m"), "{window}: {}", answer.body);
    }
    assert_eq!(server.get("/stats?window=1s&window=2s").status, 400);
}

#[test]
fn a_stream_has_a_speed_before_it_ends_and_loses_it_in_a_stall() {
    for server in Server::both(Setup::default()) {
        server.model.set(|model| model.step_time = Duration::from_millis(2));
        let _stream = server.complete("x", 100_000, true);
        let speed = || stats(&server)["user_tokens_per_second"]["p50"].as_f64();
        assert!(eventually(|| speed().is_some()));
        server.model.set(|model| model.paused = true);
        let before = speed().unwrap();
        assert!(eventually(|| speed().unwrap() < before / 2.0));
        assert_eq!(stats(&server)["requests"]["ended"], 0);
    }
}

#[test]
fn a_prompt_whose_first_step_never_ends_is_diagnosed_and_is_not_idle_time() {
    let server = Server::start(Setup::default());
    let _reading = server.pause_in_step(|| server.complete(&"x".repeat(7000), 1, false));
    assert!(eventually(|| stats(&server)["diagnosis"]["cause"] == "long_prompts"));
    let stats = stats(&server);
    assert!(stats["time_ratio"]["input"].as_f64().unwrap() * stats["window_s"].as_f64().unwrap() > 0.9);
}

#[test]
fn a_refusal_for_a_full_queue_is_queueing_and_one_for_bad_input_is_not() {
    let server = Server::start(Setup { slots: 1, max_queue: 0, ..Setup::default() });
    assert_eq!(server.send("POST", "/v1/completions", &json!({"prompt": 1.5})).answer().status, 400);
    assert_eq!(stats(&server)["diagnosis"]["cause"], "idle");
    let _running = server.pause_in_step(|| server.complete("a", 3, true));
    assert_eq!(server.complete("b", 3, true).answer().status, 429);
    let stats = stats(&server);
    assert_eq!((&stats["diagnosis"]["cause"], &stats["requests"]["refused"]), (&json!("queueing"), &json!(1)));
}

#[test]
fn the_last_fifty_requests_and_the_slowest_open_into_their_timelines() {
    let server = Server::start(Setup::default());
    let held = server.pause_in_step(|| server.complete("x", 3, false));
    std::thread::sleep(Duration::from_millis(500));
    server.model.set(|model| model.paused = false);
    let slow = held.answer().json()["id"].clone();
    let ids: Vec<Value> = (0..51).map(|_| server.complete("x", 3, false).answer().json()["id"].clone()).collect();
    let listed = stats(&server)["recent_requests"].as_array().unwrap().clone();
    assert!(listed.iter().map(|request| &request["id"]).eq(ids[1..].iter().rev()));
    let open = |id: &Value| server.get(&format!("/stats/requests/{}", id.as_str().unwrap()));
    assert_eq!(open(&ids[1]).json()["choices"][0]["batch"], json!([1, 1, 1]));
    let slowest = stats(&server)["slowest_requests"].as_array().unwrap().clone();
    assert!(slowest.iter().any(|request| request["id"] == slow) && slowest.len() <= 30);
    assert!(slowest.is_sorted_by_key(|request| -request["total_ms"].as_f64().unwrap()));
    assert!(open(&slow).json()["ttft_ms"].as_f64().unwrap() >= 500.0);
    assert_eq!(open(&json!("cmpl-none")).status, 404);
}

#[test]
fn a_drain_is_not_healthy() {
    let server = Server::start(Setup::default());
    let running = server.pause_in_step(|| server.complete("a", 3, true));
    server.signal();
    assert!(eventually(|| stats(&server)["diagnosis"]["cause"] == "draining"));
    server.model.set(|model| model.paused = false);
    assert_eq!(running.answer().deltas().len(), 3);
}

#[test]
fn the_page_forbids_inline_and_foreign_code() {
    let page = Server::start(Setup::default()).get("/");
    assert!(page.headers.contains("content-security-policy: default-src 'none'; script-src 'self';"));
    assert!(!page.headers.contains("unsafe") && page.body.contains("<title>Paceline</title>"));
}
