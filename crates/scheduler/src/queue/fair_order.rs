//! Waiting sequences in fair-share order, at a cost that does not grow with the number of tenants or users.
//!
//! Each user has a queue for each class. Users are sorted within their tenant, and tenants among each other, by the
//! tokens that they had been served when they were last sorted. Those counts only rise, so a stale entry may stand too
//! early but never too late. It is corrected when it reaches the front.

use std::cmp::Reverse;
use std::collections::{BTreeSet, BinaryHeap};
use std::ops::Bound::{Excluded, Unbounded};

use ahash::HashMap;
use paceline_core::SequenceId;

use super::tenants::Tenants;
use super::ticket::{Class, Ticket, Tickets};

/// The lowest goes first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct TenantKey {
    class: Class,
    late: bool,
    served: u64,
    first_user: UserKey,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct UserKey {
    served: u64,
    first_sequence: SequenceId,
}

#[derive(Default)]
pub(super) struct FairOrder {
    tenants: HashMap<(Class, bool, usize), TenantQueue>,
    order: BTreeSet<TenantKey>,
}

#[derive(Default)]
struct TenantQueue {
    users: HashMap<usize, UserQueue>,
    order: BTreeSet<UserKey>,
    key: Option<TenantKey>,
}

#[derive(Default)]
struct UserQueue {
    ids: BTreeSet<SequenceId>,
    key: Option<UserKey>,
}

/// Which of a key's counts may be out of date.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Stale {
    TenantAndUser,
    User,
    Neither,
}

impl FairOrder {
    pub fn best_class(&self) -> Option<Class> {
        self.order.first().map(|key| key.class)
    }

    /// Changes the queue of the ticket's user, and sorts that user and its tenant anew.
    pub fn update(&mut self, ticket: &Ticket, tenants: &Tenants, change: impl FnOnce(&mut BTreeSet<SequenceId>)) {
        let &Ticket { class, late, account, .. } = ticket;
        let [tenant_served, user_served] = tenants.served(account);
        let tenant = self.tenants.entry(queue_of(ticket)).or_default();
        let user = tenant.users.entry(account.user).or_default();
        change(&mut user.ids);
        let user_key = user.ids.first().map(|&first_sequence| UserKey { served: user_served, first_sequence });
        rekey(&mut tenant.order, &mut user.key, user_key);
        if user_key.is_none() {
            tenant.users.remove(&account.user);
        }
        let key = tenant.order.first().map(|&first_user| TenantKey { class, late, served: tenant_served, first_user });
        rekey(&mut self.order, &mut tenant.key, key);
        if key.is_none() {
            self.tenants.remove(&queue_of(ticket));
        }
    }

    /// Corrects stale entries at the front, so that [`Self::iter`] need not step over them again and again.
    pub fn refresh_front(&mut self, tickets: &Tickets, tenants: &Tenants) {
        while let Some(&TenantKey { served, first_user, .. }) = self.order.first()
            && let ticket = &tickets[&first_user.first_sequence]
            && tenants.served(ticket.account) != [served, first_user.served]
        {
            self.update(ticket, tenants, |_| {});
        }
    }

    /// The order in which they would be admitted if each were served the tokens that its ticket expects.
    pub fn iter<'a>(&'a self, tickets: &'a Tickets, tenants: &'a Tenants) -> impl Iterator<Item = SequenceId> {
        let mut front = BinaryHeap::from_iter(self.order.first().map(|&key| Reverse((key, Stale::TenantAndUser))));
        std::iter::from_fn(move || {
            loop {
                let Reverse((key, stale)) = front.pop()?;
                let id = key.first_user.first_sequence;
                let ticket = &tickets[&id];
                let tenant = &self.tenants[&queue_of(ticket)];
                let [tenant_served, user_served] = tenants.served(ticket.account);
                let mut push = |stale, key: Option<TenantKey>| front.extend(key.map(|key| Reverse((key, stale))));
                let with_user = |first_user| TenantKey { first_user, ..key };
                // A stale key goes back with one more count corrected, and its successor joins the heap.
                match stale {
                    Stale::TenantAndUser => {
                        push(stale, after(&self.order, key));
                        push(Stale::User, Some(TenantKey { served: tenant_served, ..key }));
                    }
                    Stale::User => {
                        push(stale, after(&tenant.order, key.first_user).map(with_user));
                        push(Stale::Neither, Some(with_user(UserKey { served: user_served, first_sequence: id })));
                    }
                    Stale::Neither => {
                        let charged = |served: u64| served.saturating_add(ticket.tokens as u64);
                        let next = after(&tenant.users[&ticket.account.user].ids, id).map(|first_sequence| TenantKey {
                            served: charged(key.served),
                            first_user: UserKey { served: charged(key.first_user.served), first_sequence },
                            ..key
                        });
                        push(stale, next);
                        return Some(id);
                    }
                }
            }
        })
    }
}

fn queue_of(ticket: &Ticket) -> (Class, bool, usize) {
    (ticket.class, ticket.late, ticket.account.tenant)
}

fn rekey<T: Ord + Copy>(order: &mut BTreeSet<T>, key: &mut Option<T>, new: Option<T>) {
    if *key != new {
        std::mem::replace(key, new).map(|old| order.remove(&old));
        order.extend(new);
    }
}

fn after<T: Ord + Copy>(set: &BTreeSet<T>, item: T) -> Option<T> {
    set.range((Excluded(item), Unbounded)).next().copied()
}
