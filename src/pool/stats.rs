//! What a pool says about itself.

use core::time::Duration;

use super::Outcome;
use crate::range::{Pending, Totals};
use crate::sync::shim::Ordering::Relaxed;
use crate::sync::shim::{AtomicU64, const_fn, repeat};
use crate::timeline::Frontier;
use crate::{Properties, Shortage};

/// A pool's accounts. The committed peak is exact. The rest is gathered piece by piece, and is exact
/// at rest, when `reserved_bytes + free_bytes + quarantined_bytes == committed_bytes + sleeping_bytes`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Stats {
    /// Bytes in live reservations and buffers.
    pub reserved_bytes: u64,
    /// Bytes that are cached, whether idle or pending.
    pub free_bytes: u64,
    /// The part of `free_bytes` that is not known to have completed.
    pub pending_bytes: u64,
    /// Bytes that a failed timeline may still touch.
    pub quarantined_bytes: u64,
    /// Bytes held from the backend.
    pub committed_bytes: u64,
    /// The most that `committed_bytes` has been.
    pub peak_committed_bytes: u64,
    /// The most that `committed_bytes` may be.
    pub budget: Option<u64>,
    /// Live reservations and buffers.
    pub reservations: u64,
    /// Slabs and virtual ranges held.
    pub slabs: u64,
    /// Tries that got memory which was used before.
    pub reused: u64,
    /// Tries that got memory with no earlier user.
    pub fresh: u64,
    /// Tries that got memory to wait for on the device.
    pub needs_wait: u64,
    /// Tries that found no room in the pool or the driver.
    pub exhausted: u64,
    /// Tries that the budget stopped.
    pub over_budget: u64,
    /// Pages and slabs obtained from the backend.
    pub commits: u64,
    /// Pages and slabs given back.
    pub decommits: u64,
    /// Driver events that the pool recorded on its own account.
    pub events: u64,
    /// Times that it made a stream wait for another.
    pub waits: u64,
    /// Driver events whose completion it asked to be woken for.
    pub stalls: u64,
    /// The most that `reserved_bytes` has been since the last reset, if the pool tracks that.
    pub peak_reserved_bytes: Option<u64>,
    /// Requests that have had to wait for memory, on the host or with their queue parked. The
    /// [`arena`](crate::arena) pools leave this and the next two at 0.
    pub blocked: u64,
    /// Those of them that are still waiting.
    pub blocked_now: u64,
    /// The sum of their waits so far.
    pub blocked_time: Duration,
    /// Bytes that the pool has given back for a sleep, and takes again when it wakes.
    pub sleeping_bytes: u64,
}

/// The requests that a pool, or one member of a pool set, can serve.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Capabilities {
    /// The kind of memory.
    pub properties: Properties,
    /// The smallest request that goes here.
    pub smallest: u64,
    /// The largest request that goes here. The budget may allow less.
    pub largest: u64,
    /// What every address is a multiple of.
    pub alignment: u64,
    /// The most alignment that a request may ask for.
    pub largest_alignment: u64,
}

/// Counts the outcomes that are off the fast path. Reuse is what remains of all hand-outs.
#[derive(Debug, Default)]
pub struct Outcomes {
    fresh: AtomicU64,
    needs_wait: AtomicU64,
    exhausted: AtomicU64,
    over_budget: AtomicU64,
}

impl Outcomes {
    const_fn! {
        pub fn new() -> Self {
            let [fresh, needs_wait, exhausted, over_budget] = repeat!(AtomicU64::new(0));
            Self { fresh, needs_wait, exhausted, over_budget }
        }
    }

    #[inline]
    pub fn count<T>(&self, outcome: Outcome<T>) -> Outcome<T> {
        let counter = match outcome {
            Outcome::Fresh(_) => &self.fresh,
            Outcome::NeedsWait(_) => &self.needs_wait,
            Outcome::Exhausted => &self.exhausted,
            Outcome::OverBudget => &self.over_budget,
            Outcome::Reused(_) | Outcome::CallAgain(_) => return outcome,
        };
        counter.fetch_add(1, Relaxed);
        outcome
    }

    /// Statistics with nothing yet about the backend.
    pub fn stats(&self, survey: &Survey) -> Stats {
        let totals = &survey.totals;
        let fresh = self.fresh.load(Relaxed) + totals.fresh;
        let needs_wait = self.needs_wait.load(Relaxed);
        Stats {
            reserved_bytes: totals.reserved,
            free_bytes: totals.idle + totals.pending,
            pending_bytes: totals.pending,
            quarantined_bytes: totals.quarantined,
            reservations: totals.reservations,
            reused: totals.handed_out.saturating_sub(fresh + needs_wait),
            fresh,
            needs_wait,
            exhausted: self.exhausted.load(Relaxed),
            over_budget: self.over_budget.load(Relaxed),
            ..Stats::default()
        }
    }
}

/// The sum of what heaps and fixed pools hold.
#[derive(Debug, Default)]
pub struct Survey {
    pub totals: Totals,
    pub pending_on: Frontier,
}

impl Survey {
    pub fn add(&mut self, other: Totals) {
        let totals = &mut self.totals;
        totals.reservations += other.reservations;
        totals.reserved += other.reserved;
        totals.idle += other.idle;
        totals.pending += other.pending;
        totals.quarantined += other.quarantined;
        totals.largest_free = totals.largest_free.max(other.largest_free);
        totals.handed_out += other.handed_out;
        totals.fresh += other.fresh;
    }

    pub fn note(&mut self, pending: Pending) {
        self.pending_on.insert(pending.next);
    }

    pub fn shortage(self, size: u64, over_budget: bool, budget: Option<u64>) -> Shortage {
        Shortage {
            size,
            over_budget,
            live_bytes: self.totals.reserved,
            pending_bytes: self.totals.pending,
            pending_on: self.pending_on,
            largest_free: self.totals.largest_free,
            budget,
            headroom: 0,
            subject: crate::error::Subject::Request,
            #[cfg(feature = "std")]
            live_by_tag: Vec::new(),
        }
    }
}
