//! Allocation and free in stream order.

use super::Queue;
use crate::pool::{Allocation, Refusal, Requester, Standing};
use crate::{Buffer, DeviceWait, Outcome, Pool, Request, Reservation, Result};

impl Queue {
    /// Allocates for this queue's later work.
    ///
    /// It tries, in this order: memory that this queue is ordered after; memory that has completed;
    /// growth within the budget, giving back idle pages first if that makes room; a wait on the
    /// device; moving free pages together; blocking until the request's deadline.
    ///
    /// While a CUDA or HIP stream is being captured, the memory stays with the graph, whoever began
    /// the capture. One query of the driver finds that out.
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
        if self.is_in_capture()? {
            return Ok(self.alloc_captured(pool, request)?.moved());
        }
        self.alloc_plainly(pool, request)
    }

    /// With no regard to a capture.
    #[inline(always)]
    pub(super) fn alloc_plainly(&self, pool: &Pool, request: Request) -> Result<Buffer> {
        if !self.slot.completed.has_failed()
            && let Some((memory, address)) = pool.core.take_fast(&request, &self.client)
        {
            // SAFETY: this queue is ordered after the memory's earlier users.
            return Ok(unsafe {
                Buffer::new(memory, address, request.size, self.now(), self.slot)
            });
        }
        Ok(self.alloc_slowly(pool, request)?.moved())
    }

    /// For the C library, and not stable: the first step of [`alloc`](Self::alloc) alone. It never
    /// changes what the pool has committed.
    #[doc(hidden)]
    #[inline]
    pub fn alloc_at_hand(&self, request: Request) -> Option<Buffer> {
        if self.is_in_capture().unwrap_or(true) || self.slot.completed.has_failed() {
            return None;
        }
        let (memory, address) = self.pool.core.take_fast(&request, &self.client)?;
        // SAFETY: this queue is ordered after the memory's earlier users.
        Some(unsafe { Buffer::new(memory, address, request.size, self.now(), self.slot) })
    }

    #[cold]
    fn alloc_slowly(&self, pool: &Pool, request: Request) -> Result<Buffer> {
        let reservation = pool.core.block(&request, Some(self.slot), |standing| {
            self.try_reserve(pool, request, standing)
        })?;
        Ok(self.buffer_of(reservation, request.size))
    }

    /// As [`alloc`](Self::alloc), but the task waits for room, and not the thread. It runs on any
    /// executor. Dropping the future loses nothing, since only the poll that ends it takes memory.
    ///
    /// The pool's time-out starts at the first poll. A poll may call the driver, to grow the pool.
    /// The waker is called by a helper thread, which lives while any such request waits. In a
    /// [fair](crate::PoolBuilder::fair) pool, a future that is no longer polled keeps its place in
    /// the line until it is dropped.
    ///
    /// # Errors
    ///
    /// As for `alloc`.
    pub async fn alloc_async(&self, request: impl Into<Request>) -> Result<Buffer> {
        let (pool, request) = (&self.pool, request.into());
        let reservation = pool.core.suspend(&request, Some(self.slot), |standing| {
            self.try_reserve(pool, request, standing)
        });
        Ok(self.kept_if_captured(self.buffer_of(reservation.await?, request.size)))
    }

    /// One try, for a range that the queue is then ordered after. If the request is in line,
    /// whatever could change a refusal signals the pool.
    pub(super) fn try_reserve<'p>(
        &self,
        pool: &'p Pool,
        request: Request,
        standing: Standing,
    ) -> Result<Result<Reservation<'p>, Refusal>> {
        let device_wait = request.device_wait.or(Some(DeviceWait::AfterGrowth));
        let answer = self.attempt(pool, Request { device_wait, ..request }, 1, standing)?;
        let refusal = answer.refusal;
        Ok(match answer.outcome {
            Outcome::Reused(reservation) | Outcome::Fresh(reservation) => Ok(reservation),
            Outcome::NeedsWait(reservation) => {
                // If the wait is off, dropping the reservation signals, which brings the next try.
                match self.try_order_after(reservation.frontier(), &pool.core.tally)? {
                    true => Ok(reservation),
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
        let request = request.into();
        self.pool
            .core
            .block(&request, Some(self.slot), |standing| self.try_many(request, count, standing))
    }

    /// [`alloc_many`](Self::alloc_many) as a future, like [`alloc_async`](Self::alloc_async).
    ///
    /// # Errors
    ///
    /// As for `alloc_many`.
    pub async fn alloc_many_async(
        &self,
        request: impl Into<Request>,
        count: u64,
    ) -> Result<Vec<Buffer>> {
        let request = request.into();
        self.pool
            .core
            .suspend(&request, Some(self.slot), |standing| self.try_many(request, count, standing))
            .await
    }

    fn try_many(
        &self,
        request: Request,
        count: u64,
        standing: Standing,
    ) -> Result<Result<Vec<Buffer>, Refusal>> {
        match (count, request.size) {
            (0, _) => return Ok(Ok(Vec::new())),
            (_, 0) => return Err(crate::Error::invalid("the blocks asked for are empty")),
            _ => {}
        }
        let answer =
            self.attempt(&self.pool, Request { device_wait: None, ..request }, count, standing)?;
        let refusal = answer.refusal;
        let all = answer.outcome.ready().map(|first| [first].into_iter().chain(answer.more));
        let buffer = |it| self.kept_if_captured(self.buffer_of(it, request.size));
        Ok(all.map(|all| all.map(buffer).collect()).ok_or(refusal))
    }

    fn attempt<'p>(
        &self,
        pool: &'p Pool,
        request: Request,
        count: u64,
        standing: Standing,
    ) -> Result<crate::pool::Answer<'p>> {
        self.check()?;
        let known = match standing.is_in_line {
            true => self.track.known.watch(&pool.core.notification),
            false => self.track.known.get(),
        };
        let who = Requester { known: &known, queue: Some(self.timeline), lane: self.client.lane() };
        pool.core.attempt(&request.uncapped(), count, who, standing)
    }

    /// Every new buffer that is not private to a graph passes through here.
    pub(super) fn kept_if_captured(&self, buffer: Buffer) -> Buffer {
        self.keep_if_captured(|| buffer.clone());
        buffer
    }

    /// The queue is ordered after the reservation's birth, so its open epoch stands for that.
    pub(super) fn buffer_of(&self, reservation: Reservation<'_>, len: u64) -> Buffer {
        let (address, memory) = (reservation.address(), Allocation::of(reservation));
        let is_recorded = memory.is_recorded();
        // SAFETY: the reservation had that address and length.
        let buffer = unsafe { Buffer::new(memory, address, len, self.now(), self.slot) };
        if is_recorded {
            buffer.shared();
        }
        buffer
    }

    /// Frees `buffer` in this queue's order: work enqueued here so far may still use it.
    ///
    /// On the queue that it came from, this is the same as dropping it. On another, its home queue
    /// counts only up to the allocation, unless it declared a use. If this queue has declared none,
    /// the call does so as [`record_use`](Self::record_use) would, and like that may allocate.
    #[inline(always)]
    pub fn free(&self, buffer: Buffer) {
        let birth = buffer.birth();
        if birth.timeline() != self.timeline || !self.slot.is_tenant(birth.epoch()) {
            self.free_visitor(buffer.moved());
        }
    }

    #[inline(never)]
    fn free_visitor(&self, buffer: Buffer) {
        // Asked before the epoch is read, so that the epoch is not from ahead of the wait.
        let ordered = self.is_after(buffer.birth()).unwrap_or(false);
        buffer.free_elsewhere(self.now(), ordered);
    }
}
