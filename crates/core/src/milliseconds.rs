//! How `timings`, `/stats`, the logs and `bench` report a time: in milliseconds, rounded to the nearest microsecond.

use std::time::Duration;

/// A duration in milliseconds, rounded for a report.
pub fn ms(time: Duration) -> f64 {
    time.saturating_add(Duration::from_nanos(500)).as_micros() as f64 / 1e3
}

/// Rounds a figure that is already in milliseconds, such as a mean, as [`ms`] would.
pub fn round_ms(milliseconds: f64) -> f64 {
    (milliseconds * 1e3).round() / 1e3
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn durations_and_figures_round_to_the_same_microsecond() {
        let cases = [(0, 0.0), (499, 0.0), (500, 0.001), (1_234_499, 1.234), (1_999_999_999, 2000.0)];
        for (nanos, expected) in cases {
            assert_eq!(ms(Duration::from_nanos(nanos)), expected);
            assert_eq!(round_ms(nanos as f64 / 1e6), expected);
        }
        assert!(ms(Duration::MAX).is_finite());
    }
}
