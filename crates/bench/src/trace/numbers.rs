//! Numbers as spreadsheets write them: `1,024.5`, `1.024,5`, `1 024` or `1'024`.

use crate::workload::MAX_TOKENS;

/// The decimal mark that this cell must be using, or `None` if it is ambiguous, as in `1,024`.
pub fn decimal_mark(cell: &str) -> Option<char> {
    let cell = without_spacing(cell);
    cell.replace([',', '.'], "").parse::<f64>().ok()?;
    let at = cell.rfind([',', '.'])?;
    let before = &cell[..at];
    let mark = char::from(cell.as_bytes()[at]);
    let after = &cell[at + 1..];
    if before.contains(mark) {
        return Some(other_mark(mark));
    }
    let could_group = after.len() == 3 && (1..=3).contains(&before.len()) && !before.starts_with('0');
    (!could_group).then_some(mark)
}

pub fn other_mark(mark: char) -> char {
    if mark == ',' { '.' } else { ',' }
}

/// Parses a number. If `decimal` is `None`, both `,` and `.` separate thousands.
pub fn number(cell: &str, decimal: Option<char>) -> Option<f64> {
    let cell = without_spacing(cell);
    let (whole, fraction) = decimal.and_then(|mark| cell.split_once(mark)).unwrap_or((&cell, ""));
    let groups: Vec<&str> = whole.split([',', '.']).collect();
    // Indian grouping has pairs of digits before the last three.
    let is_grouped =
        groups[1..].iter().all(|group| matches!(group.len(), 2 | 3)) && groups[groups.len() - 1].len() == 3;
    let plain = if fraction.is_empty() { groups.concat() } else { format!("{}.{fraction}", groups.concat()) };
    plain.parse().ok().filter(|value: &f64| value.is_finite() && (groups.len() == 1 || is_grouped))
}

pub fn token_count(value: f64) -> Option<usize> {
    (value.fract() == 0.0 && (0.0..=MAX_TOKENS as f64).contains(&value)).then_some(value as usize)
}

fn without_spacing(cell: &str) -> String {
    cell.chars().filter(|&c| !c.is_whitespace() && !matches!(c, '\'' | '’' | '_')).collect()
}
