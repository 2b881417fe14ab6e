//! Runs open loops at different rates to find the highest that meets the targets.

use super::{Experiment, Load};
use crate::dataset::Dataset;
use crate::search::Search;

const REQUESTS_ALONE: usize = 4;
const MAX_DOUBLINGS: usize = 10;
const MAX_HALVINGS: usize = 3;
/// The search ends when the lowest failing rate is within this factor of the highest passing one.
const PRECISION: f64 = 1.1;

impl Experiment<'_> {
    /// Starts at the rate that one user achieves, doubles or halves it until the verdict changes, and then bisects.
    pub fn search(&mut self, dataset: &Dataset) {
        let mut search = Search::new(dataset, &self.goal);
        let alone = self.run_limited(dataset, Load::Users(1), Some(REQUESTS_ALONE), None);
        if let Some(total_ms) = alone.filter(|run| run.goodput.ratio > 0.0).and_then(|run| run.total_ms.mean) {
            let first = 1000.0 / total_ms.max(1.0);
            let range = first / f64::from(1 << MAX_HALVINGS)..=first * f64::from(1 << MAX_DOUBLINGS);
            let mut rate = first;
            while range.contains(&rate) && self.try_rate(dataset, rate, &mut search).is_some() {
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

    pub fn best_of(&mut self, dataset: &Dataset, rates: &[f64]) {
        let mut search = Search::new(dataset, &self.goal);
        rates.iter().for_each(|&rate| _ = self.try_rate(dataset, rate, &mut search));
        self.searches.push(search);
    }

    /// Whether this rate meets the targets, or `None` if the run was cut short.
    fn try_rate(&mut self, dataset: &Dataset, rate: f64, search: &mut Search) -> Option<bool> {
        self.run(dataset, Load::Rate(rate)).filter(|run| run.interrupted == 0).map(|run| search.learn(run))
    }
}
