//! Where a plan's step costs come from: a running server, or a file.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use paceline_scheduler::Snapshot;
use serde::Deserialize;
use serde_json::Value;

use super::probe::probe;
use crate::http::{Client, Clock, Options, Target};
use crate::report::{Report, Subject, Warmup, read_json};
use crate::simulation::Simulation;
use crate::workload::Mix;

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
            anyhow::Ok(Self { simulation: simulation_of(&snapshot, &subject)?, subject, server: None })
        };
        read(read_json(path)?).with_context(|| format!("cannot plan from {}", path.display()))
    }

    pub fn fetch(client: Client, options: Options) -> Result<Self> {
        let (clock, address) = (Clock::start()?, client.address.to_string());
        let target = clock.wait(Target::find(client, options)).context("interrupted")??;
        let simulation = simulation_of(&target.stats["scheduler"], &target.subject);
        let simulation = simulation.with_context(|| format!("cannot plan from the /stats of {address}"))?;
        Ok(Self { simulation, subject: target.subject.clone(), server: Some((clock, target)) })
    }

    /// `None` for a file.
    pub fn probe(&mut self, mix: &Mix, users: &[usize]) -> Result<Option<Warmup>> {
        self.server.take().map(|(clock, target)| probe(&clock, target, &mut self.simulation, mix, users)).transpose()
    }

    pub fn close(self) -> (Simulation, Subject) {
        (self.simulation, self.subject)
    }
}

pub fn simulation_of(snapshot: &Value, subject: &Subject) -> Result<Simulation> {
    ensure!(!snapshot.is_null(), "it has no `scheduler` with step costs; only a Paceline server has those");
    Simulation::new(Snapshot::deserialize(snapshot).context("its `scheduler` cannot be read")?, subject.context_len)
}
