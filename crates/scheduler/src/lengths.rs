//! How long replies turn out to be, for guessing when a slot will be free.

use paceline_core::EndReason;

use crate::sequence::Sequence;

const RATE: f64 = 0.1;

#[derive(Default)]
pub(crate) struct Lengths {
    /// Of recent replies that stopped by themselves.
    typical: Option<f64>,
    /// The share of recent replies that ran to their limit.
    cut_share: f64,
}

impl Lengths {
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
    pub fn remaining(&self, sequence: &Sequence) -> usize {
        let (done, most) = (sequence.text.output.len(), sequence.max_tokens - sequence.text.output.len());
        let Some(typical) = self.typical.filter(|_| self.cut_share < 0.5) else { return most };
        // One that has outlived the typical reply is not about to end for that.
        most.min((typical - done as f64).max(typical / 2.0).ceil() as usize)
    }
}
