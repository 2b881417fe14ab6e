//! How a step's tokens are shared among the running sequences.

use paceline_core::Row;

use crate::Scheduler;
use crate::sequence::Rank;

/// The longest-waiting prompt gets at least one part in this many of what decoding leaves.
const OLDEST_PROMPT_SHARE: usize = 4;

impl Scheduler {
    /// One token for each decoding sequence, and the rest for prompts.
    pub(crate) fn share_budget(&mut self) -> Vec<Row> {
        let (mut rows, mut prompts) = (Vec::new(), Vec::new());
        let mut for_drafts = (self.config.step_tokens - self.running.len()) / 2;
        for &rank in &self.running {
            let sequence = self.sequences.get_mut(&rank.id).expect("a running sequence");
            sequence.skip_filled(&self.pool);
            match sequence.remaining() {
                0 => {}
                1 => {
                    let row = sequence.next_row(1 + for_drafts, &mut self.pool);
                    for_drafts -= row.input.token_count() - 1;
                    rows.push(row);
                }
                remaining => prompts.push((sequence.priority, remaining, rank)),
            }
        }
        let Some(&(_, _, oldest)) = prompts.first() else { return rows };
        prompts.sort_unstable();
        self.add_prompt_chunks(&mut rows, prompts.into_iter().map(|(_, _, rank)| rank), oldest);
        rows
    }

    /// Shortest first, so that a short prompt never waits for a long one. The oldest has a share set
    /// aside, so that short ones cannot starve it.
    fn add_prompt_chunks(&mut self, rows: &mut Vec<Row>, shortest_first: impl Iterator<Item = Rank>, oldest: Rank) {
        let mut left = self.config.step_tokens - rows.iter().map(|row| row.input.token_count()).sum::<usize>();
        let mut set_aside = left.div_ceil(OLDEST_PROMPT_SHARE);
        for rank in shortest_first {
            if rank == oldest {
                set_aside = 0;
            }
            if left > set_aside {
                let sequence = self.sequences.get_mut(&rank.id).expect("a running sequence");
                let row = sequence.next_row(left - set_aside, &mut self.pool);
                left -= row.input.token_count();
                rows.push(row);
            }
        }
    }
}
