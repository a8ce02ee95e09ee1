//! The static profile: pools over memory and metadata that the caller supplies.
//!
//! They need neither `std` nor `alloc`, start no thread and call no driver. The caller numbers its
//! [`timeline`]s, reports their progress, and supplies the clock, futex and lock as a [`Platform`].
//! The arena is only ever named by address, so it may be memory that the CPU cannot touch.
//!
//! ```
//! use core::mem::MaybeUninit;
//! use fencepool::arena::{self, Arena, Heap};
//! use fencepool::{Frontier, Os, Outcome};
//!
//! let mut metadata = [MaybeUninit::uninit(); arena::heap_metadata_size(16)];
//! let pool = Heap::<Os>::new(Arena::new(0x8000_0000, 4096, 256), 16, &mut metadata)?;
//! let (dma, anyone) = (arena::timeline(0).unwrap(), Frontier::new());
//!
//! pool.allocate(4096, &anyone)?.release(dma.at(1));
//! assert!(matches!(pool.acquire(4096, &anyone)?, Outcome::Exhausted));
//! pool.complete(dma.at(1));
//! assert!(matches!(pool.acquire(4096, &anyone)?, Outcome::Reused(_)));
//! # Ok::<(), fencepool::Error>(())
//! ```

#[cfg(not(loom))]
#[doc(hidden)]
#[path = "statics.rs"]
#[allow(missing_docs, missing_debug_implementations, clippy::new_without_default)]
pub mod __private;
mod fixed;
mod heap;
mod metadata;

pub use fixed::{Fixed, fixed_metadata_size};
pub use heap::{Heap, heap_metadata_size};

use crate::pool::{LARGEST_ALIGNMENT, Outcomes, Survey};
use crate::range::LARGEST;
use crate::sync::shim::{const_fn, repeat};
use crate::timeline::Completed;
use crate::{Deadline, Error, ErrorKind, Notification, Outcome, Platform, Point};
use crate::{Request, Result, Stats, Timeline};

/// How many timelines these pools know. Any other has failed, as far as they are concerned.
pub const TIMELINES: usize = Timeline::OWN as usize;

/// The caller's timeline of this number, if that is below [`TIMELINES`].
pub const fn timeline(number: usize) -> Option<Timeline> {
    if number < TIMELINES { Some(Timeline(number as u32)) } else { None }
}

/// The memory that a pool hands out.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Arena {
    address: u64,
    size: u64,
    alignment: u64,
}

impl Arena {
    /// `size` bytes from `address`. Every reservation's address and size is a multiple of
    /// `alignment`, a power of two up to 2³⁰, and so must these two be. `size` is from 1 to 2⁴⁷,
    /// and `address` is below 2⁶⁴ − 2⁴⁹.
    pub const fn new(address: u64, size: u64, alignment: u64) -> Self {
        Self { address, size, alignment }
    }

    const fn check(self) -> Result<(), &'static str> {
        if !self.alignment.is_power_of_two() || self.alignment > LARGEST_ALIGNMENT {
            return Err("the alignment is not a power of two from 1 to 2^30");
        }
        if (self.address | self.size) & (self.alignment - 1) != 0 {
            return Err("the arena's address or size is not a multiple of its alignment");
        }
        if self.size == 0 || self.size > LARGEST {
            return Err("the arena's size is not from 1 to 2^47 bytes");
        }
        // The margin keeps every sum of an address, a size and an alignment from overflowing.
        if self.address > u64::MAX - 4 * LARGEST {
            return Err("the arena's address is not below 2^64 - 2^49");
        }
        Ok(())
    }
}

type Timelines = [Completed; TIMELINES];

/// What both pools have.
struct Common<P> {
    arena: Arena,
    timelines: Timelines,
    notification: Notification<P>,
    outcomes: Outcomes,
}

impl<P: Platform> Common<P> {
    const_fn! {
        fn new(arena: Arena) -> Self {
            let timelines = repeat!(Completed::new());
            Self { arena, timelines, notification: Notification::new(), outcomes: Outcomes::new() }
        }
    }

    fn complete(&self, point: Point) {
        if let Some(completed) = self.timelines.get(point.timeline().0 as usize) {
            completed.advance(point.epoch());
            self.notification.signal();
        }
    }

    fn fail(&self, timeline: Timeline) {
        if let Some(completed) = self.timelines.get(timeline.0 as usize) {
            completed.fail();
            self.notification.signal();
        }
    }

    fn recover(&self, point: Point, refile: impl FnOnce()) {
        if let Some(completed) = self.timelines.get(point.timeline().0 as usize) {
            completed.recover(point.epoch());
            refile();
            self.notification.signal();
        }
    }

    fn stats(&self, survey: &Survey, committed: u64) -> Stats {
        let stats = self.outcomes.stats(survey);
        Stats { committed_bytes: committed, peak_committed_bytes: committed, slabs: 1, ..stats }
    }

    /// Blocking allocation: `acquire` until it gives something, with a sleep between tries.
    fn block<T>(
        &self,
        request: Request,
        mut acquire: impl FnMut(Request) -> Result<Outcome<T>>,
        survey: impl Fn() -> Survey,
    ) -> Result<T> {
        let request = Request { device_wait: None, ..request.uncapped() };
        let short = |kind| Error::short(kind, survey().shortage(request.size, false, None));
        let found =
            self.notification.wait_until(request.deadline.unwrap_or(Deadline::NEVER), || {
                // Asked first, so that work which completes in between is seen by the search.
                let hopeless = request.pending_only && survey().totals.pending == 0;
                let found = acquire(request).map(Outcome::ready).transpose();
                found.or_else(|| hopeless.then(|| Err(short(ErrorKind::OutOfMemory))))
            });
        found.unwrap_or_else(|| Err(short(ErrorKind::TimedOut)))
    }
}

/// The methods that both pools have, word for word.
macro_rules! common_methods {
    () => {
        /// Waits until there is room, or the request's deadline passes. The result needs no wait.
        ///
        /// # Errors
        ///
        /// Those of [`acquire`](Self::acquire), at once. Otherwise
        /// [`TimedOut`](crate::ErrorKind::TimedOut), or
        /// [`OutOfMemory`](crate::ErrorKind::OutOfMemory) for a request that is
        /// [`pending_only`](Request::pending_only).
        pub fn allocate(
            &self,
            request: impl Into<Request>,
            requester: &Frontier,
        ) -> Result<Reservation<'_>> {
            let acquire = |request| self.acquire(request, requester);
            self.common.block(request.into(), acquire, || self.survey())
        }

        /// Reports that a timeline has reached `point`, and wakes blocked requests. It does not wait
        /// or take a lock. It changes nothing if the timeline is past `point` already, or has failed.
        pub fn complete(&self, point: Point) {
            self.common.complete(point);
        }

        /// Reports that a timeline will get no further. Memory that waits for it is quarantined.
        pub fn fail(&self, timeline: Timeline) {
            self.common.fail(timeline);
        }

        /// Ends a timeline's failure, and reports that it has reached `point`. Call it once the
        /// device has been reset, so that no work up to `point` will touch memory again. What that
        /// work held in quarantine is free, and the timeline's later epochs can be used.
        pub fn recover(&self, point: Point) {
            self.common.recover(point, || self.refile());
        }

        /// Signalled by anything that could change the answer to a request.
        pub fn notification(&self) -> &Notification<P> {
            &self.common.notification
        }

        /// The accounts. This takes time in proportion to the ranges.
        pub fn stats(&self) -> Stats {
            self.common.stats(&self.survey(), self.common.arena.size)
        }
    };
}
use common_methods;
