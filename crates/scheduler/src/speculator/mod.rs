//! Which draft tokens a step checks, and what a draft model reads in it.

mod offer;
mod trials;

use std::iter::successors;

use paceline_core::{DraftKind, SequenceId, TokenId};

use self::offer::{Candidate, Offer, Plan, SHORT_LAG, Stream};
use self::trials::Trials;
use crate::batch::RunningBatch;
use crate::budget::draft_budget;
use crate::cache::CacheManager;
use crate::config::Speculation;
use crate::cost::Work;
use crate::drafter::{self, Acceptance};
use crate::pipeline::Pipeline;
use crate::sequences::{Sequence, Sequences};
use crate::targets::Pacer;

/// The least gain in tokens per second that drafts must promise, since both chances and times are estimates.
const MARGIN: f64 = 1.05;
/// The same for waiting for the step in flight, which leaves the device idle while the host schedules.
const MARGIN_FOR_WAITING: f64 = 1.15;
/// A token of a stream that is behind its rate counts as this many.
const WEIGHT_WHEN_BEHIND: f32 = 4.0;

pub(crate) struct Speculator {
    settings: Speculation,
    step_tokens: usize,
    acceptance: Acceptance,
    trials: Trials,
}

#[derive(Default)]
struct Choice {
    drafts: Vec<Candidate>,
    /// A stream, and how many of its tokens the draft model catches up on. With only one in a step, a shared prefix is
    /// read once.
    reading: Option<(usize, usize)>,
    is_trial: bool,
    /// The seconds that a trial is expected to lose.
    price: f64,
}

impl Speculator {
    pub fn new(settings: Speculation, step_tokens: usize) -> Self {
        let positions = if settings.kind == DraftKind::Ngram { 0 } else { settings.drafts };
        Self { settings, step_tokens, acceptance: Acceptance::new(positions), trials: Trials::default() }
    }

    /// Gives sequences their drafts. False if the next step should wait for the one in flight, because a draft can
    /// only follow a token that the host knows.
    pub fn assign_drafts(&mut self, batch: &mut RunningBatch, pipeline: &Pipeline, pacer: &Pacer) -> bool {
        if pipeline.has_drafts() {
            return false;
        }
        let Some(offer) = self.offer(batch, pacer) else { return true };
        let margin = if pipeline.is_empty() { MARGIN } else { MARGIN_FOR_WAITING };
        let mut choice =
            if self.settings.always { everything(&offer) } else { what_pays(&offer, margin, batch.sequences) };
        if choice.is_empty() {
            choice = match self.settings.kind {
                DraftKind::Ngram => self.trials.of_lookups(&offer),
                _ => self.trials.of_guesses(&offer, self.settings.drafts),
            };
        }
        if choice.is_empty() || !pipeline.is_empty() {
            return choice.is_empty();
        }
        self.trials.note(&choice);
        choice.drafts.sort_unstable_by_key(|candidate| candidate.stream);
        for own in choice.drafts.chunk_by(|a, b| a.stream == b.stream) {
            let sequence = running(batch.sequences, offer.streams[own[0].stream].id);
            sequence.drafts = match &sequence.drafter {
                Some(drafter) => drafter.draft(&sequence.context.tokens, own.len()),
                None => vec![TokenId(0); own.len()],
            };
        }
        if let Some((stream, tokens)) = choice.reading {
            running(batch.sequences, offer.streams[stream].id)
                .device_draft
                .iter_mut()
                .for_each(|own| own.to_read = tokens);
        }
        true
    }

    pub fn learn(&mut self, sequence: &mut Sequence, drafts: usize, accepted: usize) {
        sequence.device_draft.iter_mut().for_each(|own| self.acceptance.learn(&mut own.luck, drafts, accepted));
    }

    /// `None` while a prompt is being computed, which has a better use for the time.
    fn offer<'a>(&self, batch: &mut RunningBatch, pacer: &'a Pacer<'a>) -> Option<Offer<'a>> {
        let RunningBatch { sequences, cache, recorder, .. } = batch;
        if self.settings.largest_batch.is_some_and(|largest| sequences.running_count() > largest) {
            return None;
        }
        if let DraftKind::Model { state_slots: Some(slots) } = self.settings.kind {
            assign_state_slots(sequences, slots);
        }
        if sequences.running().any(|sequence| sequence.ready_inputs() > 1) {
            return None;
        }
        prefetch_drafters(sequences, cache);
        let is_behind = |id: SequenceId| {
            let progress = recorder.timelines()[&id.request].progress(id.choice);
            progress.is_some_and(|(tokens, elapsed)| pacer.is_behind(tokens, elapsed))
        };
        let mut decoding = Work::default();
        let mut streams = Vec::with_capacity(sequences.running_count());
        sequences.for_each_running(|sequence| {
            if sequence.ready_inputs() == 0 {
                return;
            }
            let work = pacer.decoding(sequence.context.scheduled);
            decoding = decoding + work;
            let most_drafts = self.settings.drafts.min(sequence.room_for_drafts());
            if most_drafts == 0 || sequence.generated() == 0 {
                return;
            }
            let (lag, chances) = if let Some(own) = &mut sequence.device_draft {
                let Some(lag) = own.lag(&sequence.context, cache) else { return };
                // Drafts that a step left unused were for an earlier position.
                sequence.drafts.clear();
                own.to_read = 0;
                own.luck.fade();
                (lag, Stream::chances(most_drafts, |depth| self.acceptance.of(own.luck, depth)))
            } else {
                let drafter = sequence.drafter.get_or_insert_with(|| drafter::for_settings(&self.settings));
                drafter.observe(&sequence.context.tokens);
                let chances = Stream::chances(most_drafts, |depth| drafter.acceptance(depth));
                if chances.is_empty() {
                    return;
                }
                (1, chances)
            };
            let id = sequence.id();
            let weight = if pacer.gap.is_some() && is_behind(id) { WEIGHT_WHEN_BEHIND } else { 1.0 };
            let most_drafts = if sequence.drafter.is_some() { chances.len() } else { most_drafts };
            streams.push(Stream { id, position: sequence.len() - 1, work, most_drafts, lag, weight, chances });
        });
        let budget = draft_budget(self.step_tokens, sequences.running_count());
        (!streams.is_empty()).then_some(Offer { pacer, decoding, streams, budget })
    }
}

impl Choice {
    fn is_empty(&self) -> bool {
        self.drafts.is_empty() && self.reading.is_none()
    }
}

fn running(sequences: &mut Sequences, id: SequenceId) -> &mut Sequence {
    sequences.get_mut(id).expect("a running sequence")
}

fn prefetch_drafters(sequences: &Sequences, cache: &CacheManager) {
    for Sequence { drafter, device_draft, context, .. } in sequences.running() {
        drafter.iter().for_each(|drafter| drafter.prefetch(&context.tokens));
        device_draft.iter().for_each(|own| own.prefetch(context, cache));
    }
    for Sequence { drafter, context, .. } in sequences.running() {
        drafter.iter().for_each(|drafter| drafter.prefetch_further(&context.tokens));
    }
}

fn what_pays(offer: &Offer, margin: f64, sequences: &Sequences) -> Choice {
    let best_of = |wanted: fn(&Stream) -> bool| {
        let mut drafts = offer.candidates(wanted);
        let plan = offer.best(&drafts, margin)?;
        drafts.truncate(plan.count);
        Some((drafts, plan))
    };
    let Some((drafts, plan)) = best_of(|_| true) else { return Choice::default() };
    let mut lagging =
        drafts.iter().map(|candidate| candidate.stream).filter(|&stream| !offer.streams[stream].is_ready()).peekable();
    if lagging.peek().is_none() {
        return Choice { drafts, ..Choice::default() };
    }
    let reading =
        lagging.find(|&stream| reading_pays(offer, &plan, stream, sequences)).and_then(|stream| chunk(offer, stream));
    Choice {
        drafts: best_of(Stream::is_ready).map(|(drafts, _)| drafts).unwrap_or_default(),
        reading,
        ..Choice::default()
    }
}

/// Whether what `plan` saves on the rest of a stream's reply is more than it takes to catch up on it.
fn reading_pays(offer: &Offer, plan: &Plan, stream: usize, sequences: &Sequences) -> bool {
    let own = &offer.streams[stream];
    let saved = (offer.without_drafts().seconds_per_token() - plan.seconds_per_token()) * f64::from(own.weight);
    saved * sequences.expected_output(&sequences[own.id]) as f64 > offer.pacer.drafting(own.reading(own.lag))
}

/// As much of a stream's lag as the token budget and the targets allow in one step.
fn chunk(offer: &Offer, stream: usize) -> Option<(usize, usize)> {
    let Offer { pacer, decoding, .. } = *offer;
    let own = &offer.streams[stream];
    let most = (own.lag - 1).min(offer.budget);
    let mut sizes = successors(Some(most), |&tokens| (tokens > SHORT_LAG / 2).then_some(tokens / 2));
    let seconds = |tokens| pacer.seconds(decoding) + pacer.drafting(own.reading(tokens));
    sizes
        .find(|&tokens| tokens > 0 && pacer.allows_drafts(decoding, seconds(tokens), 1.0))
        .map(|tokens| (stream, tokens))
}

fn everything(offer: &Offer) -> Choice {
    let (ready, lagging): (Vec<_>, Vec<_>) =
        (0..offer.streams.len()).partition(|&stream| offer.streams[stream].is_ready());
    let drafts = ready.into_iter().flat_map(|stream| offer.first_drafts(stream, usize::MAX));
    let reading = lagging.first().and_then(|&stream| chunk(offer, stream));
    Choice { drafts: drafts.take(offer.budget).collect(), reading, ..Choice::default() }
}

/// A sequence keeps its slot for as long as it runs.
fn assign_state_slots(sequences: &mut Sequences, slots: usize) {
    let taken: Vec<_> = sequences.running().filter_map(|sequence| sequence.device_draft.as_ref()?.state_slot).collect();
    let mut free = (0..slots).filter(|slot| !taken.contains(slot));
    sequences.for_each_running(|sequence| {
        if let Some(own) = sequence.device_draft.as_mut().filter(|own| own.state_slot.is_none()) {
            own.state_slot = free.next();
        }
    });
}
