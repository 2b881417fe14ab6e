//! Where a plan's step costs come from: a running server, or a file.

use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use paceline_scheduler::{Snapshot, Work};
use serde::Deserialize;
use serde_json::Value;

use crate::experiment::Driver;
use crate::http::{Client, Clock, HttpDriver, Options, Target};
use crate::report::{Report, Subject, Warmup, read_json};
use crate::simulation::Simulation;
use crate::workload::{Arrivals, Ask, Mix, Workload};

const USUAL_USERS: [usize; 3] = [1, 4, 16];
/// The steps that a probe decodes at its full batch: as many as the server remembers of one kind.
const DECODE_STEPS: usize = 32;
/// A probe's prompts are shortened so that reading them takes about this long.
const PROMPT_TIME: Duration = Duration::from_millis(2500);
const SHORTEST_PROMPT: usize = 16;
const MOST_PROBES: usize = 4;

pub struct Source {
    pub simulation: Simulation,
    subject: Subject,
    server: Option<(Clock, Target)>,
}

impl Source {
    pub fn read(path: &Path) -> Result<Self> {
        let read = |json: Value| {
            let snapshot = if json.get("costs").is_some() { json.clone() } else { json["scheduler"].clone() };
            let subject =
                if json.get("runs").is_some() { Report::from_json(json)?.subject } else { Subject::of_stats(&json) };
            anyhow::Ok(Self { simulation: simulation(&snapshot, &subject)?, subject, server: None })
        };
        read(read_json(path)?).with_context(|| format!("cannot plan from {}", path.display()))
    }

    pub fn fetch(client: Client, options: Options) -> Result<Self> {
        let (clock, address) = (Clock::start()?, client.address.to_string());
        let target = clock.wait(Target::find(client, options)).context("interrupted")??;
        let simulation = simulation(&target.stats["scheduler"], &target.subject);
        let simulation = simulation.with_context(|| format!("cannot plan from the /stats of {address}"))?;
        Ok(Self { simulation, subject: target.subject.clone(), server: Some((clock, target)) })
    }

    /// Shows a server steps like those to be predicted, since it knows only the kinds that it has run.
    pub fn probe(&mut self, mix: &Mix, concurrency: &[usize]) -> Result<Warmup> {
        let Some((clock, mut target)) = self.server.take() else { return Ok(Warmup::default()) };
        let started = Instant::now();
        clock.wait(target.prepare(0)).context("interrupted")??;
        let target = Arc::new(target);
        let mut driver = HttpDriver { clock: &clock, target: Arc::clone(&target) };
        for users in self.batches(concurrency) {
            driver.run(self.workload(mix, users), "probing");
            let stats = clock.wait(target.client.json(target.client.address.root("/stats"), None));
            self.simulation = simulation(&stats.context("interrupted")??["scheduler"], &self.subject)?;
        }
        Ok(Warmup { requests: target.sent.load(Ordering::Relaxed), seconds: started.elapsed().as_secs_f64() })
    }

    pub fn close(self) -> (Simulation, Subject) {
        (self.simulation, self.subject)
    }

    /// A few of the batch sizes that matter, from the smallest to the largest.
    fn batches(&self, concurrency: &[usize]) -> Vec<usize> {
        let slots = self.simulation.snapshot.config.max_running;
        let mut all = if concurrency.is_empty() { [&USUAL_USERS[..], &[slots]].concat() } else { concurrency.into() };
        all.iter_mut().for_each(|users| *users = slots.min(*users));
        all.sort_unstable();
        all.dedup();
        let count = all.len().min(MOST_PROBES);
        (0..count).map(|probe| all[probe * (all.len() - 1) / (count - 1).max(1)]).collect()
    }

    /// Its replies are at about the mean depth of the mix's, and long enough to be all under way at once.
    fn workload(&self, mix: &Mix, users: usize) -> Workload {
        let ((input, output), step_tokens) = (mix.mean_lengths(), self.simulation.snapshot.config.step_tokens);
        let depth = input + output.saturating_sub(DECODE_STEPS) / 2;
        let chunk = self.simulation.step_time(Work::new(depth / 4, step_tokens, 1));
        let affordable = (PROMPT_TIME.div_duration_f64(chunk) * step_tokens as f64) as usize / users;
        let longest = self.simulation.longest_request();
        let input = depth.min(affordable.max(SHORTEST_PROMPT)).min(longest / 2).max(1);
        let output = (DECODE_STEPS + users * input / step_tokens).min(longest - input).max(1);
        let asks = (0..).map(move |number| [Ask::made_up(number, input, output)].into());
        Workload::new(Box::new(asks), Arrivals::Closed { users }, users, None, rand::random())
    }
}

fn simulation(snapshot: &Value, subject: &Subject) -> Result<Simulation> {
    anyhow::ensure!(!snapshot.is_null(), "it has no `scheduler` with step costs; only a Paceline server has those");
    Simulation::new(Snapshot::deserialize(snapshot).context("its `scheduler` cannot be read")?, subject.context_len)
}
