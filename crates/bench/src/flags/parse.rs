//! Parsers for the values of flags.

use std::time::Duration;

use paceline_core::{parse_dollars, parse_time_or_seconds};

use crate::workload::{Lengths, MAX_TOKENS};

pub const MAX_REQUESTS: usize = 10_000_000;
const MAX_USERS: usize = 100_000;

fn within<T: std::str::FromStr + PartialOrd>(text: &str, range: std::ops::RangeInclusive<T>) -> Option<T> {
    text.trim().parse().ok().filter(|value| range.contains(value))
}

pub fn users(text: &str) -> Result<usize, String> {
    within(text, 1..=MAX_USERS).ok_or_else(|| format!("expected a number from 1 to {MAX_USERS}"))
}

pub fn requests(text: &str) -> Result<usize, String> {
    within(text, 1..=MAX_REQUESTS).ok_or_else(|| format!("expected a number from 1 to {MAX_REQUESTS}"))
}

pub fn tokens(text: &str) -> Result<usize, String> {
    within(text, 0..=MAX_TOKENS).ok_or_else(|| format!("expected up to {MAX_TOKENS} tokens"))
}

pub fn turns(text: &str) -> Result<usize, &'static str> {
    within(text, 1..=1000).ok_or("expected a number from 1 to 1000")
}

pub fn lengths(text: &str) -> Result<Lengths, String> {
    let (min, max) = text.split_once('-').unwrap_or((text, text));
    let range = within(min, 1..=MAX_TOKENS).and_then(|min| Some((min, within(max, min..=MAX_TOKENS)?)));
    range
        .map(|(min, max)| Lengths { min, max })
        .ok_or_else(|| format!("expected tokens from 1 to {MAX_TOKENS}, such as 1024 or 800-1024"))
}

pub fn positive(text: &str) -> Result<f64, &'static str> {
    within(text, 1e-3..=1e6).ok_or("expected a number from 0.001 to 1000000")
}

pub fn dollars(text: &str) -> Result<f64, &'static str> {
    parse_dollars(text).ok_or("expected dollars, such as 2.50")
}

pub fn share(text: &str) -> Result<f64, &'static str> {
    let percent = within(text.trim_end_matches('%'), 1.0..=100.0).filter(|&value| value > 1.0 || text.ends_with('%'));
    percent
        .map(|percent: f64| percent / 100.0)
        .or(within(text, 0.01..=1.0))
        .ok_or("expected a share, such as 0.95 or 95%")
}

/// A bare number is seconds.
pub fn time(text: &str) -> Result<Duration, &'static str> {
    parse_time_or_seconds(text)
        .filter(|time| time.as_secs_f64() <= 30.0 * 86_400.0)
        .ok_or("expected a time of up to 30 days, such as 500ms, 30s or 2min")
}

pub fn some_time(text: &str) -> Result<Duration, &'static str> {
    time(text).and_then(|time| if time.is_zero() { Err("expected a time above 0") } else { Ok(time) })
}

/// Refuses a bare number, since `500` could mean milliseconds as well as seconds.
pub fn time_with_unit(text: &str) -> Result<Duration, &'static str> {
    if text.trim().parse::<f64>().is_ok() {
        Err("expected a time with its unit, such as 500ms or 2s")
    } else {
        some_time(text)
    }
}
