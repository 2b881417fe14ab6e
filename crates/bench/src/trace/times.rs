//! Converts a trace's column of times to seconds since the earliest.

use anyhow::{Context, Result, bail, ensure};
use clap::ValueEnum;

use super::TraceOptions;
use super::dates::{DateOrder, Timestamp};
use super::numbers::number;
use crate::text::{excerpt, short};

const DAY: f64 = 86_400.0;
const LONGEST_SPAN: f64 = 3660.0 * DAY;
/// The years 2000 to 2100 as spreadsheets count days.
const SERIAL_DAYS: std::ops::Range<f64> = 36_526.0..73_051.0;

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum TimeUnit {
    S,
    Ms,
    Us,
    Ns,
    /// As spreadsheets store dates
    Days,
}

pub struct Times {
    pub cells: Vec<String>,
    pub lines: Vec<usize>,
    /// What `lines` count: lines, or the items of a JSON list.
    pub line_unit: &'static str,
    /// The unit that the column's name states, if any.
    pub unit: Option<TimeUnit>,
    pub decimal: Option<char>,
    pub from_spreadsheet: bool,
}

impl Times {
    pub fn seconds(&self, options: TraceOptions, notes: &mut Vec<String>) -> Result<Vec<f64>> {
        let is_number = [',', '.'].iter().any(|&mark| number(&self.cells[0], Some(mark)).is_some());
        let seconds =
            if is_number { self.of_numbers(options.unit, notes)? } else { self.of_dates(options.date_order)? };
        let years = span(&seconds) / (365.0 * DAY);
        ensure!(
            span(&seconds) <= LONGEST_SPAN,
            "its times span {} years; is one wrong, or their unit (--time-unit)?",
            short(years)
        );
        Ok(seconds)
    }

    fn place(&self, row: usize) -> String {
        format!("{} {}", self.line_unit, self.lines[row])
    }

    fn each<T>(&self, what: &str, read: impl Fn(&str) -> Option<T>) -> Result<Vec<T>> {
        let read = |(cell, line): (&String, &usize)| {
            read(cell).with_context(|| format!("{} {line}: the time `{}` is not {what}", self.line_unit, excerpt(cell)))
        };
        self.cells.iter().zip(&self.lines).map(read).collect()
    }

    fn of_numbers(&self, unit: Option<TimeUnit>, notes: &mut Vec<String>) -> Result<Vec<f64>> {
        let unit = unit.or(self.unit);
        let decimal = self.decimal.or_else(|| self.likely_decimal_mark(unit));
        let values = self.each("a number like the first", |cell| number(cell, decimal))?;
        let is_rounded =
            |cell: &&String| self.from_spreadsheet && cell.len() <= 12 && cell.to_uppercase().contains("E+");
        if let Some(cell) = self.cells.iter().find(is_rounded).filter(|_| values[0] >= 1e9) {
            bail!(
                "a spreadsheet has rounded its times to `{}`; format the column as a number and save it again",
                excerpt(cell)
            );
        }
        let is_serial = self.from_spreadsheet
            && values.iter().all(|value| SERIAL_DAYS.contains(value))
            && span(&values) < 1.0
            && self.cells.iter().any(|cell| cell.len() > "45000.0000".len());
        let unit = unit.unwrap_or_else(|| match values[0] {
            1e17.. => TimeUnit::Ns,
            1e14.. => TimeUnit::Us,
            1e11.. => TimeUnit::Ms,
            _ if is_serial => {
                notes.push("the trace's times were read as a spreadsheet's days; --time-unit changes that".into());
                TimeUnit::Days
            }
            _ => TimeUnit::S,
        });
        let seconds = match unit {
            TimeUnit::S => 1.0,
            TimeUnit::Ms => 1e-3,
            TimeUnit::Us => 1e-6,
            TimeUnit::Ns => 1e-9,
            TimeUnit::Days => DAY,
        };
        Ok(since_earliest(values).into_iter().map(|value| value * seconds).collect())
    }

    /// Chooses the decimal mark when every cell is ambiguous, like `1,250`. The mark separates thousands if the unit is
    /// below a second or another cell has three plain digits, like `750`. Otherwise it starts a fraction.
    fn likely_decimal_mark(&self, unit: Option<TimeUnit>) -> Option<char> {
        let is_fine = matches!(unit, Some(TimeUnit::Ms | TimeUnit::Us | TimeUnit::Ns));
        let has_hundreds = self.cells.iter().any(|cell| cell.len() == 3 && cell.parse::<u32>().is_ok());
        self.cells
            .iter()
            .flat_map(|cell| cell.chars())
            .find(|c| ",.".contains(*c))
            .filter(|_| !is_fine && !has_hundreds)
    }

    fn of_dates(&self, order: Option<DateOrder>) -> Result<Vec<f64>> {
        let stamps = self.each("a date or time, such as 2024-03-31 18:15:46.5", Timestamp::parse)?;
        if let Some(at) = stamps.iter().position(|stamp| stamp.period() != stamps[0].period()) {
            bail!("{}: the time `{}` is not written like the first", self.place(at), excerpt(&self.cells[at]));
        }
        let in_order = |order| {
            let seconds = stamps.iter().enumerate().map(|(at, stamp)| {
                stamp.seconds(order).with_context(|| {
                    format!("{}: `{}` is no date of the calendar", self.place(at), excerpt(&self.cells[at]))
                })
            });
            seconds.collect::<Result<_>>().map(|seconds| since_earliest(unwrapped(seconds, stamps[0].period())))
        };
        if let Some(order) = order {
            return in_order(order);
        }
        match (in_order(DateOrder::Dmy), in_order(DateOrder::Mdy)) {
            // Dates with dots always have the day first, so they are not ambiguous.
            (Ok(day_first), Ok(month_first)) if !stamps[0].is_dotted() && !are_alike(&day_first, &month_first) => {
                bail!(
                    "the order of day and month in `{}` is ambiguous: the trace lasts {} s with the day first, and {} s with \
                 the month first. Give --date-order dmy or --date-order mdy",
                    excerpt(&self.cells[0]),
                    short(span(&day_first)),
                    short(span(&month_first)),
                )
            }
            (Ok(seconds), _) | (_, Ok(seconds)) => Ok(seconds),
            (Err(day_first), Err(month_first)) if day_first.to_string() == month_first.to_string() => Err(day_first),
            (Err(day_first), Err(month_first)) => {
                bail!("with the day first, {day_first}; with the month first, {month_first}")
            }
        }
    }
}

fn are_alike(a: &[f64], b: &[f64]) -> bool {
    a.iter().zip(b).all(|(a, b)| (a - b).abs() < 1e-3)
}

fn span(values: &[f64]) -> f64 {
    values.iter().copied().fold(f64::MIN, f64::max) - values.iter().copied().fold(f64::MAX, f64::min)
}

fn since_earliest(values: Vec<f64>) -> Vec<f64> {
    let earliest = values.iter().copied().fold(f64::MAX, f64::min);
    values.into_iter().map(|value| value - earliest).collect()
}

/// A clock without a date wraps around after `period`. This adds whole periods to put each time nearest to the previous
/// one.
fn unwrapped(mut seconds: Vec<f64>, period: Option<f64>) -> Vec<f64> {
    if let Some(period) = period {
        for at in 1..seconds.len() {
            seconds[at] += period * ((seconds[at - 1] - seconds[at]) / period).round();
        }
    }
    seconds
}
