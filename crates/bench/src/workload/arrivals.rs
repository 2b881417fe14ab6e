//! When conversations start.

use std::collections::VecDeque;
use std::time::Duration;

use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};
use rand_distr::Gamma;

pub enum Arrivals {
    /// A closed loop: each user starts a new conversation when the previous one has ended.
    Closed { users: usize },
    /// Conversations start in groups, each when the whole previous group has ended.
    Groups { size: usize },
    /// An open loop: conversations start at these times, whatever the server does.
    Open(VecDeque<Duration>),
}

/// Random start times whose gaps follow a gamma distribution of shape `burstiness`: 1 is a Poisson process, and less is
/// burstier. The gaps are scaled so that even a short run has exactly the mean `rate`.
pub fn random_starts(count: usize, rate: f64, burstiness: f64, seed: u64) -> VecDeque<Duration> {
    let gamma = Gamma::new(burstiness, 1.0).expect("the flag's range is above 0");
    let mut random = StdRng::seed_from_u64(seed);
    let gaps: Vec<f64> = (1..count).map(|_| random.sample(gamma).max(1e-12)).collect();
    let scale = gaps.len() as f64 / rate / gaps.iter().sum::<f64>();
    let later = gaps.iter().scan(0.0, |at, gap| {
        *at += gap * scale;
        Some(Duration::from_secs_f64(*at))
    });
    std::iter::once(Duration::ZERO).chain(later).collect()
}
