//! Makes a server run steps like those to be predicted, since its cost model knows only the steps that it has run.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use paceline_scheduler::Work;

use super::snapshot::simulation_of;
use crate::dataset::Dataset;
use crate::experiment::Driver;
use crate::http::{HttpDriver, InterruptibleRuntime, Target};
use crate::report::Warmup;
use crate::simulation::Simulation;
use crate::workload::{Arrivals, SampleRequest, Workload, key_of};

const DEFAULT_USERS: [usize; 3] = [1, 4, 16];
const MAX_BATCHES: usize = 4;
/// A probe decodes this many steps at its full batch size, which is enough to replace the cost model's running mean.
const DECODE_STEPS: usize = 32;
/// A probe's prompts are shortened so that their prefill takes about this long.
const PROMPT_TIME: Duration = Duration::from_millis(2500);
const SHORTEST_PROMPT: usize = 16;
/// One round samples only a moment of a noisy machine, so probes are repeated while there is time.
const MAX_ROUNDS: usize = 5;
const TIME_FOR_ROUNDS: Duration = Duration::from_secs(9);
/// Prompts whose prefill takes longer than this are repeated in later rounds, so that they hit the prefix cache.
const CHEAP_PROMPTS: Duration = Duration::from_millis(600);

/// A batch of requests at about the dataset's mean context length, with replies long enough to overlap.
struct Probe {
    users: usize,
    input: usize,
    output: usize,
    /// The work of a step in the middle of its decoding.
    work: Work,
    is_cheap: bool,
    /// What such a step took in each round.
    times: Vec<Duration>,
}

pub fn probe(
    runtime: &InterruptibleRuntime,
    mut target: Target,
    simulation: &mut Simulation,
    dataset: &Dataset,
    users: &[usize],
) -> Result<Warmup> {
    let started = Instant::now();
    runtime.wait(target.prepare(0)).context("interrupted")??;
    let target = Arc::new(target);
    let mut driver = HttpDriver { runtime, target: Arc::clone(&target) };
    let mut measure = |probe: &mut Probe, simulation: &mut Simulation| {
        driver.run(probe.workload(), "probing");
        let stats =
            runtime.wait(target.client.json(target.client.address.root("/stats"), None)).context("interrupted")?;
        *simulation = simulation_of(&stats?["scheduler"], &target.subject)?;
        probe.times.push(simulation.step_time(probe.work));
        anyhow::Ok(())
    };
    let mut probes = Vec::new();
    for users in batches(users, simulation.snapshot.config.max_running) {
        let mut probe = Probe::new(users, dataset, simulation);
        measure(&mut probe, simulation)?;
        probes.push(probe);
    }
    let count = probes.len();
    for turn in (count..MAX_ROUNDS * count).take_while(|_| started.elapsed() < TIME_FOR_ROUNDS) {
        measure(&mut probes[turn % count], simulation)?;
    }
    // The server's cost model reflects only the last round, so teach the simulation the median of all rounds.
    for probe in probes.iter_mut().filter(|probe| probe.times.len() > 1) {
        probe.times.sort_unstable();
        let median = (probe.times[probe.times.len() / 2] + probe.times[(probe.times.len() - 1) / 2]) / 2;
        (0..3 * DECODE_STEPS).for_each(|_| simulation.snapshot.costs.learn(probe.work, median));
    }
    Ok(Warmup { requests: target.sent.load(Ordering::Relaxed), seconds: started.elapsed().as_secs_f64() })
}

/// A few of the batch sizes that matter, from the smallest to the largest.
fn batches(users: &[usize], slots: usize) -> Vec<usize> {
    let mut all = if users.is_empty() { [&DEFAULT_USERS[..], &[slots]].concat() } else { users.into() };
    all.iter_mut().for_each(|users| *users = slots.min(*users));
    all.sort_unstable();
    all.dedup();
    let count = all.len().min(MAX_BATCHES);
    (0..count).map(|batch| all[batch * (all.len() - 1) / (count - 1).max(1)]).collect()
}

impl Probe {
    fn new(users: usize, dataset: &Dataset, simulation: &Simulation) -> Self {
        let (input, output) = dataset.mean_lengths();
        let step_tokens = simulation.snapshot.config.step_tokens;
        let depth = input + output.saturating_sub(DECODE_STEPS) / 2;
        let longest = simulation.longest_request();
        let chunk = simulation.step_time(simulation.work(depth / 4, step_tokens));
        let affordable = |time: Duration| (time.div_duration_f64(chunk) * step_tokens as f64) as usize / users;
        let input = depth.min(affordable(PROMPT_TIME).max(SHORTEST_PROMPT)).min(longest / 2).max(1);
        let output = (DECODE_STEPS + users * input / step_tokens).min(longest.saturating_sub(input)).max(1);
        let work = std::iter::repeat_n(simulation.work(input + output / 2, 1), users).sum();
        Self { users, input, output, work, is_cheap: input <= affordable(CHEAP_PROMPTS), times: Vec::new() }
    }

    fn workload(&self) -> Workload {
        let Self { users, input, output, .. } = *self;
        let requests = (0..).map(move |number| [SampleRequest::synthetic(number, input, output)].into());
        let key = key_of((users, self.is_cheap.then_some(self.times.len())));
        Workload::new(Box::new(requests), Arrivals::Closed { users }, users, None, key)
    }
}
