//! Allocation and free in stream order.

use super::Queue;
use crate::pool::{Lease, Refusal, Requester, Turn};
use crate::{Buffer, DeviceWait, Outcome, Pool, Request, Reservation, Result};

impl Queue {
    /// Allocates for this queue's later work.
    ///
    /// It tries, in this order: memory that this queue is ordered after; memory that has completed;
    /// growth within the budget, giving back idle pages first if that makes room; a wait on the
    /// device; blocking until the request's deadline.
    ///
    /// # Errors
    ///
    /// Those of [`Pool::allocate`], or the queue's error if it has failed.
    #[inline(always)]
    pub fn alloc(&self, request: impl Into<Request>) -> Result<Buffer> {
        self.alloc_in(&self.pool, request.into())
    }

    #[inline(always)]
    pub(super) fn alloc_in(&self, pool: &Pool, request: Request) -> Result<Buffer> {
        if !self.slot.completed.has_failed()
            && let Some((lease, address)) = pool.core.take_own(&request, self.timeline, self.lane)
        {
            // SAFETY: the lease is new, and its last user was this queue.
            return Ok(unsafe { Buffer::new(lease, address, request.size, self.now(), self.slot) });
        }
        self.alloc_slowly(pool, request)
    }

    #[cold]
    fn alloc_slowly(&self, pool: &Pool, request: Request) -> Result<Buffer> {
        pool.core.block(&request, |turn| self.try_alloc(pool, request, turn))
    }

    /// One try. If the turn is a blocked one, whatever could change a refusal signals the pool.
    pub(super) fn try_alloc(
        &self,
        pool: &Pool,
        request: Request,
        turn: &Turn,
    ) -> Result<Result<Buffer, Refusal>> {
        let device_wait = request.device_wait.or(Some(DeviceWait::AfterGrowth));
        let answer = self.attempt(pool, Request { device_wait, ..request }, 1, turn)?;
        let refusal = answer.refusal();
        Ok(match answer.outcome {
            Outcome::Reused(reservation) | Outcome::Fresh(reservation) => {
                Ok(self.buffer_of(reservation, request.size))
            }
            Outcome::NeedsWait(reservation) => {
                // If the wait is off, dropping the reservation signals, which brings the next try.
                match self.try_order_after(reservation.frontier(), &pool.core.tally)? {
                    true => Ok(self.buffer_of(reservation, request.size)),
                    false => Err(Refusal::MOMENTARY),
                }
            }
            _ => Err(refusal),
        })
    }

    /// Allocates `count` blocks of a fixed pool, all or none, so that requests which each hold some
    /// and need more cannot deadlock. It adds no wait on the device.
    ///
    /// # Errors
    ///
    /// As for [`alloc`](Self::alloc). [`Unsupported`](crate::ErrorKind::Unsupported) if several are
    /// asked of a member that is not fixed, and [`Invalid`](crate::ErrorKind::Invalid) if they are
    /// empty.
    pub fn alloc_many(&self, request: impl Into<Request>, count: u64) -> Result<Vec<Buffer>> {
        let request = Request { device_wait: None, ..request.into() };
        match (count, request.size) {
            (0, _) => return Ok(Vec::new()),
            (_, 0) => return Err(crate::Error::invalid("the blocks asked for are empty")),
            _ => {}
        }
        self.pool.core.block(&request, |turn| {
            let answer = self.attempt(&self.pool, request, count, turn)?;
            let refusal = answer.refusal();
            let all = answer.outcome.ready().map(|first| [first].into_iter().chain(answer.more));
            Ok(all
                .map(|all| all.map(|each| self.buffer_of(each, request.size)).collect())
                .ok_or(refusal))
        })
    }

    fn attempt<'p>(
        &self,
        pool: &'p Pool,
        request: Request,
        count: u64,
        turn: &Turn,
    ) -> Result<crate::pool::Answer<'p>> {
        if turn.blocked {
            // Its failure and the growth of its frontier wake every watcher, whatever the epoch.
            self.slot.watch(u64::MAX, &pool.core.notification);
        }
        self.slot.check()?;
        let known = self.track.known();
        let who = Requester { known: &known, queue: Some(self.timeline), lane: self.lane };
        pool.core.attempt(&request.uncapped(), count, who, turn)
    }

    /// The queue is ordered after the reservation's birth, so its open epoch stands for that.
    pub(super) fn buffer_of(&self, reservation: Reservation<'_>, len: u64) -> Buffer {
        let address = reservation.address();
        // SAFETY: the lease takes over from the reservation.
        unsafe { Buffer::new(Lease::new(reservation).0, address, len, self.now(), self.slot) }
    }

    /// Frees `buffer` in this queue's order: work enqueued here so far may still use it.
    ///
    /// On the queue that it came from, this is the same as dropping it. On another, its home queue
    /// counts only up to the allocation, unless it declared a use.
    #[inline(always)]
    pub fn free(&self, buffer: Buffer) {
        let birth = buffer.birth();
        if birth.timeline() != self.timeline || !self.slot.is_tenant(birth.epoch()) {
            self.free_visitor(buffer);
        }
    }

    #[inline(never)]
    fn free_visitor(&self, buffer: Buffer) {
        // Asked before the epoch is read, so that the epoch is not from ahead of the wait.
        let ordered = self.is_after(buffer.birth()).unwrap_or(false);
        buffer.free_elsewhere(self.now(), ordered);
    }
}
