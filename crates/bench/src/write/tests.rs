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
    let (hostile, mut report) = ("=1+1;@x\u{1b}[2J</text><script>", sample());
    (report.label, report.subject.model, report.settings) = (hostile.into(), hostile.into(), hostile.into());
    (report.runs[0].label, report.runs[0].shape) = (hostile.into(), hostile.into());
    report.runs[0].error_messages.insert(hostile.into(), 1);

    let page = written(html::write, &[&sample(), &report]);
    assert!(page.contains("&lt;script&gt;") && !page.contains("<script") && page.matches("<section").count() == 2);
    assert!(
        !written(curves::write_picture, &[&report]).contains("<script") && !table::text(&report).contains('\u{1b}')
    );
    assert!(written(csv::write, &[&report]).lines().nth(1).unwrap().starts_with("'=1+1;'@x [2J"));
}

#[test]
fn the_front_has_the_points_that_none_beats() {
    let points = vec![(10.0, 90.0), (50.0, 50.0), (30.0, 40.0), (20.0, 45.0), (50.0, 20.0)];
    assert_eq!(curves::front(points), [(50.0, 50.0), (10.0, 90.0)]);
}
