//! When requests will get their first token: the scheduler's rules, played forward on counts alone.

use std::time::Duration;

use ahash::HashMap;
use paceline_core::{RequestId, SequenceId};

use crate::budget::{Standing, share_out};
use crate::pace::{Leeway, Pacer, Reading};
use crate::queue::Class;
use crate::{Scheduler, Work};

/// Like steps are taken several at a time, as one stride.
const MAX_STRIDES: usize = 256;
const MAX_STRIDE_STEPS: usize = 16;
/// Bounds the time that an arrival holds the scheduler, however many slots there are. A stride takes one unit for each
/// sequence that decodes, and more for the others.
const MAX_EFFORT: usize = 1 << 16;
const EFFORT_OF_READING: usize = 8;
const EFFORT_OF_ADMISSION: usize = 16;

pub(crate) struct Forecast {
    first_tokens: HashMap<RequestId, Duration>,
    /// Any other request gets its first token after this.
    reached: Duration,
    /// The requests that the very next step has room for.
    pub start_at_once: Vec<RequestId>,
}

impl Forecast {
    pub fn first_token(&self, request: RequestId) -> Option<Duration> {
        self.first_tokens.get(&request).copied()
    }

    /// No request that is due later can be seen to miss.
    pub fn reached(&self) -> Duration {
        self.reached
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
    readers: Vec<Flow>,
    decoders: Vec<Flow>,
    /// The work of a step once all that run decode.
    streams: Work,
    effort: usize,
    /// None that runs is of a worse class.
    worst_class: Option<Class>,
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
            future.add(flow);
        }
        let waiting = self.queue.in_order(Some(now)).map(|(id, _)| self.flow(id));
        future.play(waiting, horizon, |forecast| {
            self.promised.iter().rev().all(|id| forecast.first_tokens.contains_key(id))
        })
    }

    /// The same for a new request on a server that has nothing else to do.
    pub(crate) fn forecast_alone(&self, request: RequestId, now: Duration, horizon: Duration) -> Forecast {
        let own = self.sequences_of(request).map(|id| self.flow(id));
        self.future(now, self.pool.available() + self.pool.held())
            .play(own, horizon, |forecast| !forecast.first_tokens.is_empty())
    }

    fn future(&self, start: Duration, free_blocks: usize) -> Future<'_> {
        let forecast = Forecast { first_tokens: HashMap::default(), reached: start, start_at_once: Vec::new() };
        let (readers, decoders, streams, effort, worst_class) = Default::default();
        let (slots, spare_blocks) = (self.config.max_running, self.spare_blocks(1));
        Future {
            pacer: self.pacer(),
            slots,
            free_blocks,
            spare_blocks,
            readers,
            decoders,
            streams,
            effort,
            worst_class,
            forecast,
        }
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
            while let Some(flow) = waiting.next_if(|flow| self.make_room(flow)) {
                self.forecast.start_at_once.extend((stride == 0).then_some(flow.standing.id.request));
                self.free_blocks = self.free_blocks.saturating_sub(flow.blocks);
                self.effort += EFFORT_OF_ADMISSION;
                self.add(flow);
            }
            self.effort += self.decoders.len() + EFFORT_OF_READING * self.readers.len();
            let is_out_of_sight = self.forecast.reached > horizon || self.effort > MAX_EFFORT;
            if self.running() == 0 || is_out_of_sight || done(&self.forecast) {
                break;
            }
            self.stride();
        }
        self.forecast
    }

    fn running(&self) -> usize {
        self.readers.len() + self.decoders.len()
    }

    fn flows(&self) -> impl Iterator<Item = &Flow> {
        self.readers.iter().chain(&self.decoders)
    }

    fn add(&mut self, flow: Flow) {
        self.worst_class = self.worst_class.max(Some(flow.standing.class));
        match (flow.prompt.remaining, flow.outputs) {
            (0, 0) => {
                self.free_blocks += flow.blocks;
                return;
            }
            (0, _) => self.decoders.push(flow),
            _ => self.readers.push(flow),
        }
        if flow.streams {
            self.streams = self.streams + flow.decode_work(&self.pacer);
        }
    }

    fn count_streams(&mut self) {
        self.streams = self.flows().filter(|flow| flow.streams).map(|flow| flow.decode_work(&self.pacer)).sum();
    }

    fn make_room(&mut self, newcomer: &Flow) -> bool {
        while !self.fits(newcomer) {
            let may_outrank = self.worst_class > Some(newcomer.standing.class) && self.effort <= MAX_EFFORT;
            let ranks = self.flows().map(|flow| (flow.standing.class, flow.standing.id));
            let outranked =
                may_outrank.then(|| ranks.max()).flatten().filter(|&(class, _)| class > newcomer.standing.class);
            let Some((_, id)) = outranked else { return self.running() == 0 };
            for flows in [&mut self.readers, &mut self.decoders] {
                let preempted = flows.extract_if(.., |flow| flow.standing.id == id);
                self.free_blocks += preempted.map(|flow| flow.blocks).sum::<usize>();
            }
            self.count_streams();
            self.effort += self.running();
        }
        true
    }

    fn fits(&self, newcomer: &Flow) -> bool {
        self.running() < self.slots
            && newcomer.blocks + self.spare_blocks * self.running() <= self.free_blocks
            && (!newcomer.streams || self.pacer.gap.is_none() || self.pacer.has_room(self.streams, newcomer.prompt))
    }

    /// Repeats the next step until a prompt is read or a reply ends.
    fn stride(&mut self) {
        let (now, mut readers) = (self.forecast.reached, std::mem::take(&mut self.readers));
        readers.sort_by_key(|flow| flow.standing.turn(flow.prompt.remaining, now));
        let mut work: Work = self.decoders.iter().map(|flow| flow.decode_work(&self.pacer)).sum();
        let mut steps = self.decoders.iter().map(|flow| flow.outputs).min().unwrap_or(usize::MAX);

        let mut chunks = vec![0; readers.len()];
        if let Some(oldest) = (0..readers.len()).min_by_key(|&index| readers[index].standing.id) {
            let prompts: Vec<Reading> = readers.iter().map(|flow| flow.prompt).collect();
            let budget = self.pacer.prompt_budget(work, Leeway::AMPLE, &prompts, oldest);
            share_out(budget, prompts.len(), oldest, |index, allowed| {
                chunks[index] = allowed.min(prompts[index].remaining);
                work = work + self.pacer.reading(prompts[index], chunks[index]);
                steps = steps.min(prompts[index].remaining / chunks[index]).min(MAX_STRIDE_STEPS);
                chunks[index]
            });
        }
        let time = Duration::try_from_secs_f64(self.pacer.seconds(work) * steps as f64);
        self.forecast.reached = self.forecast.reached.saturating_add(time.unwrap_or(Duration::MAX));
        for index in (0..self.decoders.len()).rev() {
            let flow = &mut self.decoders[index];
            (flow.prompt.position, flow.outputs) = (flow.prompt.position + steps, flow.outputs - steps);
            if flow.outputs == 0 {
                self.free_blocks += self.decoders.swap_remove(index).blocks;
            }
        }
        self.count_streams();
        for (mut flow, chunk) in readers.into_iter().zip(chunks) {
            flow.prompt.position += chunk * steps;
            flow.prompt.remaining -= chunk * steps;
            if flow.prompt.remaining == 0 {
                flow.outputs = flow.outputs.saturating_sub(1);
                self.forecast.first_tokens.entry(flow.standing.id.request).or_insert(self.forecast.reached);
            }
            self.add(flow);
        }
    }
}
