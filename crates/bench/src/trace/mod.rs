//! Recorded traffic: our request log, JSON Lines of prompts, or a table of times and lengths.

mod columns;
mod dates;
mod json;
mod numbers;
mod table;
#[cfg(test)]
mod tests;
mod times;

use std::io::ErrorKind;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use paceline_core::read_text_file;

pub use self::dates::DateOrder;
pub use self::times::TimeUnit;
use self::times::Times;
use crate::text::{count_of, short};
use crate::workload::{Ask, Prompt, Segment, key_of};

/// What the flags say of a trace.
#[derive(Clone, Copy)]
pub struct Reading {
    pub unit: Option<TimeUnit>,
    pub date_order: Option<DateOrder>,
    /// For rows that give none.
    pub output_len: usize,
}

pub struct Trace {
    pub name: String,
    /// In the order of their arrival.
    rows: Vec<Row>,
    /// Seconds since the first arrival; empty if the file has no times.
    starts: Vec<f64>,
    pub notes: Vec<String>,
}

#[derive(Clone, Debug, PartialEq)]
struct Row {
    input: Input,
    output_len: Option<usize>,
}

#[derive(Clone, Debug, PartialEq)]
enum Input {
    Given(Prompt),
    /// A length, which starts with what it shares with other rows.
    Tokens {
        tokens: usize,
        shared: Vec<Segment>,
    },
}

impl Input {
    /// The cached tokens of all rows are taken to be the start of one text.
    fn of_lengths(tokens: usize, cached: usize) -> Self {
        let shared = (cached > 0).then(|| Segment { key: key_of("cached"), tokens: cached.min(tokens) });
        Self::Tokens { tokens: tokens.max(1), shared: shared.into_iter().collect() }
    }
}

/// A file's rows in its own order.
struct Parsed {
    rows: Vec<Row>,
    times: Option<Times>,
    notes: Vec<String>,
}

impl Trace {
    pub fn read(path: &Path, reading: Reading) -> Result<Self> {
        let text = match read_text_file(path) {
            // A spreadsheet's legacy encoding touches only titles and separators of thousands.
            Err(error) if error.kind() == ErrorKind::InvalidData => {
                let text: String = std::fs::read(path)?.into_iter().map(char::from).collect();
                ensure!(!is_json(&text), "{error}");
                text.replace("\r\n", "\n").replace('\r', "\n")
            }
            text => text?,
        };
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        Self::parse(&name, &text, reading).with_context(|| format!("cannot replay {}", path.display()))
    }

    pub fn parse(name: &str, text: &str, reading: Reading) -> Result<Self> {
        if text.contains('\0') {
            bail!("it is not text: unpack an archive, save a workbook as CSV, and UTF-16 with its byte order mark");
        }
        let Parsed { mut rows, times, mut notes } =
            if is_json(text) { json::parse(text)? } else { table::parse(text)? };
        ensure!(!rows.is_empty(), "it has no requests");
        // Failed and cancelled requests have no output, but they arrived all the same.
        rows.iter_mut().for_each(|row| row.output_len = Some(row.output_len.unwrap_or(reading.output_len).max(1)));
        let mut starts = Vec::new();
        let mut span = "with no times".into();
        if let Some(times) = times {
            let mut timed: Vec<(f64, Row)> = times.seconds(reading, &mut notes)?.into_iter().zip(rows).collect();
            timed.sort_by(|a, b| a.0.total_cmp(&b.0));
            (starts, rows) = timed.into_iter().unzip();
            span = format!("over {} s", short(starts[starts.len() - 1]));
        }
        notes.insert(0, format!("{name} has {} {span}", count_of(rows.len(), "request")));
        Ok(Self { name: name.into(), rows, starts, notes })
    }

    pub fn requests(&self) -> usize {
        self.rows.len()
    }

    pub fn has_times(&self) -> bool {
        !self.starts.is_empty()
    }

    pub fn has_messages(&self) -> bool {
        self.rows.iter().any(|row| matches!(row.input, Input::Given(Prompt::Messages(_))))
    }

    pub fn shares_prefixes(&self) -> bool {
        self.rows.iter().any(|row| !matches!(&row.input, Input::Tokens { shared, .. } if shared.is_empty()))
    }

    pub fn starts(&self, speed: f64) -> impl Iterator<Item = Duration> {
        self.starts.iter().map(move |start| Duration::from_secs_f64(start / speed))
    }

    /// Numbers past the end start the trace again.
    pub fn ask(&self, number: usize) -> Ask {
        let row = &self.rows[number % self.rows.len()];
        let prompt = match &row.input {
            Input::Given(prompt) => prompt.clone(),
            Input::Tokens { tokens, shared } => {
                let own = tokens.saturating_sub(shared.iter().map(|segment| segment.tokens).sum());
                Prompt::Made([shared.as_slice(), &[Segment { key: key_of(number), tokens: own }]].concat())
            }
        };
        Ask { prompt, output_len: row.output_len.unwrap_or(1), pause: Duration::ZERO }
    }
}

/// A title row may start with a bracket too.
fn is_json(text: &str) -> bool {
    let text = text.trim_start();
    text.strip_prefix('[').unwrap_or(text).trim_start().starts_with('{')
}
