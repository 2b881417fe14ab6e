//! The table of runs, for a terminal and for the page.

use super::facts::{self, PREDICTION};
use crate::report::Report;
use crate::summary::{Distribution, Run};
use crate::text::{figure, printable};
use crate::warnings::{SAMPLES_FOR_P95, SAMPLES_FOR_P99};

pub struct Column {
    /// A heading that spans this column and the following ones whose `group` is empty.
    pub group: &'static str,
    pub name: &'static str,
    pub cells: Vec<String>,
}

type Cell = fn(&Run) -> Option<String>;

const COLUMNS: [(&str, &str, Cell); 19] = [
    ("requests", "done", |run| Some(run.completed.to_string())),
    ("", "errors", |run| Some(run.errors.to_string())),
    ("tokens/s", "user", |run| run.user_tokens_per_second.p50.map(figure)),
    ("", "server", |run| Some(figure(run.tokens_per_second))),
    ("", "GPU", |run| {
        (run.tokens_per_second_per_gpu != run.tokens_per_second).then(|| figure(run.tokens_per_second_per_gpu))
    }),
    ("TTFT ms", "p50", |run| run.ttft_ms.p50.map(figure)),
    ("", "p95", |run| p95(&run.ttft_ms)),
    ("", "p99", |run| p99(&run.ttft_ms)),
    ("gap ms", "p50", |run| run.itl_ms.p50.map(figure)),
    ("", "p95", |run| p95(&run.itl_ms)),
    ("", "p99", |run| p99(&run.itl_ms)),
    ("", "stalls", |run| run.stalls.longest_wait_ms.map(|_| run.stalls.count.to_string())),
    ("total ms", "p50", |run| run.total_ms.p50.map(figure)),
    ("", "p95", |run| p95(&run.total_ms)),
    ("", "p99", |run| p99(&run.total_ms)),
    ("output", "tokens", |run| Some(run.output_tokens.to_string())),
    ("on target", "share, req/s", |run| {
        let good = &run.goodput;
        good.targets
            .is_set()
            .then(|| format!("{:.0}%, {}", (100.0 * good.ratio).floor(), figure(good.requests_per_second)))
    }),
    ("$ per M", "output", |run| run.cost.as_ref().map(|cost| figure(cost.per_million_output_tokens))),
    ("queue", "max", |run| run.queue_depth.as_ref()?.max.map(|depth| format!("{depth:.0}"))),
];

fn p95(all: &Distribution) -> Option<String> {
    all.p95.map(|value| figure(value) + if all.count < SAMPLES_FOR_P95 { "*" } else { "" })
}

fn p99(all: &Distribution) -> Option<String> {
    all.p99.map(|value| figure(value) + if all.count < SAMPLES_FOR_P99 { "*" } else { "" })
}

/// A column of run names, followed by each column for which at least one run has a figure.
pub fn columns(runs: &[Run]) -> Vec<Column> {
    let names = Column { group: "", name: "load", cells: runs.iter().map(|run| printable(&run.label)).collect() };
    let mut columns = vec![names];
    let mut unplaced_group = "";
    for (group, name, cell) in COLUMNS {
        unplaced_group = if group.is_empty() { unplaced_group } else { group };
        if runs.iter().any(|run| cell(run).is_some()) {
            let cells = runs.iter().map(|run| cell(run).unwrap_or("-".into())).collect();
            columns.push(Column { group: std::mem::take(&mut unplaced_group), name, cells });
        }
    }
    columns
}

pub fn by_shape(report: &Report) -> impl Iterator<Item = &[Run]> {
    report.runs.chunk_by(|a, b| a.shape == b.shape)
}

pub fn heading(report: &Report, runs: &[Run]) -> String {
    let sum = |count: fn(&Run) -> usize| runs.iter().map(count).sum::<usize>() as f64;
    let mean = |count| (sum(count) / sum(|run| run.completed + run.interrupted).max(1.0)).round();
    let input = mean(|run| run.input_tokens);
    let output = mean(|run| run.output_tokens);
    let kind = if report.prediction { "Predicted" } else { "Measured" };
    format!("{kind} for {}: a mean of {input} tokens in and {output} out", runs[0].shape)
}

pub fn text(report: &Report, name: String) -> String {
    let mut lines = vec![name, facts::subtitle(report)];
    lines.extend(report.prediction.then(|| PREDICTION.into()));
    for runs in by_shape(report) {
        lines.extend([String::new(), heading(report, runs)]);
        lines.extend(aligned(&columns(runs)));
    }
    lines.push(String::new());
    lines.extend(facts::findings(report).into_iter().map(|(topic, sentence)| format!("{topic}: {sentence}")));
    lines.iter().map(|line| printable(line.trim_end()) + "\n").collect()
}

fn aligned(columns: &[Column]) -> Vec<String> {
    let mut lines = vec![String::new(); 2 + columns[0].cells.len()];
    for (index, column) in columns.iter().enumerate() {
        if !column.group.is_empty() {
            let width = lines.iter().map(|line| line.chars().count()).max().unwrap_or(0);
            lines.iter_mut().for_each(|line| *line = format!("{line:width$} │"));
            lines[0] += &format!(" {}", column.group);
        }
        let cells = || [column.name].into_iter().chain(column.cells.iter().map(String::as_str));
        let width = cells().map(|cell| cell.chars().count()).max().unwrap_or(0);
        for (line, cell) in lines[1..].iter_mut().zip(cells()) {
            *line += &if index == 0 { format!("{cell:width$}") } else { format!(" {cell:>width$}") };
        }
    }
    lines
}
