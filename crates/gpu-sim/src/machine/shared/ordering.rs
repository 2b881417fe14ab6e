//! Which accesses a warp is sure to come after, where not every barrier is for the whole block. These are vector
//! clocks, with an entry for each warp and for the copies of each mbarrier.

use super::{Stamp, TICK};

pub const MAX_WARPS: usize = 32;

#[derive(Clone, Copy, Default)]
pub struct Author {
    /// A warp, or from `MAX_WARPS` on an mbarrier.
    pub agent: u16,
    /// Whether it writes through the async proxy, as TMA does.
    pub is_async: bool,
}

/// For each agent, the time before which its accesses are over, and the time before which a proxy fence covers them.
#[derive(Clone, Default)]
pub struct Knowledge {
    seen: Vec<Stamp>,
    fenced: Vec<Stamp>,
}

fn raise(times: &mut Vec<Stamp>, to: &[Stamp]) {
    times.resize(times.len().max(to.len()), 0);
    times.iter_mut().zip(to).for_each(|(time, &other)| *time = other.max(*time));
}

impl Knowledge {
    pub fn join(&mut self, other: &Self) {
        raise(&mut self.seen, &other.seen);
        raise(&mut self.fenced, &other.fenced);
    }

    pub fn see(&mut self, agent: usize, until: Stamp) {
        self.seen.resize(self.seen.len().max(agent + 1), 0);
        self.seen[agent] = until;
    }

    pub fn fence(&mut self) {
        raise(&mut self.fenced, &self.seen);
    }
}

pub struct Ordering {
    pub warps: Vec<Knowledge>,
    /// The warp that runs.
    pub warp: usize,
    block_start: Stamp,
    /// The author of each tick since then, up to the latest change.
    earlier: Vec<Author>,
    latest: Author,
}

impl Ordering {
    pub fn new(warps: usize, block_start: Stamp) -> Self {
        let warps = vec![Knowledge::default(); warps];
        Self { warps, warp: 0, block_start, earlier: Vec::new(), latest: Author::default() }
    }

    pub fn hand_over(&mut self, to: Author, from: Stamp) {
        self.earlier.resize(((from - self.block_start) / TICK) as usize, self.latest);
        self.latest = to;
    }

    fn author(&self, stamp: Stamp) -> Author {
        *self.earlier.get(((stamp - self.block_start) / TICK) as usize).unwrap_or(&self.latest)
    }

    pub fn follows_agent(&self, agent: usize, stamp: Stamp) -> bool {
        agent == self.warp || self.warps[self.warp].seen.get(agent).is_some_and(|&until| stamp < until)
    }

    #[inline(never)]
    pub fn follows(&self, stamp: Stamp) -> bool {
        self.follows_agent(self.author(stamp).agent.into(), stamp)
    }

    /// Whether the async proxy sees the write with this stamp.
    pub fn is_fenced(&self, stamp: Stamp) -> bool {
        let Author { agent, is_async } = self.author(stamp);
        is_async || self.warps[self.warp].fenced.get(usize::from(agent)).is_some_and(|&until| stamp < until)
    }
}
