//! Parses dates and times of day as logs and spreadsheets write them.
//!
//! A general date parser picks an order of day and month for each cell. Here the order stays open until the whole
//! column has been read, so that an ambiguous file is refused instead of misread.

use std::sync::LazyLock;

use clap::ValueEnum;
use jiff::civil::{Date, date};
use regex::Regex;

/// Prefixes of the months' names in English, German, French and Spanish.
const MONTHS: [&[&str]; 12] = [
    &["jan", "jän", "ene"],
    &["feb", "fév", "fev"],
    &["mar", "mär", "mrz"],
    &["apr", "avr", "abr"],
    &["may", "mai"],
    &["jun", "juin"],
    &["jul", "juil"],
    &["aug", "aoû", "ago"],
    &["sep"],
    &["oct", "okt"],
    &["nov"],
    &["dec", "dez", "déc", "dic"],
];

static CLOCK: LazyLock<Regex> = LazyLock::new(|| {
    let time = r"(?:^|[^0-9]|[0-9]{4}:)(?<first>[0-9]{1,2}):(?<second>[0-9]{2})(?::(?<third>[0-9]{2}))?";
    let rest = r"(?:[.,](?<fraction>[0-9]+))?\s*(?:(?<half>[ap])\.?\s?m\b\.?)?\s*(?:z\b|utc|gmt)?\s*";
    let zone = r"(?:(?<sign>[+-])(?<hours>[0-9]{1,2}):?(?<minutes>[0-9]{2})?\b)?";
    Regex::new(&[time, rest, zone].concat()).expect("a valid pattern")
});
static WORD: LazyLock<Regex> = LazyLock::new(|| Regex::new(r"[0-9]+|\p{L}+").expect("a valid pattern"));

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum DateOrder {
    /// The day first
    #[value(alias = "day-first")]
    Dmy,
    /// The month first
    #[value(alias = "month-first")]
    Mdy,
}

pub struct Timestamp {
    day: Day,
    /// Seconds since the start of the day in UTC.
    seconds: f64,
}

enum Day {
    /// There is no date, only a clock that wraps around after this many seconds.
    Unstated(f64),
    Known {
        year: i16,
        month: i8,
        day: i8,
    },
    /// A date such as 03/04/2024, whose `parts` are the day and the month in an unknown order.
    Open {
        year: i16,
        parts: [i8; 2],
        dotted: bool,
    },
}

impl Timestamp {
    pub fn parse(cell: &str) -> Option<Self> {
        let cell = cell.trim().to_lowercase();
        let Some(clock) = CLOCK.captures(&cell) else { return Some(Self { day: Day::parse(&cell)?, seconds: 0.0 }) };
        let part = |name| clock.name(name).and_then(|digits| digits.as_str().parse::<f64>().ok());
        let fraction = clock.name("fraction").and_then(|digits| format!("0.{}", digits.as_str()).parse::<f64>().ok());
        let rest = [&cell[..clock.name("first")?.start()], &cell[clock.get(0)?.end()..]].join(" ");
        let first = part("first")?;
        let second = part("second")?;
        let third = part("third");
        if let (None, Some(fraction), "") = (third, fraction, rest.trim()) {
            // Spreadsheets show a time with a fraction as minutes and seconds alone.
            return Some(Self { day: Day::Unstated(3600.0), seconds: 60.0 * first + second + fraction });
        }
        let hour = match clock.name("half").map(|half| half.as_str()) {
            Some(half) => first % 12.0 + if half == "p" { 12.0 } else { 0.0 },
            None => first,
        };
        let sign = if clock.name("sign").is_some_and(|sign| sign.as_str() == "-") { -1.0 } else { 1.0 };
        let zone = sign * (3600.0 * part("hours").unwrap_or(0.0) + 60.0 * part("minutes").unwrap_or(0.0));
        let seconds = 3600.0 * hour + 60.0 * second + third.unwrap_or(0.0) + fraction.unwrap_or(0.0) - zone;
        let day = if rest.trim().is_empty() { Day::Unstated(86_400.0) } else { Day::parse(&rest)? };
        (hour <= 24.0 && second < 60.0 && third.is_none_or(|third| third <= 60.0)).then_some(Self { day, seconds })
    }

    pub fn period(&self) -> Option<f64> {
        if let Day::Unstated(period) = self.day { Some(period) } else { None }
    }

    pub fn is_dotted(&self) -> bool {
        matches!(self.day, Day::Open { dotted: true, .. })
    }

    /// Seconds since a fixed origin, or `None` if the date does not exist.
    pub fn seconds(&self, order: DateOrder) -> Option<f64> {
        let (year, month, day) = match (&self.day, order) {
            (Day::Unstated(_), _) => return Some(self.seconds),
            (&Day::Known { year, month, day }, _)
            | (&Day::Open { year, parts: [day, month], .. }, DateOrder::Dmy)
            | (&Day::Open { year, parts: [month, day], .. }, DateOrder::Mdy) => (year, month, day),
        };
        Some(Date::new(year, month, day).ok()?.duration_since(date(2000, 1, 1)).as_secs_f64() + self.seconds)
    }
}

impl Day {
    fn parse(text: &str) -> Option<Self> {
        let words: Vec<&str> = WORD.find_iter(text).map(|word| word.as_str()).collect();
        let numbers: Vec<&str> = words.iter().copied().filter(|word| word.as_bytes()[0].is_ascii_digit()).collect();
        let month_of = |word: &&str| MONTHS.iter().position(|names| names.iter().any(|name| word.starts_with(name)));
        // Search from the end, since a leading weekday such as `mardi` would match March.
        let month = words.iter().rev().find_map(month_of).map(|index| index as i8 + 1);
        let year = |text: &str| text.parse::<i16>().ok().map(|year| if text.len() <= 2 { 2000 + year } else { year });
        let known = |y: &str, month: i8, day: &str| Some(Self::Known { year: year(y)?, month, day: day.parse().ok()? });
        match (month, numbers.as_slice()) {
            (Some(month), &[y, day]) if y.len() == 4 => known(y, month, day),
            (Some(month), &[day, y]) => known(y, month, day),
            (Some(month), &[day]) => known("2000", month, day),
            (None, &[all]) if all.len() == 8 => known(&all[..4], all[4..6].parse().ok()?, &all[6..]),
            (None, &[y, month, day]) if y.len() == 4 => known(y, month.parse().ok()?, day),
            (None, &[a, b, y]) => Some(Self::Open {
                year: year(y)?,
                parts: [a.parse().ok()?, b.parse().ok()?],
                dotted: text.contains('.'),
            }),
            _ => None,
        }
    }
}
