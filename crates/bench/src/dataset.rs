//! The source of a run's conversations: synthetic ones of a given shape, or a recorded trace.

use std::sync::Arc;

use rand::SeedableRng;
use rand::rngs::StdRng;

use crate::trace::Trace;
use crate::workload::{Conversation, Shape};

#[derive(Clone)]
pub enum Dataset {
    Shape(Shape),
    Trace(Arc<Trace>),
}

impl Dataset {
    pub fn name(&self) -> &str {
        match self {
            Self::Shape(shape) => &shape.name,
            Self::Trace(trace) => &trace.name,
        }
    }

    /// The mean number of turns in a conversation, rounded up.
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

    /// An endless stream of conversations. A trace starts again when it reaches its end.
    pub fn conversations(&self, seed: u64) -> Box<dyn Iterator<Item = Conversation>> {
        let dataset = self.clone();
        let mut random = StdRng::seed_from_u64(seed);
        Box::new((0..).map(move |number| match &dataset {
            Self::Shape(shape) => shape.conversation(number, &mut random),
            Self::Trace(trace) => trace.conversation(number),
        }))
    }

    /// The mean lengths of a prompt and of a reply, in tokens.
    pub fn mean_lengths(&self) -> (usize, usize) {
        const SAMPLE: usize = 240;
        let requests = self.conversations(0).flatten().take(SAMPLE);
        let sums = requests
            .fold((0, 0), |(input, output), request| (input + request.prompt.tokens(), output + request.output_len));
        (sums.0 / SAMPLE, sums.1 / SAMPLE)
    }
}
