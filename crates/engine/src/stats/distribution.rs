//! Percentiles to within 1%, in memory that does not grow with the number of samples.
//!
//! The history has thousands of these. A sketch library's dense bins would make it tens of megabytes, so only the
//! bins in use are kept.

use paceline_core::{nearest_rank, round_ms};
use serde::Serialize;

/// The ratio of a bin's upper bound to its lower bound.
const BIN_RATIO: f64 = 1.02;

#[derive(Clone, Default)]
pub struct Distribution {
    /// The logarithm of each bin's middle to the base [`BIN_RATIO`], and its count, in rising order.
    bins: Vec<(i16, u32)>,
    count: usize,
    sum: f64,
    /// The least and the greatest sample.
    range: Option<(f64, f64)>,
}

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
        self.add_many(sample, 1);
    }

    pub fn add_many(&mut self, sample: f64, count: usize) {
        let bin = (sample.ln() / BIN_RATIO.ln()).round() as i16;
        match self.bins.binary_search_by_key(&bin, |&(bin, _)| bin) {
            Ok(index) => self.bins[index].1 += count as u32,
            Err(index) => self.bins.insert(index, (bin, count as u32)),
        }
        self.add_totals(count, sample * count as f64, (sample, sample));
    }

    pub fn merge(&mut self, other: &Self) {
        let Some(range) = other.range else { return };
        self.bins.extend(&other.bins);
        // A stable sort merges the two runs in linear time.
        self.bins.sort_by_key(|&(bin, _)| bin);
        self.bins.dedup_by(|later, first| (later.0 == first.0).then(|| first.1 += later.1).is_some());
        self.add_totals(other.count, other.sum, range);
    }

    fn add_totals(&mut self, count: usize, sum: f64, (least, most): (f64, f64)) {
        self.count += count;
        self.sum += sum;
        self.range = Some(self.range.map_or((least, most), |own| (own.0.min(least), own.1.max(most))));
    }

    pub fn count(&self) -> usize {
        self.count
    }

    pub fn mean(&self) -> Option<f64> {
        self.range.map(|_| self.sum / self.count as f64)
    }

    /// The middle of the bin that holds the sample of the nearest rank.
    pub fn percentile(&self, percent: usize) -> Option<f64> {
        let (least, most) = self.range?;
        let rank = nearest_rank(self.count, percent);
        let mut seen = 0;
        let &(bin, _) = self.bins.iter().find(|&&(_, count)| {
            seen += count as usize;
            seen >= rank
        })?;
        Some(if rank == self.count { most } else { BIN_RATIO.powi(bin.into()).max(least).min(most) })
    }

    /// For a distribution of milliseconds, which are rounded as in every report.
    pub fn percentile_ms(&self, percent: usize) -> Option<f64> {
        self.percentile(percent).map(round_ms)
    }

    pub fn percentiles(&self) -> Percentiles {
        self.summarize(Self::percentile)
    }

    pub fn percentiles_ms(&self) -> Percentiles {
        self.summarize(Self::percentile_ms)
    }

    fn summarize(&self, percentile: fn(&Self, usize) -> Option<f64>) -> Percentiles {
        let [p5, p50, p95, p99, max] = [5, 50, 95, 99, 100].map(|percent| percentile(self, percent));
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
                let exact = paceline_core::percentile(&samples, percent).unwrap();
                let error = whole.percentile(percent).unwrap() / exact - 1.0;
                assert!(error.abs() <= 0.010_001, "p{percent} of {count} is off by {error}");
            }
        }
        assert_eq!(Distribution::default().percentile(50), None);
    }

    #[test]
    fn milliseconds_are_rounded_to_the_microsecond() {
        let mut times = Distribution::default();
        [1.0, 10.0, 100.0].into_iter().for_each(|time| times.add(time));
        // The middle of its bin is 1.02^116.
        assert_eq!(times.percentile_ms(50), Some(9.945));
    }
}
