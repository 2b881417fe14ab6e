//! How long replies turn out to be, for guessing when a slot will be free.

use paceline_core::EndReason;

/// The weight of the latest reply in the running means.
const RATE: f64 = 0.1;

#[derive(Default)]
pub(super) struct ReplyLengths {
    /// The mean length of recent replies that stopped by themselves.
    typical: Option<f64>,
    /// The share of recent replies that ran to their limit.
    cut_share: f64,
}

impl ReplyLengths {
    pub fn learn(&mut self, tokens: usize, reason: EndReason) {
        match reason {
            EndReason::Stop | EndReason::ToolCalls => {
                let typical = self.typical.get_or_insert(tokens as f64);
                *typical += RATE * (tokens as f64 - *typical);
                self.cut_share -= RATE * self.cut_share;
            }
            EndReason::Length => self.cut_share += RATE * (1.0 - self.cut_share),
            EndReason::Cancelled | EndReason::Error => {}
        }
    }

    /// The tokens that a sequence is likely still to generate.
    pub fn remaining(&self, generated: usize, max_tokens: usize) -> usize {
        let most = max_tokens - generated;
        let Some(typical) = self.typical.filter(|_| self.cut_share < 0.5) else { return most };
        // A reply that is already longer than the typical one is not therefore about to end.
        most.min((typical - generated as f64).max(typical / 2.0).ceil() as usize)
    }
}
