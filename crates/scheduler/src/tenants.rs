//! The tokens that each tenant, and each user within a tenant, has had. Only those with a live sequence have a balance.

use std::sync::Arc;

use ahash::HashMap;
use slab::Slab;

use crate::Tier;

/// Well above the chance differences between tenants with like traffic.
const FLOOD_FACTOR: usize = 4;

/// The places of a live sequence's two balances, so that a step charges them without reading a name.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Account {
    pub tenant: usize,
    pub user: usize,
}

/// Who shares with whom: tenants within a tier, and users within a tenant.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Circle {
    Tier(Tier),
    Tenant(usize),
}

#[derive(Default)]
pub(crate) struct Tenants {
    balances: Slab<Balance>,
    places: HashMap<(Circle, Arc<str>), usize>,
    /// For each tier, the balance of whoever was last admitted. A newcomer starts there, so absence earns no credit.
    levels: [u64; 3],
}

struct Balance {
    circle: Circle,
    name: Arc<str>,
    served: u64,
    sequences: usize,
    /// Of a tenant's users.
    level: u64,
}

impl Account {
    fn places(self) -> [usize; 2] {
        [self.tenant, self.user]
    }
}

impl Tenants {
    pub fn served(&self, account: Account) -> [u64; 2] {
        account.places().map(|place| self.balances[place].served)
    }

    /// Whether `large` has so many more sequences than `small` that it is a flood beside it.
    pub fn floods(&self, large: Account, small: Account) -> bool {
        let same_tenant = self.balances[large.tenant].name == self.balances[small.tenant].name;
        let [large, small] =
            [large, small].map(|account| &self.balances[if same_tenant { account.user } else { account.tenant }]);
        large.sequences >= FLOOD_FACTOR * (small.sequences + 1)
    }

    /// Whether its tenant, and its user, would be a flood beside a single sequence.
    pub fn is_crowd(&self, account: Account) -> [bool; 2] {
        account.places().map(|place| self.balances[place].sequences >= 2 * FLOOD_FACTOR)
    }

    /// The live sequences of a tenant, in all tiers.
    pub fn sequences_of(&self, tenant: &Arc<str>) -> usize {
        let place = |tier| self.places.get(&(Circle::Tier(tier), Arc::clone(tenant)));
        let places = [Tier::Priority, Tier::Default, Tier::Flex].into_iter().filter_map(place);
        places.map(|&place| self.balances[place].sequences).sum()
    }

    /// The most live sequences that a tenant has in one tier.
    pub fn most_sequences(&self) -> usize {
        self.balances.iter().map(|(_, balance)| balance.sequences).max().unwrap_or(0)
    }

    /// Once for each new sequence.
    pub fn join(&mut self, tier: Tier, tenant: &Arc<str>, user: &Arc<str>) -> Account {
        let tenant = self.join_circle(Circle::Tier(tier), tenant);
        Account { tenant, user: self.join_circle(Circle::Tenant(tenant), user) }
    }

    pub fn leave(&mut self, account: Account) {
        for place in account.places() {
            self.balances[place].sequences -= 1;
            if self.balances[place].sequences == 0 {
                let Balance { circle, name, .. } = self.balances.remove(place);
                self.places.remove(&(circle, name));
            }
        }
    }

    pub fn admit(&mut self, account: Account) {
        for place in account.places() {
            let Balance { circle, served, .. } = self.balances[place];
            let level = self.level(circle);
            *level = served.max(*level);
        }
    }

    pub fn charge(&mut self, account: Account, tokens: usize) {
        account.places().into_iter().for_each(|place| self.balances[place].served += tokens as u64);
    }

    fn join_circle(&mut self, circle: Circle, name: &Arc<str>) -> usize {
        let level = *self.level(circle);
        let place = *self.places.entry((circle, Arc::clone(name))).or_insert_with(|| {
            self.balances.insert(Balance { circle, name: Arc::clone(name), served: 0, sequences: 0, level: 0 })
        });
        let balance = &mut self.balances[place];
        (balance.served, balance.sequences) = (balance.served.max(level), balance.sequences + 1);
        place
    }

    fn level(&mut self, circle: Circle) -> &mut u64 {
        match circle {
            Circle::Tier(tier) => &mut self.levels[tier as usize],
            Circle::Tenant(place) => &mut self.balances[place].level,
        }
    }
}
