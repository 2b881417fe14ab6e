//! What clients and probes see when the model fails.

use std::time::Duration;

use serde_json::json;

use crate::harness::{Server, Setup};
use crate::mock::Fault;

const ERRORS: &str = "requests_total{outcome=\"error\"}";

#[test]
fn a_dead_engine_fails_every_request_with_the_cause_and_turns_unhealthy() {
    let mut endings = Vec::new();
    for fault in [Fault::Error, Fault::Panic] {
        for server in Server::both(Setup { slots: 1, ..Setup::default() }) {
            let streamed = server.pause_in_step(|| server.complete("a", 9, true));
            let queued = server.complete("b", 9, false);
            server.await_metrics(["requests_waiting"], [1.0]);
            server.model.set(|model| (model.fault, model.paused) = (Some(fault), false));

            assert!(streamed.answer().chunks()[0]["error"]["message"].as_str().unwrap().contains("the device is gone"));
            let answers = [queued.answer(), server.get("/health"), server.complete("c", 1, true).answer()];
            assert_eq!(answers.each_ref().map(|answer| answer.status), [500, 503, 503]);
            assert!(answers.iter().all(|answer| answer.body.contains("the device is gone")));
            assert_eq!(server.metrics([ERRORS, "requests_running", "kv_cache_usage_ratio"]), [2.0, 0.0, 0.0]);
            endings.push(std::thread::spawn(|| server.ending()));
        }
    }
    for ending in endings {
        assert!(ending.join().unwrap().unwrap_err().to_string().contains("the device is gone"));
    }
}

#[test]
fn broken_logits_fail_only_their_own_request() {
    for server in Server::both(Setup::default()) {
        let broken = server.pause_in_step(|| server.complete("a", 9, false));
        let other = server.complete("b", 3, false);
        server.await_metrics(["requests_waiting"], [1.0]);
        server.model.set(|model| (model.fault, model.paused) = (Some(Fault::BrokenRow), false));
        assert_eq!([broken.answer().status, other.answer().status, server.get("/health").status], [500, 200, 200]);
        assert_eq!(server.metrics([ERRORS]), [1.0]);
    }
}

#[test]
fn a_step_that_hangs_fails_every_request_and_ends_the_server_but_sleep_does_not() {
    let server = Server::start(Setup { hung_after: Duration::from_millis(300), ..Setup::default() });
    std::thread::sleep(Duration::from_millis(700));
    assert_eq!(server.get("/health").status, 200);
    let streamed = server.pause_in_step(|| server.complete("a", 1, true));
    assert!(streamed.answer().chunks()[0]["error"]["message"].as_str().unwrap().contains("--step-timeout"));
    assert_eq!(server.get("/health").status, 503);
    assert_eq!(server.metrics([ERRORS]), [1.0]);
    assert!(server.ending().unwrap_err().to_string().contains("--step-timeout"));
}

#[test]
fn a_grammar_that_fails_on_the_way_fails_only_its_own_request() {
    for server in Server::both(Setup::default()) {
        // After nine letters, it forces text without end.
        let grammar = "start: /[ac]{9}/ endless\nendless: \"b\" endless";
        let body = json!({"prompt": "x", "guided_grammar": grammar, "stream": true});
        let broken = server.pause_in_step(|| server.send("POST", "/v1/completions", &body));
        let other = server.complete("b", 9, false);
        server.await_metrics(["requests_waiting"], [1.0]);
        server.model.set(|model| model.paused = false);
        let chunks = broken.answer().chunks();
        assert_eq!(chunks[0]["choices"][0]["text"], "a");
        assert!(chunks.last().unwrap()["error"]["message"].as_str().unwrap().contains("grammar"), "{chunks:?}");
        assert_eq!([other.answer().status, server.get("/health").status], [200, 200]);
        assert_eq!(server.metrics([ERRORS]), [1.0]);
    }
}
