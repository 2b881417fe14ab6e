//! The dashboard's histogram of inter-token gaps, and which of them count as stalls.

use serde::Serialize;

/// Where each bin begins. The last has no end.
const EDGES_MS: [f64; 28] = [
    0.0, 1.0, 1.5, 2.0, 3.0, 5.0, 7.0, 10.0, 15.0, 20.0, 30.0, 50.0, 70.0, 100.0, 150.0, 200.0, 300.0, 500.0, 700.0,
    1e3, 1.5e3, 2e3, 3e3, 5e3, 7e3, 1e4, 1.5e4, 2e4,
];
/// A stall is at least this many usual gaps, and long enough for a reader to notice.
const STALL_GAPS: f64 = 3.0;
pub const SHORTEST_STALL_MS: f64 = 50.0;
/// Empty bins that are shown below the shortest gap and above the start of stalls.
const MARGIN_BINS: usize = 2;

#[derive(Clone, Default)]
pub struct GapCounts([usize; EDGES_MS.len()]);

#[derive(Debug, Serialize)]
pub struct Gaps {
    stall_ms: f64,
    stalls: usize,
    bins: Vec<Bin>,
}

#[derive(Debug, Serialize)]
struct Bin {
    from_ms: f64,
    to_ms: Option<f64>,
    count: usize,
}

/// The shortest gap that is a stall. It is the edge of a bin, so that the count of stalls is exact.
pub fn stall_threshold_ms(usual_gap_ms: f64) -> f64 {
    EDGES_MS[first_stall_bin(usual_gap_ms)]
}

fn first_stall_bin(usual_gap_ms: f64) -> usize {
    let least_stall = (STALL_GAPS * usual_gap_ms).max(SHORTEST_STALL_MS);
    EDGES_MS.partition_point(|&edge| edge < least_stall).min(EDGES_MS.len() - 1)
}

impl GapCounts {
    pub fn add(&mut self, gap_ms: f64, count: usize) {
        self.0[EDGES_MS[1..].partition_point(|&edge| edge <= gap_ms)] += count;
    }

    pub fn merge(&mut self, other: &Self) {
        self.0.iter_mut().zip(other.0).for_each(|(count, more)| *count += more);
    }

    pub fn report(&self, usual_gap_ms: f64) -> Gaps {
        let counts = &self.0;
        let last_bin = EDGES_MS.len() - 1;
        let first_stall = first_stall_bin(usual_gap_ms);
        let first = counts[..first_stall].iter().position(|&count| count > 0).unwrap_or(first_stall);
        let last = counts.iter().rposition(|&count| count > 0).unwrap_or(0).max(first_stall + MARGIN_BINS);
        let bin = |at: usize| Bin { from_ms: EDGES_MS[at], to_ms: EDGES_MS.get(at + 1).copied(), count: counts[at] };
        Gaps {
            stall_ms: EDGES_MS[first_stall],
            stalls: counts[first_stall..].iter().sum(),
            bins: (first.saturating_sub(MARGIN_BINS)..=last.min(last_bin)).map(bin).collect(),
        }
    }
}
