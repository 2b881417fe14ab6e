//! `paceline plan`

mod advice;
mod capacity;
mod probe;
mod snapshot;
mod source;
#[cfg(test)]
mod tests;

use std::path::PathBuf;

use anyhow::{Result, bail};
use clap::{ArgAction, Args};

use self::capacity::Planner;
use self::source::Source;
use crate::Ending;
use crate::experiment::Experiment;
use crate::flags::{FindTokenizer, GoalFlags, LoadFlags, ServerFlags, parse};
use crate::goal::Targets;
use crate::report::Report;
use crate::write::OutputFlags;

#[derive(Args)]
pub struct Flags {
    /// Step costs that were saved: a result of `paceline bench --json`, or a server's /stats
    #[arg(conflicts_with_all = ["url", "costs"])]
    file: Option<PathBuf>,
    /// The same as FILE
    #[arg(long, conflicts_with = "url", value_name = "FILE")]
    costs: Option<PathBuf>,
    /// Send the server no requests, and rely on the steps that it has already seen
    #[arg(long)]
    no_probe: bool,
    /// Requests per second to find replicas and costs for [default: 1,10,100]
    #[arg(long, value_parser = parse::positive, value_delimiter = ',', action = ArgAction::Set, value_name = "RATE")]
    traffic: Vec<f64>,
    #[command(flatten)]
    server: ServerFlags,
    #[command(flatten)]
    load: LoadFlags,
    #[command(flatten)]
    goal: GoalFlags,
    #[command(flatten)]
    output: OutputFlags,
}

pub fn run(flags: &Flags, find_tokenizer: FindTokenizer) -> Result<Ending> {
    let file = flags.file.as_deref().or(flags.costs.as_deref());
    let output = flags.output.open(&[flags.load.trace.as_deref(), file])?;
    let trace = flags.load.read_trace()?;
    let mut source = match (file, &flags.server.url) {
        (Some(file), _) => Source::read(file)?,
        (None, Some(url)) => Source::fetch(flags.server.client(url)?, flags.server.options(find_tokenizer)?)?,
        (None, None) => bail!(
            "give the --url of a Paceline server, or a file: a result of `paceline bench --json`, or a saved /stats"
        ),
    };
    let datasets = flags.load.datasets(trace.clone(), Some(source.simulation.longest_request()))?;
    let warmup = if flags.no_probe { None } else { source.probe(&datasets[0], &flags.load.concurrency)? };
    let (mut simulation, subject) = source.close();

    let mut notes: Vec<String> = trace.iter().flat_map(|trace| trace.notes.clone()).collect();
    if warmup.is_none() {
        notes.push("steps unlike those that the server had run are extrapolated; plan --url probes them first".into());
    }
    let mut goal = flags.goal.goal(Targets::of_pace(simulation.snapshot.config.pace), subject.hourly_cost);
    let plays_loads = flags.load.names_a_load() || trace.is_some();
    let plans_capacity = !plays_loads || !flags.traffic.is_empty();
    if !goal.targets.is_set() && plans_capacity {
        goal.targets = Targets::DEFAULT;
        notes.push("no target was given, so usual ones are assumed; --ttft-target and --tps-target set yours".into());
    }
    let seed = flags.load.seed.unwrap_or(0);
    let settings = flags.load.settings(&datasets, &goal);
    let mut report = Report {
        prediction: true,
        warmup: warmup.unwrap_or_default(),
        notes,
        scheduler: Some(serde_json::to_value(&simulation.snapshot)?),
        ..Report::new(flags.server.describe(subject, &goal), flags.output.label.as_deref(), settings, seed)
    };
    if plays_loads {
        let mut experiment = Experiment::new(&mut simulation, &flags.load, goal, seed);
        datasets.iter().for_each(|dataset| experiment.run_all(dataset));
        report.runs = experiment.runs;
        report.searches = experiment.searches;
    }
    for dataset in datasets.iter().filter(|_| plans_capacity) {
        let on_cpu = report.subject.hardware.as_ref().is_none_or(|device| device.to_lowercase().starts_with("cpu"));
        let planner = Planner { simulation: &simulation, flags: &flags.load, dataset, goal, seed, on_cpu };
        let (capacity, runs) = planner.plan(&flags.traffic)?;
        report.runs.extend(runs);
        report.capacity.push(capacity);
    }
    output.write(Some(&report))?;
    report.require_a_reply().map(|()| Ending::Finished)
}
