//! Takes a finished step's tokens into sequences and timelines.

use std::time::Duration;

use paceline_core::{BlockId, EndReason, Row, SequenceId, Step, TokenId};

use crate::{Event, Scheduler, Spent, Timeline, TokenTime, Work};

/// What became of one row.
#[derive(Clone, Debug, Default)]
pub struct RowResult {
    /// The tokens that its client gets: those that were drawn, up to the one that ends the sequence.
    pub tokens: Vec<TokenId>,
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
        for (holder, blocks) in &step.released {
            self.pool.release(*holder, blocks);
        }
        self.events.reserve(step.rows.len() + 1);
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
        for request in self.requests.keys().copied().collect::<Vec<_>>() {
            self.abort(request, EndReason::Error, now);
        }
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
        if prompt_read && std::mem::take(&mut sequence.reports_prompt) {
            let cached = sequence.cached_tokens.unwrap_or(0);
            timeline.cached_tokens += cached;
            self.events.push(Event::PromptRead { tokens: sequence.text.prompt.len(), cached });
        }
        for &token in &result.tokens {
            sequence.text.output.push(token);
            self.events.extend(record_token(timeline, row.sequence.choice, time));
        }
        timeline.reasoning_tokens += result.reasoning_tokens;
        self.events.extend((result.reasoning_tokens > 0).then_some(Event::Reasoned(result.reasoning_tokens)));
        if result.reasoning_tokens < result.tokens.len() && timeline.first_visible_token.is_none() {
            timeline.first_visible_token = Some(time.at);
            self.events.extend(timeline.time_to_first_visible_token().map(Event::FirstVisibleToken));
        }

        self.queue.tenants.charge(&sequence.account, result.tokens.len());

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
            self.settle_promise(row.sequence.request, time.at);
        }
        let reason = result.end.or(full.then_some(EndReason::Length))?;
        self.end(row.sequence, reason, time.at);
        Some(reason)
    }
}

fn record_token(timeline: &mut Timeline, choice: usize, time: TokenTime) -> Option<Event> {
    let before = timeline.choices[choice].last().copied();
    timeline.choices[choice].push(time);
    if timeline.first_token.is_some() {
        return before.map(|before| Event::Gap(time.at.saturating_sub(before.at)));
    }
    timeline.first_token = Some(time.at);
    Some(Event::FirstToken { ttft: timeline.time_to_first_token()?, prefill: timeline.prefill_time()? })
}
