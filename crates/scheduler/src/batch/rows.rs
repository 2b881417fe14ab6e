//! Turns the running sequences into a step's rows.

use paceline_core::{Row, SequenceId};

use super::RunningBatch;
use crate::budget::{Prefill, Prompts, draft_budget};
use crate::cost::Work;
use crate::fair_share::RightOfWay;
use crate::sequences::Taken;
use crate::targets::{Pacer, Promises, Slack};

pub(crate) struct Rows {
    pub rows: Vec<Row>,
    /// The targets left prompts less than the token budget would.
    pub is_paced: bool,
}

impl RunningBatch<'_> {
    /// Whether a running sequence has an image to encode.
    pub fn has_encoding(&self) -> bool {
        self.sequences.running().any(|sequence| sequence.encoding_left(sequence.context.scheduled) > 0)
    }

    /// One token for each decoding sequence, with its drafts, and as much of the rest as `pacer` allows for prompts.
    pub fn rows(&mut self, step_tokens: usize, pacer: &Pacer, promises: &Promises) -> Rows {
        let running = self.sequences.running_count();
        let spare = self.cache.headroom() * running.saturating_sub(1);
        let mut drafts_left = draft_budget(step_tokens, running);
        let mut rows = Vec::with_capacity(running);
        let mut prefills = Vec::new();
        let right_of_way = self.right_of_way();
        let mut taken = Taken::default();
        self.sequences.for_each_running(|sequence| {
            self.cache.skip_filled(&mut sequence.context);
            taken.keep(&mut sequence.encoding, &sequence.context);
            if right_of_way.is_some_and(|right| right.stops(sequence.contender())) {
                sequence.was_interrupted = true;
                sequence.has_yielded = true;
                return;
            }
            let position = sequence.context.scheduled;
            let encoding = sequence.encoding_left(position);
            match sequence.ready_inputs() {
                0 => {}
                1 if encoding == 0 => {
                    let row = sequence.next_row(1 + drafts_left, spare, self.cache).expect("a block for its token");
                    drafts_left -= row.input.token_count() - 1;
                    rows.push(row);
                }
                remaining => prefills.push((sequence.id(), Prefill { position, remaining, encoding })),
            }
        });
        // Lanes go by rank and arrival, so that no image waits for ever.
        prefills.retain(|&(id, prefill)| prefill.encoding == 0 || self.claim_lane(id, &mut taken));
        let ranked = |(id, prefill): (SequenceId, Prefill)| {
            (self.sequences.precedence(&self.sequences[id], promises.urgent_from(id.request)), prefill)
        };
        let Some(prompts) = Prompts::new(prefills.into_iter().map(ranked).collect(), self.now) else {
            return Rows { rows, is_paced: false };
        };

        let groups = self.cache.shape().groups;
        let decoding: Work = rows.iter().map(|row| Work::of_row(groups, row)).sum();
        let with_copies = Work { copies: self.cache.pending_copies(), ..decoding };
        let budget = pacer.prompt_budget(with_copies, self.slack(&rows, pacer, promises), &prompts);
        let mut image_rows = Vec::new();
        prompts.share_out(budget, |precedence, prefill, allowed| {
            if prefill.encoding == 0 {
                return self
                    .prompt_row(precedence.id, allowed, spare)
                    .map_or(0, |row| rows.push_mut(row).input.token_count());
            }
            let row =
                self.sequences.get_mut(precedence.id).and_then(|sequence| sequence.image_row(allowed, &mut taken));
            row.map_or(0, |row| Work::of_row(groups, image_rows.push_mut(row)).encoding)
        });
        rows.append(&mut image_rows);
        Rows { rows, is_paced: budget < step_tokens - decoding.tokens }
    }

    fn claim_lane(&mut self, id: SequenceId, taken: &mut Taken) -> bool {
        let sequence = self.sequences.get_mut(id).expect("a running sequence");
        sequence.encoding = sequence.encoding.take().or_else(|| taken.claim(&sequence.context));
        sequence.encoding.is_some()
    }

    fn right_of_way(&self) -> Option<RightOfWay> {
        let ready = self.sequences.running().filter(|sequence| !sequence.awaits_mask);
        self.sequences.has_rivals().then(|| ready.filter_map(|sequence| sequence.right_of_way).next())?
    }

    fn prompt_row(&mut self, id: SequenceId, allowed: usize, spare: usize) -> Option<Row> {
        let sequence = self.sequences.get_mut(id).expect("a running sequence");
        if !self.cache.before_chunk(&mut sequence.context) {
            return None;
        }
        let row = sequence.next_row(allowed, spare, self.cache)?;
        self.cache.after_chunk(&mut sequence.context);
        Some(row)
    }

    fn slack(&self, streams: &[Row], pacer: &Pacer, promises: &Promises) -> Slack {
        if pacer.gap.is_none() {
            return Slack::AMPLE;
        }
        let mut slack = Slack::new(promises.any_urgent(self.now));
        for id in streams.iter().map(|row| row.sequence) {
            if let Some((tokens, elapsed)) = self.recorder.timelines()[&id.request].progress(id.choice) {
                slack.count_stream(pacer, tokens, elapsed, self.sequences.expected_output(&self.sequences[id]));
            }
        }
        slack
    }
}
