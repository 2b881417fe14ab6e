//! The definition of a percentile that `timings`, `/stats` and `bench` share.
//!
//! It is the nearest-rank method: the p-th percentile is the smallest sample that at least p% of the samples do not
//! exceed. Nothing is interpolated, so a reported latency is one that really occurred.

/// The position of a percentile among `count` sorted samples, counting from 1.
pub fn nearest_rank(count: usize, percent: usize) -> usize {
    (count * percent).div_ceil(100).max(1)
}

/// A percentile of samples that are sorted in ascending order, or `None` if there are none.
pub fn percentile<T: Copy>(sorted: &[T], percent: usize) -> Option<T> {
    sorted.get(nearest_rank(sorted.len(), percent) - 1).copied()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_percentile_is_the_smallest_sample_that_covers_its_share() {
        for count in 1..=210 {
            let samples: Vec<usize> = (1..=count).collect();
            for percent in 0..=100 {
                let expected = samples.iter().copied().find(|covered| 100 * covered >= percent * count);
                assert_eq!(percentile(&samples, percent), expected, "p{percent} of {count}");
            }
        }
        assert_eq!(percentile::<f64>(&[], 50), None);
    }
}
