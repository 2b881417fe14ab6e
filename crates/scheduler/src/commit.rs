//! Takes a finished step's tokens into sequences and timelines.

use std::hint::black_box;
use std::time::Duration;

use paceline_core::{BlockId, EndReason, Row, SequenceId, Step, TokenId};
use smallvec::SmallVec;

use crate::{Event, Scheduler, Spent, TokenTime, Work};

/// What became of one row.
#[derive(Clone, Debug, Default)]
pub struct RowResult {
    /// The tokens that its client gets: those that were drawn, up to the one that ends the sequence.
    pub tokens: SmallVec<[TokenId; 4]>,
    /// How many of them are thinking, which comes before the answer.
    pub reasoning_tokens: usize,
    pub end: Option<EndReason>,
}

pub(crate) struct InFlight {
    planned_at: Duration,
    rows: Vec<PlannedRow>,
    work: Work,
    predicted: Option<Duration>,
    saved: usize,
    restored: usize,
    /// The blocks that sequences gave up while this was the newest step.
    pub released: Vec<(SequenceId, Vec<BlockId>)>,
}

struct PlannedRow {
    sequence: SequenceId,
    /// The position after its last input that is no guess.
    end: usize,
    /// `Some` if it draws.
    drafts: Option<usize>,
    work: Work,
    /// Of a row that reads a prompt, the part of its work that is on tokens from the prefix cache.
    on_cached: Option<Work>,
}

impl InFlight {
    pub fn has_drafts(&self) -> bool {
        self.rows.iter().any(|row| row.drafts.is_some_and(|drafts| drafts > 0))
    }

    /// If the sequence's row draws, treats it as if it ended before its last input, and returns that position.
    pub fn withdraw_draw(&mut self, sequence: SequenceId) -> Option<usize> {
        let row = self.rows.iter_mut().find(|row| row.sequence == sequence)?;
        row.drafts.take()?;
        row.end -= 1;
        Some(row.end)
    }
}

impl Scheduler {
    pub(crate) fn track(&self, step: &Step, planned_at: Duration) -> InFlight {
        let (groups, saved, restored) = (self.pool.shape.groups, step.saves.len(), step.restores.len());
        let planned = |row: &Row| {
            let (sequence, work) = (&self.sequences[&row.sequence], Work::of_row_in(groups, row));
            let (drafts, cached) =
                (row.draw.as_ref().map(|draw| draw.drafts), sequence.cached_tokens.unwrap_or(0).min(row.position));
            let on_cached = || {
                let without = Work::in_groups(groups, row.position - cached, work.tokens, 0);
                Work { context: work.context - without.context, pairs: work.pairs - without.pairs, ..Work::default() }
            };
            PlannedRow {
                sequence: row.sequence,
                end: row.position + work.tokens - drafts.unwrap_or(0),
                drafts,
                work,
                on_cached: (row.position < sequence.text.prompt.len()).then(on_cached),
            }
        };
        let rows: Vec<PlannedRow> = step.rows.iter().map(planned).collect();
        let work = Work { copies: saved + restored, ..rows.iter().map(|row| row.work).sum() };
        InFlight { planned_at, rows, work, predicted: self.costs.predict(work), saved, restored, released: Vec::new() }
    }

    /// When the steps in flight are expected to have ended.
    pub(crate) fn busy_until(&self) -> Duration {
        let after = |start: Duration, step: &InFlight| {
            start.max(step.planned_at).saturating_add(step.predicted.unwrap_or_default())
        };
        self.in_flight.iter().fold(self.last_commit, after)
    }

    /// Ends the oldest step in flight. For each row, returns why its sequence has just ended, if it has.
    pub fn commit(&mut self, results: &[RowResult], now: Duration) -> Vec<Option<EndReason>> {
        let step = self.in_flight.pop_front().expect("a step in flight");
        assert_eq!(results.len(), step.rows.len(), "one result for each row");
        self.fetch_ahead();
        for (holder, blocks) in &step.released {
            self.pool.release(*holder, blocks);
        }
        if step.work.copies > 0 {
            self.events.push(Event::Copied { saved: step.saved, restored: step.restored });
        }
        let took = now.saturating_sub(step.planned_at.max(self.last_commit));
        let spent = self.share_time(&step, took);
        self.costs.learn(step.work, took);
        let live_results = step.rows.iter().zip(results).filter(|(row, _)| self.is_live(row.sequence));
        let prompt_rows = step.rows.iter().filter(|row| row.on_cached.is_some());
        self.events.push(Event::Stepped {
            time: took,
            sequences: step.rows.len(),
            input_tokens: step.work.tokens,
            output_tokens: live_results.map(|(_, result)| result.tokens.len()).sum(),
            predicted: step.predicted,
            decoding: step.rows.len() - prompt_rows.clone().count(),
            prompt_tokens: prompt_rows.map(|row| row.work.tokens).sum(),
            spent,
        });
        self.last_commit = now;
        self.busy_after = (!self.running.is_empty()).then_some(step.rows.len());
        let time = TokenTime { at: now, batch: step.rows.len() };
        step.rows.iter().zip(results).map(|(row, result)| self.commit_row(row, result, time)).collect()
    }

    /// Drops the steps in flight, whose results will never come, and ends every request in an error.
    /// The KV cache is in an unknown state after this, so nothing more may be planned.
    pub fn fail(&mut self, now: Duration) {
        for (holder, blocks) in self.in_flight.drain(..).flat_map(|step| step.released) {
            self.pool.release(holder, &blocks);
        }
        for request in self.requests.iter().map(|(&id, _)| id).collect::<Vec<_>>() {
            self.abort(request, EndReason::Error, now);
        }
    }

    /// Reads the places that the commit will append to. Each is on a page of its own and has left the processor's
    /// caches; in loops this short, the waits for them overlap.
    fn fetch_ahead(&self) {
        let tokens = self.sequences.hot().filter_map(|sequence| sequence.text.output.last());
        let times = self.requests.hot().filter_map(|live| live.timeline.choices.first()?.last());
        black_box((tokens.fold(0, |all, token| all ^ token.0), times.fold(0, |all, time| all ^ time.batch)));
    }

    /// Books a step's time to its requests.
    fn share_time(&mut self, step: &InFlight, took: Duration) -> Spent {
        let (share, mut spent) = (self.costs.shares(step.work), Spent::default());
        let time_of = |part| Duration::from_nanos((took.as_secs_f64() * 1e9 * share(part)).round() as u64);
        for row in &step.rows {
            let (own, on_cached) = (time_of(row.work), row.on_cached.map(time_of));
            match on_cached {
                Some(cached) => {
                    (spent.prompt, spent.cached) = (spent.prompt + own.saturating_sub(cached), spent.cached + cached)
                }
                None => spent.output += own,
            }
            if let Some(live) = self.requests.get_mut(&row.sequence.request) {
                live.timeline.step_time += own;
            }
        }
        spent
    }

    fn commit_row(&mut self, row: &PlannedRow, result: &RowResult, time: TokenTime) -> Option<EndReason> {
        let sequence = self.sequences.get_mut(&row.sequence)?;
        let timeline = &mut self.requests.get_mut(&row.sequence.request)?.timeline;

        let prompt_read = row.end >= sequence.text.prompt.len();
        sequence.furthest = sequence.furthest.max(row.end);
        if prompt_read && sequence.reports_prompt {
            self.events.extend(sequence.report_prompt(timeline));
        }
        for &token in &result.tokens {
            sequence.text.output.push(token);
            timeline.choices[row.sequence.choice].push(time);
            if let Some(before) = sequence.last_token.replace(time.at) {
                count_gap(&mut self.events, time.at.saturating_sub(before));
            } else if timeline.first_token.is_none() {
                timeline.first_token = Some(time.at);
                let times = timeline.time_to_first_token().zip(timeline.prefill_time());
                self.events.extend(times.map(|(ttft, prefill)| Event::FirstToken { ttft, prefill }));
            }
        }
        timeline.reasoning_tokens += result.reasoning_tokens;
        self.events.extend((result.reasoning_tokens > 0).then_some(Event::Reasoned(result.reasoning_tokens)));
        if result.reasoning_tokens < result.tokens.len() && timeline.first_visible_token.is_none() {
            timeline.first_visible_token = Some(time.at);
            self.events.extend(timeline.time_to_first_visible_token().map(Event::FirstVisibleToken));
        }

        self.queue.tenants.charge(sequence.account, result.tokens.len());

        // Each token after the first confirms one draft.
        let computed = row.end + result.tokens.len().saturating_sub(1);
        if let Some(drafts) = row.drafts {
            sequence.draws_in_flight -= 1;
            if drafts > 0 {
                sequence.planned = computed;
                self.events.push(Event::Drafted { tokens: drafts, accepted: computed - row.end });
            }
        }
        if result.end != Some(EndReason::Error) {
            sequence.publish(computed, &mut self.pool);
            // A row in flight begins at `computed` or later, so it sees none of these.
            let unseen = sequence.tables.slide(computed, self.pool.shape);
            self.pool.release(row.sequence, &unseen);
        }

        let full = prompt_read && sequence.text.output.len() >= sequence.max_tokens;
        if prompt_read {
            let followers = std::mem::take(&mut sequence.followers);
            self.enqueue_followers(row.sequence, followers);
            self.settle_promise(row.sequence.request, time.at);
        }
        let reason = result.end.or(full.then_some(EndReason::Length))?;
        self.end(row.sequence, reason, time.at);
        Some(reason)
    }
}

/// Nearly all of a step's sequences were in the step before too, so they share one gap and one event.
fn count_gap(events: &mut Vec<Event>, own: Duration) {
    match events.last_mut() {
        Some(Event::Gaps { gap, count }) if *gap == own => *count += 1,
        _ => events.push(Event::Gaps { gap: own, count: 1 }),
    }
}
