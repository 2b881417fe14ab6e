//! What clients and probes see after SIGTERM.

use std::time::Duration;

use crate::harness::{Server, Setup, eventually};

#[test]
fn a_drain_refuses_new_requests_and_finishes_the_others() {
    for server in Server::both(Setup { slots: 1, ..Setup::default() }) {
        let streamed = server.pause_in_step(|| server.complete("a", 9, true));
        let queued = server.complete("b", 9, false);
        server.await_metrics(["requests_waiting"], [1.0]);
        server.signal();
        assert!(eventually(|| server.get("/health").status == 503));
        let refused = server.complete("c", 1, true).answer();
        assert!(refused.status == 503 && refused.headers.contains("retry-after"));
        assert_eq!(server.metrics(["requests_total{outcome=\"rejected\"}"]), [1.0]);

        server.model.set(|model| model.paused = false);
        assert_eq!(streamed.answer().deltas().len(), 9);
        assert_eq!(queued.answer().json()["usage"]["completion_tokens"], 9);
        assert_eq!(server.ending(), Ok(()));
    }
}

#[test]
fn requests_that_outlast_the_grace_time_or_a_second_signal_get_an_error() {
    for (grace, signals) in [(Duration::from_millis(50), 1), (Duration::from_secs(600), 2)] {
        let server = Server::start(Setup { grace, ..Setup::default() });
        let streamed = server.pause_in_step(|| server.complete("a", 9, true));
        let whole = server.complete("b", 9, false);
        server.await_metrics(["requests_waiting"], [1.0]);
        (0..signals).for_each(|_| server.signal());
        assert_eq!(streamed.answer().chunks()[0]["error"]["message"], "the server is shutting down");
        assert_eq!(whole.answer().status, 503);
        assert_eq!(server.ending(), Ok(()));
    }
}
