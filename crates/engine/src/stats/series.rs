//! A window as points in time, for charts.

use serde::Serialize;

use super::history::Window;

const MAX_POINTS: u64 = 60;

#[derive(Debug, Serialize)]
pub struct Series {
    span_s: u64,
    step_s: u64,
    /// Oldest first.
    points: Vec<Point>,
}

/// Running, waiting and KV usage are means over the point's time.
#[derive(Debug, Serialize)]
struct Point {
    /// From the point's end to the last whole second.
    ago_s: u64,
    ttft_p50_ms: Option<f64>,
    ttft_p95_ms: Option<f64>,
    user_tokens_per_second: Option<f64>,
    tokens_per_second: f64,
    running: f64,
    waiting: f64,
    kv_cache_usage_ratio: f64,
}

impl Series {
    /// Points begin at multiples of their length, so that a chart moves without changing its shape.
    pub fn new(window: &Window) -> Self {
        let span_s = window.length.as_secs().max(1);
        let now = window.now.as_secs();
        let step_s = span_s.div_ceil(MAX_POINTS);
        let point = |start: u64| {
            let end = (start + step_s).min(now);
            let totals = window.sum(start..end);
            let seconds = (end - start) as f64;
            Point {
                ago_s: now - end,
                ttft_p50_ms: totals.ttft_ms.percentile_ms(50),
                ttft_p95_ms: totals.ttft_ms.percentile_ms(95),
                user_tokens_per_second: totals.stream_rate(),
                tokens_per_second: totals.output.tokens as f64 / seconds,
                running: totals.load.running / seconds,
                waiting: totals.load.waiting / seconds,
                kv_cache_usage_ratio: totals.load.kv_usage / seconds,
            }
        };
        let starts = (now.saturating_sub(span_s).next_multiple_of(step_s)..now).step_by(step_s as usize);
        Self { span_s, step_s, points: starts.map(point).collect() }
    }
}
