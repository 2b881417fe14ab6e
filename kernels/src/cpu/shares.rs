//! How a job's tasks are divided among threads.
//!
//! Each thread starts on its own run of tasks, which keeps its reads sequential. When that is done, it takes the later
//! half of what another has left, so that both go on reading in sequence.

use std::ops::Range;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

/// A task, with what its thread can prefetch around it.
#[derive(Clone, Copy)]
pub struct Turn {
    pub task: usize,
    /// Whether it starts a run, so that no earlier task has prefetched for it.
    pub is_first: bool,
    /// The task that the thread takes next, unless another thread does so first.
    pub next: Option<usize>,
}

pub struct Shares(Box<[Share]>);

/// The next task in the low half, and the end in the high half.
#[derive(Default)]
#[repr(align(128))]
struct Share(AtomicU64);

fn packed(tasks: Range<usize>) -> u64 {
    (tasks.end as u64) << 32 | tasks.start as u64
}

fn unpacked(share: u64) -> Range<usize> {
    share as u32 as usize..(share >> 32) as usize
}

impl Shares {
    pub fn new(threads: usize) -> Self {
        Self((0..threads).map(|_| Share::default()).collect())
    }

    pub fn threads(&self) -> usize {
        self.0.len()
    }

    pub fn deal(&self, tasks: usize) {
        assert!(tasks < 1 << 31);
        for (thread, Share(share)) in self.0.iter().enumerate() {
            share.store(packed(tasks * thread / self.threads()..tasks * (thread + 1) / self.threads()), Relaxed);
        }
    }

    /// Runs tasks until every one has been taken.
    pub fn drain(&self, thread: usize, run: &dyn Fn(Turn)) {
        let Share(own) = &self.0[thread];
        let mut is_first = true;
        loop {
            let mut left = unpacked(own.fetch_add(1, Relaxed));
            if let Some(task) = left.next() {
                run(Turn { task, is_first, next: left.next() });
                is_first = false;
            } else if let Some(taken) = self.0[thread + 1..].iter().chain(&self.0[..thread]).find_map(Share::halve) {
                own.store(packed(taken), Relaxed);
                is_first = true;
            } else {
                return;
            }
        }
    }
}

impl Share {
    /// Takes the later half, or the only task.
    fn halve(&self) -> Option<Range<usize>> {
        let middle = |left: &Range<usize>| left.start + left.len() / 2;
        let keep = |left: Range<usize>| (!left.is_empty()).then(|| packed(left.start..middle(&left)));
        let left = unpacked(self.0.try_update(Relaxed, Relaxed, |share| keep(unpacked(share))).ok()?);
        Some(middle(&left)..left.end)
    }
}
