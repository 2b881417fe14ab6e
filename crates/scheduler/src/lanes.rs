//! Waiting sequences in their fair order, at a cost that does not grow with the number of tenants or users.
//!
//! A lane holds one user's sequences of one class. Lanes are filed within their tenant, and tenants among each other,
//! by the tokens that they had had at the time. Those counts only rise, so an entry may stand too early but never too
//! late, and it is corrected when it reaches the front.

use std::cmp::Reverse;
use std::collections::{BTreeSet, BinaryHeap};
use std::ops::Bound::{Excluded, Unbounded};

use ahash::HashMap;
use paceline_core::SequenceId;

use crate::queue::{Class, Ticket, Tickets};
use crate::tenants::Tenants;

/// The lowest goes first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Position {
    class: Class,
    late: bool,
    tenant_served: u64,
    within: UserPosition,
}

/// A user's tokens, and its first sequence.
type UserPosition = (u64, SequenceId);

#[derive(Default)]
pub(crate) struct Lanes {
    of_tenants: HashMap<(Class, bool, usize), TenantLanes>,
    order: BTreeSet<Position>,
}

#[derive(Default)]
struct TenantLanes {
    of_users: HashMap<usize, Lane>,
    order: BTreeSet<UserPosition>,
    filed: Option<Position>,
}

#[derive(Default)]
struct Lane {
    ids: BTreeSet<SequenceId>,
    filed: Option<UserPosition>,
}

/// In a walk through the order: how much of a position is still as it was filed.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Filed {
    Tenant,
    User,
    Nothing,
}

impl Lanes {
    pub fn best_class(&self) -> Option<Class> {
        self.order.first().map(|position| position.class)
    }

    /// Changes the lane of `ticket`, and files it and its tenant anew.
    pub fn update(&mut self, ticket: &Ticket, tenants: &Tenants, change: impl FnOnce(&mut BTreeSet<SequenceId>)) {
        let (&Ticket { class, late, .. }, user) = (ticket, ticket.account.user);
        let [tenant_served, user_served] = tenants.served(ticket.account);
        let tenant = self.of_tenants.entry(tenant_key(ticket)).or_default();
        let lane = tenant.of_users.entry(user).or_default();
        change(&mut lane.ids);
        refile(&mut tenant.order, &mut lane.filed, lane.ids.first().map(|&id| (user_served, id)));
        if lane.ids.is_empty() {
            tenant.of_users.remove(&user);
        }
        let position = tenant.order.first().map(|&within| Position { class, late, tenant_served, within });
        refile(&mut self.order, &mut tenant.filed, position);
        if position.is_none() {
            self.of_tenants.remove(&tenant_key(ticket));
        }
    }

    /// Corrects the front, so that the next walk starts at once.
    pub fn settle(&mut self, tickets: &Tickets, tenants: &Tenants) {
        while let Some(&Position { tenant_served, within: (user_served, id), .. }) = self.order.first()
            && tenants.served(tickets[&id].account) != [tenant_served, user_served]
        {
            self.update(&tickets[&id], tenants, |_| {});
        }
    }

    /// Each sequence is taken to add its expected tokens to its lane's counts.
    pub fn in_order<'a>(&'a self, tickets: &'a Tickets, tenants: &'a Tenants) -> impl Iterator<Item = SequenceId> {
        let mut front: BinaryHeap<_> =
            self.order.first().map(|&first| Reverse((first, Filed::Tenant))).into_iter().collect();
        std::iter::from_fn(move || {
            loop {
                let Reverse((position, filed)) = front.pop()?;
                let (user_served, id) = position.within;
                let (ticket, mut add) = (&tickets[&id], |filed, next: Option<Position>| {
                    front.extend(next.map(|next| Reverse((next, filed))));
                });
                let (tenant, served) = (&self.of_tenants[&tenant_key(ticket)], tenants.served(ticket.account));
                match filed {
                    Filed::Tenant => {
                        add(Filed::Tenant, after(&self.order, position));
                        add(Filed::User, Some(Position { tenant_served: served[0], ..position }));
                    }
                    Filed::User => {
                        let next = after(&tenant.order, position.within);
                        add(Filed::User, next.map(|within| Position { within, ..position }));
                        add(Filed::Nothing, Some(Position { within: (served[1], id), ..position }));
                    }
                    Filed::Nothing => {
                        let [tenant_served, user_served] = [position.tenant_served, user_served]
                            .map(|served| served.saturating_add(ticket.tokens as u64));
                        let next = after(&tenant.of_users[&ticket.account.user].ids, id);
                        add(filed, next.map(|id| Position { tenant_served, within: (user_served, id), ..position }));
                        return Some(id);
                    }
                }
            }
        })
    }
}

fn tenant_key(ticket: &Ticket) -> (Class, bool, usize) {
    (ticket.class, ticket.late, ticket.account.tenant)
}

fn refile<T: Ord + Copy>(order: &mut BTreeSet<T>, filed: &mut Option<T>, position: Option<T>) {
    if *filed != position {
        std::mem::replace(filed, position).map(|old| order.remove(&old));
        order.extend(position);
    }
}

fn after<T: Ord + Copy>(set: &BTreeSet<T>, item: T) -> Option<T> {
    set.range((Excluded(item), Unbounded)).next().copied()
}
