//! The highest rate of arrivals that meets the targets.

use serde::{Deserialize, Serialize};

use crate::experiment::{Experiment, Load};
use crate::goal::{Goal, Targets};
use crate::summary::Run;
use crate::text::short;
use crate::warnings::falls_behind;
use crate::workload::Mix;

const REQUESTS_ALONE: usize = 4;
const MOST_DOUBLINGS: usize = 10;
const MOST_HALVINGS: usize = 3;
/// The search ends when a rate that misses is within this factor of one that meets.
const PRECISION: f64 = 1.1;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Search {
    pub shape: String,
    pub targets: Targets,
    pub attainment: f64,
    /// The highest rate that met the targets, in requests per second.
    pub rate: Option<f64>,
    /// The lowest that did not.
    pub missed_rate: Option<f64>,
}

impl Search {
    pub fn new(mix: &Mix, goal: &Goal) -> Self {
        Self { shape: mix.name().into(), targets: goal.targets, attainment: goal.attainment(), ..Self::default() }
    }

    /// Takes in an open loop's run, and says whether it met the targets.
    pub fn learn(&mut self, run: &Run) -> bool {
        let met = run.goodput.ratio >= self.attainment && !falls_behind(run);
        if met {
            self.rate = self.rate.into_iter().chain(run.rate).reduce(f64::max);
        } else {
            self.missed_rate = self.missed_rate.into_iter().chain(run.rate).reduce(f64::min);
        }
        met
    }

    pub fn describe(&self) -> String {
        let goal = format!("{}% of requests get {}", short(100.0 * self.attainment), self.targets.describe());
        match (self.rate.map(short), self.missed_rate.map(short)) {
            (Some(met), Some(missed)) => format!("{goal} up to {met} requests/s, and not at {missed}"),
            (Some(met), None) => format!("{goal} at {met} requests/s, the highest rate tried"),
            (None, Some(missed)) => {
                format!("no rate was found at which {goal}; the lowest tried was {missed} requests/s")
            }
            (None, None) => format!("no rate was found at which {goal}, not even for one request at a time"),
        }
    }
}

impl Experiment<'_> {
    /// Starts at the rate of one user, doubles or halves it until the verdict changes, then bisects.
    pub fn search(&mut self, mix: &Mix) {
        let mut search = Search::new(mix, &self.goal);
        let alone = self.run_limited(mix, Load::Users(1), Some(REQUESTS_ALONE), None);
        if let Some(total_ms) = alone.filter(|run| run.goodput.ratio > 0.0).and_then(|run| run.total_ms.mean) {
            let first = 1000.0 / total_ms.max(1.0);
            let range = first / f64::from(1 << MOST_HALVINGS)..=first * f64::from(1 << MOST_DOUBLINGS);
            let mut rate = first;
            while range.contains(&rate) && self.try_rate(mix, rate, &mut search).is_some() {
                rate = match (search.rate, search.missed_rate) {
                    (Some(met), Some(missed)) if missed <= PRECISION * met => break,
                    (Some(met), Some(missed)) => (met * missed).sqrt(),
                    (Some(_), None) => 2.0 * rate,
                    (None, _) => rate / 2.0,
                };
            }
        }
        self.searches.push(search);
    }

    pub fn best_of(&mut self, mix: &Mix, rates: &[f64]) {
        let mut search = Search::new(mix, &self.goal);
        rates.iter().for_each(|&rate| _ = self.try_rate(mix, rate, &mut search));
        self.searches.push(search);
    }

    /// `None` if the run was cut short.
    fn try_rate(&mut self, mix: &Mix, rate: f64, search: &mut Search) -> Option<bool> {
        self.run(mix, Load::Rate(rate)).filter(|run| run.interrupted == 0).map(|run| search.learn(run))
    }
}
