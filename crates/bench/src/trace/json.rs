//! JSON Lines: our request log, prompts, batch files and Mooncake's traces.

use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use serde_json::{Map, Value};

use super::columns::Column;
use super::numbers::token_count;
use super::times::Times;
use super::{Input, Parsed, Row, TimeUnit};
use crate::flags::parse::MOST_TOKENS;
use crate::text::{count_of, excerpt};
use crate::workload::{Prompt, Segment, key_of};

const TEXT_KEYS: [&str; 5] = ["prompt", "text", "input", "text_input", "question"];
/// The tokens that each of Mooncake's `hash_ids` stands for.
const HASH_BLOCK: usize = 512;
/// Mooncake's times are small whole milliseconds, and Unix times in seconds are above this.
const UNIX_SECONDS: u64 = 1_000_000_000;

pub fn parse(text: &str) -> Result<Parsed> {
    let entries: Box<dyn Iterator<Item = (usize, serde_json::Result<Value>)>> = if text.trim_start().starts_with('[') {
        let all: Vec<Value> = serde_json::from_str(text).context("it is not JSON")?;
        Box::new((1..).zip(all.into_iter().map(Ok)))
    } else {
        let lines = (1..).zip(text.lines()).map(|(number, line)| (number, line.trim_start_matches('\u{feff}').trim()));
        Box::new(lines.filter(|(_, line)| !line.is_empty()).map(|(number, line)| (number, serde_json::from_str(line))))
    };
    let is_request_log = text.contains("\"arrived_unix_ms\"");
    let mut times = Times { cells: vec![], lines: vec![], unit: None, decimal: Some('.'), from_spreadsheet: false };
    let (mut rows, mut broken, mut untimed, mut is_mooncake) = (Vec::new(), 0, None, true);
    for (line, entry) in entries {
        let entry = match entry {
            Ok(Value::Object(entry)) => entry,
            Ok(_) => bail!("line {line} is not a JSON object"),
            // A crash or a full disk cuts a log's line short.
            Err(_) if is_request_log => {
                broken += 1;
                continue;
            }
            Err(error) => bail!("line {line} is not JSON, from column {} on", error.column()),
        };
        rows.push(
            row(entry.get("body").and_then(Value::as_object).unwrap_or(&entry))
                .with_context(|| format!("line {line}"))?,
        );
        let Some((column, _, time)) = field(&entry, |column| matches!(column, Column::Time(_) | Column::Date)) else {
            untimed.get_or_insert(line);
            continue;
        };
        is_mooncake &= entry.contains_key("input_length") && time.as_u64().is_some_and(|time| time < UNIX_SECONDS);
        times.unit = if let Column::Time(unit) = column { unit } else { None };
        times.cells.push(time.as_str().map_or_else(|| time.to_string(), str::to_owned));
        times.lines.push(line);
    }
    if let (Some(line), Some(timed)) = (untimed, times.lines.first()) {
        bail!("line {line} has no time, though line {timed} has one");
    }
    times.unit = times.unit.or(is_mooncake.then_some(TimeUnit::Ms));
    let notes = (broken > 0).then(|| format!("left out {} of the request log", count_of(broken, "broken line")));
    Ok(Parsed { rows, times: untimed.is_none().then_some(times), notes: notes.into_iter().collect() })
}

fn field(entry: &Map<String, Value>, wanted: impl Fn(Column) -> bool) -> Option<(Column, &str, &Value)> {
    let given = entry.iter().filter(|(_, value)| value.is_number() || value.is_string());
    let known = given.filter_map(|(key, value)| Some((Column::named(key)?, key.as_str(), value)));
    known.filter(|&(column, ..)| wanted(column)).min_by_key(|&(_, key, _)| Column::vagueness(key))
}

fn row(entry: &Map<String, Value>) -> Result<Row> {
    let count = |meaning| {
        let found = field(entry, |column| column == meaning);
        // A `response` or an `output` may hold text.
        let Some((_, key, value)) = found.filter(|(_, key, value)| value.is_number() || Column::vagueness(key) < 2)
        else {
            return Ok(None);
        };
        let tokens = value.as_f64().or_else(|| value.as_str()?.trim().parse().ok()).and_then(token_count);
        tokens.map(Some).with_context(|| {
            let (key, value) = (excerpt(key), excerpt(&value.to_string()));
            format!("{key} is {value}, which is not a whole number of tokens from 0 to {MOST_TOKENS}")
        })
    };
    let text = TEXT_KEYS.iter().find_map(|key| entry.get(*key)?.as_str());
    let ids = entry.get("prompt").and_then(Value::as_array).filter(|ids| ids.iter().all(Value::is_u64));
    let input = if let Some(messages) = entry.get("messages").filter(|messages| messages.is_array()) {
        Input::Given(Prompt::Messages(Arc::new(messages.clone())))
    } else if let Some(text) = text {
        ensure!(!text.is_empty(), "the prompt is empty");
        Input::Given(Prompt::Text(text.into()))
    } else {
        let tokens = count(Column::Input)?.or(ids.map(Vec::len));
        let tokens = tokens.context("it has no `prompt`, `messages` or `input_length`")?;
        match entry.get("hash_ids").and_then(Value::as_array) {
            Some(hashes) => Input::Tokens { tokens: tokens.max(1), shared: blocks(hashes, tokens) },
            None => Input::of_lengths(tokens, count(Column::Cached)?.unwrap_or(0)),
        }
    };
    Ok(Row { input, output_len: count(Column::Output)? })
}

fn blocks(hashes: &[Value], tokens: usize) -> Vec<Segment> {
    let block = |(hash, start): (&Value, usize)| Segment {
        key: key_of(hash.to_string()),
        tokens: HASH_BLOCK.min(tokens - start),
    };
    hashes.iter().zip((0..tokens).step_by(HASH_BLOCK)).map(block).collect()
}
