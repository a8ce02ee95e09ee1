//! A reservation that does not borrow its pool, and the steady path of a queue.
//!
//! Counting references to the pool would cost two contended writes for each buffer. Instead:
//!
//! 1. Tear-down frees a part only when none of its reservations is live, so a lease keeps its part
//!    alive up to the step that publishes its release.
//! 2. A release either ends with that step, or takes a pin before it. Tear-down waits out the pins.

use std::num::NonZeroU32;
use std::ptr::NonNull;

use super::part::Shape;
use super::{Core, GRANULE, Part};
use crate::pool::Source;
use crate::range::Claim;
use crate::timeline::{Frontier, Point, Table, Timeline};
use crate::{Request, Reservation};

/// Names a live reservation. It is `Copy`, so its holder answers for releasing it exactly once.
#[derive(Clone, Copy, Debug)]
#[repr(C, packed(4))]
pub struct Lease {
    /// `None` for an empty reservation.
    part: Option<NonNull<Part>>,
    index: u32,
}

// SAFETY: it stands for a shared reference to a part, which is `Sync`.
unsafe impl Send for Lease {}
// SAFETY: as for `Send`.
unsafe impl Sync for Lease {}

impl Lease {
    /// Names nothing, and needs no release.
    pub const EMPTY: Self = Self { part: None, index: 0 };

    /// Takes over a reservation, and returns its frontier too.
    pub fn new(reservation: Reservation<'_>) -> (Self, Frontier) {
        let (part, index, frontier) = reservation.dismantle();
        (Self { part: part.map(NonNull::from), index }, frontier)
    }

    /// The reservation that this took over, of `size` bytes at `address`, with a new frontier.
    ///
    /// # Safety
    ///
    /// As for [`release_at`](Self::release_at), and the pool lives for `'a`.
    pub unsafe fn restore<'a>(self, address: u64, size: u64, death: Frontier) -> Reservation<'a> {
        let claim = Claim { index: self.index, address, birth: death, fresh: false };
        // SAFETY: the caller's.
        let source = unsafe { self.part() }.map(|part| part.source(self.index));
        // SAFETY: the caller's.
        source.map_or(Reservation::empty(), |to| unsafe { Reservation::new(to, claim, size) })
    }

    /// # Safety
    ///
    /// The lease is not released during `'a`.
    pub unsafe fn part<'a>(self) -> Option<&'a Part> {
        // SAFETY: rule 1.
        self.part.map(|part| unsafe { part.as_ref() })
    }

    /// Releases a reservation that was made for `size` bytes, at one point.
    ///
    /// # Safety
    ///
    /// No copy of the lease has been released, or is used again.
    #[inline(always)]
    pub unsafe fn release_at(self, size: u64, death: Point) {
        if let Some(part) = self.part {
            // SAFETY: the caller's.
            unsafe { release_at(part, self.index, size, death.timeline(), death.epoch()) };
        }
    }

    /// # Safety
    ///
    /// As for [`release_at`](Self::release_at).
    #[inline(never)]
    pub unsafe fn release(self, death: Frontier) {
        // SAFETY: rule 1 covers the reference up to the release, and the pin from there.
        let Some(part) = (unsafe { self.part() }) else { return };
        let _pin = part.pin(death.points().first().map_or(Timeline::NONE, |at| at.timeline()));
        // SAFETY: the caller's.
        unsafe { part.release(self.index, death) };
    }

    /// Whether a trace waits to hear of its release, which only
    /// [`release_shared`](Self::release_shared) tells it of.
    ///
    /// # Safety
    ///
    /// The lease has not been released.
    pub unsafe fn is_recorded(self) -> bool {
        // SAFETY: the caller's.
        unsafe { self.part() }.is_some_and(|part| part.is_marked(self.index))
    }

    /// The release of a buffer that has left the steady path.
    ///
    /// # Safety
    ///
    /// As for [`release_at`](Self::release_at).
    pub unsafe fn release_shared(self, death: Frontier) {
        // SAFETY: the caller's.
        unsafe {
            self.part().inspect(|part| part.note(self.index, &death));
            self.release(death);
        }
    }
}

/// Its arguments are scalars, so that they arrive in registers.
unsafe fn release_at(part: NonNull<Part>, index: u32, size: u64, timeline: Timeline, epoch: u64) {
    // SAFETY: rule 1 covers the reference up to the release, and the pin from there.
    let part = unsafe { part.as_ref() };
    if let Shape::Heap(heap) = &part.shape
        && heap.release_hot(index, in_granules(size), timeline.at(epoch), || {
            part.notification.is_observed()
        })
    {
        return;
    }
    // SAFETY: the caller's.
    unsafe { release_pinned(part.into(), index, timeline, epoch) };
}

#[inline(never)]
unsafe fn release_pinned(part: NonNull<Part>, index: u32, timeline: Timeline, epoch: u64) {
    // SAFETY: as in `release_at`.
    let part = unsafe { part.as_ref() };
    let _pin = part.pin(timeline);
    // SAFETY: the lease's holder gives it up.
    unsafe { part.release_at(index, timeline, epoch) };
}

#[inline(always)]
fn in_granules(size: u64) -> u64 {
    (size + (GRANULE - 1)) & !(GRANULE - 1)
}

impl Part {
    #[inline]
    fn pin(&self, timeline: Timeline) -> impl Drop {
        // Queues have even ids.
        self.pins.pin(timeline.0 / 2)
    }

    /// The index and address of a range that `queue` has freed.
    fn take_own(&self, queue: Timeline, size: u64) -> Option<(NonZeroU32, u64)> {
        let (index, address) = match &self.shape {
            Shape::Heap(heap) => heap.take_hot(queue, in_granules(size), &Table)?,
            Shape::Blocks(blocks) => {
                let (index, _) = blocks.fixed.take_own(queue.at(u64::MAX))?;
                (index, blocks.address(index))
            }
        };
        // One more than the index, which lets the result fit two registers.
        Some((NonZeroU32::MIN.saturating_add(index), address))
    }
}

impl Core {
    /// Takes what a queue has freed itself, if the request is a plain one. Returns the address too.
    #[inline(always)]
    pub fn take_own(&self, request: &Request, queue: Timeline, lane: u32) -> Option<(Lease, u64)> {
        let part = self.plain_route(request, lane)?;
        let (index, address) = part.take_own(queue, request.size)?;
        Some((Lease { part: Some(part.into()), index: index.get() - 1 }, address))
    }
}
