//! The numbers that the server reports about its queue.

use std::time::{Duration, Instant};

use paceline_server::Overload;

use crate::harness::{Server, Setup, eventually};

const GAUGES: [&str; 2] = ["requests_running", "requests_waiting"];
const AFTERMATH: [&str; 5] = [
    "requests_running",
    "requests_waiting",
    "kv_cache_usage_ratio",
    "oldest_wait_seconds",
    "requests_total{outcome=\"cancelled\"}",
];

#[test]
fn gauges_are_true_during_a_step_and_return_to_zero_after_a_mass_cancel() {
    for (server, stream) in [true, false].into_iter().flat_map(|stream| Server::both(Setup::default()).zip([stream; 2]))
    {
        server.model.set(|model| model.step_time = Duration::from_millis(1));
        let calls: Vec<_> = (0..12).map(|index| server.complete(&format!("prompt {index}"), 100_000, stream)).collect();
        server.await_metrics(GAUGES, [4.0, 8.0]);

        server.model.set(|model| model.paused = true);
        assert_eq!(server.metrics(GAUGES), [4.0, 8.0]);
        assert!(server.metrics(["kv_cache_usage_ratio", "oldest_wait_seconds"]).iter().all(|&value| value > 0.0));
        drop(calls);
        server.await_metrics(GAUGES, [0.0, 0.0]);
        server.model.set(|model| model.paused = false);
        server.await_metrics(AFTERMATH, [0.0, 0.0, 0.0, 0.0, 12.0]);
    }
}

#[test]
fn a_step_that_never_ends_holds_up_no_scrape_and_hides_no_arrival() {
    let server = Server::start(Setup::default());
    let _reading = server.pause_in_step(|| server.complete(&"x".repeat(7000), 1, false));
    assert_eq!(server.metrics(["requests_running", "requests_waiting", "queue_seconds_count"]), [1.0, 0.0, 1.0]);
    let _arrived = server.complete("y", 1, true);
    server.await_metrics(GAUGES, [1.0, 1.0]);
    assert_eq!(server.get("/health").status, 200);
}

#[test]
fn a_client_that_leaves_during_prefill_costs_at_most_the_steps_in_flight() {
    for (server, stream) in [true, false].into_iter().flat_map(|stream| Server::both(Setup::default()).zip([stream; 2]))
    {
        drop(server.pause_in_step(|| server.complete(&"x".repeat(4000), 4000, stream)));
        server.await_metrics(GAUGES, [0.0, 0.0]);
        server.model.set(|model| model.paused = false);
        server.await_metrics(AFTERMATH, [0.0, 0.0, 0.0, 0.0, 1.0]);
        assert!(server.model.set(|model| model.steps_begun) <= 2);
        assert_eq!(server.complete("next", 2, false).answer().status, 200);
    }
}

#[test]
fn the_first_token_of_an_unstreamed_request_is_recorded_when_it_comes() {
    for server in Server::both(Setup::default()) {
        server.model.set(|model| model.step_time = Duration::from_millis(5));
        let call = server.complete("x", 100, false);
        assert!(eventually(|| server.metrics(["ttft_seconds_count"]) == [1.0]));
        assert_eq!(server.metrics(["prefill_seconds_count", "request_seconds_count"]), [1.0, 0.0]);

        let timings = &call.answer().json()["timings"];
        let [ttft, gaps, count] =
            server.metrics(["ttft_seconds_sum", "inter_token_seconds_sum", "inter_token_seconds_count"]);
        assert!((timings["ttft_ms"].as_f64().unwrap() - ttft * 1e3).abs() < 1e-3);
        assert!((timings["predicted_ms"].as_f64().unwrap() - gaps * 1e3).abs() < 1e-3);
        assert!(gaps >= 99.0 * 0.005 && count == 99.0);
        assert_eq!(server.metrics(["ttft_seconds_count", "output_tokens_total"]), [1.0, 100.0]);
    }
}

#[test]
fn time_to_first_token_includes_the_queue() {
    let server = Server::start(Setup { slots: 1, ..Setup::default() });
    let _first = server.pause_in_step(|| server.complete("a", 3, false));
    let _second = server.complete("b", 3, false);
    server.await_metrics(GAUGES, [1.0, 1.0]);
    let sent = Instant::now();
    let third = server.complete("c", 1, false);
    server.await_metrics(GAUGES, [1.0, 2.0]);
    std::thread::sleep(Duration::from_millis(200));
    server.model.set(|model| model.paused = false);

    let timings = &third.answer().json()["timings"];
    let [queue, prompt, ttft] = ["queue_ms", "prompt_ms", "ttft_ms"].map(|key| timings[key].as_f64().unwrap());
    assert!(queue >= 200.0 && (queue + prompt - ttft).abs() < 1e-6 && ttft <= sent.elapsed().as_secs_f64() * 1e3);
    assert_eq!((&timings["queue_ahead"], timings["predicted_per_second"].is_null()), (&1.into(), true));
}

#[test]
fn a_full_queue_refuses_before_a_stream_has_begun() {
    for (overload, status) in [(Overload::TooManyRequests, 429), (Overload::Unavailable, 503)] {
        let server = Server::start(Setup { slots: 1, max_queue: 1, overload, ..Setup::default() });
        let _running = server.pause_in_step(|| server.complete("a", 3, true));
        let _waiting = server.complete("b", 3, true);
        server.await_metrics(GAUGES, [1.0, 1.0]);
        let refused = server.complete("c", 3, true).answer();
        assert_eq!((refused.status, &refused.json()["error"]["code"]), (status, &"queue_full".into()));
        assert!(refused.headers.contains("retry-after: 1\r\n"));
        assert_eq!(server.metrics(["requests_total{outcome=\"rejected\"}", "requests_waiting"]), [1.0, 1.0]);
    }
}
