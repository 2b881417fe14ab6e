//! The one record of what happened to each request. Every entry in a timeline is also an event, so that `timings`,
//! which read the timelines, and the metrics, which read the events, cannot disagree.

mod event;
mod timeline;
mod waits;

use std::time::Duration;

use paceline_core::{EndReason, RequestId, SequenceId};
use smallvec::smallvec;

pub use self::event::{Event, Spent};
pub use self::timeline::{Timeline, TokenTime};
pub(crate) use self::waits::Stage;
use self::waits::WaitClocks;
pub use self::waits::Waits;
use crate::admission::HeldBack;
use crate::config::Pace;
use crate::hot_map::HotMap;
use crate::prefetch::prefetch_end;
use crate::request::Request;

#[derive(Default)]
pub(crate) struct Recorder {
    /// Of the requests that have not ended.
    timelines: HotMap<RequestId, Timeline>,
    events: Vec<Event>,
    /// A step's rows have few different gaps and outcomes of drafts, so they share an event for each.
    gaps: Vec<(Duration, usize)>,
    drafts: Vec<((usize, usize), usize)>,
    wait_clocks: WaitClocks,
    next_request: u64,
}

/// What became of one prompt.
pub(crate) struct PromptTokens {
    /// Those that reached the KV cache.
    pub read: usize,
    /// Those of them that came from the prefix cache.
    pub cached: usize,
    pub unread: usize,
}

impl Recorder {
    pub fn timelines(&self) -> &HotMap<RequestId, Timeline> {
        &self.timelines
    }

    pub fn take_events(&mut self) -> Vec<Event> {
        std::mem::take(&mut self.events)
    }

    /// For what happens to a step rather than to a request.
    pub fn emit(&mut self, event: Event) {
        self.events.push(event);
    }

    /// Numbers a request and begins its timeline.
    pub fn open(&mut self, request: &Request, arrived: Duration, queue_ahead: usize) -> RequestId {
        let id = RequestId(self.next_request);
        self.next_request += 1;
        let timeline = Timeline {
            reply_id: request.reply_id.clone(),
            trace_id: request.trace_id.clone(),
            tier: request.tier,
            tenant: request.tenant.clone(),
            adapter: request.adapter.as_ref().map(|adapter| adapter.0.name.clone()),
            arrived,
            queue_ahead,
            prompt_tokens: request.prompts.iter().map(|prompt| prompt.tokens.len()).sum(),
            image_tokens: (request.prompts.iter().filter_map(|prompt| prompt.images.as_ref()))
                .flat_map(|images| images.within(0..usize::MAX))
                .map(|placed| placed.image.tokens())
                .sum(),
            max_tokens: request.prompts.iter().map(|prompt| prompt.max_tokens).max().unwrap_or(0),
            choices: smallvec![Vec::new(); request.choices()],
            ..Timeline::default()
        };
        self.timelines.insert(id, timeline);
        id
    }

    /// For a request that was not accepted after all.
    pub fn discard(&mut self, request: RequestId) {
        self.timelines.remove(&request);
    }

    pub fn predicted(&mut self, request: RequestId, first_token: Option<Duration>) {
        let timeline = self.live(request);
        timeline.predicted_ttft = first_token.map(|at| at.saturating_sub(timeline.arrived));
    }

    pub fn prepared(&mut self, request: RequestId, time: Duration) {
        if let Some(timeline) = self.timelines.get_mut(&request) {
            timeline.preparing = time;
        }
    }

    pub fn admitted(&mut self, request: RequestId) {
        self.timelines.warm(request);
    }

    pub fn moved(&mut self, request: RequestId, stage: Stage, now: Duration) {
        if let Some(timeline) = self.timelines.get_mut(&request).filter(|timeline| timeline.started.is_none()) {
            self.wait_clocks.leave(request, &mut timeline.waits, now);
            self.wait_clocks.enter(request, stage, now);
        }
    }

    /// What holds back the queue from `now` on, and the prompts that have a slot.
    pub fn held_back(&mut self, queued: Option<HeldBack>, admitted: Option<HeldBack>, now: Duration) {
        self.wait_clocks.set_causes(queued, admitted, now);
    }

    /// A step that begins `now` has a row for the request.
    pub fn scheduled(&mut self, request: RequestId, now: Duration) {
        let timeline = self.timelines.get_mut(&request).expect("a live request");
        if timeline.started.is_none() {
            self.wait_clocks.leave(request, &mut timeline.waits, now);
            timeline.complete_waits(now);
            timeline.started = Some(now);
            let event = timeline.queue_time().map(|queue| Event::Started { queue });
            self.events.extend(event);
        }
    }

    pub fn preempted(&mut self, request: RequestId) {
        self.live(request).preemptions += 1;
        self.events.push(Event::Preempted);
    }

    /// Books a share of a step's time to a request, unless that has ended.
    pub fn worked(&mut self, request: RequestId, time: Duration) {
        self.timelines.look_ahead(Timeline::HOT_BYTES);
        if let Some(timeline) = self.timelines.get_mut(&request) {
            timeline.step_time += time;
        }
    }

    /// The same for work on its images.
    pub fn encoded(&mut self, request: RequestId, time: Duration) {
        if let Some(timeline) = self.timelines.get_mut(&request) {
            timeline.step_time += time;
            timeline.image_time += time;
        }
    }

    /// A request for vectors or scores has its first token when it has them all.
    pub fn answered(&mut self, request: RequestId, now: Duration) {
        let timeline = self.live(request);
        if timeline.is_complete() {
            timeline.first_token = Some(now);
            let times = timeline.time_to_first_token().zip(timeline.prefill_time());
            self.events.extend(times.map(|(ttft, prefill)| Event::FirstToken { ttft, prefill }));
        }
    }

    pub fn prompt_ended(&mut self, request: RequestId, PromptTokens { read, cached, unread }: PromptTokens) {
        let timeline = self.live(request);
        timeline.prompt_tokens -= unread;
        timeline.read_tokens += read;
        timeline.unread_tokens += unread;
        timeline.cached_tokens += cached;
        self.events.extend((read > 0).then_some(Event::PromptRead { tokens: read, cached }));
    }

    /// A step has given a sequence `tokens`, of which the first `reasoning` are thinking.
    pub fn generated(&mut self, id: SequenceId, tokens: usize, reasoning: usize, time: TokenTime) {
        let timeline = self.timelines.get_mut(&id.request).expect("a live request");
        for _ in 0..tokens {
            let times = &mut timeline.choices[id.choice];
            let previous = times.last().map(|token| token.at);
            times.push(time);
            if let Some(previous) = previous {
                count(&mut self.gaps, time.at.saturating_sub(previous));
            } else if timeline.first_token.is_none() {
                timeline.first_token = Some(time.at);
                let times = timeline.time_to_first_token().zip(timeline.prefill_time());
                self.events.extend(times.map(|(ttft, prefill)| Event::FirstToken { ttft, prefill }));
            }
        }
        timeline.reasoning_tokens += reasoning;
        self.events.extend((reasoning > 0).then_some(Event::Reasoned(reasoning)));
        if reasoning < tokens && timeline.first_visible_token.is_none() {
            timeline.first_visible_token = Some(time.at);
            self.events.extend(timeline.time_to_first_visible_token().map(Event::FirstVisibleToken));
        }
    }

    /// A row has checked this many draft tokens.
    pub fn drafted(&mut self, tokens: usize, accepted: usize) {
        count(&mut self.drafts, (tokens, accepted));
    }

    /// Comes after the last row of a step.
    pub fn end_step(&mut self) {
        self.events.extend(self.gaps.drain(..).map(|(gap, count)| Event::Gaps { gap, count }));
        let drafted = |((tokens, accepted), count)| Event::Drafted { tokens, accepted, count };
        self.events.extend(self.drafts.drain(..).map(drafted));
    }

    pub fn choice_ended(&mut self, request: RequestId, reason: EndReason, now: Duration) {
        let timeline = self.live(request);
        let greatest = timeline.ended.map_or(reason, |(_, earlier)| earlier.max(reason));
        timeline.ended = Some((now, greatest));
    }

    /// For a request whose last choice has ended.
    pub fn close(&mut self, request: RequestId, pace: Pace, now: Duration) {
        let mut timeline = Box::new(self.timelines.remove(&request).expect("a live request"));
        if timeline.started.is_none() {
            self.wait_clocks.leave(request, &mut timeline.waits, now);
            timeline.complete_waits(now);
        }
        timeline.on_target = pace.is_set().then(|| timeline.meets(pace));
        self.events.push(Event::Ended { request, timeline });
    }

    /// Makes `request` count as an error, even if it has been closed since the events were last taken.
    pub fn mark_failed(&mut self, request: RequestId, now: Duration) {
        let closed = self.events.iter_mut().find_map(|event| match event {
            Event::Ended { request: ended, timeline } if *ended == request => Some(&mut **timeline),
            _ => None,
        });
        if let Some(timeline) = closed.or_else(|| self.timelines.get_mut(&request)) {
            timeline.ended = Some((now, EndReason::Error));
            timeline.on_target = timeline.on_target.map(|_| false);
        }
    }

    /// Prefetches the places that a commit appends to.
    pub fn prefetch_parts(&self) {
        self.timelines.hot().filter_map(|timeline| timeline.choices.first()).for_each(|times| prefetch_end(times));
    }

    fn live(&mut self, request: RequestId) -> &mut Timeline {
        self.timelines.get_mut(&request).expect("a live request")
    }
}

fn count<T: PartialEq>(tally: &mut Vec<(T, usize)>, value: T) {
    match tally.iter_mut().find(|(own, _)| *own == value) {
        Some((_, count)) => *count += 1,
        None => tally.push((value, 1)),
    }
}
