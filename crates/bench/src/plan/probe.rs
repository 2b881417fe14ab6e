//! Shows a server steps like those to be predicted, since it knows only the kinds that it has run.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use paceline_scheduler::Work;

use super::source::simulation_of;
use crate::experiment::Driver;
use crate::http::{Clock, HttpDriver, Target};
use crate::report::Warmup;
use crate::simulation::Simulation;
use crate::workload::{Arrivals, Ask, Mix, Workload, key_of};

const USUAL_USERS: [usize; 3] = [1, 4, 16];
const MOST_BATCHES: usize = 4;
/// The steps that a probe decodes at its full batch: more than the server remembers of one kind.
const DECODE_STEPS: usize = 32;
/// A probe's prompts are shortened so that reading them takes about this long.
const PROMPT_TIME: Duration = Duration::from_millis(2500);
const SHORTEST_PROMPT: usize = 16;
/// The server remembers only a moment of each kind, so probes are repeated while there is time.
const MOST_ROUNDS: usize = 5;
const TIME_FOR_ROUNDS: Duration = Duration::from_secs(9);
/// Prompts that take longer to read are sent unchanged in later rounds, and so come from the cache.
const CHEAP_PROMPTS: Duration = Duration::from_millis(600);

/// Replies at about the mean depth of a mix's, and long enough to be all under way at once.
struct Probe {
    users: usize,
    input: usize,
    output: usize,
    /// Of a step in the middle of its decoding.
    work: Work,
    is_cheap: bool,
    /// What such a step took in each round.
    times: Vec<Duration>,
}

pub fn probe(
    clock: &Clock,
    mut target: Target,
    simulation: &mut Simulation,
    mix: &Mix,
    users: &[usize],
) -> Result<Warmup> {
    let started = Instant::now();
    clock.wait(target.prepare(0)).context("interrupted")??;
    let target = Arc::new(target);
    let mut driver = HttpDriver { clock, target: Arc::clone(&target) };
    let mut measure = |probe: &mut Probe, simulation: &mut Simulation| {
        driver.run(probe.workload(), "probing");
        let stats =
            clock.wait(target.client.json(target.client.address.root("/stats"), None)).context("interrupted")?;
        *simulation = simulation_of(&stats?["scheduler"], &target.subject)?;
        probe.times.push(simulation.step_time(probe.work));
        anyhow::Ok(())
    };
    let mut probes = Vec::new();
    for users in batches(users, simulation.snapshot.config.max_running) {
        let mut probe = Probe::new(users, mix, simulation);
        measure(&mut probe, simulation)?;
        probes.push(probe);
    }
    let count = probes.len();
    for turn in (count..MOST_ROUNDS * count).take_while(|_| started.elapsed() < TIME_FOR_ROUNDS) {
        measure(&mut probes[turn % count], simulation)?;
    }
    // The median round replaces the last.
    for probe in probes.iter_mut().filter(|probe| probe.times.len() > 1) {
        probe.times.sort_unstable();
        let median = (probe.times[probe.times.len() / 2] + probe.times[(probe.times.len() - 1) / 2]) / 2;
        (0..3 * DECODE_STEPS).for_each(|_| simulation.snapshot.costs.learn(probe.work, median));
    }
    Ok(Warmup { requests: target.sent.load(Ordering::Relaxed), seconds: started.elapsed().as_secs_f64() })
}

/// A few of the batch sizes that matter, from the smallest to the largest.
fn batches(users: &[usize], slots: usize) -> Vec<usize> {
    let mut all = if users.is_empty() { [&USUAL_USERS[..], &[slots]].concat() } else { users.into() };
    all.iter_mut().for_each(|users| *users = slots.min(*users));
    all.sort_unstable();
    all.dedup();
    let count = all.len().min(MOST_BATCHES);
    (0..count).map(|batch| all[batch * (all.len() - 1) / (count - 1).max(1)]).collect()
}

impl Probe {
    fn new(users: usize, mix: &Mix, simulation: &Simulation) -> Self {
        let (input, output) = mix.mean_lengths();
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
        let asks = (0..).map(move |number| [Ask::made_up(number, input, output)].into());
        let key = key_of((users, self.is_cheap.then_some(self.times.len())));
        Workload::new(Box::new(asks), Arrivals::Closed { users }, users, None, key)
    }
}
