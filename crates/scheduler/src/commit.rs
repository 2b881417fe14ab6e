//! Takes a finished step's tokens into sequences and timelines.

use std::time::Duration;

use paceline_core::{BlockId, EndReason, Row, SequenceId, TokenId};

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
    /// The tables of sequences that ended while this was the newest step.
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

impl Scheduler {
    pub(crate) fn track(&self, rows: &[Row], planned_at: Duration) -> InFlight {
        let planned = |row: &Row| {
            let (sequence, work) = (&self.sequences[&row.sequence], Work::of_row(row));
            let (drafts, cached) =
                (row.draw.as_ref().map(|draw| draw.drafts), sequence.cached_tokens.unwrap_or(0).min(row.position));
            let on_cached = Work { context: cached, pairs: work.tokens * cached, ..Work::default() };
            PlannedRow {
                sequence: row.sequence,
                end: row.position + work.tokens - drafts.unwrap_or(0),
                drafts,
                work,
                on_cached: (row.position < sequence.prompt.len()).then_some(on_cached),
            }
        };
        let rows: Vec<PlannedRow> = rows.iter().map(planned).collect();
        let work = rows.iter().map(|row| row.work).sum();
        InFlight { planned_at, rows, work, predicted: self.costs.predict(work), released: Vec::new() }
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
        for (holder, table) in &step.released {
            self.pool.release(*holder, table);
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
        for (holder, table) in self.in_flight.drain(..).flat_map(|step| step.released) {
            self.pool.release(holder, &table);
        }
        for request in self.requests.keys().copied().collect::<Vec<_>>() {
            self.abort(request, EndReason::Error, now);
        }
    }

    /// Books a step's time to its requests.
    fn share_time(&mut self, step: &InFlight, took: Duration) -> Spent {
        let (time_of, mut spent) = (|part| took.mul_f64(self.costs.share(step.work, part)), Spent::default());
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

        let prompt_read = row.end >= sequence.prompt.len();
        if prompt_read && std::mem::take(&mut sequence.reports_prompt) {
            let cached = sequence.cached_tokens.unwrap_or(0);
            timeline.cached_tokens += cached;
            self.events.push(Event::PromptRead { tokens: sequence.prompt.len(), cached });
        }
        for &token in &result.tokens {
            sequence.output.push(token);
            self.events.extend(record_token(timeline, row.sequence.choice, time));
        }
        timeline.reasoning_tokens += result.reasoning_tokens;
        if result.reasoning_tokens < result.tokens.len() {
            timeline.first_visible_token.get_or_insert(time.at);
        }

        self.queue.tenants.charge(&sequence.account, result.tokens.len());

        // Each token after the first confirms one draft.
        let computed = row.end + result.tokens.len().saturating_sub(1);
        if let Some(drafts) = row.drafts {
            sequence.draws_in_flight -= 1;
            if drafts > 0 {
                sequence.planned = computed;
            }
        }
        if self.config.prefix_caching && result.end != Some(EndReason::Error) {
            sequence.publish(computed, &mut self.pool);
        }

        let full = prompt_read && sequence.output.len() >= sequence.max_tokens;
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
