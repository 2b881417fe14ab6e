//! The tokens that each tenant, and each user within a tenant, has had. Only those with a live sequence have a balance.

use std::sync::Arc;

use ahash::HashMap;
use slab::Slab;

use crate::prefetch::prefetch;
use crate::request::Tier;

/// A tenant with this many times the sequences of another is a flood beside it. Like traffic differs far less by chance.
const FLOOD_FACTOR: usize = 4;
/// A refused request counts like a live one, for about this many of its tenant's admissions. Otherwise a flood that is
/// mostly refused would look small.
const REFUSAL_MEMORY: usize = 8;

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
    /// The tenant with the most demand, as of its latest request.
    largest: Option<usize>,
}

struct Balance {
    scope: Scope,
    name: Arc<str>,
    served: u64,
    sequences: usize,
    refusals: usize,
    /// For a tenant, the balance of its user that was last admitted.
    level: u64,
}

impl Balance {
    fn demand(&self) -> usize {
        self.sequences + self.refusals
    }

    fn dwarfs(&self, other: &Self) -> bool {
        self.demand() >= FLOOD_FACTOR * (other.demand() + 1)
    }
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
        large.dwarfs(small)
    }

    pub fn is_flood(&self, account: Account) -> bool {
        self.largest == Some(account.tenant) && self.is_large(account)[0]
    }

    /// The tenant that floods the server beside this account's, if one does.
    pub fn flood_beside(&self, small: Account) -> Option<usize> {
        let own = &self.balances[small.tenant];
        self.largest.filter(|&large| self.balances[large].name != own.name && self.balances[large].dwarfs(own))
    }

    /// Whether its tenant, and its user, would be a flood beside a single sequence.
    pub fn is_large(&self, account: Account) -> [bool; 2] {
        account.indices().map(|index| self.balances[index].demand() >= 2 * FLOOD_FACTOR)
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
        if self.largest.is_none_or(|largest| self.balances[largest].demand() < self.balances[tenant].demand()) {
            self.largest = Some(tenant);
        }
        Account { tenant, user: self.join_scope(Scope::Tenant(tenant), user) }
    }

    pub fn leave(&mut self, account: Account) {
        for index in account.indices() {
            self.balances[index].sequences -= 1;
            if self.balances[index].sequences == 0 {
                let Balance { scope, name, .. } = self.balances.remove(index);
                self.indices.remove(&(scope, name));
                self.largest.take_if(|&mut largest| largest == index);
            }
        }
    }

    pub fn admit(&mut self, account: Account) {
        for index in account.indices() {
            let Balance { scope, served, refusals, .. } = self.balances[index];
            self.balances[index].refusals -= refusals.div_ceil(REFUSAL_MEMORY);
            let level = self.level(scope);
            *level = served.max(*level);
        }
    }

    pub fn note_refusal(&mut self, account: Account) {
        account.indices().into_iter().for_each(|index| self.balances[index].refusals += 1);
    }

    pub fn prefetch(&self, account: Account) {
        account.indices().into_iter().for_each(|index| prefetch(&self.balances[index].served));
    }

    pub fn charge(&mut self, account: Account, tokens: usize) {
        account.indices().into_iter().for_each(|index| self.balances[index].served += tokens as u64);
    }

    fn join_scope(&mut self, scope: Scope, name: &Arc<str>) -> usize {
        let level = *self.level(scope);
        let index = *self.indices.entry((scope, Arc::clone(name))).or_insert_with(|| {
            self.balances.insert(Balance {
                scope,
                name: Arc::clone(name),
                served: 0,
                sequences: 0,
                refusals: 0,
                level: 0,
            })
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
