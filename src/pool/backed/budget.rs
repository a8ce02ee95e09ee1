//! What a pool holds from its backend, and the most that it may (promise 3).

use super::SlabPolicy;
use crate::sync::shim::Ordering::Relaxed;
use crate::sync::shim::{AtomicU64, Mutex, MutexGuard, Padded};

pub struct Budget {
    /// The ledger's limit, for those who only check a request against it.
    limit: AtomicU64,
    ledger: Padded<Mutex<Ledger>>,
}

#[derive(Debug, Default)]
pub struct Ledger {
    /// `u64::MAX` means none.
    limit: u64,
    pub committed: u64,
    /// The part of that which a sleep has given back. The budget keeps its room for the wake.
    pub asleep: u64,
    pub peak: u64,
    pub commits: u64,
    pub decommits: u64,
    /// One for each route.
    accounts: Vec<Account>,
}

#[derive(Clone, Copy, Debug)]
struct Account {
    policy: SlabPolicy,
    committed: u64,
    slabs: u64,
}

/// Why the pool cannot commit more, with the bytes that it would have to give back first.
#[derive(Clone, Copy, Debug)]
pub enum Lack {
    Budget(u64),
    /// The route's slab policy: only its own memory helps.
    Policy(u64),
    Driver(u64),
}

/// Bytes that count as committed while the driver is asked for them. Dropping it takes back all that
/// were not [confirmed](Self::confirm).
pub struct Charge<'a> {
    pub ledger: &'a mut Ledger,
    account: usize,
    unconfirmed: u64,
}

impl Budget {
    pub fn new(limit: u64, policies: impl Iterator<Item = SlabPolicy>) -> Self {
        let accounts = policies.map(|policy| Account { policy, committed: 0, slabs: 0 }).collect();
        let ledger = Padded(Mutex::new(Ledger { limit, accounts, ..Ledger::default() }));
        Self { limit: AtomicU64::new(limit), ledger }
    }

    pub fn limit(&self) -> u64 {
        self.limit.load(Relaxed)
    }

    /// The limit, if there is one.
    pub fn shown(&self) -> Option<u64> {
        Some(self.limit()).filter(|&limit| limit != u64::MAX)
    }

    pub fn set_limit(&self, ledger: &mut Ledger, limit: u64) {
        debug_assert!(ledger.committed <= limit);
        ledger.limit = limit;
        self.limit.store(limit, Relaxed);
    }

    pub fn ledger(&self) -> MutexGuard<'_, Ledger> {
        self.ledger.0.lock()
    }
}

impl Ledger {
    pub fn headroom(&self) -> u64 {
        self.limit - self.committed
    }

    /// What the driver has given it.
    pub fn held(&self) -> u64 {
        self.committed - self.asleep
    }

    pub fn held_by(&self, account: usize) -> u64 {
        self.accounts[account].committed
    }

    pub fn charge(&mut self, account: usize, bytes: u64) -> Result<Charge<'_>, Lack> {
        let Account { policy, committed, slabs } = self.accounts[account];
        let over_policy = (committed + bytes).saturating_sub(policy.largest_pool);
        if over_policy > 0 || slabs >= policy.most {
            return Err(Lack::Policy(over_policy.max(1)));
        }
        if bytes > self.headroom() {
            return Err(Lack::Budget(bytes - self.headroom()));
        }
        self.committed += bytes;
        self.accounts[account].committed += bytes;
        Ok(Charge { ledger: self, account, unconfirmed: bytes })
    }

    /// One page or slab has gone back to the driver.
    pub fn refund(&mut self, account: usize, bytes: u64) {
        self.take_off(account, bytes);
        self.decommits += 1;
    }

    /// A page that sleeps is not to wake.
    pub fn write_off(&mut self, account: usize, bytes: u64) {
        self.take_off(account, bytes);
        self.asleep -= bytes;
    }

    fn take_off(&mut self, account: usize, bytes: u64) {
        self.committed -= bytes;
        self.accounts[account].committed -= bytes;
    }

    /// Counts a slab or a virtual range in or out.
    pub fn count_slab(&mut self, account: usize, is_added: bool) {
        let slabs = &mut self.accounts[account].slabs;
        *slabs = if is_added { *slabs + 1 } else { *slabs - 1 };
    }

    pub fn slabs(&self) -> u64 {
        self.accounts.iter().map(|account| account.slabs).sum()
    }
}

impl Charge<'_> {
    /// The driver has given `count` pages or slabs of `size` bytes.
    pub fn confirm(&mut self, count: u64, size: u64) {
        self.unconfirmed -= count * size;
        self.ledger.peak = self.ledger.peak.max(self.ledger.committed - self.unconfirmed);
        self.ledger.commits += count;
    }
}

impl Drop for Charge<'_> {
    fn drop(&mut self) {
        self.ledger.take_off(self.account, self.unconfirmed);
    }
}
