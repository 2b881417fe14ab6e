//! Hands a finished step's results to the components.

use std::time::Duration;

use paceline_core::{EndReason, SideTimes, TokenId};
use smallvec::SmallVec;

use super::Scheduler;
use crate::pipeline::RowInFlight;
use crate::record::TokenTime;

/// What became of one row.
#[derive(Clone, Debug, Default)]
pub struct RowResult {
    /// The tokens that its client gets: those that were drawn, up to the one that ends the sequence.
    pub tokens: SmallVec<[TokenId; 4]>,
    /// How many of them are thinking, which comes before the answer.
    pub reasoning_tokens: usize,
    pub end: Option<EndReason>,
}

impl Scheduler {
    /// For the oldest step in flight, before its commit.
    pub fn note_side_times(&mut self, times: SideTimes) {
        self.pipeline.note_side_times(times);
    }

    /// Ends the oldest step in flight. For each row, returns why its sequence has just ended, if it has.
    pub fn commit(&mut self, results: &[RowResult], now: Duration) -> Vec<Option<EndReason>> {
        let (step, took) = self.pipeline.pop(now);
        assert_eq!(results.len(), step.rows.len(), "one result for each row");
        if self.sequences.running_count() == 0 {
            self.pipeline.note_idle();
        }
        self.cache.end_step();
        self.recorder.prefetch_parts();

        let live_results = step.rows.iter().zip(results).filter(|(row, _)| self.is_live(row.sequence));
        let output_tokens = live_results.map(|(_, result)| result.tokens.len()).sum();
        step.record(took, output_tokens, &self.costs, &mut self.recorder);
        let SideTimes { drafting, encoding } = step.side_times;
        self.costs.learn(step.work, took.saturating_sub(drafting + encoding));
        self.costs.learn_encoding(step.work.encoding, encoding);
        step.drafting.into_iter().for_each(|work| self.costs.learn_drafting(work, drafting));
        step.predicted.into_iter().for_each(|predicted| self.margins.learn_step(predicted, took));

        self.sequences.prefetch_parts(&self.cache);
        let time = TokenTime { at: now, batch: step.rows.len() };
        let ends = step.rows.iter().zip(results).map(|(row, result)| self.commit_row(row, result, time)).collect();
        self.recorder.end_step();
        ends
    }

    /// Drops the steps in flight, whose results will never come, and ends every request in an error.
    /// The KV cache is in an unknown state after this, so nothing more may be scheduled.
    pub fn fail(&mut self, now: Duration) {
        self.pipeline.clear();
        self.cache.end_all_steps();
        for request in self.timelines().map(|(id, _)| id).collect::<Vec<_>>() {
            self.abort(request, EndReason::Error, now);
        }
    }

    fn commit_row(&mut self, row: &RowInFlight, result: &RowResult, time: TokenTime) -> Option<EndReason> {
        let id = row.sequence;
        self.sequences.look_ahead();
        let sequence = self.sequences.get_mut(id)?;
        let computed = sequence.advance(row.end, row.drafts, &result.tokens);
        let is_past_prompt = row.end >= sequence.prompt_len();
        if is_past_prompt && let Some(report) = sequence.take_prompt_report() {
            self.recorder.prompt_ended(id.request, report);
        }
        self.recorder.generated(id, result.tokens.len(), result.reasoning_tokens, time);
        if let Some(drafts) = row.drafts.filter(|&drafts| drafts > 0) {
            let accepted = computed - row.end;
            self.recorder.drafted(drafts, accepted);
            if let Some(speculator) = self.speculator.as_mut().filter(|_| result.end.is_none()) {
                speculator.learn(sequence, drafts, accepted);
            }
        }
        if result.end != Some(EndReason::Error) {
            self.cache.commit(&mut sequence.context, computed);
        }

        let is_full = is_past_prompt && sequence.generated() >= sequence.max_tokens;
        let ends_prompt = row.end == sequence.prompt_len();
        let (account, pools) = (sequence.account, sequence.pools());
        self.sequences.charge(account, result.tokens.len());
        if ends_prompt {
            self.sequences.release_followers(id);
        }
        // Vectors and scores are sent together, so the promise holds until the last.
        if ends_prompt && !pools {
            self.promises.withdraw(id.request);
        }
        let reason = result.end.or(is_full.then_some(if pools { EndReason::Stop } else { EndReason::Length }))?;
        self.end(id, reason, time.at);
        Some(reason)
    }
}
