//! The rows of a file that are not replayed, so that none goes missing in silence.

/// A note names this many rows, and counts the others.
const MOST_NAMED: usize = 20;
const MOST_REASONS: usize = 10;

pub struct LeftOut {
    /// What the numbers count: lines, or the items of a JSON list.
    unit: &'static str,
    by_reason: Vec<(String, Vec<usize>)>,
}

impl LeftOut {
    pub fn new(unit: &'static str) -> Self {
        Self { unit, by_reason: Vec::new() }
    }

    pub fn add(&mut self, number: usize, reason: &str) {
        let is_listed = self.by_reason.iter().any(|(listed, _)| listed == reason);
        let reason = if is_listed || self.by_reason.len() < MOST_REASONS { reason } else { "it cannot be read" };
        match self.by_reason.iter_mut().find(|(listed, _)| listed == reason) {
            Some((_, numbers)) => numbers.push(number),
            None => self.by_reason.push((reason.into(), vec![number])),
        }
    }

    pub fn notes(&self) -> impl Iterator<Item = String> {
        self.by_reason.iter().map(|(reason, numbers)| {
            let named: Vec<String> =
                numbers.iter().take(MOST_NAMED).map(|number| format!("{} {number}", self.unit)).collect();
            let more = match numbers.len() - named.len() {
                0 => String::new(),
                more => format!(" and {more} more"),
            };
            format!("left out {}{more}: {reason}", named.join(", "))
        })
    }
}
