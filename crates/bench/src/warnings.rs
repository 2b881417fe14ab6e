//! Reasons not to take a run's figures at face value.

use crate::record::{CountedBy, Outcome, Record};
use crate::summary::{Distribution, Run, Warning};
use crate::text::{count_of, figure};

/// With fewer samples than these, the percentile is simply the maximum.
pub const SAMPLES_FOR_P95: usize = 20;
pub const SAMPLES_FOR_P99: usize = 100;
pub const FEW_SAMPLES: &str = "few_samples";
const LONGEST_CLIENT_LAG_MS: f64 = 20.0;
/// A run is an outlier if it is this many times worse than its neighbours in a sweep.
const OUTLIER_FACTOR: f64 = 1.33;

fn warning(kind: &str, message: String) -> Warning {
    Warning { kind: kind.into(), message }
}

/// The warnings that apply to one run. With `shares_prefixes`, prefix cache hits are intended and get no warning.
pub fn of_run(run: &Run, shares_prefixes: bool) -> Vec<Warning> {
    let completed = || run.requests.iter().filter(|record| record.outcome == Outcome::Completed);
    let asked: usize = completed().map(|record| record.asked_output_tokens).sum();
    let got: usize = completed().map(|record| record.output_tokens).sum();
    let lag = run.client_lag_ms.p99.filter(|&lag| lag > LONGEST_CLIENT_LAG_MS);
    let cached = run.cached_tokens as f64 / run.input_tokens.max(1) as f64;
    let found = [
        (FEW_SAMPLES, few_samples(run)),
        ("client_lag", lag.map(|lag| format!("the client could not keep up: it ran {} ms late at p99", figure(lag)))),
        ("overloaded", falls_behind(run).then(|| "the queue kept growing, so a longer run would be slower".into())),
        (
            "few_requests",
            (run.requests.len() < run.concurrency)
                .then(|| format!("{} cannot keep that many users busy", count_of(run.requests.len(), "request"))),
        ),
        (
            "short_replies",
            (got * 10 < asked * 9).then(|| format!("replies had {}% of the tokens asked for", 100 * got / asked)),
        ),
        (
            "cache_hits",
            (cached > 0.25 && !shares_prefixes)
                .then(|| format!("{:.0}% of the prompts' tokens came from the prefix cache", 100.0 * cached)),
        ),
        (
            "estimated_tokens",
            (run.counted_by == Some(CountedBy::Chunks))
                .then(|| "the server sent no usage, so each chunk counts as one token; give --tokenizer".into()),
        ),
        (
            "interrupted",
            (run.interrupted > 0).then(|| format!("Ctrl-C cut {} short", count_of(run.interrupted, "request"))),
        ),
    ];
    found.into_iter().filter_map(|(kind, message)| Some(warning(kind, message?))).collect()
}

fn few_samples(run: &Run) -> Option<String> {
    let lacking = |(name, all): (&str, &Distribution)| match all.count {
        0 | SAMPLES_FOR_P99.. => None,
        SAMPLES_FOR_P95.. => Some(format!("p99 of {name} ({})", all.count)),
        _ => Some(format!("p95 and p99 of {name} ({})", all.count)),
    };
    let figures = [("TTFT", &run.ttft_ms), ("gaps", &run.itl_ms), ("total time", &run.total_ms)];
    let lacking: Vec<String> = figures.into_iter().filter_map(lacking).collect();
    (!lacking.is_empty()).then(|| format!("too few samples for {}", lacking.join(", ")))
}

/// Whether the server fell behind an open loop, which shows as a time to first token that keeps growing.
pub fn falls_behind(run: &Run) -> bool {
    let third = run.requests.len() / 3;
    if run.rate.is_none() || third < 4 {
        return false;
    }
    let middle = |records: &[Record]| {
        Some((records[third / 2].start_ms, Distribution::of(records.iter().filter_map(Record::ttft_ms)).p50?))
    };
    let first = middle(&run.requests[..third]);
    let last = middle(&run.requests[run.requests.len() - third..]);
    first.zip(last).is_some_and(|((from, early), (to, late))| late > 2.0 * early && late - early > 0.1 * (to - from))
}

/// Adds a warning to each outlier in `sweep`, which holds runs of one shape under rising load. More load should neither
/// lower the throughput nor shorten the gaps between tokens.
pub fn mark_outliers(sweep: &mut [Run]) {
    for index in 0..sweep.len() {
        let run = &sweep[index];
        let before = index.checked_sub(1).map(|at| &sweep[at]);
        let after = sweep.get(index + 1);
        let starved = |other: &Run| OUTLIER_FACTOR * run.tokens_per_second < other.tokens_per_second;
        let slower =
            |other: &Run| run.itl_ms.p50.zip(other.itl_ms.p50).is_some_and(|(own, its)| own > OUTLIER_FACTOR * its);
        let cause = if before.is_some_and(starved) && after.is_none_or(starved) {
            "its throughput is far below that of a lighter load"
        } else if after.is_some_and(slower) && before.is_none_or(slower) {
            "its gaps are far longer than those of a heavier load"
        } else {
            continue;
        };
        sweep[index].warnings.push(warning("outlier", format!("an outlier: {cause}; run it again")));
    }
}
