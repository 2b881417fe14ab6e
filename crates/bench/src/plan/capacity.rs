//! How much traffic one replica takes, and how many a traffic level needs.

use std::time::Duration;

use anyhow::{Context, Result};
use paceline_scheduler::Pace;
use serde::{Deserialize, Serialize};

use super::advice::Advice;
use crate::experiment::{Experiment, Load};
use crate::flags::LoadFlags;
use crate::goal::Goal;
use crate::search::Search;
use crate::simulation::Simulation;
use crate::summary::Run;
use crate::text::{count_of, figure, short};
use crate::workload::Mix;

pub const HIGHEST_UTILIZATION: f64 = 0.95;
const UTILIZATIONS: [f64; 4] = [0.5, 0.7, 0.9, HIGHEST_UTILIZATION];
const USUAL_TRAFFIC: [f64; 3] = [1.0, 10.0, 100.0];
/// How often the slots are filled to find the highest throughput.
const WAVES: usize = 4;
/// The search for a rate ends when it is known to within this factor, or is below this share of the highest.
const PRECISION: f64 = 1.06;
const LEAST_SHARE: f64 = 0.005;
const HOURS_IN_A_MONTH: f64 = 730.0;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Capacity {
    pub shape: String,
    /// With a queue that is never empty: 100% utilisation.
    pub max_requests_per_second: f64,
    pub max_tokens_per_second: f64,
    /// With the server's flags as they are.
    pub on_target: Search,
    pub advice: Advice,
    /// With the advised flags.
    pub fleets: Vec<Fleet>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Fleet {
    pub requests_per_second: f64,
    pub replicas: usize,
    pub gpus: usize,
    pub dollars_per_hour: Option<f64>,
    pub dollars_per_month: Option<f64>,
    pub dollars_per_million_output_tokens: Option<f64>,
}

pub struct Planner<'a> {
    pub simulation: &'a Simulation,
    pub flags: &'a LoadFlags,
    pub mix: &'a Mix,
    pub goal: Goal,
    pub seed: u64,
    pub on_cpu: bool,
}

impl Planner<'_> {
    /// Also gives the runs at each utilisation.
    pub fn plan(&self, traffic: &[f64]) -> Result<(Capacity, Vec<Run>)> {
        let full = self.saturated(self.simulation).context("no request of this shape fits the model's context")?;
        let most = full.requests_per_second;
        let at = |share: &f64| {
            let mut run = self.run(self.simulation, share * most)?;
            (run.utilization, run.label) = (Some(*share), format!("{:.0}% ({})", 100.0 * share, run.label));
            Some(run)
        };
        let runs: Vec<Run> = in_parallel(&UTILIZATIONS, at).into_iter().flatten().collect();
        let mut on_target = Search::new(self.mix, &self.goal);
        runs.iter().for_each(|run| _ = on_target.learn(run));
        self.narrow(self.simulation, most, &mut on_target);

        let advice = self.advise(on_target.rate, most);
        let tokens_per_request = full.tokens_per_second / most;
        let fleet = |&traffic: &f64| {
            let replicas = (traffic / advice.requests_per_second?).ceil() as usize;
            let hourly = self.goal.hourly_cost.map(|each| each * replicas as f64);
            Some(Fleet {
                requests_per_second: traffic,
                replicas,
                gpus: replicas.saturating_mul(self.goal.gpus),
                dollars_per_hour: hourly,
                dollars_per_month: hourly.map(|hourly| hourly * HOURS_IN_A_MONTH),
                dollars_per_million_output_tokens: hourly
                    .map(|hourly| 1e6 * hourly / (3600.0 * traffic * tokens_per_request)),
            })
        };
        let capacity = Capacity {
            shape: self.mix.name().into(),
            max_requests_per_second: most,
            max_tokens_per_second: full.tokens_per_second,
            on_target,
            fleets: if traffic.is_empty() { &USUAL_TRAFFIC } else { traffic }.iter().filter_map(fleet).collect(),
            advice,
        };
        Ok((capacity, runs))
    }

    /// Every slot is kept full, and nothing is refused.
    pub fn saturated(&self, simulation: &Simulation) -> Option<Run> {
        let (mut simulation, mut mix) = (simulation.clone(), self.mix.clone());
        let config = &mut simulation.snapshot.config;
        (config.max_queue, config.pace) = (usize::MAX, Pace { reject: false, ..config.pace });
        if let Mix::Shape(shape) = &mut mix {
            shape.pause = Duration::ZERO;
        }
        let users = config.max_running.min(1024);
        let requests = (users * mix.turns().max(WAVES)).max(64);
        let mut experiment = Experiment::new(&mut simulation, self.flags, self.goal, self.seed);
        experiment.run_limited(&mix, Load::Users(users), Some(requests), None);
        experiment.runs.pop().filter(|run| run.completed > 0)
    }

    pub fn run(&self, simulation: &Simulation, rate: f64) -> Option<Run> {
        let mut simulation = simulation.clone();
        let mut experiment = Experiment::new(&mut simulation, self.flags, self.goal, self.seed);
        experiment.run(self.mix, Load::Rate(rate));
        experiment.runs.pop()
    }

    /// No rate above the highest utilisation counts, since a longer run would find its queue ever longer.
    pub fn narrow(&self, simulation: &Simulation, most: f64, search: &mut Search) {
        let highest = HIGHEST_UTILIZATION * most;
        loop {
            let above = search.missed_rate.unwrap_or(highest).min(highest);
            let rate = search.rate.map_or(above / 3.0, |met| (met * above).sqrt());
            if search.rate.is_some_and(|met| above <= PRECISION * met) || rate < LEAST_SHARE * most {
                return;
            }
            let Some(run) = self.run(simulation, rate) else { return };
            search.learn(&run);
        }
    }
}

pub fn in_parallel<T: Sync, R: Send>(items: &[T], work: impl Fn(&T) -> R + Sync) -> Vec<R> {
    std::thread::scope(|scope| {
        let threads: Vec<_> = items.iter().map(|item| scope.spawn(|| work(item))).collect();
        threads
            .into_iter()
            .map(|thread| thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
            .collect()
    })
}

impl Capacity {
    pub fn describe(&self) -> Vec<(&'static str, String)> {
        let (requests, tokens) = (short(self.max_requests_per_second), short(self.max_tokens_per_second));
        let mut lines = vec![
            (
                "Capacity",
                format!("one replica is full at {requests} requests/s of {}, or {tokens} tokens/s", self.shape),
            ),
            ("On target", self.on_target.describe()),
            ("Serve flags", self.advice.describe()),
        ];
        lines.extend(self.fleets.iter().map(|fleet| ("Replicas", fleet.describe())));
        lines
    }
}

impl Fleet {
    fn describe(&self) -> String {
        let cost = match (self.dollars_per_hour, self.dollars_per_month, self.dollars_per_million_output_tokens) {
            (Some(hour), Some(month), Some(tokens)) => {
                format!(": ${hour:.2} an hour, ${month:.0} a month, ${} for a million output tokens", figure(tokens))
            }
            _ => " (--hourly-cost gives the price)".into(),
        };
        format!("{} for {} requests/s{cost}", count_of(self.replicas, "replica"), short(self.requests_per_second))
    }
}
