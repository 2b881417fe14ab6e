//! Parses durations and dollar amounts, as people write them in flags and query strings.

use std::time::Duration;

const TIME_UNITS: [(&str, f64); 6] =
    [("us", 1e-6), ("ms", 1e-3), ("s", 1.0), ("m", 60.0), ("min", 60.0), ("h", 3600.0)];

/// Parses a duration with its unit, such as `500ms` or `2 min`, in any letter case.
pub fn parse_time(text: &str) -> Option<Duration> {
    let text = text.trim().to_ascii_lowercase();
    let in_seconds =
        |(suffix, unit): (&str, f64)| Some(text.strip_suffix(suffix)?.trim_end().parse::<f64>().ok()? * unit);
    Duration::try_from_secs_f64(TIME_UNITS.into_iter().find_map(in_seconds)?).ok()
}

/// Like [`parse_time`], but also takes a bare number as seconds.
pub fn parse_time_or_seconds(text: &str) -> Option<Duration> {
    parse_time(text).or_else(|| Duration::try_from_secs_f64(text.trim().parse().ok()?).ok())
}

/// Parses an amount such as `2.50` or `$2.50`.
pub fn parse_dollars(text: &str) -> Option<f64> {
    text.trim().trim_start_matches('$').trim_start().parse().ok().filter(|dollars| (0.0..=1e9).contains(dollars))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_time_needs_its_unit_unless_seconds_are_understood() {
        for (text, millis) in [("500ms", 500), (" 1.5 S", 1500), ("2min", 120_000), ("2m", 120_000), ("1000us", 1)] {
            assert_eq!(parse_time(text), Some(Duration::from_millis(millis)), "{text}");
        }
        assert_eq!((parse_time("2"), parse_time_or_seconds("2")), (None, Some(Duration::from_secs(2))));
        for text in ["", "s", "-1s", "nans", "infs", "1e30h", "2 days", "1m30s"] {
            assert_eq!(parse_time_or_seconds(text), None, "{text}");
        }
    }

    #[test]
    fn dollars_are_never_negative() {
        assert_eq!(["$2.50", "0", "-1", "nan", "$"].map(parse_dollars), [Some(2.5), Some(0.0), None, None, None]);
    }
}
