//! When requests will get their first token: the scheduler's rules, played forward on counts alone.

use std::collections::BTreeMap;
use std::time::Duration;

use paceline_core::{RequestId, SequenceId};

use crate::budget::{Standing, share_out};
use crate::pace::{Leeway, Pacer, Reading};
use crate::{Scheduler, Work};

/// Bounds the time that an arrival holds the scheduler. Like steps are taken several at a time.
const MAX_STRIDES: usize = 256;
const MAX_STRIDE_STEPS: usize = 16;

pub(crate) struct Forecast {
    first_tokens: BTreeMap<RequestId, Duration>,
    /// Any other request gets its first token after this.
    reached: Duration,
    /// The requests that the very next step has room for.
    pub start_at_once: Vec<RequestId>,
}

impl Forecast {
    pub fn first_token(&self, request: RequestId) -> Option<Duration> {
        self.first_tokens.get(&request).copied()
    }

    pub fn misses(&self, request: RequestId, deadline: Duration) -> bool {
        self.first_token(request).unwrap_or(self.reached) > deadline
    }
}

#[derive(Clone, Copy)]
struct Flow {
    standing: Standing,
    /// Nothing remains of it once the sequence decodes.
    prompt: Reading,
    /// The tokens that it will still generate.
    outputs: usize,
    streams: bool,
    blocks: usize,
}

impl Flow {
    fn decode_work(&self, pacer: &Pacer) -> Work {
        pacer.decoding(self.prompt.position + self.prompt.remaining)
    }
}

struct Future<'a> {
    pacer: Pacer<'a>,
    slots: usize,
    free_blocks: usize,
    /// For each sequence that runs.
    spare_blocks: usize,
    running: Vec<Flow>,
    forecast: Forecast,
}

impl Scheduler {
    /// Looks ahead until `horizon`, or until all that are promised a first token have it. Every step takes
    /// `slowdown` times its predicted time.
    pub(crate) fn forecast(&self, now: Duration, horizon: Duration, slowdown: f64) -> Forecast {
        let mut future = self.future(self.busy_until().max(now), self.pool.available());
        future.pacer.slowdown = slowdown;
        for rank in &self.running {
            let mut flow = self.flow(rank.id);
            if flow.prompt.remaining == 0 {
                future.forecast.first_tokens.insert(rank.id.request, future.forecast.reached);
            }
            flow.blocks = self.sequences[&rank.id].tables.held();
            future.running.push(flow);
        }
        let waiting = self.queue.in_order(Some(now)).map(|(id, _)| self.flow(id));
        future.play(waiting, horizon, |forecast| self.promised.iter().all(|id| forecast.first_tokens.contains_key(id)))
    }

    /// The same for a new request on a server that has nothing else to do.
    pub(crate) fn forecast_alone(&self, request: RequestId, now: Duration, horizon: Duration) -> Forecast {
        let own = self.sequences_of(request).map(|id| self.flow(id));
        self.future(now, self.pool.available() + self.pool.held())
            .play(own, horizon, |forecast| !forecast.first_tokens.is_empty())
    }

    fn future(&self, start: Duration, free_blocks: usize) -> Future<'_> {
        let forecast = Forecast { first_tokens: BTreeMap::new(), reached: start, start_at_once: Vec::new() };
        let (slots, spare_blocks) = (self.config.max_running, self.spare_blocks(1));
        Future { pacer: self.pacer(), slots, free_blocks, spare_blocks, running: Vec::new(), forecast }
    }

    fn flow(&self, id: SequenceId) -> Flow {
        let sequence = &self.sequences[&id];
        Flow {
            standing: self.standing(id),
            prompt: sequence.reading(),
            outputs: self.lengths.remaining(sequence).saturating_sub(sequence.draws_in_flight),
            streams: sequence.streams(),
            blocks: self.pool.shape.blocks_for(sequence.len()).saturating_sub(sequence.prefix.held_hits),
        }
    }
}

impl Future<'_> {
    fn play(
        mut self,
        waiting: impl Iterator<Item = Flow>,
        horizon: Duration,
        done: impl Fn(&Forecast) -> bool,
    ) -> Forecast {
        let mut waiting = waiting.peekable();
        for stride in 0..MAX_STRIDES {
            let ended = self.running.extract_if(.., |flow| flow.outputs == 0 && flow.prompt.remaining == 0);
            self.free_blocks += ended.map(|flow| flow.blocks).sum::<usize>();
            while let Some(flow) = waiting.next_if(|flow| self.make_room(flow)) {
                self.forecast.start_at_once.extend((stride == 0).then_some(flow.standing.id.request));
                self.free_blocks = self.free_blocks.saturating_sub(flow.blocks);
                self.running.push(flow);
            }
            if self.running.is_empty() || self.forecast.reached > horizon || done(&self.forecast) {
                break;
            }
            self.stride();
        }
        self.forecast
    }

    fn make_room(&mut self, newcomer: &Flow) -> bool {
        loop {
            let streams = self.running.iter().filter(|flow| flow.streams).map(|flow| flow.decode_work(&self.pacer));
            let fits = self.running.len() < self.slots
                && newcomer.blocks + self.spare_blocks * self.running.len() <= self.free_blocks
                && (!newcomer.streams || self.pacer.has_room(streams.sum(), newcomer.prompt));
            let least = (0..self.running.len())
                .max_by_key(|&index| (self.running[index].standing.class, self.running[index].standing.id));
            match least {
                Some(least) if !fits && self.running[least].standing.class > newcomer.standing.class => {
                    self.free_blocks += self.running.swap_remove(least).blocks;
                }
                _ => return fits || self.running.is_empty(),
            }
        }
    }

    /// Repeats the next step until a prompt is read or a reply ends.
    fn stride(&mut self) {
        let now = self.forecast.reached;
        self.running
            .sort_unstable_by_key(|flow| (flow.prompt.remaining == 0, flow.standing.turn(flow.prompt.remaining, now)));
        let readers = self.running.partition_point(|flow| flow.prompt.remaining > 0);
        let (readers, decoders) = self.running.split_at_mut(readers);
        let mut work: Work = decoders.iter().map(|flow| flow.decode_work(&self.pacer)).sum();
        let mut steps = decoders.iter().map(|flow| flow.outputs).min().unwrap_or(usize::MAX);

        let mut chunks = vec![0; readers.len()];
        if let Some(oldest) = (0..readers.len()).min_by_key(|&index| readers[index].standing.id) {
            let prompts: Vec<Reading> = readers.iter().map(|flow| flow.prompt).collect();
            share_out(
                self.pacer.prompt_budget(work, Leeway::AMPLE, &prompts, oldest),
                prompts.len(),
                oldest,
                |index, allowed| {
                    chunks[index] = allowed.min(prompts[index].remaining);
                    work = work + self.pacer.reading(prompts[index], chunks[index]);
                    steps = steps.min(prompts[index].remaining / chunks[index]).min(MAX_STRIDE_STEPS);
                    chunks[index]
                },
            );
        }
        let time = Duration::try_from_secs_f64(self.pacer.seconds(work) * steps as f64);
        self.forecast.reached = self.forecast.reached.saturating_add(time.unwrap_or(Duration::MAX));
        for flow in decoders {
            (flow.prompt.position, flow.outputs) = (flow.prompt.position + steps, flow.outputs - steps);
        }
        for (flow, chunk) in readers.iter_mut().zip(chunks) {
            flow.prompt = Reading {
                position: flow.prompt.position + chunk * steps,
                remaining: flow.prompt.remaining - chunk * steps,
            };
            if flow.prompt.remaining == 0 {
                flow.outputs = flow.outputs.saturating_sub(1);
                self.forecast.first_tokens.entry(flow.standing.id.request).or_insert(self.forecast.reached);
            }
        }
    }
}
