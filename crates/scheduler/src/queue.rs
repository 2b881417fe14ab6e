//! The order in which waiting sequences are admitted.
//!
//! A better class goes first, then those that can still be on target, then the tenant that has had the fewest
//! tokens, then the earlier arrival. So that none of this can starve anyone, an overdue sequence takes turns with it.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet, BinaryHeap, HashSet};
use std::time::Duration;

use paceline_core::SequenceId;

use crate::tenants::{Account, Tenants};

/// From this long after its arrival, the oldest waiting sequence gets at least every second admission.
pub const OVERDUE_AFTER: Duration = Duration::from_secs(30);

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Tier {
    Priority,
    #[default]
    Default,
    Flex,
}

impl Tier {
    /// As `service_tier` spells it.
    pub fn name(self) -> &'static str {
        match self {
            Self::Priority => "priority",
            Self::Default => "default",
            Self::Flex => "flex",
        }
    }
}

/// A lower class is admitted first, and preempts a higher one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Class {
    pub tier: Tier,
    pub priority: i64,
}

impl Class {
    /// For a sequence that was let in for being overdue, which would gain nothing if it were preempted again.
    pub const OVERDUE: Self = Self { tier: Tier::Priority, priority: i64::MIN };
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Lane {
    pub class: Class,
    pub late: bool,
    pub account: Account,
}

pub(crate) struct Ticket {
    pub lane: Lane,
    pub arrived: Duration,
    /// The tokens that it is expected to take.
    pub tokens: usize,
}

#[derive(Default)]
pub(crate) struct Queue {
    /// Oldest first.
    tickets: BTreeMap<SequenceId, Ticket>,
    lanes: BTreeMap<Lane, BTreeSet<SequenceId>>,
    pub tenants: Tenants,
    oldest_went_last: bool,
}

impl Queue {
    pub fn len(&self) -> usize {
        self.tickets.len()
    }

    pub fn ids(&self) -> impl Iterator<Item = SequenceId> {
        self.tickets.keys().copied()
    }

    pub fn best_class(&self) -> Option<Class> {
        self.lanes.first_key_value().map(|(lane, _)| lane.class)
    }

    pub fn push(&mut self, id: SequenceId, ticket: Ticket) {
        self.lanes.entry(ticket.lane.clone()).or_default().insert(id);
        self.tickets.insert(id, ticket);
    }

    pub fn remove(&mut self, id: SequenceId) -> Option<Ticket> {
        let ticket = self.tickets.remove(&id)?;
        let lane = self.lanes.get_mut(&ticket.lane).expect("a ticket's lane");
        lane.remove(&id);
        if lane.is_empty() {
            self.lanes.remove(&ticket.lane);
        }
        Some(ticket)
    }

    pub fn admit(&mut self, id: SequenceId) {
        self.oldest_went_last = self.tickets.keys().next() == Some(&id);
        let account = self.remove(id).expect("a waiting sequence").lane.account;
        self.tenants.admit(&account);
    }

    /// Each sequence, and whether it is there only for being overdue. Without `now`, none is overdue.
    pub fn in_order(&self, now: Option<Duration>) -> impl Iterator<Item = (SequenceId, bool)> {
        let head = |lane: &Lane, served: [u64; 2], id: &SequenceId| Reverse((lane.class, lane.late, served, *id));
        let first =
            |(lane, ids): (&Lane, &BTreeSet<_>)| Some(head(lane, self.tenants.served(&lane.account), ids.first()?));
        let mut heads: BinaryHeap<_> = self.lanes.iter().filter_map(first).collect();
        let regular = std::iter::from_fn(move || {
            let Reverse((_, _, served, id)) = heads.pop()?;
            let Ticket { lane, tokens, .. } = &self.tickets[&id];
            heads.extend(
                self.lanes[lane]
                    .range(id..)
                    .nth(1)
                    .map(|next| head(lane, served.map(|served| served + *tokens as u64), next)),
            );
            Some(id)
        });

        let (mut regular, mut by_age) = (regular.peekable(), self.tickets.iter().peekable());
        let (mut given, mut oldest_went_last) = (HashSet::new(), self.oldest_went_last);
        std::iter::from_fn(move || {
            while regular.next_if(|id| given.contains(id)).is_some() {}
            while by_age.next_if(|(id, _)| given.contains(*id)).is_some() {}
            let (&next, &(&oldest, ticket)) = (regular.peek()?, by_age.peek()?);
            let overdue =
                !oldest_went_last && now.is_some_and(|now| now.saturating_sub(ticket.arrived) >= OVERDUE_AFTER);
            let id = if overdue { oldest } else { next };
            oldest_went_last = id == oldest;
            given.insert(id);
            Some((id, id != next))
        })
    }
}
