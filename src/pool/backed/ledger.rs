//! What a pool holds from its backend.

use super::{Part, SlabPolicy};

#[derive(Debug, Default)]
pub struct Ledger {
    pub committed: u64,
    pub peak: u64,
    pub commits: u64,
    pub decommits: u64,
    /// One for each group.
    accounts: Vec<Account>,
}

#[derive(Clone, Copy, Debug, Default)]
struct Account {
    committed: u64,
    slabs: u64,
}

/// Why the pool cannot commit more, with the bytes that it would have to give back first.
#[derive(Clone, Copy, Debug)]
pub enum Lack {
    Budget(u64),
    /// The group's slab policy: only its own memory helps.
    Policy(u64),
    Driver(u64),
}

impl Ledger {
    pub fn new(groups: usize) -> Self {
        Self { accounts: vec![Account::default(); groups], ..Self::default() }
    }

    pub fn lack(&self, part: &Part, policy: &SlabPolicy, bytes: u64, budget: u64) -> Option<Lack> {
        let account = self.accounts[part.group];
        let over_policy = (account.committed + bytes).saturating_sub(policy.largest_pool);
        if over_policy > 0 || account.slabs >= policy.most {
            return Some(Lack::Policy(over_policy.max(1)));
        }
        let over_budget = (self.committed + bytes).saturating_sub(budget);
        (over_budget > 0).then_some(Lack::Budget(over_budget))
    }

    pub fn commit(&mut self, part: &Part, bytes: u64) {
        self.accounts[part.group].committed += bytes;
        self.committed += bytes;
        self.peak = self.peak.max(self.committed);
        self.commits += 1;
    }

    pub fn decommit(&mut self, part: &Part, bytes: u64) {
        self.accounts[part.group].committed -= bytes;
        self.committed -= bytes;
        self.decommits += 1;
    }

    pub fn add_slab(&mut self, part: &Part) {
        self.accounts[part.group].slabs += 1;
    }

    pub fn remove_slab(&mut self, part: &Part) {
        self.accounts[part.group].slabs -= 1;
    }

    pub fn slabs(&self) -> u64 {
        self.accounts.iter().map(|account| account.slabs).sum()
    }
}
