//! What a pool is asked for, and the ways in which it answers.

use crate::range::{Claim, Cursor, LARGEST, Want, Work};
use crate::timeline::{Progress, Reach};
use crate::{Deadline, Error, Properties, Result};

/// No request may ask for more alignment than this.
pub const LARGEST_ALIGNMENT: u64 = 1 << 30;

/// A size, with options. A plain `u64` converts to one.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Request {
    pub(crate) size: u64,
    pub(crate) alignment: u64,
    pub(crate) properties: Properties,
    pub(crate) dedicated: bool,
    pub(crate) growth: bool,
    pub(crate) device_wait: Option<DeviceWait>,
    pub(crate) deadline: Option<Deadline>,
    pub(crate) pending_only: bool,
    pub(crate) priority: u8,
    pub(crate) tag: Option<&'static str>,
    pub(crate) work: Work,
    pub(crate) resume: Cursor,
    pub(crate) place: Option<Place>,
}

/// The growable buffer that a request adds pages to: its member, and its index there.
#[derive(Clone, Copy, Debug)]
pub struct Place {
    pub route: u32,
    pub index: core::num::NonZeroU32,
}

/// Whether a request may get memory that it has to wait for on the device.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum DeviceWait {
    /// It may not. This is the default of `acquire`.
    Never,
    /// Only if the pool cannot grow. This is the default of a queue.
    AfterGrowth,
    /// Rather than grow the pool.
    BeforeGrowth,
}

/// Where a request whose work was capped goes on. See [`Request::work`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Resume(pub(crate) Cursor);

impl Request {
    /// `size` bytes of any memory. Size 0 is legal, and takes nothing from the pool.
    #[inline]
    pub const fn new(size: u64) -> Self {
        Self {
            size,
            alignment: 1,
            properties: Properties::ANY,
            dedicated: false,
            growth: true,
            device_wait: None,
            deadline: None,
            pending_only: false,
            priority: 0,
            tag: None,
            work: Work::UNLIMITED,
            resume: Cursor::START,
            place: None,
        }
    }

    /// What the address must be a multiple of: a power of two, up to 2³⁰. The pool's own alignment
    /// applies in any case.
    #[inline]
    pub const fn alignment(self, alignment: u64) -> Self {
        Self { alignment, ..self }
    }

    /// The kind of memory.
    #[inline]
    pub const fn properties(self, properties: Properties) -> Self {
        Self { properties, ..self }
    }

    /// Whether the request gets a slab to itself.
    #[inline]
    pub const fn dedicated(self, dedicated: bool) -> Self {
        Self { dedicated, ..self }
    }

    /// Whether the pool may commit more memory for it. By default it may.
    #[inline]
    pub const fn growth(self, growth: bool) -> Self {
        Self { growth, ..self }
    }

    /// Whether it may get memory that is still pending.
    #[inline]
    pub const fn device_wait(self, when: DeviceWait) -> Self {
        Self { device_wait: Some(when), ..self }
    }

    /// When a blocking call gives up. By default that is after the pool's time-out, or never.
    #[inline]
    pub const fn deadline(self, deadline: Deadline) -> Self {
        Self { deadline: Some(deadline), ..self }
    }

    /// Whether a blocking call waits only for memory that has been released already, and fails with
    /// [`OutOfMemory`](crate::ErrorKind::OutOfMemory) once none is pending. Set it where no other
    /// thread is going to release anything.
    #[inline]
    pub const fn pending_only(self, pending_only: bool) -> Self {
        Self { pending_only, ..self }
    }

    /// While this request is blocked, none of a lower priority is served, and it never waits behind
    /// one. The default is 0, the lowest. Give a higher one to work that frees memory when it ends
    /// than to work that has yet to start.
    #[cfg(feature = "std")]
    #[inline]
    pub const fn priority(self, priority: u8) -> Self {
        Self { priority, ..self }
    }

    /// Counts the memory under this name in [`Pool::live_by_tag`](crate::Pool::live_by_tag), and in
    /// the error of a request or a `close` that times out. A request with a tag leaves the fast path.
    /// A growable buffer has the tag that it was made with, whatever the requests that resize it say.
    #[cfg(feature = "std")]
    #[inline]
    pub const fn tag(self, tag: &'static str) -> Self {
        Self { tag: Some(tag), ..self }
    }

    /// Caps the deferred work (filing releases, merging, searching) that one `acquire` does on a
    /// heap or an [`arena`](crate::arena) pool, in steps that each take logarithmic time at worst. 0
    /// counts as 1. When the steps run out, the outcome is [`CallAgain`](Outcome::CallAgain).
    /// Blocking calls ignore the cap.
    #[inline]
    pub const fn work(self, steps: u32) -> Self {
        Self { work: Work(if steps == 0 { 1 } else { steps as u64 }), ..self }
    }

    /// Goes on where the same request left off.
    #[inline]
    pub const fn resume(self, from: Resume) -> Self {
        Self { resume: from.0, ..self }
    }

    /// The same request for a blocking call.
    pub(crate) fn uncapped(self) -> Self {
        Self { work: Work::UNLIMITED, resume: Cursor::START, ..self }
    }

    pub(crate) fn allows_wait(&self) -> bool {
        self.device_wait.is_some_and(|when| when != DeviceWait::Never)
    }

    /// The size and alignment in whole granules. A granule is a power of two, and no larger than
    /// the largest alignment.
    #[inline]
    pub(crate) fn want(&self, granule: u64) -> Result<Want> {
        check_alignment(self.alignment)?;
        if self.size > LARGEST {
            return Err(Error::too_large(self.size, &"the largest range of any pool", LARGEST));
        }
        let size = (self.size + (granule - 1)) & !(granule - 1);
        Ok(Want { size, alignment: self.alignment.max(granule) })
    }
}

#[inline]
pub fn check_alignment(alignment: u64) -> Result<()> {
    match alignment.is_power_of_two() && alignment <= LARGEST_ALIGNMENT {
        true => Ok(()),
        false => Err(Error::invalid("the alignment is not a power of two from 1 to 2^30")),
    }
}

impl From<u64> for Request {
    #[inline]
    fn from(size: u64) -> Self {
        Self::new(size)
    }
}

/// How `acquire` answers a request that could succeed at some time.
#[derive(Debug)]
#[must_use]
#[non_exhaustive]
pub enum Outcome<T> {
    /// Memory that was used before, and is safe for the requester now.
    Reused(T),
    /// Memory with no earlier user.
    Fresh(T),
    /// Memory that is safe once the requester has waited for its
    /// [`frontier`](crate::Reservation::frontier). Dropped unused, it keeps that frontier.
    NeedsWait(T),
    /// No room now, in the pool or the driver. Try again after a notification.
    Exhausted,
    /// Room would pass the budget. Try again after a notification.
    OverBudget,
    /// The cap on work was reached. Call again at once, with [`Request::resume`].
    CallAgain(Resume),
}

impl<T> Outcome<T> {
    /// The memory, if it needs no wait.
    #[inline]
    pub fn ready(self) -> Option<T> {
        match self {
            Self::Reused(granted) | Self::Fresh(granted) => Some(granted),
            _ => None,
        }
    }

    /// The memory, even if it needs a wait.
    pub(crate) fn granted(self) -> Option<T> {
        match self {
            Self::NeedsWait(granted) => Some(granted),
            other => other.ready(),
        }
    }
}

/// The outcome of a claim, for a requester that may use what is within `safe` with no wait.
pub fn classify<T>(
    claim: Claim,
    safe: &Reach<'_, impl Progress>,
    wrap: impl FnOnce(Claim) -> T,
) -> Outcome<T> {
    if !claim.birth.points().iter().all(|&point| safe.covers(point)) {
        Outcome::NeedsWait(wrap(claim))
    } else if claim.fresh {
        Outcome::Fresh(wrap(claim))
    } else {
        Outcome::Reused(wrap(claim))
    }
}
