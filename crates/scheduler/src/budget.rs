//! How a step's tokens are shared among the running sequences.

use std::time::Duration;

use paceline_core::{RequestId, Row, SequenceId};

use crate::key::Key;
use crate::pace::{Leeway, Pacer, Reading};
use crate::queue::Class;
use crate::sequence::shares_unwritten;
use crate::{Scheduler, Work};

/// The longest-waiting prompt gets at least one part in this many of what decoding leaves.
const OLDEST_PROMPT_SHARE: usize = 4;
/// A stream with less leeway than this will miss its rate anyway, so it does not slow the prompts.
const HOPELESS_GAPS: f64 = -3.0;
/// A request that has used this share of its time for the first token is urgent.
const URGENT_SHARE: f64 = 0.5;

/// Prompts are read in this order. Shortest first, so that a short one never waits for a long one that has time.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Turn {
    class: Class,
    late: bool,
    crowd: [bool; 2],
    /// 0 for one that is urgent.
    remaining: usize,
    id: SequenceId,
}

/// What decides a sequence's [`Turn`], beside the length of its prompt.
#[derive(Clone, Copy)]
pub(crate) struct Standing {
    pub id: SequenceId,
    pub class: Class,
    late: bool,
    /// Where requests may be refused, a flood must not take all the time that there is to promise.
    crowd: [bool; 2],
    urgent_from: Duration,
}

impl Standing {
    pub fn turn(self, remaining: usize, now: Duration) -> Turn {
        let Self { id, class, late, crowd, urgent_from } = self;
        Turn { class, late, crowd, remaining: if urgent_from <= now { 0 } else { remaining }, id }
    }
}

impl Scheduler {
    /// One token for each decoding sequence, and the rest for prompts.
    pub(crate) fn share_budget(&mut self, now: Duration) -> Vec<Row> {
        let (mut rows, mut reading) = (Vec::with_capacity(self.running.len()), Vec::new());
        let (mut for_drafts, spare) =
            (self.budget_for_drafts(), self.spare_blocks(self.running.len().saturating_sub(1)));
        for rank in &self.running {
            let sequence = self.sequences.get_mut(&rank.id).expect("a running sequence");
            sequence.skip_filled(&self.pool);
            match sequence.remaining() {
                0 => {}
                1 => {
                    let row = sequence.next_row(1 + for_drafts, spare, &mut self.pool).expect("a block for its token");
                    for_drafts -= row.input.token_count() - 1;
                    rows.push(row);
                }
                remaining => reading.push((rank.id, remaining)),
            }
        }
        let turn = |(id, remaining)| self.standing(id).turn(remaining, now);
        let mut turns: Vec<Turn> = reading.into_iter().map(turn).collect();
        turns.sort_unstable();
        let Some(oldest) = (0..turns.len()).min_by_key(|&index| turns[index].id) else { return rows };

        let reading = |turn: &Turn| {
            let sequence = &self.sequences[&turn.id];
            Reading { position: sequence.planned, remaining: sequence.remaining() }
        };
        let (prompts, pacer) = (turns.iter().map(reading).collect::<Vec<_>>(), self.pacer());
        let copying = Work { copies: self.pool.host.pending_copies(), ..Work::default() };
        let decoding = copying + rows.iter().map(|row| Work::of_row_in(self.pool.shape.groups, row)).sum();
        let budget = pacer.prompt_budget(decoding, self.leeway(&pacer, &rows, now), &prompts, oldest);
        let mut begun = Vec::new();
        share_out(budget, turns.len(), oldest, |index, allowed| {
            let row = self.prompt_row(turns[index].id, allowed, spare, &mut begun);
            row.map_or(0, |row| rows.push_mut(row).input.token_count())
        });
        rows
    }

    pub(crate) fn budget_for_drafts(&self) -> usize {
        (self.config.step_tokens - self.running.len()) / 2
    }

    /// `begun` has, for each earlier prompt of the step, the block in which its row stopped. With windows, a prompt
    /// that needs the same block leaves it to that one.
    fn prompt_row(
        &mut self,
        id: SequenceId,
        allowed: usize,
        spare: usize,
        begun: &mut Vec<Option<Key>>,
    ) -> Option<Row> {
        let windows = !shares_unwritten(&self.pool);
        if windows && !begun.is_empty() {
            self.catch_up(id);
        }
        let sequence = self.sequences.get_mut(&id).expect("a running sequence");
        if windows && sequence.next_key(&self.pool).is_some_and(|key| begun.contains(&Some(key))) {
            return None;
        }
        let row = sequence.next_row(allowed, spare, &mut self.pool)?;
        if windows {
            sequence.publish(sequence.planned.min(sequence.len()), &mut self.pool);
            begun.push(sequence.next_key(&self.pool));
        }
        Some(row)
    }

    pub(crate) fn standing(&self, id: SequenceId) -> Standing {
        let sequence = &self.sequences[&id];
        let crowd = if self.config.pace.reject { self.queue.tenants.is_crowd(sequence.account) } else { [false; 2] };
        Standing {
            id,
            class: sequence.rank.class,
            late: sequence.late,
            crowd,
            // Urgent prompts are read in the order of their arrival.
            urgent_from: if self.config.first_come_first_served {
                Duration::ZERO
            } else {
                self.urgent_from(id.request)
            },
        }
    }

    fn urgent_from(&self, request: RequestId) -> Duration {
        if self.promised.contains(&request) { self.deadline(request, URGENT_SHARE) } else { Duration::MAX }
    }

    fn leeway(&self, pacer: &Pacer, streams: &[Row], now: Duration) -> Leeway {
        let Some(gap) = pacer.gap else { return Leeway::AMPLE };
        let of_stream = |row: &Row| {
            let times = &self.requests[&row.sequence.request].timeline.choices[row.sequence.choice];
            let taken = times.last()?.at.saturating_sub(times[0].at).as_secs_f64() / gap;
            Some(Leeway::of_stream(times.len() - 1, taken, self.lengths.remaining(&self.sequences[&row.sequence])))
        };
        Leeway {
            gaps: streams
                .iter()
                .filter_map(of_stream)
                .filter(|&gaps| gaps > HOPELESS_GAPS)
                .fold(f64::INFINITY, f64::min),
            urgent: self.promised.first().is_some_and(|&oldest| self.urgent_from(oldest) < now),
        }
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
        if left == 0 {
            break;
        }
        if left > set_aside {
            left -= take(index, left - set_aside);
        }
    }
}
