//! Committing ahead of need, giving memory back, and closing. Only what has completed goes back
//! (promise 2).

use super::allocator::{Effort, Growth};
use super::backing::Denial;
use super::budget::{Lack, Ledger};
use super::{CLOSED, Core, Lane};
use crate::range::{LARGEST, Pending, Want};
use crate::sync::shim::Ordering::Relaxed;
use crate::{Deadline, Error, ErrorKind, Properties, Result};

impl Core {
    /// Commits to the first member until the pool holds `bytes`.
    pub(super) fn reserve(&self, bytes: u64) -> Result<()> {
        let (mut ledger, route) = (self.budget.ledger(), self.routes.first());
        let budget = self.budget.limit().min(LARGEST);
        self.check_open()?;
        if bytes > budget {
            return Err(Error::too_large(bytes, &"the budget", budget));
        }
        // Every request is to find this memory, so none goes to another shard.
        route.apart.store(0, Relaxed);
        route.spreads.store(false, Relaxed);
        while let Some(size) = bytes.checked_sub(ledger.committed).filter(|&size| size > 0) {
            let size = size.min(route.shards[0].backing.policy.largest);
            let want = Want { size, alignment: route.capabilities.alignment };
            let target = route.target(want, Lane::FIRST, false)?;
            match target.shard.grow(&mut ledger, &target.demand(None, Effort::Usual)) {
                Growth::Grew(_) => {}
                Growth::Denied(Denial::Failed(error), _) => return Err(error),
                Growth::Denied(Denial::Lack(Lack::Driver(_)), _) => {
                    return Err(Error::fixed(ErrorKind::OutOfMemory, "the driver has no room"));
                }
                _ => {
                    let name = &"what the pool's limits allow";
                    return Err(Error::too_large(bytes, name, ledger.committed));
                }
            }
        }
        Ok(())
    }

    /// Gives back what has completed, down to `goal`, and returns what is still pending. An error
    /// in one shard does not spare the others.
    pub(super) fn trim(&self, ledger: &mut Ledger, goal: u64) -> (Vec<Pending>, Result<()>) {
        self.poll_all(&self.pending());
        let (pending, mut result) = (self.pending(), Ok(()));
        for shard in self.shards() {
            result = result.and(shard.shrink(ledger, goal, &(0..0)));
            result = result.and(shard.allocator().unreserve(&shard.backing, ledger));
        }
        (pending, result)
    }

    /// Gives back up to `bytes` of idle memory of one kind, for another pool's sake, and returns how
    /// much. What the driver will not take is quarantined, and is not that pool's error.
    pub(super) fn spare(&self, kind: Properties, bytes: u64) -> u64 {
        let mut ledger = self.budget.ledger();
        self.poll_all(&self.pending());
        self.pending();
        let (before, goal) = (ledger.held(), ledger.committed.saturating_sub(bytes));
        for shard in self.shards().filter(|shard| shard.backing.memory.properties() == kind) {
            _ = shard.shrink(&mut ledger, goal, &(0..0));
        }
        before - ledger.held()
    }

    pub(super) fn close(&self, deadline: Deadline) -> Result<()> {
        self.state.fetch_or(CLOSED, Relaxed);
        self.notification.signal();
        self.pressure.end();
        let mut driver_error = None;
        let closed = self.notification.wait_until(deadline, || {
            // Asked first: once nothing is live, the trim sees every release.
            let live = self.shards().any(|shard| shard.allocator().has_live());
            let mut ledger = self.budget.ledger();
            let (pending, result) = self.trim(&mut ledger, 0);
            driver_error = driver_error.take().or(result.err());
            if ledger.committed == 0 && (ledger.slabs() == 0 || pending.is_empty() && !live) {
                return Some(Ok(()));
            }
            drop(ledger);
            if !live && pending.is_empty() && self.is_only_quarantine_left() {
                let text = "the pool keeps the memory that failed timelines may still touch";
                return Some(Err(Error::fixed(ErrorKind::Quarantined, text)));
            }
            // Nothing would tell it when to try those again.
            if !live && self.shards().any(|shard| !shard.backing.stuck.lock().is_empty()) {
                return driver_error.clone().map(Err);
            }
            self.arm(&pending);
            None
        });
        let timed_out = || Err(Error::short(ErrorKind::TimedOut, self.shortage(None)));
        let result = closed.unwrap_or_else(timed_out);
        driver_error.filter(|_| !result.as_ref().is_err_and(is_timeout)).map_or(result, Err)
    }

    fn is_only_quarantine_left(&self) -> bool {
        let totals = self.survey().totals;
        let spare = self.shards().any(|it| it.allocator().spare(&it.backing, &(0..0), 1) > 0);
        totals.quarantined > 0 && totals.reservations == 0 && !spare
    }
}

pub(super) fn is_timeout(error: &Error) -> bool {
    error.kind() == ErrorKind::TimedOut
}
