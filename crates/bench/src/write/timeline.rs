//! Draws a run's requests as rows, with a tick for each token.

use super::chart::{COLORS, INK, Scale, grid_line, picture, text};
use crate::record::{Outcome, Record};
use crate::summary::Run;
use crate::text::short;

pub const MAX_ROWS: usize = 48;
const LEFT: f64 = 16.0;
const RIGHT: f64 = 1256.0;
const ROW: f64 = 9.0;
const FAILED: &str = "#e0434d";

pub fn svg(run: &Run) -> String {
    let records = &run.requests[..run.requests.len().min(MAX_ROWS)];
    let scale = Scale::over(records.iter().map(|record| record.end_ms() / 1000.0), false);
    let place = |ms: f64| scale.place(ms / 1000.0, LEFT, RIGHT);
    let bottom = ROW * (records.len() + 1) as f64;
    let mut parts = Vec::new();
    for &tick in &scale.ticks {
        let x = place(1000.0 * tick);
        parts.extend([
            grid_line((x, 0.0), (x, bottom)),
            text(x, bottom + 14.0, "middle", &format!("{} s", short(tick))),
        ]);
    }
    let row = |(row, record): (u16, &Record)| {
        let y = ROW * f64::from(row);
        let start = place(record.start_ms);
        let color = if record.outcome == Outcome::Error { FAILED } else { COLORS[0] };
        let mut ticks: Vec<f64> = record.token_ms.iter().map(|at| place(record.start_ms + at).round()).collect();
        ticks.dedup();
        let ticks: String = ticks.iter().map(|x| format!("M{x} {}v7", y - 3.5)).collect();
        let line_color = if record.outcome == Outcome::Error { FAILED } else { INK };
        let end = place(record.end_ms()).max(start + 2.0);
        format!(
            r#"<path d="M{start:.1} {y}H{end:.1}" stroke="{line_color}" stroke-opacity=".55"/><path d="{ticks}" stroke="{color}"/>"#
        )
    };
    parts.extend((1..).zip(records).map(row));
    picture(RIGHT + 24.0, bottom + 20.0, &parts)
}
