//! Times work on a GPU, in about as long for a slow candidate as for a quick one.

use std::time::{Duration, Instant};

use candle_core::Result;

use crate::{Batch, Kernels};

/// Long enough that the wait at its end hardly counts.
const SAMPLE: Duration = Duration::from_millis(2);
const SAMPLES: usize = 5;
/// No sample is begun after this.
const BUDGET: Duration = Duration::from_millis(20);

#[derive(Clone, Copy)]
pub struct Stopwatch<'a> {
    pub kernels: &'a dyn Kernels,
    /// The simulator's times mean nothing, so one run will do.
    pub simulated: bool,
}

impl Stopwatch<'_> {
    /// Of one of `count` calls, which a graph replays as it does in a decode step.
    pub fn in_graph(self, batch: &Batch, count: usize, call: &dyn Fn(usize) -> Result<()>) -> Result<Duration> {
        let pass = || (0..count).try_for_each(call);
        self.kernels.record(batch, &pass)?;
        Ok(self.least(&|| self.kernels.run(batch, &pass))? / count as u32)
    }

    /// The least of a few samples, since other work on the machine can only add to a time.
    pub fn least(self, work: &dyn Fn() -> Result<()>) -> Result<Duration> {
        self.kernels.finish()?;
        // This one may still load code.
        let first = self.sample(1, work)?;
        if self.simulated {
            return Ok(first);
        }
        let start = Instant::now();
        let mut least = first;
        for _ in 0..SAMPLES {
            let repeats = SAMPLE.div_duration_f64(least).clamp(1.0, 100.0) as u32;
            least = least.min(self.sample(repeats, work)?);
            if start.elapsed() > BUDGET {
                break;
            }
        }
        Ok(least)
    }

    fn sample(self, repeats: u32, work: &dyn Fn() -> Result<()>) -> Result<Duration> {
        let start = Instant::now();
        (0..repeats).try_for_each(|_| work())?;
        self.kernels.finish()?;
        Ok(start.elapsed() / repeats)
    }
}
