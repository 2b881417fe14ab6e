use crate::goal::{Goal, Targets, TokenPrices};
use crate::record::{Observed, Outcome, Record};
use crate::summary::{Distribution, Run};
use crate::warnings;

fn record(start_ms: f64, token_ms: &[f64]) -> Record {
    let total_ms = token_ms[token_ms.len() - 1];
    let output_tokens = token_ms.len();
    Record { start_ms, total_ms, input_tokens: 100, output_tokens, token_ms: token_ms.into(), ..Record::default() }
}

fn run(records: Vec<Record>, goal: Goal) -> Run {
    Run::of(Observed { records, ..Observed::default() }, &goal)
}

fn kinds(run: &Run) -> Vec<String> {
    warnings::of_run(run, false).into_iter().map(|warning| warning.kind).collect()
}

#[test]
fn percentiles_are_by_nearest_rank_and_times_are_rounded_as_the_servers() {
    let all = Distribution::of((1..=10).rev().map(|value| f64::from(value * 10)));
    assert_eq!([all.p5, all.p50, all.p90, all.p95, all.mean], [10.0, 50.0, 90.0, 100.0, 55.0].map(Some));
    let times = Distribution::of_ms([0.0, 1.0 / 3.0, 2.0 / 3.0]);
    assert_eq!([times.p50, times.max, times.mean], [0.333, 0.667, 0.333].map(Some));
    assert_eq!(Distribution::of([]).p50, None);
}

#[test]
fn tokens_that_come_together_share_their_wait() {
    let run = run(vec![record(0.0, &[100.0, 100.0, 120.0, 120.0, 140.0, 140.0, 340.0, 340.0])], Goal::default());
    assert_eq!((run.ttft_ms.p50, run.user_tokens_per_second.p50), (Some(100.0), Some(25.0)));
    assert_eq!((run.itl_ms.count, run.itl_ms.p50, run.itl_ms.max), (6, Some(10.0), Some(100.0)));
    assert_eq!((run.stalls.count, run.stalls.threshold_ms, run.stalls.longest_wait_ms), (1, 60.0, Some(200.0)));
}

#[test]
fn errors_miss_the_target_and_add_to_no_other_figure() {
    let records = vec![
        Record { cached_tokens: 50, ..record(1000.0, &[100.0, 200.0]) },
        record(1100.0, &[300.0, 1900.0]),
        Record { outcome: Outcome::Error, error: Some("no".into()), ..record(1500.0, &[1.0, 2.0]) },
    ];
    let targets = Targets { ttft_ms: Some(200.0), ..Targets::default() };
    let by_hour = run(records.clone(), Goal { targets, hourly_cost: Some(3600.0), gpus: 4, ..Goal::default() });
    assert_eq!((by_hour.completed, by_hour.errors, by_hour.concurrency, by_hour.ttft_ms.p50), (2, 1, 2, Some(100.0)));
    assert_eq!((by_hour.duration_s, by_hour.tokens_per_second, by_hour.tokens_per_second_per_gpu), (2.0, 2.0, 0.5));
    assert_eq!((by_hour.goodput.ratio, by_hour.goodput.requests_per_second), (1.0 / 3.0, 0.5));
    assert_eq!(by_hour.cost.unwrap().per_million_output_tokens, 500_000.0);

    let token_prices = Some(TokenPrices { input: 2.0, cached: 1.0, output: 10.0 });
    let by_tokens = run(records, Goal { token_prices, ..Goal::default() });
    assert_eq!(by_tokens.cost.unwrap().total, (150.0 * 2.0 + 50.0 + 4.0 * 10.0) / 1e6);
}

#[test]
fn doubtful_runs_are_flagged() {
    let open_loop = |count: u32, growth: f64, late_ms: f64| {
        let each = |at: f64| Record { late_ms, ..record(100.0 * at, &[50.0 + growth * at, 60.0 + growth * at]) };
        kinds(&Run { rate: Some(10.0), ..run((0..count).map(f64::from).map(each).collect(), Goal::default()) })
    };
    assert!(open_loop(100, 0.0, 1.0).is_empty());
    assert_eq!(open_loop(99, 0.0, 1.0), ["few_samples"]);
    assert_eq!(open_loop(100, 20.0, 1.0), ["overloaded"]);
    assert_eq!(open_loop(100, 0.0, 30.0), ["client_lag"]);

    let mut sweep =
        [100.0, 190.0, 90.0, 500.0, 480.0].map(|tokens_per_second| Run { tokens_per_second, ..Run::default() });
    warnings::mark_outliers(&mut sweep);
    assert_eq!(sweep.map(|run| run.warnings.len()), [0, 0, 1, 0, 0]);
}
