//! Recognises table columns and JSON keys by their names.

use super::TimeUnit;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Column {
    Time(Option<TimeUnit>),
    /// The date, in a table that has a separate column for the time of day.
    Date,
    Input,
    Output,
    Cached,
}

const TIMES: [&str; 16] = [
    "timestamp",
    "time",
    "ts",
    "t",
    "arrival",
    "arrivaltime",
    "arrived",
    "arrivedat",
    "start",
    "starttime",
    "offset",
    "datetime",
    "created",
    "createdat",
    "requesttime",
    "",
];
const INPUTS: [&str; 6] = ["input", "prompt", "context", "request", "prefill", "in"];
const OUTPUTS: [&str; 10] =
    ["output", "completion", "generated", "response", "decode", "out", "max", "maxcompletion", "maxoutput", "maxnew"];
const COUNTS: [&str; 9] = ["tokens", "token", "toks", "tokencount", "length", "lengthtokens", "len", "size", ""];
const UNITS: [(&[&str], TimeUnit); 4] = [
    (&["ms", "msec", "millis", "milliseconds"], TimeUnit::Ms),
    (&["us", "µs", "micros", "microseconds"], TimeUnit::Us),
    (&["ns", "nanos", "nanoseconds"], TimeUnit::Ns),
    (&["s", "sec", "secs", "seconds"], TimeUnit::S),
];

impl Column {
    /// The meaning of a name, ignoring case, spaces and punctuation.
    pub fn named(name: &str) -> Option<Self> {
        let name: String = name.to_lowercase().chars().filter(|c| c.is_alphanumeric()).collect();
        let counted = name.strip_prefix("num").unwrap_or(&name);
        let is_count_of = |stems: &[&str]| {
            stems.iter().any(|stem| counted.strip_prefix(stem).is_some_and(|rest| COUNTS.contains(&rest)))
        };
        let time = ["unix", "epoch", "utc"].iter().fold(name.clone(), |name, word| name.replace(word, ""));
        let is_time_in = |unit: &&str| time.strip_suffix(unit).is_some_and(|stem| TIMES.contains(&stem));
        match name.as_str() {
            "" => None,
            "date" | "day" => Some(Self::Date),
            "isl" => Some(Self::Input),
            "osl" => Some(Self::Output),
            "timestamps" | "times" => Some(Self::Time(None)),
            _ if is_count_of(&INPUTS) => Some(Self::Input),
            _ if is_count_of(&OUTPUTS) => Some(Self::Output),
            _ if is_count_of(&["cached"]) => Some(Self::Cached),
            _ if TIMES.contains(&time.as_str()) => Some(Self::Time(None)),
            _ => UNITS.iter().find(|(names, _)| names.iter().any(is_time_in)).map(|&(_, unit)| Self::Time(Some(unit))),
        }
    }

    /// Ranks columns that have the same meaning, and the lowest rank is used: `prompt_tokens` before `prompt`, and
    /// `output_tokens` before `max_tokens`. From 2 on, the column may hold text instead of a count.
    pub fn vagueness(name: &str) -> u8 {
        let name = name.to_lowercase();
        let is_explicit = ["tok", "len", "stamp", "arriv"].iter().any(|word| name.contains(word));
        2 * u8::from(!is_explicit) + u8::from(name.contains("max"))
    }
}
