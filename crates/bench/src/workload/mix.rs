//! Where a run's conversations come from.

use std::sync::Arc;

use rand::SeedableRng;
use rand::rngs::StdRng;

use super::{Conversation, Shape};
use crate::trace::Trace;

#[derive(Clone)]
pub enum Mix {
    Shape(Shape),
    Trace(Arc<Trace>),
}

impl Mix {
    pub fn name(&self) -> &str {
        match self {
            Self::Shape(shape) => &shape.name,
            Self::Trace(trace) => &trace.name,
        }
    }

    /// The mean of a conversation, rounded up.
    pub fn turns(&self) -> usize {
        match self {
            Self::Shape(shape) => shape.turns,
            Self::Trace(trace) => trace.requests().div_ceil(trace.conversations()),
        }
    }

    /// How many conversations it takes to send this many requests.
    pub fn conversations_for(&self, requests: usize) -> usize {
        match self {
            Self::Shape(shape) => requests.div_ceil(shape.turns),
            Self::Trace(trace) => trace.conversations_for(requests),
        }
    }

    pub fn shares_prefixes(&self) -> bool {
        match self {
            Self::Shape(shape) => shape.shared_prefix > 0 || shape.turns > 1,
            Self::Trace(trace) => trace.shares_prefixes(),
        }
    }

    /// Endless: a trace starts again at its end.
    pub fn conversations(&self, seed: u64) -> Box<dyn Iterator<Item = Conversation>> {
        let (mix, mut random) = (self.clone(), StdRng::seed_from_u64(seed));
        Box::new((0..).map(move |number| match &mix {
            Self::Shape(shape) => shape.conversation(number, &mut random),
            Self::Trace(trace) => trace.conversation(number),
        }))
    }

    /// The mean tokens of a prompt, and of a reply.
    pub fn mean_lengths(&self) -> (usize, usize) {
        const SAMPLE: usize = 240;
        let asks = self.conversations(0).flatten().take(SAMPLE);
        let sums = asks.fold((0, 0), |(input, output), ask| (input + ask.prompt.tokens(), output + ask.output_len));
        (sums.0 / SAMPLE, sums.1 / SAMPLE)
    }
}
