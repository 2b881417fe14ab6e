//! The charts that overlay results.

use std::io::Write;

use anyhow::Result;

use super::chart::{Axis, Chart, Point, Series, color};
use super::names;
use crate::report::Report;
use crate::summary::Run;

/// A run with a larger share of errors is unreliable: it looks fast because the server did only part of the work.
const MAX_FAILED_SHARE: f64 = 0.1;

/// One result's runs of one shape and one kind of load, lightest first.
struct Curve<'a> {
    report: &'a Report,
    name: String,
    color: String,
    runs: Vec<&'a Run>,
}

fn curves<'a>(reports: &[&'a Report]) -> Vec<Curve<'a>> {
    let mut curves: Vec<Curve> = Vec::new();
    for (report, title) in reports.iter().zip(names::of(reports)) {
        let mut runs: Vec<&Run> = report.runs.iter().filter(|run| run.completed > 0).collect();
        runs.sort_by(|a, b| (&a.shape, &a.load).cmp(&(&b.shape, &b.load)).then(load(a).total_cmp(&load(b))));
        for group in runs.chunk_by(|a, b| (&a.shape, &a.load) == (&b.shape, &b.load)) {
            let mut name = format!("{title}, {}", group[0].shape);
            if runs.iter().any(|run| run.load != group[0].load) {
                name += &format!(", {}", group[0].load);
            }
            curves.push(Curve { report, name, color: color(curves.len()), runs: group.into() });
        }
    }
    curves
}

fn load(run: &Run) -> f64 {
    run.rate.unwrap_or(run.concurrency as f64)
}

fn has_failed(run: &Run) -> bool {
    run.errors as f64 > MAX_FAILED_SHARE * (run.completed + run.errors) as f64
}

fn labelled(run: &Run, (x, y): (f64, f64)) -> Point {
    let mut label = run.label.clone();
    if has_failed(run) {
        label += &format!(", {} of {} failed", run.errors, run.completed + run.errors);
    }
    Point { x, y, label, hollow: has_failed(run) }
}

fn series(curves: &[Curve], point: impl Fn(&Run) -> Option<(f64, f64)>) -> Vec<Series> {
    let of_curve = |curve: &Curve| Series {
        name: curve.name.clone(),
        color: curve.color.clone(),
        dashed: curve.report.prediction || curve.report.is_broken(),
        points: curve.runs.iter().filter_map(|run| Some(labelled(run, point(run)?))).collect(),
    };
    curves.iter().map(of_curve).filter(|series| !series.points.is_empty()).collect()
}

pub fn pareto(reports: &[&Report]) -> Chart {
    let curves = curves(reports);
    let point = |run: &Run| Some((run.user_tokens_per_second.p50?, run.tokens_per_second_per_gpu));
    // Predictions, broken models and failed runs are left out of the Pareto front.
    let sound = curves.iter().filter(|curve| !curve.report.is_broken() && !curve.report.prediction);
    let runs = sound.flat_map(|curve| &curve.runs).filter(|run| !has_failed(run));
    Chart {
        title: "Each user's speed against throughput",
        x: Axis { label: "tokens/s for each user", logarithmic: false },
        y: Axis { label: "tokens/s for each GPU or CPU server", logarithmic: false },
        front: front(runs.filter_map(|run| point(run)).collect()),
        series: series(&curves, point),
    }
}

/// The points that no other beats on both axes.
pub fn front(mut points: Vec<(f64, f64)>) -> Vec<(f64, f64)> {
    points.sort_by(|a, b| b.0.total_cmp(&a.0).then(b.1.total_cmp(&a.1)));
    points.dedup_by(|slower, kept| slower.1 <= kept.1);
    points
}

/// Closed and open loops measure load differently, so each has its own charts.
pub fn latencies(reports: &[&Report]) -> Vec<Chart> {
    type Figure = fn(&Run) -> Option<f64>;
    let figures: [(_, _, Figure); 3] = [
        ("Time to first token against load, p50", "ms to the first token", |run| run.ttft_ms.p50),
        ("Time to first token against load, p95", "ms to the first token", |run| run.ttft_ms.p95),
        ("Token gap against load, p95", "ms between tokens", |run| run.itl_ms.p95),
    ];
    let curves = curves(reports);
    let mut charts = Vec::new();
    for (is_open, label) in [(false, "requests at once"), (true, "requests/s offered")] {
        charts.extend(figures.map(|(title, unit, figure)| Chart {
            title,
            x: Axis { label, logarithmic: true },
            y: Axis { label: unit, logarithmic: true },
            series: series(&curves, |run| Some((load(run), figure(run).filter(|_| run.rate.is_some() == is_open)?))),
            front: Vec::new(),
        }));
    }
    charts.retain(|chart| !chart.series.is_empty());
    charts
}

pub fn write_picture(reports: &[&Report], out: &mut dyn Write) -> Result<()> {
    Ok(out.write_all(pareto(reports).svg().as_bytes())?)
}
