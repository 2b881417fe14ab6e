//! A persistent thread pool for jobs of a few microseconds and up.
//!
//! A decode step runs some 200 jobs, so waking threads through the kernel for each would cost more
//! than many of them take. Workers spin for a moment after a job, and then sleep.
//!
//! A job never waits for a worker that has not joined it, so one that the operating system has paused costs only its
//! own time.

use std::any::Any;
use std::cell::UnsafeCell;
use std::marker::PhantomData;
use std::ops::Range;
use std::panic::{self, AssertUnwindSafe};
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Arc, Mutex, PoisonError};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use super::prefetch::Prefetch;
use super::shares::{Shares, Turn};

/// Longer than the pause between two steps, so that a busy server's workers stay awake.
const SPIN_BEFORE_SLEEP: Duration = Duration::from_micros(500);
/// Fewer values than this are not worth a task of their own.
const VALUES_PER_TASK: usize = 8192;

type Task<'a> = dyn Fn(Turn) + Sync + 'a;

pub struct Pool {
    shared: Arc<Shared>,
    workers: Vec<JoinHandle<()>>,
    /// One thread leads, one job at a time.
    leading: Mutex<()>,
}

struct Shared {
    /// Odd while a job is open. It only grows, so it also names the job.
    epoch: Padded<AtomicUsize>,
    /// Workers that may be reading `task`.
    joined: Padded<AtomicUsize>,
    sleeping: AtomicUsize,
    stopping: AtomicBool,
    task: UnsafeCell<Option<&'static Task<'static>>>,
    shares: Shares,
    panic: Mutex<Option<Box<dyn Any + Send>>>,
}

// SAFETY: the leader writes `task` only while no job is open and no worker has joined one, and
// workers read it only after joining an open job.
unsafe impl Sync for Shared {}

#[derive(Default)]
#[repr(align(128))]
struct Padded<T>(T);

impl Pool {
    pub fn new(threads: usize) -> std::io::Result<Self> {
        let shared = Arc::new(Shared {
            epoch: Padded::default(),
            joined: Padded::default(),
            sleeping: AtomicUsize::new(0),
            stopping: AtomicBool::new(false),
            task: UnsafeCell::new(None),
            shares: Shares::new(threads.max(1)),
            panic: Mutex::new(None),
        });
        let mut pool = Self { shared, workers: Vec::new(), leading: Mutex::new(()) };
        for index in 1..threads {
            let shared = Arc::clone(&pool.shared);
            pool.workers
                .push(thread::Builder::new().name(format!("kernels-{index}")).spawn(move || shared.serve(index))?);
        }
        Ok(pool)
    }

    pub fn threads(&self) -> usize {
        self.shared.shares.threads()
    }

    /// Calls `task` once for each of `0..count`, and returns when all calls have.
    pub fn run(&self, count: usize, task: impl Fn(usize) + Sync) {
        self.run_turns(count, |turn| task(turn.task));
    }

    /// As [`Pool::run`], for tasks that prefetch.
    pub fn run_turns(&self, count: usize, task: impl Fn(Turn) + Sync) {
        if count <= 1 || self.workers.is_empty() {
            let next = |index: usize| (index + 1 < count).then_some(index + 1);
            (0..count).for_each(|index| task(Turn { task: index, is_first: index == 0, next: next(index) }));
        } else {
            self.lead(count, &task);
        }
    }

    /// Calls `task` with the index and contents of each `width` values of `data`.
    pub fn for_rows<T: Send>(&self, data: &mut [T], width: usize, task: impl Fn(usize, &mut [T]) + Sync) {
        let rows = data.len() / width;
        let rows_per_task = VALUES_PER_TASK.div_ceil(width);
        let data = Disjoint::new(data);
        self.run(rows.div_ceil(rows_per_task), |index| {
            for row in index * rows_per_task..rows.min((index + 1) * rows_per_task) {
                // SAFETY: each row belongs to one task.
                task(row, unsafe { data.slice(row * width..(row + 1) * width) });
            }
        });
    }

    fn lead(&self, count: usize, task: &Task) {
        let _leading = self.leading.lock().unwrap_or_else(PoisonError::into_inner);
        let shared = &*self.shared;
        shared.shares.deal(count);
        // SAFETY: no job is open, so no worker reads `task`. The borrow lasts long enough, since this
        // function returns only after closing the job and seeing every worker leave it.
        unsafe { *shared.task.get() = Some(std::mem::transmute::<&Task, &'static Task<'static>>(task)) };
        shared.epoch.0.fetch_add(1, SeqCst);
        if shared.sleeping.load(SeqCst) > 0 {
            self.wake_workers();
        }
        shared.work(0, task);
        shared.epoch.0.fetch_add(1, SeqCst);
        while !spin_until(|| shared.joined.0.load(SeqCst) == 0) {
            thread::yield_now();
        }
        let panicked = shared.panic.lock().unwrap_or_else(PoisonError::into_inner).take();
        if let Some(payload) = panicked {
            panic::resume_unwind(payload);
        }
    }

    fn wake_workers(&self) {
        self.workers.iter().for_each(|worker| worker.thread().unpark());
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        self.shared.stopping.store(true, SeqCst);
        self.wake_workers();
        for worker in self.workers.drain(..) {
            // Workers catch their tasks' panics, so there is no error to report.
            let _ = worker.join();
        }
    }
}

impl Shared {
    fn serve(&self, index: usize) {
        let mut done = 0;
        while let Some(epoch) = self.next_job(done) {
            self.joined.0.fetch_add(1, SeqCst);
            if self.epoch.0.load(SeqCst) == epoch {
                // SAFETY: the job was still open after this worker joined, so the leader waits for it.
                if let Some(task) = unsafe { *self.task.get() } {
                    self.work(index, task);
                }
            }
            self.joined.0.fetch_sub(1, SeqCst);
            done = epoch;
        }
    }

    /// Waits for an open job other than `done`; `None` when the pool stops.
    fn next_job(&self, done: usize) -> Option<usize> {
        let open_job = || Some(self.epoch.0.load(SeqCst)).filter(|&epoch| epoch % 2 == 1 && epoch != done);
        let mut idle_since = Instant::now();
        while !self.stopping.load(SeqCst) {
            if spin_until(|| open_job().is_some()) {
                if let Some(epoch) = open_job() {
                    return Some(epoch);
                }
            } else if idle_since.elapsed() < SPIN_BEFORE_SLEEP {
                thread::yield_now();
            } else {
                self.sleeping.fetch_add(1, SeqCst);
                if open_job().is_none() {
                    thread::park();
                }
                self.sleeping.fetch_sub(1, SeqCst);
                idle_since = Instant::now();
            }
        }
        None
    }

    fn work(&self, thread: usize, task: &Task) {
        if let Err(payload) = panic::catch_unwind(AssertUnwindSafe(|| self.shares.drain(thread, task))) {
            *self.panic.lock().unwrap_or_else(PoisonError::into_inner) = Some(payload);
        }
    }
}

/// Spins for a few microseconds; whether `ready` came true.
fn spin_until(ready: impl Fn() -> bool) -> bool {
    (0..256).any(|_| {
        ready() || {
            std::hint::spin_loop();
            false
        }
    })
}

/// A slice that a job's tasks write different parts of.
#[derive(Clone, Copy)]
pub struct Disjoint<'a, T> {
    start: *mut T,
    len: usize,
    _borrow: PhantomData<&'a mut [T]>,
}

// SAFETY: it only hands out `&mut` parts, which `slice`'s callers keep apart.
unsafe impl<T: Send> Sync for Disjoint<'_, T> {}

impl<'a, T> Disjoint<'a, T> {
    pub fn new(data: &'a mut [T]) -> Self {
        Self { start: data.as_mut_ptr(), len: data.len(), _borrow: PhantomData }
    }

    #[inline(always)]
    pub fn prefetch(&self, range: Range<usize>) -> Prefetch {
        Prefetch::of(std::ptr::slice_from_raw_parts(self.start, self.len), range)
    }

    /// # Safety
    /// No two slices that are in use at the same time may overlap.
    #[allow(clippy::mut_from_ref)]
    #[inline(always)]
    pub unsafe fn slice(&self, range: Range<usize>) -> &mut [T] {
        assert!(range.start <= range.end && range.end <= self.len);
        // SAFETY: the range is in bounds, and the caller rules out aliasing.
        unsafe { std::slice::from_raw_parts_mut(self.start.add(range.start), range.len()) }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::Ordering::Relaxed;

    use super::*;

    #[test]
    fn every_task_runs_once_also_after_the_workers_have_slept() {
        let pool = Pool::new(4).unwrap();
        for count in 0..3000 {
            if count % 500 == 0 {
                thread::sleep(SPIN_BEFORE_SLEEP * 4);
            }
            let calls: Vec<AtomicUsize> = (0..count % 37).map(|_| AtomicUsize::new(0)).collect();
            pool.run(calls.len(), |index| _ = calls[index].fetch_add(1, Relaxed));
            assert!(calls.iter().all(|calls| calls.load(Relaxed) == 1));
        }
    }

    #[test]
    fn a_panic_reaches_the_caller_and_the_pool_lives_on() {
        let pool = Pool::new(2).unwrap();
        assert!(panic::catch_unwind(AssertUnwindSafe(|| pool.run(64, |index| assert_ne!(index, 63)))).is_err());
        let calls = AtomicUsize::new(0);
        pool.run(64, |_| _ = calls.fetch_add(1, Relaxed));
        assert_eq!(calls.into_inner(), 64);
    }
}
