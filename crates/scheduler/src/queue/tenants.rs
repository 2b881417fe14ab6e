//! The tokens that each tenant, and each user within a tenant, has had. Only those with a live sequence have a balance.

use std::sync::Arc;

use ahash::HashMap;
use slab::Slab;

use crate::request::Tier;

/// A tenant with this many times the sequences of another is a flood beside it. Like traffic differs far less by chance.
const FLOOD_FACTOR: usize = 4;

/// The indices of a sequence's two balances, so that a step can charge them without looking up a name.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Account {
    pub tenant: usize,
    pub user: usize,
}

/// Who shares with whom: tenants within a tier, and users within a tenant.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Scope {
    Tier(Tier),
    Tenant(usize),
}

#[derive(Default)]
pub(crate) struct Tenants {
    balances: Slab<Balance>,
    indices: HashMap<(Scope, Arc<str>), usize>,
    /// For each tier, the balance of whoever was last admitted. A newcomer starts there, so absence earns no credit.
    levels: [u64; 3],
}

struct Balance {
    scope: Scope,
    name: Arc<str>,
    served: u64,
    sequences: usize,
    /// For a tenant, the balance of its user that was last admitted.
    level: u64,
}

impl Account {
    fn indices(self) -> [usize; 2] {
        [self.tenant, self.user]
    }
}

impl Tenants {
    pub fn served(&self, account: Account) -> [u64; 2] {
        account.indices().map(|index| self.balances[index].served)
    }

    /// Whether `large` has so many more sequences than `small` that it is a flood beside it.
    pub fn floods(&self, large: Account, small: Account) -> bool {
        let same_tenant = self.balances[large.tenant].name == self.balances[small.tenant].name;
        let [large, small] =
            [large, small].map(|account| &self.balances[if same_tenant { account.user } else { account.tenant }]);
        large.sequences >= FLOOD_FACTOR * (small.sequences + 1)
    }

    /// Whether its tenant, and its user, would be a flood beside a single sequence.
    pub fn is_large(&self, account: Account) -> [bool; 2] {
        account.indices().map(|index| self.balances[index].sequences >= 2 * FLOOD_FACTOR)
    }

    /// The live sequences of a tenant, in all tiers.
    pub fn sequences_of(&self, tenant: &Arc<str>) -> usize {
        let index = |tier| self.indices.get(&(Scope::Tier(tier), Arc::clone(tenant)));
        let indices = [Tier::Priority, Tier::Default, Tier::Flex].into_iter().filter_map(index);
        indices.map(|&index| self.balances[index].sequences).sum()
    }

    /// The most live sequences that a tenant has in one tier.
    pub fn most_sequences(&self) -> usize {
        self.balances.iter().map(|(_, balance)| balance.sequences).max().unwrap_or(0)
    }

    /// Once for each new sequence.
    pub fn join(&mut self, tier: Tier, tenant: &Arc<str>, user: &Arc<str>) -> Account {
        let tenant = self.join_scope(Scope::Tier(tier), tenant);
        Account { tenant, user: self.join_scope(Scope::Tenant(tenant), user) }
    }

    pub fn leave(&mut self, account: Account) {
        for index in account.indices() {
            self.balances[index].sequences -= 1;
            if self.balances[index].sequences == 0 {
                let Balance { scope, name, .. } = self.balances.remove(index);
                self.indices.remove(&(scope, name));
            }
        }
    }

    pub fn admit(&mut self, account: Account) {
        for index in account.indices() {
            let Balance { scope, served, .. } = self.balances[index];
            let level = self.level(scope);
            *level = served.max(*level);
        }
    }

    pub fn charge(&mut self, account: Account, tokens: usize) {
        account.indices().into_iter().for_each(|index| self.balances[index].served += tokens as u64);
    }

    fn join_scope(&mut self, scope: Scope, name: &Arc<str>) -> usize {
        let level = *self.level(scope);
        let index = *self.indices.entry((scope, Arc::clone(name))).or_insert_with(|| {
            self.balances.insert(Balance { scope, name: Arc::clone(name), served: 0, sequences: 0, level: 0 })
        });
        let balance = &mut self.balances[index];
        balance.served = balance.served.max(level);
        balance.sequences += 1;
        index
    }

    fn level(&mut self, scope: Scope) -> &mut u64 {
        match scope {
            Scope::Tier(tier) => &mut self.levels[tier as usize],
            Scope::Tenant(index) => &mut self.balances[index].level,
        }
    }
}
