//! The tokens that each tenant, and each user within a tenant, has had.

use std::sync::Arc;

use ahash::HashMap;

use crate::Tier;

/// Well above the chance differences between tenants with like traffic.
const FLOOD_FACTOR: usize = 4;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Account {
    /// Tenants share within a tier.
    pub tier: Tier,
    /// The tenant, and then its user.
    pub names: [Arc<str>; 2],
}

#[derive(Default)]
pub(crate) struct Tenants([Ledger; 3]);

#[derive(Default)]
struct Ledger {
    /// Only of those with a live sequence.
    balances: HashMap<Arc<str>, Balance>,
    /// The balance of whoever was last admitted. A newcomer starts there, so absence earns no credit.
    level: u64,
}

#[derive(Default)]
struct Balance {
    served: u64,
    sequences: usize,
    users: Ledger,
}

impl Tenants {
    pub fn served(&self, Account { tier, names: [tenant, user] }: &Account) -> [u64; 2] {
        let tenant = &self.0[*tier as usize].balances[tenant];
        [tenant.served, tenant.users.balances[user].served]
    }

    /// Whether `large` has so many more sequences than `small` that it is a flood beside it.
    pub fn floods(&self, large: &Account, small: &Account) -> bool {
        let [large_tenant, small_tenant] =
            [large, small].map(|account| &self.0[account.tier as usize].balances[&account.names[0]]);
        let (large, small) = match large.names[0] == small.names[0] {
            true => (&large_tenant.users.balances[&large.names[1]], &small_tenant.users.balances[&small.names[1]]),
            false => (large_tenant, small_tenant),
        };
        large.sequences >= FLOOD_FACTOR * (small.sequences + 1)
    }

    /// Whether its tenant, and its user, would be a flood beside a single sequence.
    pub fn is_crowd(&self, Account { tier, names: [tenant, user] }: &Account) -> [bool; 2] {
        let tenant = &self.0[*tier as usize].balances[tenant];
        [tenant, &tenant.users.balances[user]].map(|balance| balance.sequences >= 2 * FLOOD_FACTOR)
    }

    /// Once for each new sequence.
    pub fn join(&mut self, account: &Account) {
        self.update(account, |balance, level| {
            (balance.served, balance.sequences) = (balance.served.max(*level), balance.sequences + 1)
        });
    }

    pub fn leave(&mut self, account: &Account) {
        self.update(account, |balance, _| balance.sequences -= 1);
    }

    pub fn admit(&mut self, account: &Account) {
        self.update(account, |balance, level| *level = balance.served.max(*level));
    }

    pub fn charge(&mut self, account: &Account, tokens: usize) {
        // This runs for every row of every step, so it does without `update`'s entries.
        let mut ledger = &mut self.0[account.tier as usize];
        for name in &account.names {
            let balance = ledger.balances.get_mut(name).expect("a live sequence's balance");
            balance.served += tokens as u64;
            ledger = &mut balance.users;
        }
    }

    fn update(&mut self, account: &Account, change: impl Fn(&mut Balance, &mut u64)) {
        self.0[account.tier as usize].update(&account.names, &change);
    }
}

impl Ledger {
    fn update(&mut self, names: &[Arc<str>], change: &impl Fn(&mut Balance, &mut u64)) {
        let Some((name, within)) = names.split_first() else { return };
        let balance = self.balances.entry(Arc::clone(name)).or_default();
        change(balance, &mut self.level);
        balance.users.update(within, change);
        if balance.sequences == 0 {
            self.balances.remove(name);
        }
    }
}
