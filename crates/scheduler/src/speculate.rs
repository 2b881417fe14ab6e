//! Which guesses a step checks: those that raise its expected tokens by more than its predicted time.

use paceline_core::{SequenceId, TokenId, TokenMask};
use serde::{Deserialize, Serialize};

use crate::{Scheduler, Work};

/// The least gain in tokens per second that drafts must promise, since both chances and times are estimates.
const MARGIN: f64 = 1.05;
/// The same for waiting for the step in flight, which leaves the device idle while the host plans.
const MARGIN_FOR_WAITING: f64 = 1.15;
const LEAST_CHANCE: f32 = 0.2;
/// Guesses this likely are tried even if they seem not to pay, when their cost is unknown or may be out of date.
const TRIAL_CHANCE: f32 = 0.7;
const STEPS_BETWEEN_TRIALS: usize = 128;
/// Batches with more guesses than this are weighed in this many strides.
const MOST_OPTIONS: usize = 32;

/// Speculation by n-gram lookup.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Speculation {
    /// The most guesses in a row.
    pub drafts: usize,
    /// The lengths of the n-grams that are looked up; at least 1.
    pub shortest_match: usize,
    pub longest_match: usize,
    /// No step of more sequences has guesses.
    pub largest_batch: Option<usize>,
}

impl Default for Speculation {
    fn default() -> Self {
        Self { drafts: 4, shortest_match: 2, longest_match: 8, largest_batch: None }
    }
}

struct Guess {
    sequence: SequenceId,
    /// That it is accepted, which is never more than for the guess before it.
    chance: f32,
    work: Work,
}

impl Scheduler {
    /// Offers guesses at a sequence's next tokens, for its next step to check.
    pub fn propose(&mut self, sequence: SequenceId, drafts: &[TokenId]) {
        let Some(sequence) = self.sequences.get_mut(&sequence) else { return };
        if sequence.draws_in_flight == 0 {
            sequence.drafts = drafts[..drafts.len().min(sequence.room_for_drafts())].to_vec();
        }
    }

    /// Says which rows of a step had a mask. Such a row yields one token, so its sequence gets no guesses next.
    pub fn note_masks(&mut self, rows: &[SequenceId], masks: &[Option<TokenMask>]) {
        for (id, mask) in rows.iter().zip(masks).filter(|_| self.config.speculation.is_some()) {
            self.sequences.get_mut(id).into_iter().for_each(|sequence| sequence.masked = mask.is_some());
        }
    }

    /// Gives sequences their drafts. False if the next step should wait for the one in flight, because a guess can
    /// only follow a token that the host knows.
    pub(crate) fn speculate(&mut self) -> bool {
        let Some(settings) = self.config.speculation else { return true };
        if self.in_flight.iter().any(|step| step.has_drafts()) {
            return false;
        }
        let Some((decoding, mut guesses)) = self.gather_guesses(&settings) else { return true };
        guesses.sort_unstable_by(|a, b| b.chance.total_cmp(&a.chance));
        guesses.truncate(self.budget_for_drafts());
        let count = self.worthwhile(decoding, &guesses).or_else(|| self.trial(decoding, &guesses));
        let Some(count) = count else { return true };
        if !self.in_flight.is_empty() {
            return false;
        }
        self.steps_without_drafts = 0;
        guesses.truncate(count);
        guesses.sort_unstable_by_key(|guess| guess.sequence);
        for own in guesses.chunk_by(|a, b| a.sequence == b.sequence) {
            let sequence = self.sequences.get_mut(&own[0].sequence).expect("a running sequence");
            sequence.drafts = sequence.lookup.as_ref().expect("a guess's lookup").guesses(&sequence.text, own.len());
        }
        true
    }

    /// With the work of the step without them. `None` while a prompt is read, which has better use for the time.
    fn gather_guesses(&mut self, settings: &Speculation) -> Option<(Work, Vec<Guess>)> {
        if settings.largest_batch.is_some_and(|largest| self.running.len() > largest) {
            return None;
        }
        let (groups, mut decoding, mut guesses) = (self.pool.shape.groups, Work::default(), Vec::new());
        for rank in &self.running {
            let sequence = self.sequences.get_mut(&rank.id).expect("a running sequence");
            match sequence.remaining() {
                0 => continue,
                1 => {}
                _ => return None,
            }
            let own = Work::in_groups(groups, sequence.planned, 1, 1);
            decoding = decoding + own;
            if !sequence.masked && !sequence.text.output.is_empty() {
                let (most, lookup) =
                    (settings.drafts.min(sequence.room_for_drafts()), sequence.lookup.get_or_insert_default());
                lookup.read(&sequence.text, settings);
                let chances = lookup.chances().take(most).take_while(|&chance| chance >= LEAST_CHANCE);
                // A guess reads the context together with its row.
                guesses.extend(chances.map(|chance| Guess {
                    sequence: rank.id,
                    chance,
                    work: Work { context: 1, ..own },
                }));
            }
        }
        (!guesses.is_empty()).then_some((decoding, guesses))
    }

    /// How many of the likeliest guesses give the most tokens a second, if any pay.
    fn worthwhile(&self, decoding: Work, guesses: &[Guess]) -> Option<usize> {
        let (pacer, margin) = (self.pacer(), if self.in_flight.is_empty() { MARGIN } else { MARGIN_FOR_WAITING });
        let (mut work, mut tokens) = (decoding, decoding.tokens as f64);
        let (mut best_rate, mut best) = (margin * tokens / pacer.seconds(decoding), None);
        for more in guesses.chunks(guesses.len().div_ceil(MOST_OPTIONS).max(1)) {
            work = work + more.iter().map(|guess| guess.work).sum();
            tokens += more.iter().map(|guess| f64::from(guess.chance)).sum::<f64>();
            let rate = tokens / pacer.seconds(work);
            if rate > best_rate && pacer.allows_drafts(decoding, work) {
                (best_rate, best) = (rate, Some(work.tokens - decoding.tokens));
            }
        }
        best
    }

    fn trial(&mut self, decoding: Work, guesses: &[Guess]) -> Option<usize> {
        let likely = &guesses[..guesses.partition_point(|guess| guess.chance >= TRIAL_CHANCE)];
        let work = decoding + likely.iter().map(|guess| guess.work).sum();
        self.steps_without_drafts += 1;
        let due = self.steps_without_drafts > STEPS_BETWEEN_TRIALS || !self.costs.knows(work);
        (due && !likely.is_empty() && self.pacer().allows_drafts(decoding, work)).then_some(likely.len())
    }
}
