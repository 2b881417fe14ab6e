//! Parsers for the kinds of value that flags take: counts, sizes, times and JSON.

use std::time::Duration;

use clap::builder::RangedU64ValueParser;
use paceline_core::parse_time;
use serde_json::{Map, Value};

pub const MAX_TOKENS: u64 = 1 << 32;
const MAX_OFFLOAD_GIB: f64 = 65536.0;

pub fn from_one_to(most: u64) -> RangedU64ValueParser<usize> {
    RangedU64ValueParser::new().range(1..=most)
}

pub fn share(text: &str) -> Result<f64, &'static str> {
    text.parse().ok().filter(|share| *share > 0.0 && *share <= 1.0).ok_or("expected a share above 0, up to 1")
}

pub fn gibibytes(text: &str) -> Result<u64, String> {
    let amount = text.parse::<f64>().ok().filter(|amount| (0.0..=MAX_OFFLOAD_GIB).contains(amount));
    let bytes = amount.map(|amount| (amount * f64::from(1 << 30)).ceil() as u64);
    bytes.ok_or_else(|| format!("expected GiB from 0 to {MAX_OFFLOAD_GIB}, such as 8 or 0.5"))
}

/// A whole number, or one with a suffix: `k`, `m`, `g` and `t` are powers of 1000, and their capitals of 1024.
pub fn scaled_number(text: &str) -> Option<u64> {
    let text = text.trim();
    let units = [("kmgt", 1000_f64), ("KMGT", 1024.0)];
    let mut suffixes = units
        .iter()
        .flat_map(|(letters, base)| letters.chars().zip(1..).map(|(letter, power)| (letter, base.powi(power))));
    let scaled = suffixes.find_map(|(suffix, unit)| Some(text.strip_suffix(suffix)?.parse::<f64>().ok()? * unit));
    scaled
        .filter(|number| (0.0..1e19).contains(number))
        .map(|number| number.round() as u64)
        .or_else(|| text.parse().ok())
}

pub fn json_object(text: &str) -> Result<Map<String, Value>, String> {
    serde_json::from_str(text).map_err(|error| format!(r#"expected a JSON object, such as {{"key": 1}}: {error}"#))
}

pub fn bytes(text: &str) -> Result<u64, &'static str> {
    scaled_number(text).filter(|&bytes| bytes > 0).ok_or("expected a number of bytes above 0, such as 500m or 20G")
}

pub fn tokens(text: &str) -> Result<usize, String> {
    let count = scaled_number(text).filter(|count| (1..=MAX_TOKENS).contains(count));
    count
        .map(|count| count as usize)
        .ok_or_else(|| format!("expected a number of tokens from 1 to {MAX_TOKENS}, such as 4096 or 4K"))
}

pub fn optional_tokens(text: &str) -> Result<Option<usize>, String> {
    if text == "-1" || text.eq_ignore_ascii_case("auto") { Ok(None) } else { tokens(text).map(Some) }
}

pub fn time(text: &str) -> Result<Duration, &'static str> {
    parse_time(text)
        .filter(|time| !time.is_zero() && time.as_secs_f64() <= 86_400.0)
        .ok_or("expected a time with its unit, such as 500ms or 2s, above 0 and up to a day")
}
