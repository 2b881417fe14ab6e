//! The CPU time that the engine takes for each step (schedule, commit, metrics, updates) and for each arrival, with 256
//! or 512 sequences running and 10,000 waiting. An argument picks the cases whose name contains it.
//!
//! Steps take 4 ms or more, in which other programs may empty the CPU's caches. With `--instant` they take no time.

mod device;

use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use cpu_time::ThreadTime;
use paceline_core::{
    Adapter, CacheShape, Delta, DraftKind, EndReason, LayerGroups, LoadedAdapter, Output, Sampling, TokenId, TokenMask,
    percentile,
};
use paceline_engine::{Config, CostModel, Engine, Options, Pace, Request, Speculation, TenantLimits, Work};

use crate::device::{Device, Timed, step_time, token};

/// The same allocator as the server's.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

const BATCHES: [usize; 2] = [256, 512];
const WAITING: usize = 10_000;
/// The first steps fill the batch, and leave no block of the pool unused.
const UNCOUNTED_STEPS: usize = 300;
const STEPS: usize = 700;

#[derive(Clone, Copy, Default)]
struct Case {
    running: usize,
    targets: bool,
    /// Requests take turns among this many tenants, and among as many users.
    tenants: u64,
    /// Each tenant may run only an even share of the batch, and a little more.
    limits: bool,
    speculation: Option<DraftKind>,
    windows: bool,
    recurrent: bool,
    offload: bool,
    penalties: bool,
    adapters: usize,
}

struct NoText;

impl Output for NoText {
    fn push(&mut self, _token: TokenId, _delta: &mut Delta) -> Option<EndReason> {
        None
    }

    fn flush(&mut self, _delta: &mut Delta) {}

    fn mask(&self) -> Option<TokenMask> {
        None
    }
}

impl Case {
    fn options(self) -> Options {
        let pace = Pace { ttft: Some(Duration::from_millis(500)), tokens_per_second: Some(30.0), ..Pace::NONE };
        let scheduler = Config {
            max_running: self.running,
            step_tokens: 8192,
            pace: if self.targets { pace } else { Pace::default() },
            speculation: self.speculation.map(|kind| Speculation { kind, ..Speculation::default() }),
            max_adapters: (self.adapters > 0).then_some(self.adapters),
            ..Config::default()
        };
        let mut costs = CostModel::default();
        [1, 64, 512, 8192].into_iter().for_each(|tokens| costs.learn(Work::new(0, tokens, 1), step_time(tokens)));
        Options {
            scheduler,
            costs,
            hourly_cost: None,
            logs: Default::default(),
            identity: Default::default(),
            serves_adapters: self.adapters > 0,
            vllm_metrics: true,
            gpu_sensors: Vec::new(),
            hung_after: Duration::MAX,
            remedies: Default::default(),
        }
    }

    fn cache(self) -> CacheShape {
        let groups = if self.windows {
            LayerGroups { full: 1, sliding: 5, window: 1024, ..LayerGroups::ONE }
        } else {
            LayerGroups::ONE
        };
        // As for Qwen3.5-9B, whose state takes as much as the keys and values of 1,600 tokens.
        let state_blocks = if self.recurrent { 100 } else { 0 };
        let blocks = self.running * (groups.count() * 2048 / 16 + 3 * state_blocks);
        let host_slots = if self.offload { blocks } else { 0 };
        CacheShape { groups, host_slots, state_blocks, ..CacheShape::new(blocks, 16) }
    }

    /// 1,000 to 1,500 tokens in, and 100 to 500 out.
    fn request(self, number: u64, adapters: &[Adapter]) -> Request {
        let prompt: Vec<TokenId> = (0..1000 + number as usize * 37 % 500).map(|at| token(number, at)).collect();
        let name = |number: u64| format!("{}", number % self.tenants.max(1)).into();
        let repetition_penalty = if self.penalties { 1.05 } else { 1.0 };
        let max_running = self.limits.then(|| self.running / self.tenants as usize + 1);
        Request {
            seeds: vec![number],
            sampling: Sampling { repetition_penalty, ..Sampling::greedy() },
            adapter: adapters.get(number as usize % self.adapters.max(1)).cloned(),
            limits: TenantLimits { max_running, max_waiting: self.limits.then_some(WAITING) },
            tenant: name(number),
            user: name(number / self.tenants.max(1)),
            ..Request::greedy(&prompt, 100 + number as usize * 53 % 400)
        }
    }

    /// The time of each step, and of each arrival that found the queue at its full length. Also the mean
    /// number of drafts in a step.
    fn measure(self, sleeps: bool) -> std::io::Result<([Vec<Duration>; 2], usize)> {
        // The engine waits for this thread, so that it cannot empty the queue.
        let (sender, steps) = mpsc::sync_channel(1);
        let clients = tokio::runtime::Builder::new_multi_thread().worker_threads(1).build()?;
        let device = Box::new(Device::new(self.cache(), sleeps, sender));
        let engine = Engine::start(device, &self.options(), clients.handle())?;
        let adapter = |id| LoadedAdapter { id, name: format!("{id}").into(), weights: Box::new(()) };
        let adapters: Vec<Adapter> = (0..self.adapters as u64).map(|id| Adapter(Arc::new(adapter(id)))).collect();
        let mut numbers = 0..;
        let mut top_up = || {
            let mut times = Vec::new();
            for number in numbers.by_ref().take(WAITING.saturating_sub(engine.load().waiting)) {
                let request = self.request(number, &adapters);
                let start = ThreadTime::now();
                let mut updates =
                    engine.submit(&request, Instant::now(), |_| Box::new(NoText)).expect("room in the queue");
                times.push(start.elapsed());
                clients.spawn(async move { while updates.next().await.is_some() {} });
            }
            times
        };
        top_up();
        let mut all_drafts = 0;
        let mut step_times = Vec::new();
        let mut arrival_times = Vec::new();
        for (index, Timed { rows, drafts, time }) in steps.into_iter().take(UNCOUNTED_STEPS + STEPS).enumerate() {
            let arrivals = top_up();
            if index >= UNCOUNTED_STEPS {
                assert!(rows > self.running * 9 / 10, "a step had only {rows} rows");
                step_times.push(time);
                all_drafts += drafts;
                arrival_times.extend(arrivals);
            }
        }
        Ok(([step_times, arrival_times], all_drafts / STEPS))
    }
}

fn main() -> std::io::Result<()> {
    let (instant, names): (Vec<_>, Vec<_>) = std::env::args().skip(1).partition(|argument| argument == "--instant");
    let only = names.concat();
    let sleeps = instant.is_empty();
    println!("{:32} {:>24}   {:>24}   drafts", "µs of CPU time", "step: mean, p50, p99", "arrival: mean, p50, p99");
    for (name, case) in BATCHES.into_iter().flat_map(cases).filter(|(name, _)| name.contains(&only)) {
        let (times, drafts) = case.measure(sleeps)?;
        let [steps, arrivals] = times.map(|mut times| {
            times.sort_unstable();
            let mean = times.iter().sum::<Duration>() / times.len() as u32;
            let [p50, p99] = [50, 99].map(|percent| percentile(&times, percent).unwrap_or_default());
            [mean, p50, p99].map(|time| format!("{:8}", time.as_micros())).concat()
        });
        println!("{name:32} {steps}   {arrivals} {drafts:8}");
    }
    Ok(())
}

fn cases(running: usize) -> impl Iterator<Item = (String, Case)> {
    let plain = Case { running, ..Case::default() };
    let lookup = Some(DraftKind::Ngram);
    let cases = [
        ("plain", plain),
        ("targets", Case { targets: true, ..plain }),
        ("100 tenants of 100 users", Case { tenants: 100, ..plain }),
        ("10,000 tenants", Case { tenants: 10_000, ..plain }),
        ("100 tenants with limits", Case { tenants: 100, limits: true, ..plain }),
        ("speculation", Case { speculation: lookup, ..plain }),
        ("all three", Case { targets: true, tenants: 100, speculation: lookup, ..plain }),
        ("draft model", Case { speculation: Some(DraftKind::Model { state_slots: None }), ..plain }),
        ("draft head", Case { speculation: Some(DraftKind::Head), ..plain }),
        ("offload", Case { offload: true, ..plain }),
        ("penalties", Case { penalties: true, ..plain }),
        ("16 adapters", Case { adapters: 16, ..plain }),
        ("windows in 5 of 6 groups", Case { windows: true, ..plain }),
        ("recurrent layers", Case { recurrent: true, ..plain }),
    ];
    cases.into_iter().map(move |(name, case)| (format!("{running}, {name}"), case))
}
