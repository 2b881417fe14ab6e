//! The steps that have been scheduled and not yet committed.

use std::collections::VecDeque;
use std::time::Duration;

use paceline_core::{LayerGroups, Row, SequenceId, SideTimes, Step};

use crate::cost::{CostModel, DraftWork, Work};
use crate::record::{Event, Recorder, Spent};
use crate::sequences::{Sequence, Sequences};

const MOST_IN_FLIGHT: usize = 2;

#[derive(Default)]
pub(crate) struct Pipeline {
    steps: VecDeque<StepInFlight>,
    last_commit: Duration,
    /// The size of the last committed step, while the next one is due at once. Only then is the time until the next
    /// step the host's own work, and not a wait for requests or masks.
    batch_before_pause: Option<usize>,
}

pub(crate) struct StepInFlight {
    pub rows: Vec<RowInFlight>,
    pub work: Work,
    pub drafting: Option<DraftWork>,
    pub side_times: SideTimes,
    scheduled_at: Duration,
    pub predicted: Option<Duration>,
    saved: usize,
    restored: usize,
}

pub(crate) struct RowInFlight {
    pub sequence: SequenceId,
    /// The position after its last input that is not a draft.
    pub end: usize,
    /// `Some` if it samples.
    pub drafts: Option<usize>,
    work: Work,
    /// For a prompt's chunk, the part of its work that is attention to tokens from the prefix cache.
    on_cached: Option<Box<Work>>,
}

impl Pipeline {
    pub fn is_empty(&self) -> bool {
        self.steps.is_empty()
    }

    pub fn is_full(&self) -> bool {
        self.steps.len() >= MOST_IN_FLIGHT
    }

    pub fn has_drafts(&self) -> bool {
        let checks_drafts = |row: &RowInFlight| row.drafts.is_some_and(|drafts| drafts > 0);
        self.steps.iter().any(|step| step.drafting.is_some() || step.rows.iter().any(checks_drafts))
    }

    /// For the oldest step.
    pub fn note_side_times(&mut self, times: SideTimes) {
        self.steps.front_mut().into_iter().for_each(|step| step.side_times = times);
    }

    pub fn has_encoding(&self) -> bool {
        self.steps.iter().any(|step| step.work.encoding > 0)
    }

    pub fn last_commit(&self) -> Duration {
        self.last_commit
    }

    /// When the steps in flight are expected to have ended.
    pub fn busy_until(&self) -> Duration {
        self.steps.iter().fold(self.last_commit, |start, step| {
            start.max(step.scheduled_at).saturating_add(step.predicted.unwrap_or_default())
        })
    }

    /// The next step will not follow at once, so the time until then says nothing about the host's work.
    pub fn note_idle(&mut self) {
        self.batch_before_pause = None;
    }

    pub fn push(
        &mut self,
        step: &Step,
        sequences: &Sequences,
        groups: LayerGroups,
        costs: &mut CostModel,
        now: Duration,
    ) {
        if let Some(batch) = self.batch_before_pause.take() {
            // With a step in flight, the device does not wait for the host.
            let pause = if self.is_empty() { now.saturating_sub(self.last_commit) } else { Duration::ZERO };
            costs.learn_between_steps(batch, pause);
        }
        let rows: Vec<_> =
            step.rows.iter().map(|row| RowInFlight::new(row, &sequences[row.sequence], groups)).collect();
        let saved = step.saves.len();
        let restored = step.restores.len();
        let work = Work { copies: saved + restored, ..rows.iter().map(|row| row.work).sum() };
        let drafting = DraftWork::of(&step.rows);
        let drafting_time = drafting.map_or(Duration::ZERO, |work| costs.predict_drafting(work));
        self.steps.push_back(StepInFlight {
            drafting,
            side_times: SideTimes::default(),
            rows,
            work,
            scheduled_at: now,
            predicted: costs.predict(work).map(|time| time.saturating_add(drafting_time)),
            saved,
            restored,
        });
    }

    /// Takes out the oldest step, which ends `now`, with the time that it took after the step before.
    pub fn pop(&mut self, now: Duration) -> (StepInFlight, Duration) {
        let step = self.steps.pop_front().expect("a step in flight");
        let took = now.saturating_sub(step.scheduled_at.max(self.last_commit));
        self.last_commit = now;
        self.batch_before_pause = Some(step.rows.len());
        (step, took)
    }

    pub fn clear(&mut self) {
        self.steps.clear();
    }

    /// If the sequence's row in the only step samples, treats it as if it ended before its last input, and returns that
    /// input's position.
    pub fn withdraw_draw(&mut self, sequence: SequenceId) -> Option<usize> {
        assert_eq!(self.steps.len(), 1, "a later step may build on the draw");
        let row = self.steps[0].rows.iter_mut().find(|row| row.sequence == sequence)?;
        row.drafts.take()?;
        row.end -= 1;
        Some(row.end)
    }
}

impl StepInFlight {
    /// Records that it took this long, and shares that time among its requests.
    pub fn record(&self, took: Duration, output_tokens: usize, costs: &CostModel, recorder: &mut Recorder) {
        if self.work.copies > 0 {
            recorder.emit(Event::Copied { saved: self.saved, restored: self.restored });
        }
        let share = costs.shares(self.work);
        let encoding = if self.work.tokens == 0 { took } else { self.side_times.encoding.min(took) };
        let time_of = |part| Duration::from_nanos(((took - encoding).as_secs_f64() * 1e9 * share(part)).round() as u64);
        let mut spent = Spent::default();
        for row in &self.rows {
            if row.work.encoding > 0 {
                let time = encoding.mul_f64(row.work.encoding as f64 / self.work.encoding as f64);
                recorder.encoded(row.sequence.request, time);
                spent.prompt += time;
                continue;
            }
            let time = time_of(row.work);
            recorder.worked(row.sequence.request, time);
            match row.on_cached.as_deref().copied().map(time_of) {
                Some(cached) => {
                    spent.prompt += time.saturating_sub(cached);
                    spent.cached += cached;
                }
                None => spent.output += time,
            }
        }
        let prompt_rows = self.rows.iter().filter(|row| row.on_cached.is_some());
        recorder.emit(Event::Stepped {
            time: took,
            sequences: self.rows.len(),
            input_tokens: self.work.tokens,
            output_tokens,
            predicted: self.predicted,
            decoding: self.rows.len() - prompt_rows.clone().count(),
            prompt_tokens: prompt_rows.map(|row| row.work.tokens).sum(),
            spent,
        });
    }
}

impl RowInFlight {
    fn new(row: &Row, sequence: &Sequence, groups: LayerGroups) -> Self {
        let work = Work::of_row(groups, row);
        let drafts = row.draw.as_ref().map(|draw| draw.drafts);
        let on_cached = || {
            if work.encoding > 0 {
                return Work::default();
            }
            let own_position = row.position.saturating_sub(sequence.context.cached_tokens());
            let without = Work::in_groups(groups, own_position, work.tokens, 0);
            Work { context: work.context - without.context, pairs: work.pairs - without.pairs, ..Work::default() }
        };
        Self {
            sequence: row.sequence,
            end: row.position + work.tokens - drafts.unwrap_or(0),
            drafts,
            work,
            on_cached: (row.position < sequence.prompt_len()).then(on_cached).map(Box::new),
        }
    }
}
