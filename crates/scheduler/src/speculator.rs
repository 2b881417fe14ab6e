//! Which draft tokens a step checks: those that raise its expected tokens by more than its predicted time.

use paceline_core::SequenceId;

use crate::budget::draft_budget;
use crate::config::Speculation;
use crate::cost::Work;
use crate::drafter;
use crate::pipeline::Pipeline;
use crate::sequences::Sequences;
use crate::targets::Pacer;

/// The least gain in tokens per second that drafts must promise, since both chances and times are estimates.
const MARGIN: f64 = 1.05;
/// The same for waiting for the step in flight, which leaves the device idle while the host schedules.
const MARGIN_FOR_WAITING: f64 = 1.15;
const LEAST_CHANCE: f32 = 0.2;
/// Drafts this likely are tried even if they seem not to pay, when their cost is unknown or may be out of date.
const TRIAL_CHANCE: f32 = 0.7;
const STEPS_BETWEEN_TRIALS: usize = 128;
/// At most this many different numbers of drafts are weighed for a step.
const MOST_OPTIONS: usize = 32;

pub(crate) struct Speculator {
    settings: Speculation,
    step_tokens: usize,
    /// How often drafts were on offer and did not seem to pay, since a step last had any.
    declined_steps: usize,
}

struct Candidate {
    sequence: SequenceId,
    /// That it is accepted, which is never more than for the draft before it.
    chance: f32,
    work: Work,
}

impl Speculator {
    pub fn new(settings: Speculation, step_tokens: usize) -> Self {
        Self { settings, step_tokens, declined_steps: 0 }
    }

    /// Gives sequences their drafts. False if the next step should wait for the one in flight, because a draft can
    /// only follow a token that the host knows.
    pub fn assign_drafts(&mut self, sequences: &mut Sequences, pipeline: &Pipeline, pacer: &Pacer) -> bool {
        if pipeline.has_drafts() {
            return false;
        }
        let Some((decoding, mut candidates)) = self.candidates(sequences, pacer) else { return true };
        candidates.sort_unstable_by(|a, b| b.chance.total_cmp(&a.chance));
        candidates.truncate(draft_budget(self.step_tokens, sequences.running_count()));
        let margin = if pipeline.is_empty() { MARGIN } else { MARGIN_FOR_WAITING };
        let count =
            best_count(decoding, &candidates, margin, pacer).or_else(|| self.trial(decoding, &candidates, pacer));
        let Some(count) = count else { return true };
        if !pipeline.is_empty() {
            return false;
        }
        self.declined_steps = 0;
        candidates.truncate(count);
        candidates.sort_unstable_by_key(|candidate| candidate.sequence);
        for own in candidates.chunk_by(|a, b| a.sequence == b.sequence) {
            let sequence = sequences.get_mut(own[0].sequence).expect("a running sequence");
            let drafter = sequence.drafter.as_ref().expect("a candidate's drafter");
            sequence.drafts = drafter.draft(&sequence.context.tokens, own.len());
        }
        true
    }

    /// The work of the step without drafts, and the drafts on offer. `None` while a prompt is being computed, which
    /// has a better use for the time.
    fn candidates(&self, sequences: &mut Sequences, pacer: &Pacer) -> Option<(Work, Vec<Candidate>)> {
        if self.settings.largest_batch.is_some_and(|largest| sequences.running_count() > largest) {
            return None;
        }
        let mut decoding = Work::default();
        let mut candidates = Vec::new();
        let mut has_prompt = false;
        sequences.for_each_running(|sequence| {
            has_prompt |= sequence.ready_inputs() > 1;
            if has_prompt || sequence.ready_inputs() == 0 {
                return;
            }
            let own = pacer.decoding(sequence.context.scheduled);
            decoding = decoding + own;
            if sequence.masked || sequence.generated() == 0 {
                return;
            }
            let id = sequence.id();
            let most = self.settings.drafts.min(sequence.room_for_drafts());
            let drafter = sequence.drafter.get_or_insert_with(|| drafter::for_settings(&self.settings));
            drafter.observe(&sequence.context.tokens);
            let chances = (0..most).scan(1.0, |chance, index| {
                *chance *= drafter.acceptance(index);
                Some(*chance).filter(|&chance| chance >= LEAST_CHANCE)
            });
            // Attention reads the context once for a row and all its drafts.
            candidates.extend(chances.map(|chance| Candidate {
                sequence: id,
                chance,
                work: Work { context: 1, ..own },
            }));
        });
        (!has_prompt && !candidates.is_empty()).then_some((decoding, candidates))
    }

    /// How many of the likeliest drafts to try in order to learn their cost, if it is time for that.
    fn trial(&mut self, decoding: Work, candidates: &[Candidate], pacer: &Pacer) -> Option<usize> {
        let likely = &candidates[..candidates.partition_point(|candidate| candidate.chance >= TRIAL_CHANCE)];
        let work = decoding + likely.iter().map(|candidate| candidate.work).sum();
        self.declined_steps += 1;
        let is_due = self.declined_steps > STEPS_BETWEEN_TRIALS || !pacer.costs.knows(work);
        (is_due && !likely.is_empty() && pacer.allows_drafts(decoding, work)).then_some(likely.len())
    }
}

/// How many of the likeliest drafts give the most tokens a second, if any pay.
fn best_count(decoding: Work, candidates: &[Candidate], margin: f64, pacer: &Pacer) -> Option<usize> {
    let mut work = decoding;
    let mut tokens = decoding.tokens as f64;
    let mut best_rate = margin * tokens / pacer.seconds(decoding);
    let mut best = None;
    for more in candidates.chunks(candidates.len().div_ceil(MOST_OPTIONS).max(1)) {
        work = work + more.iter().map(|candidate| candidate.work).sum();
        tokens += more.iter().map(|candidate| f64::from(candidate.chance)).sum::<f64>();
        let rate = tokens / pacer.seconds(work);
        if rate > best_rate && pacer.allows_drafts(decoding, work) {
            best_rate = rate;
            best = Some(work.tokens - decoding.tokens);
        }
    }
    best
}
