//! The order in which waiting sequences are admitted.
//!
//! A better class goes first, then those that can still be on target, then the tenant that has had the fewest
//! tokens, then the earlier arrival. So that none of this can starve anyone, an overdue sequence takes turns with it.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use ahash::HashSet;
use paceline_core::SequenceId;

use crate::lanes::Lanes;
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
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct Class {
    pub tier: Tier,
    pub priority: i64,
}

impl Class {
    /// For a sequence that was let in for being overdue, which would gain nothing if it were preempted again.
    pub const OVERDUE: Self = Self { tier: Tier::Priority, priority: i64::MIN };
}

pub(crate) struct Ticket {
    pub class: Class,
    pub late: bool,
    pub account: Account,
    pub arrived: Duration,
    /// Its arrival, or its latest preemption.
    pub waiting_since: Duration,
    /// The tokens that it is expected to take.
    pub tokens: usize,
}

/// Oldest first.
pub(crate) type Tickets = BTreeMap<SequenceId, Ticket>;

#[derive(Default)]
pub(crate) struct Queue {
    tickets: Tickets,
    lanes: Lanes,
    waits: BTreeSet<(Duration, SequenceId)>,
    pub tenants: Tenants,
    oldest_went_last: bool,
}

impl Queue {
    pub fn len(&self) -> usize {
        self.tickets.len()
    }

    /// When the longest wait began.
    pub fn waiting_since(&self) -> Option<Duration> {
        self.waits.first().map(|&(since, _)| since)
    }

    pub fn best_class(&self) -> Option<Class> {
        self.lanes.best_class()
    }

    pub fn push(&mut self, id: SequenceId, ticket: Ticket) {
        self.lanes.update(&ticket, &self.tenants, |ids| _ = ids.insert(id));
        self.waits.insert((ticket.waiting_since, id));
        self.tickets.insert(id, ticket);
    }

    pub fn remove(&mut self, id: SequenceId) -> Option<Ticket> {
        let ticket = self.tickets.remove(&id)?;
        self.lanes.update(&ticket, &self.tenants, |ids| _ = ids.remove(&id));
        self.waits.remove(&(ticket.waiting_since, id));
        Some(ticket)
    }

    pub fn admit(&mut self, id: SequenceId) {
        self.oldest_went_last = self.tickets.keys().next() == Some(&id);
        let account = self.remove(id).expect("a waiting sequence").account;
        self.tenants.admit(account);
    }

    /// The first of [`Self::in_order`].
    pub fn head(&mut self, now: Option<Duration>) -> Option<(SequenceId, bool)> {
        self.lanes.settle(&self.tickets, &self.tenants);
        self.in_order(now).next()
    }

    /// Each sequence, and whether it is there only for being overdue. Without `now`, none is overdue.
    pub fn in_order(&self, now: Option<Duration>) -> impl Iterator<Item = (SequenceId, bool)> {
        let mut regular = self.lanes.in_order(&self.tickets, &self.tenants).peekable();
        let mut by_age = self.tickets.iter().peekable();
        let (mut given, mut oldest_went_last) = (HashSet::default(), self.oldest_went_last);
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
