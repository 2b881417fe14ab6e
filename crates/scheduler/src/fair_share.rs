//! When a tenant takes room from another of its class. The queue's order shares the slots that become free; these rules
//! are for long requests, which free none, and for a flood that leaves no time for others' prompts. The real batch and the forecast's model of it both run them.

use std::time::Duration;

use ahash::HashMap;
use paceline_core::SequenceId;

use crate::queue::{Account, Class, Tenants};

/// A sequence is locked out once it has waited this long, and nothing else was admitted meanwhile.
pub(crate) const LOCKED_OUT_AFTER: Duration = Duration::from_secs(1);
/// With a single slot, tenants take turns: one gives way when it is this many tokens ahead.
const TURN_TOKENS: u64 = 256;

#[derive(Clone, Copy)]
pub(crate) struct Contender {
    pub id: SequenceId,
    /// The class that its request asked for.
    pub class: Class,
    pub account: Account,
    pub right_of_way: Option<RightOfWay>,
}

/// A waiting sequence for which there is no room.
pub(crate) struct Claim {
    pub claimant: Contender,
    pub is_locked_out: bool,
    pub slots: usize,
}

/// A flood whose sequences get no rows until a small tenant's prompt has been computed.
#[derive(Clone, Copy)]
pub(crate) struct RightOfWay {
    flood: usize,
    class: Class,
}

impl RightOfWay {
    /// For a request whose first token would be late. There is none unless a tenant floods the server beside it, and
    /// has no less of the batch than all third parties, who could otherwise stop its streams for good.
    pub fn claim(claimant: Contender, running: impl Iterator<Item = Contender>, tenants: &Tenants) -> Option<Self> {
        let right = Self { flood: tenants.flood_beside(claimant.account)?, class: claimant.class };
        let others = running.filter(|other| other.account.tenant != claimant.account.tenant);
        let majority: isize = others.map(|other| if other.account.tenant == right.flood { 1 } else { -1 }).sum();
        (majority >= 0).then_some(right)
    }

    pub fn stops(self, other: Contender) -> bool {
        other.account.tenant == self.flood && other.class >= self.class
    }
}

impl Claim {
    /// The running sequence that must give way, if any: the newest of the tenant that has the most.
    pub fn victim(&self, running: impl Iterator<Item = Contender> + Clone, tenants: &Tenants) -> Option<SequenceId> {
        let claimant = self.claimant;
        let of_others = running.clone().map(|other| other.account.tenant).filter(|&own| own != claimant.account.tenant);
        // Only a tenant that dominates could then give way, and ruling that out is much quicker than counting each.
        if !self.is_locked_out && claimant.right_of_way.is_none() && !has_majority(of_others) {
            return None;
        }
        let mut own = 0;
        let mut others = 0;
        let mut rivals: HashMap<usize, (usize, Contender)> = HashMap::default();
        for other in running {
            if other.account.tenant == claimant.account.tenant {
                own += 1;
                continue;
            }
            others += 1;
            if other.class >= claimant.class {
                let (count, newest) = rivals.entry(other.account.tenant).or_insert((0, other));
                *count += 1;
                *newest = if other.id > newest.id { other } else { *newest };
            }
        }
        let (held, victim) = rivals.into_values().max_by_key(|&(count, newest)| (count, newest.id))?;
        let lead = tenants.served(victim.account)[0].checked_sub(tenants.served(claimant.account)[0]);
        let must_yield = claimant.right_of_way.is_some_and(|right| right.stops(victim));
        // Like tenants differ by a sequence or two all the time, and preempting for that would only pause streams.
        let dominates = 2 * held > others && held >= 2 * (own + 1) && lead.is_some();
        let has_more = held >= own + 2 || (self.slots == 1 && lead >= Some(TURN_TOKENS));
        // One that has the right of way would take its slot straight back.
        let gives_way = victim.right_of_way.is_none() && (must_yield || dominates || (self.is_locked_out && has_more));
        gives_way.then_some(victim.id)
    }
}

/// Whether more than half are the same, by Boyer and Moore's vote.
fn has_majority(tenants: impl Iterator<Item = usize> + Clone) -> bool {
    let vote = |(leader, lead): (usize, usize), tenant| match lead {
        0 => (tenant, 1),
        _ if tenant == leader => (leader, lead + 1),
        _ => (leader, lead - 1),
    };
    let (leader, lead) = tenants.clone().fold((0, 0), vote);
    lead > 0 && tenants.map(|tenant| if tenant == leader { 1 } else { -1 }).sum::<isize>() > 0
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_vote_finds_every_majority_and_no_other() {
        for len in 0..7 {
            for number in 0..3usize.pow(len) {
                let tenants = (0..len).map(|place| number / 3usize.pow(place) % 3);
                let most = (0..3).map(|tenant| tenants.clone().filter(|&own| own == tenant).count()).max().unwrap();
                assert_eq!(has_majority(tenants), 2 * most > len as usize);
            }
        }
    }
}
