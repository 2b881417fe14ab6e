//! Tells a table's data rows from its comments. Both may start with `#`.

use std::sync::LazyLock;

use csv::StringRecord;
use regex::Regex;

use super::columns::Column;
use super::numbers::number;

/// What spreadsheets write for a failed formula: `#DIV/0!`, `#NAME?`, `#N/A` and their translations.
static ERROR_VALUE: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(r"^#([¡¿]?[\p{Lu}/0_.]+[!?]|\p{Lu}/\p{Lu}|(?i:n[/.]?[avdb]\.?|getting_data))$").expect("valid")
});

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum RowKind {
    Data,
    Comment,
    /// Skipped as a comment, but reported because it could be data.
    Doubtful,
}

/// `is_quoted` says whether the first cell stands in quotes.
pub fn kind_of(record: &StringRecord, header: &StringRecord, is_quoted: bool) -> RowKind {
    let Some(after_hash) = record[0].strip_prefix('#') else { return RowKind::Data };
    if ERROR_VALUE.is_match(&record[0]) {
        return if record.len() < header.len() { RowKind::Doubtful } else { RowKind::Data };
    }
    let has_figures = record.iter().skip(1).any(|cell| is_figure(cell) || ERROR_VALUE.is_match(cell));
    let first_column = Column::named(&header[0]);
    let may_be_prompt = first_column == Some(Column::Input) && Column::vagueness(&header[0]) > 1;
    if may_be_prompt && after_hash.chars().any(char::is_alphabetic) {
        let is_whole = has_figures || is_quoted && record.len() == header.len();
        return if is_whole { RowKind::Data } else { RowKind::Doubtful };
    }
    let is_id = first_column.is_none() && after_hash.starts_with(|c: char| c.is_ascii_digit());
    // A spreadsheet fills a cell that is too narrow with hashes.
    let is_overflow = after_hash.len() > 1 && after_hash.chars().all(|c| c == '#');
    let has_other_cells = record.iter().skip(1).any(|cell| !cell.is_empty());
    let fills_the_columns = record.len() == header.len() && record.iter().all(|cell| !cell.is_empty());
    match has_figures {
        true if is_id || is_overflow => RowKind::Data,
        true => RowKind::Doubtful,
        false if fills_the_columns && (has_other_cells || is_overflow || is_figure(after_hash)) => RowKind::Doubtful,
        false => RowKind::Comment,
    }
}

pub fn is_figure(cell: &str) -> bool {
    [',', '.'].iter().any(|&mark| number(cell, Some(mark)).is_some())
}
