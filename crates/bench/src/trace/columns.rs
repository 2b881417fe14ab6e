//! What a column or a key means, by its name.

use super::TimeUnit;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Column {
    Time(Option<TimeUnit>),
    /// The day, where the time of day has a column of its own.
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
    /// Case, spaces and punctuation do not matter.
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

    /// Of two columns with one meaning, the lower is taken: `prompt_tokens` before `prompt`, and `output_tokens`
    /// before `max_tokens`.
    pub fn vagueness(name: &str) -> u8 {
        let name = name.to_lowercase();
        let is_explicit = ["tok", "len", "stamp", "arriv"].iter().any(|word| name.contains(word));
        2 * u8::from(!is_explicit) + u8::from(name.contains("max"))
    }
}
