//! What `paceline check` says of each operation's candidates.

use std::io::Write;
use std::time::Duration;

use anyhow::Result;
use paceline_models::tune::{Candidate, Decision, TuneOptions, Tuning, Workload, tune};
use paceline_models::{Backends, Processor};
use serde_json::{Value, json};

/// Each tuning, with the type of cache that its attention read. A CPU has none.
#[derive(Default)]
pub struct Findings(Vec<(Tuning, &'static str)>);

impl Findings {
    /// Tries the workload's candidates, and prints how they did.
    pub fn add(
        &mut self,
        out: &mut impl Write,
        processor: &Processor,
        workload: &Workload,
        options: &TuneOptions,
    ) -> Result<()> {
        let tuning = tune(processor, &*processor.kernels(workload.setup)?, workload, options)?;
        let cache = if workload.setup.fp8_cache { "an FP8 cache" } else { "a 16-bit cache" };
        print(out, &tuning, cache)?;
        self.0.push((tuning, cache));
        Ok(())
    }

    /// For the other checks: what was chosen, and for other shapes the first candidate that has not failed.
    pub fn backends(&self, options: &TuneOptions) -> Backends {
        let dropped = self.tunings().flat_map(Tuning::dropped);
        let dropped: Vec<_> = dropped.map(|dropped| (dropped.operation, dropped.name.to_owned())).collect();
        let forced = options.forced.iter().rev().map(|forced| (forced.operation, forced.candidate.to_owned()));
        Backends {
            forced: forced.filter(|forced| !dropped.contains(forced)).collect(),
            selected: self.tunings().flat_map(|tuning| tuning.backends().selected).collect(),
            dropped,
        }
    }

    pub fn plain_hangs(&self) -> bool {
        self.tunings().any(Tuning::plain_hangs)
    }

    pub fn ensure_all_passed(&self) -> Result<()> {
        self.tunings().try_for_each(Tuning::ensure_usable)?;
        let mut names: Vec<_> =
            self.tunings().flat_map(Tuning::dropped).map(|of| format!("{}={}", of.operation, of.name)).collect();
        names.sort();
        names.dedup();
        anyhow::ensure!(names.is_empty(), "a server would do without these candidates: {}", names.join(", "));
        Ok(())
    }

    pub fn json(&self) -> Value {
        let candidate = |of: &Candidate| json!({"name": of.name, "passed": of.passed(), "seconds": of.seconds(), "error": of.error()});
        let entry = |decision: &Decision, cache| {
            json!({
                "operation": decision.operation().name(),
                "shape": format!("{}, {}", shape(decision, cache), decision.rows_label()),
                "rows": decision.rows,
                "chosen": decision.chosen().map(|(name, _)| name),
                "reason": decision.chosen().map(|(_, reason)| reason.to_string()),
                "candidates": decision.candidates.iter().map(candidate).collect::<Value>(),
            })
        };
        self.0.iter().flat_map(|(tuning, cache)| tuning.decisions.iter().map(|of| entry(of, *cache))).collect()
    }

    fn tunings(&self) -> impl Iterator<Item = &Tuning> {
        self.0.iter().map(|(tuning, _)| tuning)
    }
}

fn print(out: &mut impl Write, tuning: &Tuning, cache: &str) -> Result<()> {
    for buckets in tuning.decisions.chunk_by(|a, b| a.problem == b.problem) {
        writeln!(out, "{}, {}", buckets[0].operation(), shape(&buckets[0], cache))?;
        for decision in buckets {
            let chosen = decision.chosen().map_or("NONE WORKS".into(), |(name, why)| format!("{name}, {why}"));
            let all: Vec<_> = decision.candidates.iter().map(summary).collect();
            writeln!(out, "  {:>18}: {chosen} ({})", decision.rows_label(), all.join(", "))?;
        }
    }
    for dropped in tuning.dropped() {
        writeln!(out, "{dropped}")?;
    }
    Ok(writeln!(out)?)
}

fn shape(decision: &Decision, cache: &str) -> String {
    let problem = &decision.problem;
    if decision.operation().name() == "attention" { format!("{problem}, {cache}") } else { problem.to_string() }
}

fn summary(candidate: &Candidate) -> String {
    let name = candidate.name;
    match (candidate.passed(), candidate.seconds()) {
        (_, Some(seconds)) => format!("{name} {:.1?}", Duration::from_secs_f64(seconds)),
        (Some(true), None) => format!("{name} ok"),
        (Some(false), None) => format!("{name} FAILED"),
        (None, None) => format!("{name} not tried"),
    }
}
