//! The time between two steps, in which the host commits one and hands its tokens to their clients.

use std::time::Duration;

use serde::{Deserialize, Serialize};

/// A mean covers about this many of its latest steps.
const MEMORY: u32 = 64;

/// The mean pause for each doubling of the batch.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(super) struct HostTime(Vec<Mean>);

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
struct Mean {
    sequences: f64,
    seconds: f64,
    steps: u32,
}

impl HostTime {
    pub fn learn(&mut self, sequences: usize, pause: Duration) {
        let index = sequences.ilog2() as usize;
        self.0.resize(self.0.len().max(index + 1), Mean::default());
        let mean = &mut self.0[index];
        mean.steps = MEMORY.min(mean.steps.saturating_add(1));
        mean.sequences += (sequences as f64 - mean.sequences) / f64::from(mean.steps);
        mean.seconds += (pause.as_secs_f64() - mean.seconds) / f64::from(mean.steps);
    }

    /// Interpolates between the nearest batch sizes that have run, and scales in proportion beyond the largest.
    pub fn after(&self, sequences: usize) -> Duration {
        let sequences = sequences as f64;
        let seen = self.0.iter().filter(|mean| mean.steps > 0);
        let below = seen.clone().rfind(|mean| mean.sequences <= sequences);
        let seconds = match (below, seen.clone().find(|mean| mean.sequences > sequences)) {
            (Some(low), Some(high)) => {
                let along = (sequences - low.sequences) / (high.sequences - low.sequences);
                low.seconds + along * (high.seconds - low.seconds)
            }
            (Some(low), None) => low.seconds * sequences / low.sequences,
            (None, high) => high.map_or(0.0, |high| high.seconds),
        };
        Duration::try_from_secs_f64(seconds).unwrap_or_default()
    }
}
