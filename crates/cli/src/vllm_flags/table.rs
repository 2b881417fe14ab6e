//! Reads `table.txt`, whose header describes it, and judges a command line by it.

use std::sync::LazyLock;

use clap::{Arg, ArgAction, ArgMatches};
use serde_json::{Map, Value};

pub static ROWS: LazyLock<Vec<Row>> = LazyLock::new(|| {
    let mut reason = "";
    let mut rows = Vec::new();
    for line in include_str!("table.txt").lines().filter(|line| !line.is_empty() && !line.starts_with('#')) {
        match line.strip_prefix('[').and_then(|heading| heading.strip_suffix(']')) {
            Some(heading) => reason = heading,
            None => rows.push(Row::parse(line, reason).expect("a well-formed row")),
        }
    }
    rows
});

pub struct Row {
    /// Without its dashes.
    pub name: &'static str,
    pub short: Option<&'static str>,
    shape: Shape,
    accepted: Vec<&'static str>,
    reason: &'static str,
    /// For a switch, the names that turn it off.
    opposites: Vec<String>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Shape {
    Switch,
    Value,
    List,
    Commas,
    Object,
    Key,
}

pub enum Outcome {
    /// With the flag.
    Accepted(String),
    /// With the message. It does not quote the value, which may be a secret.
    Refused(String),
}

impl Row {
    fn parse(line: &'static str, reason: &'static str) -> Option<Self> {
        let mut words = line.split(' ').peekable();
        let name = words.next()?.strip_prefix("--")?;
        let short = words.next_if(|word| word.starts_with('-'));
        let shape = match words.next()? {
            "switch" => Shape::Switch,
            "value" => Shape::Value,
            "list" => Shape::List,
            "commas" => Shape::Commas,
            "object" => Shape::Object,
            "key" => Shape::Key,
            _ => return None,
        };
        let swap = |from: &str, to: &str| name.strip_prefix(from).map(|rest| format!("{to}{rest}"));
        let inverse = swap("enable-", "disable-").or_else(|| swap("disable-", "enable-"));
        let opposites = [format!("no-{name}")].into_iter().chain(inverse).collect();
        Some(Self { name, short, shape, accepted: words.collect(), reason, opposites })
    }

    pub fn arguments(&'static self) -> Vec<Arg> {
        let named = |name: &'static str| Arg::new(name).long(name);
        let with_value = named(self.name).action(ArgAction::Set);
        match self.shape {
            Shape::Switch => {
                let aliases = self.opposites[1..].iter().map(String::as_str).filter(|name| find(name).is_none());
                let off = named(&self.opposites[0]).aliases(aliases).overrides_with(self.name);
                [named(self.name), off].map(|argument| argument.action(ArgAction::SetTrue)).into()
            }
            Shape::Value | Shape::Object => vec![with_value],
            Shape::List => vec![with_value.num_args(1..)],
            Shape::Commas => vec![with_value.value_delimiter(',')],
            Shape::Key => Vec::new(),
        }
    }

    /// `None` if the command line does not have the flag.
    pub fn judge(&self, matches: &ArgMatches) -> Option<Outcome> {
        let (name, refusal) = match self.shape {
            Shape::Key => return None,
            Shape::Switch => {
                let states = [(self.name, "on"), (&self.opposites[0], "off")];
                let (name, state) = states.into_iter().find(|(name, _)| matches.get_flag(name))?;
                let other_names = match &self.opposites[1..] {
                    [inverse] if state == "off" => format!(" (--{inverse})"),
                    _ => String::new(),
                };
                (
                    name,
                    (!self.accepts(state)).then(|| format!("--{name}{other_names} is not supported: {}", self.reason)),
                )
            }
            _ => {
                let mut values = matches.get_many::<String>(self.name)?.map(|value| value.trim());
                (self.name, values.find_map(|value| self.refusal_of(value)))
            }
        };
        Some(refusal.map_or_else(|| Outcome::Accepted(format!("--{name}")), Outcome::Refused))
    }

    fn refusal_of(&self, value: &str) -> Option<String> {
        let Self { name, reason, .. } = self;
        if is_none(value) || self.accepts(value) {
            return None;
        }
        if self.shape == Shape::Object {
            let Ok(object) = serde_json::from_str::<Map<String, Value>>(value) else {
                return Some(format!("--{name} takes a JSON object"));
            };
            return object.iter().filter(|(_, value)| !value.is_null()).find_map(|(key, value)| {
                let text = value.as_str().map_or_else(|| value.to_string(), str::to_owned);
                match find(&format!("{name}.{key}")) {
                    Some(row) => row.refusal_of(&text),
                    None => {
                        (!text.is_empty()).then(|| format!("--{name} with the key {key:?} is not supported: {reason}"))
                    }
                }
            });
        }
        Some(match self.accepted.join(" or ").replace("..", " or more") {
            none if none.is_empty() => format!("--{name} is not supported: {reason}"),
            accepted => format!("--{name} is supported only as {accepted}: {reason}"),
        })
    }

    fn accepts(&self, value: &str) -> bool {
        let value = value.replace(' ', "");
        let number = value.parse::<f64>().ok();
        self.accepted.iter().any(|accepted| match accepted.strip_suffix("..") {
            Some(least) => number >= least.parse().ok(),
            None => {
                *accepted == "*"
                    || accepted.eq_ignore_ascii_case(&value)
                    || number.is_some_and(|number| accepted.parse() == Ok(number))
            }
        })
    }
}

/// vLLM reads these values as a flag that was left out.
pub fn is_none(value: &str) -> bool {
    matches!(value, "" | "None")
}

fn find(name: &str) -> Option<&'static Row> {
    ROWS.iter().find(|row| row.name == name)
}
