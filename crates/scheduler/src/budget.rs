//! How a step's tokens are shared among the running sequences.

use paceline_core::{Row, SequenceId};

use crate::pace::{Pacer, Reading};
use crate::queue::Class;
use crate::{Scheduler, Work};

/// The longest-waiting prompt gets at least one part in this many of what decoding leaves.
const OLDEST_PROMPT_SHARE: usize = 4;
/// A stream that is more gaps than this behind its rate will not catch up, so it does not slow the prompts.
const HOPELESS_GAPS: f64 = 10.0;

/// Prompts are read in this order. Shortest first, so that a short one never waits for a long one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Turn {
    pub class: Class,
    pub late: bool,
    pub remaining: usize,
    pub id: SequenceId,
}

impl Scheduler {
    /// One token for each decoding sequence, and the rest for prompts.
    pub(crate) fn share_budget(&mut self) -> Vec<Row> {
        let (mut rows, mut turns) = (Vec::new(), Vec::new());
        let mut for_drafts = (self.config.step_tokens - self.running.len()) / 2;
        for rank in &self.running {
            let sequence = self.sequences.get_mut(&rank.id).expect("a running sequence");
            sequence.skip_filled(&self.pool);
            match sequence.remaining() {
                0 => {}
                1 => {
                    let row = sequence.next_row(1 + for_drafts, &mut self.pool);
                    for_drafts -= row.input.token_count() - 1;
                    rows.push(row);
                }
                remaining => turns.push(Turn { class: rank.class, late: sequence.late, remaining, id: rank.id }),
            }
        }
        turns.sort_unstable();
        let Some(oldest) = (0..turns.len()).min_by_key(|&index| turns[index].id) else { return rows };

        let reading = |turn: &Turn| Reading { position: self.sequences[&turn.id].planned, remaining: turn.remaining };
        let (prompts, pacer) = (turns.iter().map(reading).collect::<Vec<_>>(), self.pacer());
        let budget =
            pacer.prompt_budget(rows.iter().map(Work::of_row).sum(), self.lag(&pacer, &rows), &prompts, oldest);
        share_out(budget, turns.len(), oldest, |index, allowed| {
            let sequence = self.sequences.get_mut(&turns[index].id).expect("a running sequence");
            let row = sequence.next_row(allowed, &mut self.pool);
            rows.push_mut(row).input.token_count()
        });
        rows
    }

    /// The seconds by which the slowest of these streams is behind its rate.
    fn lag(&self, pacer: &Pacer, rows: &[Row]) -> f64 {
        let Some(gap) = pacer.gap else { return 0.0 };
        let lag = |row: &Row| {
            let times = &self.requests[&row.sequence.request].timeline.choices[row.sequence.choice];
            Some(times.last()?.at.saturating_sub(times[0].at).as_secs_f64() - (times.len() - 1) as f64 * gap)
        };
        rows.iter().filter_map(lag).filter(|&lag| lag < HOPELESS_GAPS * gap).fold(0.0, f64::max)
    }
}

/// Offers `budget` to `count` prompts in their order; `take` says how much of its allowance each uses. Number
/// `oldest` has a share set aside, so that the others cannot starve it.
pub(crate) fn share_out(budget: usize, count: usize, oldest: usize, mut take: impl FnMut(usize, usize) -> usize) {
    let (mut left, mut set_aside) = (budget, budget.div_ceil(OLDEST_PROMPT_SHARE));
    for index in 0..count {
        if index == oldest {
            set_aside = 0;
        }
        if left > set_aside {
            left -= take(index, left - set_aside);
        }
    }
}
