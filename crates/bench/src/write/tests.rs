use std::path::Path;

use super::{Writer, csv, curves, html, table};
use crate::report::{Report, read_json};

const SAMPLE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../tests/data/bench-v1.json");

fn sample() -> Report {
    Report::read(Path::new(SAMPLE)).unwrap()
}

fn written(writer: Writer, reports: &[&Report]) -> String {
    let mut bytes = Vec::new();
    writer(reports, &mut bytes).unwrap();
    String::from_utf8(bytes).unwrap()
}

#[test]
fn a_result_of_version_1_opens_and_a_later_one_is_refused() {
    let report = sample();
    let shape = |run: &crate::summary::Run| (run.concurrency, run.completed, run.requests[0].token_ms.len());
    assert_eq!(report.runs.iter().map(shape).collect::<Vec<_>>(), [(1, 2, 4), (2, 2, 4)]);
    assert!(report.runs[0].ttft_ms.p99.is_some() && report.subject.model == "m" && report.quality.is_some());

    let mut later = read_json(Path::new(SAMPLE)).unwrap();
    later["format_version"] = 2.into();
    assert!(Report::from_json(later).unwrap_err().to_string().contains("format_version is 2"));
}

#[test]
fn text_stays_text_in_every_format() {
    let hostile = "=1+1;@x\u{1b}[2J</text><script>";
    let mut report = sample();
    report.label = hostile.into();
    report.subject.model = hostile.into();
    report.settings = hostile.into();
    report.runs[0].label = hostile.into();
    report.runs[0].shape = hostile.into();
    report.runs[0].error_messages.insert(hostile.into(), 1);

    let page = written(html::write, &[&sample(), &report]);
    assert!(page.contains("&lt;script&gt;") && !page.contains("<script") && page.matches("<section").count() == 2);
    assert!(
        !written(curves::write_picture, &[&report]).contains("<script")
            && !table::text(&report, report.title()).contains('\u{1b}')
    );
    assert!(written(csv::write, &[&report]).lines().nth(1).unwrap().starts_with("'=1+1;'@x [2J"));
}

#[test]
fn the_front_has_the_points_that_none_beats() {
    let points = vec![(10.0, 90.0), (50.0, 50.0), (30.0, 40.0), (20.0, 45.0), (50.0, 20.0)];
    assert_eq!(curves::front(points), [(50.0, 50.0), (10.0, 90.0)]);
}

#[test]
fn a_run_that_lost_many_requests_is_marked_and_sets_no_bar() {
    let chart_with = |completed, errors| {
        let mut report = sample();
        let fastest = &mut report.runs[1];
        fastest.user_tokens_per_second.p50 = Some(1e6);
        fastest.tokens_per_second_per_gpu = 1e6;
        fastest.completed = completed;
        fastest.errors = errors;
        curves::pareto(&[&report])
    };
    assert_eq!(chart_with(19, 1).front, [(1e6, 1e6)]);
    let chart = chart_with(2, 18);
    let honest = &chart.series[0].points[0];
    assert_eq!(chart.front, [(honest.x, honest.y)]);
    assert!(chart.svg().contains("2 users, 18 of 20 failed") && chart.svg().matches("fill-opacity").count() == 1);
}

#[test]
fn overlaid_results_never_share_a_legend_or_a_colour() {
    let stored = |label: &str, file: &str| Report { label: label.into(), file: Some(file.into()), ..sample() };
    let legends = |reports: &[Report]| -> Vec<String> {
        let svg = curves::pareto(&reports.iter().collect::<Vec<_>>()).svg();
        let texts = svg.split(r#"<text x="94.0""#).skip(1).map(|rest| rest.split(['>', '<']).nth(1).unwrap());
        texts.filter(|text| *text != "the Pareto front").map(|text| text.rsplit_once(", ").unwrap().0.into()).collect()
    };
    let new = Report { file: None, ..stored("m", "") };
    assert_eq!(legends(&[stored("m", "x/a.json"), new, stored("n", "b.json")]), ["m (a.json)", "m (this run)", "n"]);
    assert_eq!(legends(&[stored("m", "x/a.json"), stored("m", "y/a.json")]), ["m (x/a.json)", "m (y/a.json)"]);
    assert_eq!(legends(&[stored("m", "a.json"), stored("m", "a.json")]), ["1. m", "2. m"]);
    let long = |middle: &str| stored(&format!("{0}{middle}{0}", "x".repeat(90)), "a.json");
    let shortened = legends(&[long("a"), long("b")]);
    assert!(shortened[0] != shortened[1] && shortened[0].chars().count() < 90);

    assert_eq!((0..40).map(super::chart::color).collect::<std::collections::HashSet<_>>().len(), 40);
}
