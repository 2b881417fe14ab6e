//! Percentiles to within 1%, in memory that does not grow with the number of samples.

use serde::Serialize;
use sketches_ddsketch::DDSketch;

#[derive(Clone, Default)]
pub struct Distribution(DDSketch);

#[derive(Debug, Serialize)]
pub struct Percentiles {
    count: usize,
    p5: Option<f64>,
    p50: Option<f64>,
    p95: Option<f64>,
    p99: Option<f64>,
    max: Option<f64>,
}

impl Distribution {
    pub fn add(&mut self, sample: f64) {
        self.0.add(sample);
    }

    pub fn merge(&mut self, other: &Self) {
        self.0.merge(&other.0).expect("sketches that all have the default settings");
    }

    pub fn count(&self) -> usize {
        self.0.count()
    }

    pub fn mean(&self) -> Option<f64> {
        Some(self.0.sum()? / self.count() as f64)
    }

    /// By nearest rank, as in a reply's `timings`.
    pub fn percentile(&self, percent: usize) -> Option<f64> {
        let (min, max) = (self.0.min()?, self.0.max()?);
        let below = (self.count() * percent).div_ceil(100).saturating_sub(1);
        // The sketch rounds ranks down, which would hide the slowest of a few samples even from p99.
        let quantile = ((below as f64 + 0.5) / (self.count() - 1) as f64).min(1.0);
        Some(self.0.quantile(quantile).ok()??.clamp(min, max))
    }

    pub fn percentiles(&self) -> Percentiles {
        let [p5, p50, p95, p99, max] = [5, 50, 95, 99, 100].map(|percent| self.percentile(percent));
        Percentiles { count: self.count(), p5, p50, p95, p99, max }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn percentiles_of_merged_parts_are_within_one_percent_of_the_nearest_rank() {
        for count in [1, 2, 3, 10, 101, 5000] {
            let samples: Vec<f64> = (0..count).map(|index| 0.02 * 1e7_f64.powf(index as f64 / count as f64)).collect();
            let mut whole = Distribution::default();
            for chunk in samples.rchunks(7) {
                let mut part = Distribution::default();
                chunk.iter().for_each(|&sample| part.add(sample));
                whole.merge(&part);
                whole.merge(&Distribution::default());
            }
            for percent in [5, 50, 95, 99, 100] {
                let exact = samples[usize::div_ceil(count * percent, 100) - 1];
                let error = whole.percentile(percent).unwrap() / exact - 1.0;
                assert!(error.abs() <= 0.010_001, "p{percent} of {count} is off by {error}");
            }
        }
        assert_eq!(Distribution::default().percentile(50), None);
    }
}
