//! Allocation that runs in the queue's order, and parks the queue in place of the thread.
//!
//! A parked allocation is a wait for the next value of the queue's *gate*, a semaphore of its own.
//! It starts to ask for memory when the queue has got there, and signals the gate when it has some.
//! Behind any gate, its own or the user's, an allocation is always parked: memory taken early could
//! be what the work ahead of the signal needs.

use super::track::is_gated;
use super::{Queue, Track};
use crate::buffer::{Backing, Shared, Transient, Unbound};
use crate::pool::{Allocation, Bell, Lane, Requester, Standing, Wait};
use crate::sync::Job;
use crate::timeline::{Point, Slot};
use crate::{Buffer, Deadline, Error, ErrorKind, Pool, Request, Result, Semaphore};

/// The semaphore, and the last value that the queue waits for.
pub(super) type Gate = Option<(Semaphore, u64)>;

struct Parked {
    /// `None` once it has ended.
    unbound: Option<Unbound>,
    pool: Pool,
    request: Request,
    lane: Lane,
    slot: &'static Slot,
    /// The work ahead of it, and the first epoch behind it.
    ahead: Point,
    behind: u64,
    gate: (Semaphore, u64),
    /// From its first try on.
    wait: Option<Wait>,
    /// A try has begun and not returned.
    is_trying: bool,
}

impl Queue {
    /// Allocates in this queue's order, and never blocks. The buffer exists at once, and work finds
    /// its memory through its [`handle`](Buffer::handle). It is used and freed like any other.
    ///
    /// If there is no room, the queue is parked here until there is, while the caller goes on to
    /// enqueue more, the frees that make the room among it. A helper thread waits for that, and
    /// lives while any request does. The pool's time-out starts when the queue has got this far. If
    /// the allocation then fails, the queue fails with its error.
    ///
    /// ```
    /// use fencepool::{Deadline, Device, Pool};
    ///
    /// let pool = Pool::builder(&Device::host()).budget(2 << 20).build()?;
    /// let queue = pool.queue()?;
    /// let all = queue.alloc(2 << 20)?;
    /// let later = queue.alloc_transient(1 << 20)?; // parks the queue
    /// queue.submit([&later], |[bytes]| bytes.fill(7))?;
    /// assert!(later.handle()?.memory()?.is_none());
    /// let other = pool.queue()?;
    /// other.free(all); // not on `queue`, where the free would be behind the allocation
    /// assert_eq!(later.read_bytes(Deadline::NEVER, |bytes| bytes[0])?, 7);
    /// # Ok::<(), fencepool::Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// Those of [`Pool::acquire`] and [`record`](Self::record).
    /// [`Unsupported`](ErrorKind::Unsupported) if the device has no pinned memory for the handle, or
    /// if the queue has to be parked and its stream cannot wait for the host.
    pub fn alloc_transient(&self, request: impl Into<Request>) -> Result<Buffer> {
        self.transient_in(&self.pool, request.into())
    }

    pub(super) fn transient_in(&self, pool: &Pool, request: Request) -> Result<Buffer> {
        self.check()?;
        let (transient, unbound) = Transient::new(pool, &request)?;
        let at_once = match request.size != 0 && self.track.known.read(is_gated) {
            true => None,
            false => self.try_reserve(pool, request, Standing::default())?.ok(),
        };
        match at_once {
            Some(reservation) => {
                let address = reservation.address();
                // SAFETY: the queue is ordered after the reservation, and the birth is read later.
                unsafe { unbound.bind(Allocation::of(reservation), address) };
            }
            None => self.park(pool, request, unbound)?,
        }
        let backing = Backing::Transient(transient);
        // SAFETY: the open epoch is behind the memory's earlier users, or behind the gate.
        let shared = unsafe { Shared::new(backing, (0, request.size), self.now(), self.slot) };
        Ok(self.kept_if_captured(Buffer::from_shared(shared)))
    }

    fn park(&self, pool: &Pool, request: Request, unbound: Unbound) -> Result<()> {
        // Held until the wait is enqueued, so that the values are in the stream's order.
        let mut gate = self.gate.lock();
        let (semaphore, last) = match &mut *gate {
            Some(gate) => gate,
            none => none.insert((Semaphore::new(0)?, 0)),
        };
        let ahead = self.record()?;
        *last += 1;
        self.order_after_value(&semaphore.at(*last))?;
        let mut parked = Parked {
            unbound: Some(unbound),
            pool: pool.clone(),
            request,
            lane: self.client.lane(),
            slot: self.slot,
            ahead: ahead.point(),
            behind: self.now().epoch(),
            gate: (semaphore.clone(), *last),
            wait: None,
            is_trying: false,
        };
        drop(gate);
        // If no thread can be had, the job is dropped, which fails the queue.
        let job = Job::new(move |job| parked.run(job))?;
        // The report may come under any of the caller's locks, so the work is left to the job.
        Track::notify(self.slot, &ahead.closed, move || job.post());
        Ok(())
    }
}

impl Parked {
    /// Tries once. Returns the deadline if it has to try again.
    fn run(&mut self, job: Job) -> Option<Deadline> {
        let (pool, request, slot) = (self.pool.clone(), self.request, self.slot);
        let core = &pool.core;
        let join =
            || Wait::new(core, &request, core.deadline(&request), (Bell::Parked(job), Some(slot)));
        let who = Requester { known: &self.ahead.into(), queue: None, lane: self.lane };
        self.is_trying = true;
        let ended = match self.wait.take().map_or_else(join, Ok) {
            Ok(wait) => self.wait.insert(wait).step(|standing| {
                slot.check()?;
                core.try_ready(&request, who, standing)
            }),
            Err(error) => Ok(Err(error)),
        };
        self.is_trying = false;
        match ended {
            Err(until) => return Some(until),
            Ok(Ok(reservation)) => {
                let address = reservation.address();
                // SAFETY: the memory's earlier users have completed, and the birth is behind the gate.
                unsafe { self.unbound.take()?.bind(Allocation::of(reservation), address) };
                // It fails only if an earlier allocation did, which has failed the queue.
                _ = self.gate.0.signal(self.gate.1);
            }
            Ok(Err(error)) => self.fail(error),
        }
        None
    }

    fn fail(&mut self, error: Error) {
        if let Some(unbound) = self.unbound.take() {
            unbound.fail(error.clone());
            // First, since a stream that cannot skip its work runs on once the gate has failed.
            self.slot.fail(self.behind, error.clone());
            self.gate.0.fail(error);
        }
    }
}

impl Drop for Parked {
    fn drop(&mut self) {
        let cause = match self.is_trying {
            true => {
                "the pressure callback, or other code that the pool calls, panicked during a \
                     transient allocation"
            }
            false => "no thread could run a transient allocation",
        };
        self.fail(Error::fixed(ErrorKind::Failed, cause));
    }
}
