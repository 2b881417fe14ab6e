//! The draft tokens that a step could check, and how many of them raise its expected tokens by more than its time.

use paceline_core::SequenceId;
use smallvec::SmallVec;

use crate::cost::Work;
use crate::targets::Pacer;

const LEAST_CHANCE: f32 = 0.2;
/// At most this many different numbers of drafts are weighed for a step.
const MOST_OPTIONS: usize = 32;
/// A draft model reads at most this many tokens in a step in which it also guesses.
pub const SHORT_LAG: usize = 16;

/// A decoding sequence that could have drafts.
pub struct Stream {
    pub id: SequenceId,
    /// Of its last token.
    pub position: usize,
    pub work: Work,
    pub most_drafts: usize,
    /// The tokens that a draft model has yet to read.
    pub lag: usize,
    /// What one of its tokens is worth.
    pub weight: f32,
    /// For each draft that is worth weighing, that it and all before it are accepted.
    pub chances: SmallVec<[f32; 8]>,
}

pub struct Offer<'a> {
    pub pacer: &'a Pacer<'a>,
    /// The step without drafts.
    pub decoding: Work,
    pub streams: Vec<Stream>,
    /// The most drafts of the step.
    pub budget: usize,
}

#[derive(Clone, Copy)]
pub struct Candidate {
    pub stream: usize,
    depth: usize,
    pub chance: f32,
}

/// A step with the first `count` candidates.
#[derive(Clone, Copy)]
pub struct Plan {
    pub count: usize,
    pub work: Work,
    pub seconds: f64,
    /// Its expected tokens, each times its weight.
    value: f64,
}

impl Stream {
    /// `acceptance` is the chance of a draft if all before it are accepted.
    pub fn chances(most: usize, acceptance: impl Fn(usize) -> f32) -> SmallVec<[f32; 8]> {
        let chances = (0..most).scan(1.0, |chance, depth| {
            *chance *= acceptance(depth);
            Some(*chance).filter(|&chance| chance >= LEAST_CHANCE)
        });
        chances.collect()
    }

    pub fn is_ready(&self) -> bool {
        self.lag <= SHORT_LAG
    }

    /// The draft model's, for the first `tokens` of its lag.
    pub fn reading(&self, tokens: usize) -> Work {
        Work::new(self.position + 1 - self.lag, tokens, 0)
    }
}

impl Plan {
    pub fn seconds_per_token(&self) -> f64 {
        self.seconds / self.value
    }
}

impl Offer<'_> {
    /// Of the streams that are `wanted`, the most valuable first. A stream's own stay in order.
    pub fn candidates(&self, wanted: impl Fn(&Stream) -> bool) -> Vec<Candidate> {
        let mut all = Vec::with_capacity(self.streams.iter().map(|own| own.chances.len()).sum());
        for (stream, own) in self.streams.iter().enumerate().filter(|(_, own)| wanted(own)) {
            all.extend(own.chances.iter().enumerate().map(|(depth, &chance)| Candidate { stream, depth, chance }));
        }
        // Values are positive, so their bits are in their order. Plain numbers sort quickest.
        let key = |(index, candidate)| u64::from(!self.value(candidate).to_bits()) << 32 | index as u64;
        let mut keys: Vec<u64> = all.iter().enumerate().map(key).collect();
        keys.sort_unstable();
        keys.into_iter().take(self.budget).map(|key| all[key as u32 as usize]).collect()
    }

    /// The first `count` drafts of a stream, however unlikely.
    pub fn first_drafts(&self, stream: usize, count: usize) -> impl Iterator<Item = Candidate> {
        let own = &self.streams[stream];
        let chance = |depth: usize| own.chances.get(depth).copied().unwrap_or(0.0);
        (0..count.min(own.most_drafts)).map(move |depth| Candidate { stream, depth, chance: chance(depth) })
    }

    pub fn without_drafts(&self) -> Plan {
        let value =
            self.decoding.tokens as f64 + self.streams.iter().map(|own| f64::from(own.weight) - 1.0).sum::<f64>();
        Plan { count: 0, work: self.decoding, seconds: self.pacer.seconds(self.decoding), value }
    }

    /// The quickest for each token, if it beats having no drafts by `margin`.
    pub fn best(&self, candidates: &[Candidate], margin: f64) -> Option<Plan> {
        let plans = self.plans(candidates, candidates.len().div_ceil(MOST_OPTIONS));
        let best = plans.min_by(|a, b| a.seconds_per_token().total_cmp(&b.seconds_per_token()))?;
        (margin * best.seconds_per_token() < self.without_drafts().seconds_per_token()).then_some(best)
    }

    /// `None` if the targets do not allow it.
    pub fn with_all(&self, candidates: &[Candidate]) -> Option<Plan> {
        self.plans(candidates, candidates.len()).next()
    }

    /// Those that the targets allow, with `stride` more candidates in each.
    fn plans(&self, candidates: &[Candidate], stride: usize) -> impl Iterator<Item = Plan> {
        let mut plan = self.without_drafts();
        // The draft's work at each depth.
        let mut passes = SmallVec::<[Work; 8]>::new();
        let mut with_drafts = 0;
        let mut least_chance = 1.0f32;
        candidates.chunks(stride.max(1)).filter_map(move |more| {
            for candidate @ &Candidate { stream, depth, chance } in more {
                let own = &self.streams[stream];
                // Attention reads the context once for a row and all its drafts.
                plan.work = plan.work + Work { context: 1, ..own.work };
                plan.value += f64::from(self.value(candidate));
                if depth == passes.len() {
                    passes.push(Work::default());
                }
                passes[depth] =
                    passes[depth] + Work::new(own.position, if depth == 0 { own.lag.min(SHORT_LAG) } else { 1 }, 1);
                if depth == 0 {
                    with_drafts += 1;
                    least_chance = least_chance.min(chance);
                }
            }
            plan.count += more.len();
            let drafting: f64 = passes.iter().map(|&pass| self.pacer.drafting(pass)).sum();
            plan.seconds = self.pacer.seconds(plan.work) + drafting;
            let least_tokens = if with_drafts == self.decoding.tokens { 1.0 + f64::from(least_chance) } else { 1.0 };
            self.pacer.allows_drafts(self.decoding, plan.seconds, least_tokens).then_some(plan)
        })
    }

    fn value(&self, candidate: &Candidate) -> f32 {
        self.streams[candidate.stream].weight * candidate.chance
    }
}
