//! The pool as its users hold it.

use std::fmt;
use std::sync::Arc;

use super::allocator::Fixed;
use super::shard::Kind;
use super::trim::is_timeout;
use super::{Core, Device, Footprint, Lane, PoolBuilder, Requester, Standing};
use crate::sync::dispatcher;
use crate::sync::shim::Ordering::Relaxed;
use crate::timeline::{Reach, Table};
use crate::{Capabilities, Deadline, Error, ErrorKind, Frontier, Notification, Os, Outcome};
use crate::{Request, Reservation, Result, Stats};

/// Memory of one device, under one budget. Clones share it.
///
/// Most programs allocate through a [`Queue`](crate::Queue). A runtime that tracks its own order
/// calls [`acquire`](Self::acquire) or [`allocate`](Self::allocate) with a [`Frontier`].
///
/// When the last clone and the last of its queues have gone, the pool closes. If buffers or work
/// are still outstanding then, a helper thread waits for them and gives the memory back, so that
/// neither this drop nor a buffer's has to wait.
#[derive(Clone)]
pub struct Pool {
    pub(crate) core: Arc<Core>,
    /// The first member, if it is fixed. Here its stacks are four dependent loads closer.
    pub(super) first: Option<Arc<Fixed>>,
    _closer: Arc<Closer>,
}

struct Closer(Option<Arc<Core>>);

impl Drop for Closer {
    fn drop(&mut self) {
        let Some(core) = self.0.take() else { return };
        if core.close(Deadline::NOW).is_err_and(|error| is_timeout(&error)) {
            // Buffers point into it, so it has to stay if no thread can be had.
            let core = std::mem::ManuallyDrop::new(core);
            _ = dispatcher::spawn(move || {
                let core = std::mem::ManuallyDrop::into_inner(core);
                // Whatever the answer, no reservation is live, and nobody is left to tell.
                let _ = core.close(Deadline::NEVER);
                core.pins.drain();
            });
        } else {
            core.pins.drain();
        }
    }
}

impl Pool {
    /// Starts to describe a pool of `device`'s memory.
    pub fn builder(device: &Device) -> PoolBuilder {
        PoolBuilder::new(device.state.clone())
    }

    pub(super) fn from_core(core: Core) -> Self {
        let core = Arc::new(core);
        core.device.add_pool(&core);
        let first = match &core.routes.first().shards[0].kind {
            Kind::Fixed(fixed) => Some(fixed.clone()),
            _ => None,
        };
        Self { _closer: Arc::new(Closer(Some(core.clone()))), first, core }
    }

    /// Tries once, for a requester that is ordered after `requester`. It never waits for memory.
    /// After a refusal, the [`notification`](Self::notification) is signalled when any memory that
    /// was pending completes.
    ///
    /// # Errors
    ///
    /// The request can never succeed ([`Invalid`](ErrorKind::Invalid),
    /// [`TooLarge`](ErrorKind::TooLarge), [`Unsupported`](ErrorKind::Unsupported),
    /// [`Quarantined`](ErrorKind::Quarantined), [`Closed`](ErrorKind::Closed)), or the backend failed.
    #[inline(always)]
    pub fn acquire(
        &self,
        request: impl Into<Request>,
        requester: &Frontier,
    ) -> Result<Outcome<Reservation<'_>>> {
        let request = request.into();
        if let Some(fixed) = &self.first
            && let Some(block) = self.core.acquire_block(fixed, &request, requester)
        {
            return Ok(Outcome::Reused(block));
        }
        self.search(request, requester)
    }

    #[cold]
    fn search(&self, request: Request, known: &Frontier) -> Result<Outcome<Reservation<'_>>> {
        let who = Requester { known, queue: None, lane: Lane::FIRST };
        Ok(self.core.attempt(&request, 1, who, Standing::default())?.outcome)
    }

    /// Waits until there is room, or the request's deadline passes. The result needs no wait.
    ///
    /// # Errors
    ///
    /// Those of [`acquire`](Self::acquire), at once. Otherwise [`TimedOut`](ErrorKind::TimedOut), or
    /// [`OutOfMemory`](ErrorKind::OutOfMemory) for a request that is
    /// [`pending_only`](Request::pending_only).
    pub fn allocate(
        &self,
        request: impl Into<Request>,
        requester: &Frontier,
    ) -> Result<Reservation<'_>> {
        let request = request.into();
        let who = Requester { known: requester, queue: None, lane: Lane::FIRST };
        self.core.block(&request, None, |standing| self.core.try_ready(&request, who, standing))
    }

    /// What a request would really take, by the arithmetic that [`acquire`](Self::acquire) uses.
    ///
    /// # Errors
    ///
    /// As for `acquire`, if the request can never succeed.
    pub fn conform(&self, request: impl Into<Request>) -> Result<Footprint> {
        Ok(
            match self.core.routes.target(&request.into(), Lane::FIRST, self.core.budget.limit())? {
                Some(at) => Footprint {
                    size: at.want.size,
                    alignment: at.want.alignment,
                    commit: at.commit,
                },
                None => Footprint { size: 0, alignment: 1, commit: 0 },
            },
        )
    }

    /// The requests that each member takes, in the order that they are tried.
    pub fn capabilities(&self) -> impl Iterator<Item = Capabilities> {
        self.core.routes.iter().map(|route| route.capabilities)
    }

    /// Commits memory to the first member ahead of need, until the pool holds at least `bytes`.
    ///
    /// # Errors
    ///
    /// [`TooLarge`](ErrorKind::TooLarge) if a limit is in the way,
    /// [`Unsupported`](ErrorKind::Unsupported) for a direct pool, [`Closed`](ErrorKind::Closed), or
    /// whatever the backend reports. What was committed by then stays.
    pub fn reserve(&self, bytes: u64) -> Result<()> {
        self.core.reserve(bytes)
    }

    /// Gives back idle pages and slabs until the pool holds `bytes` at most, or has no more to give.
    /// It does not wait for work: what is still pending goes at a later trim.
    ///
    /// # Errors
    ///
    /// Whatever the backend reports. Memory that it would not take is quarantined.
    pub fn trim(&self, bytes: u64) -> Result<()> {
        let trimmed = self.core.trim(&mut self.core.budget.ledger(), bytes).1;
        trimmed.and(self.core.cells.get().map_or(Ok(()), |cells| cells.trim(bytes)))
    }

    /// Changes the budget, and wakes blocked requests. To lower it, the pool is trimmed first.
    ///
    /// # Errors
    ///
    /// [`TooLarge`](ErrorKind::TooLarge) if the pool still holds more than `bytes` after the trim,
    /// or those of [`trim`](Self::trim). The budget then stays as it was.
    pub fn set_budget(&self, bytes: u64) -> Result<()> {
        let mut ledger = self.core.budget.ledger();
        if ledger.committed > bytes {
            self.core.trim(&mut ledger, bytes).1?;
        }
        if ledger.committed > bytes {
            let text =
                format!("the pool cannot get below {} bytes, so not to {bytes}", ledger.committed);
            return Err(Error::new(ErrorKind::TooLarge, text));
        }
        self.core.budget.set_limit(&mut ledger, bytes);
        self.core.notification.signal();
        Ok(())
    }

    /// Fails every present and later request, waits for all memory to be released and to complete,
    /// and gives it back.
    ///
    /// # Errors
    ///
    /// [`TimedOut`](ErrorKind::TimedOut): the pool stays closed, and this can be called again.
    /// [`Quarantined`](ErrorKind::Quarantined), or the backend's error, if some memory has to stay.
    pub fn close(&self, deadline: Deadline) -> Result<()> {
        let closed = self.core.close(deadline);
        closed.and(self.core.cells.get().map_or(Ok(()), |cells| cells.close(deadline)))
    }

    /// The accounts. This waits for a growth or trim that is under way, and calls no driver.
    pub fn stats(&self) -> Stats {
        let (core, waits) = (&self.core, self.core.line.waits());
        Stats {
            peak_reserved_bytes: core.meter.peak(),
            blocked_now: waits.now,
            blocked: waits.count,
            blocked_time: waits.time,
            ..self.with_counters(|| core.outcomes.stats(&core.survey()))
        }
    }

    /// For the `fencepool` command, and not stable: the statistics of the budget and the driver.
    /// Unlike `stats`, it merges nothing, so it has no effect on where later buffers go.
    #[doc(hidden)]
    pub fn peek_counters(&self) -> Stats {
        self.with_counters(Stats::default)
    }

    /// Likewise: the heaps' free bytes that have completed. It visits each that is not yet merged.
    #[doc(hidden)]
    pub fn peek_idle_bytes(&self) -> u64 {
        let nothing = Frontier::new();
        self.core
            .shards()
            .map(|shard| shard.allocator().within(&Reach::new(&nothing, &Table)))
            .sum()
    }

    /// `rest` runs under the ledger, so that no growth or trim comes between the two halves.
    fn with_counters(&self, rest: impl FnOnce() -> Stats) -> Stats {
        let (ledger, tally) = (self.core.budget.ledger(), &self.core.tally);
        Stats {
            committed_bytes: ledger.held(),
            sleeping_bytes: ledger.asleep,
            peak_committed_bytes: ledger.peak,
            budget: self.core.budget.shown(),
            slabs: ledger.slabs(),
            commits: ledger.commits,
            decommits: ledger.decommits,
            events: tally.events.load(Relaxed),
            waits: tally.waits.load(Relaxed),
            stalls: tally.stalls.load(Relaxed),
            ..rest()
        }
    }

    /// Signalled by anything in this pool that could change the answer to a request. Memory that
    /// others give back to the driver is not among those things.
    pub fn notification(&self) -> &Notification<Os> {
        &self.core.notification
    }
}

impl fmt::Debug for Pool {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Pool")
            .field("backend", &self.core.backend)
            .field("budget", &self.core.budget.shown())
            .finish_non_exhaustive()
    }
}
