//! The threads that compute masks. Slow grammars have threads of their own, and clients take turns on both kinds.

use std::collections::VecDeque;
use std::panic::{self, AssertUnwindSafe};
use std::sync::{Arc, mpsc};
use std::{io, thread};

use parking_lot::Mutex;

const MIN_THREADS: usize = 2;
const MAX_THREADS: usize = 8;
const STACK_BYTES: usize = 64 << 20;

pub struct Job {
    pub client: Arc<str>,
    /// Asked when its turn has come, since the job before it may only just have shown that.
    pub is_slow: Box<dyn Fn() -> bool + Send>,
    pub work: Box<dyn FnOnce() + Send>,
}

/// The threads end when the last clone is dropped.
#[derive(Clone)]
pub struct Workers {
    jobs: Arc<Mutex<Turns>>,
    /// One message for each job.
    wake: mpsc::Sender<()>,
}

impl Workers {
    pub fn start() -> io::Result<Self> {
        let threads = thread::available_parallelism().map_or(1, usize::from).clamp(MIN_THREADS, MAX_THREADS);
        let slow = Self::pool("slow-masks", threads / 2, |job| (job.work)())?;
        Self::pool("masks", threads, move |job| if (job.is_slow)() { slow.run(job) } else { (job.work)() })
    }

    pub fn run(&self, job: Job) {
        self.jobs.lock().push(job);
        // The threads live as long as this sender does.
        let _ = self.wake.send(());
    }

    fn pool(name: &str, threads: usize, handle: impl Fn(Job) + Clone + Send + 'static) -> io::Result<Self> {
        let jobs = Arc::<Mutex<Turns>>::default();
        let (wake, woken) = mpsc::channel();
        let woken = Arc::new(Mutex::new(woken));
        for _ in 0..threads {
            let jobs = Arc::clone(&jobs);
            let woken = Arc::clone(&woken);
            let handle = handle.clone();
            let own = std::iter::from_fn(move || {
                woken.lock().recv().ok()?;
                jobs.lock().pop()
            });
            // A job that panics leaves a mask that allows no token, which fails its request.
            let run = move |job| _ = panic::catch_unwind(AssertUnwindSafe(|| handle(job)));
            thread::Builder::new().name(name.into()).stack_size(STACK_BYTES).spawn(move || own.for_each(run))?;
        }
        Ok(Self { jobs, wake })
    }
}

/// The jobs of each client that has any, in the order of their turns.
#[derive(Default)]
struct Turns(VecDeque<VecDeque<Job>>);

impl Turns {
    fn push(&mut self, job: Job) {
        match self.0.iter_mut().find(|jobs| jobs[0].client == job.client) {
            Some(jobs) => jobs.push_back(job),
            None => self.0.push_back([job].into()),
        }
    }

    fn pop(&mut self) -> Option<Job> {
        let mut jobs = self.0.pop_front()?;
        let job = jobs.pop_front();
        self.0.extend((!jobs.is_empty()).then_some(jobs));
        job
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    fn job(client: &str, is_slow: bool, work: impl FnOnce() + Send + 'static) -> Job {
        Job { client: client.into(), is_slow: Box::new(move || is_slow), work: Box::new(work) }
    }

    #[test]
    fn neither_slow_jobs_nor_panics_take_the_threads_of_quick_ones() {
        let workers = Workers::start().unwrap();
        let gate = Arc::new(Mutex::new(()));
        let _closed = gate.lock();
        for _ in 0..2 * MAX_THREADS {
            let gate = Arc::clone(&gate);
            workers.run(job("a", true, move || drop(gate.lock())));
            workers.run(job("a", false, || panic!("a broken grammar")));
        }
        let (done, is_done) = mpsc::channel();
        workers.run(job("a", false, move || done.send(()).unwrap()));
        is_done.recv_timeout(Duration::from_secs(30)).unwrap();
    }

    #[test]
    fn clients_take_turns() {
        let mut turns = Turns::default();
        ["a", "a", "a", "b", "c", "b"].into_iter().for_each(|client| turns.push(job(client, false, || {})));
        assert_eq!(std::iter::from_fn(|| turns.pop()).map(|job| job.client.to_string()).collect::<String>(), "abcaba");
    }
}
