//! A reservation that does not borrow its pool, and the steady path of a queue.
//!
//! Counting references to the pool would cost two contended writes for each buffer. Instead:
//!
//! 1. Tear-down frees a part only when none of its reservations is live, so a lease keeps its part
//!    alive up to the step that publishes its release.
//! 2. A release either ends with that step, or takes a pin before it. Tear-down waits out the pins.

use std::ptr::NonNull;

use super::part::Shape;
use super::{Core, GRANULE, Part};
use crate::pool::Source;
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
    /// Takes over a reservation, and returns its frontier too.
    pub fn new(reservation: Reservation<'_>) -> (Self, Frontier) {
        let (part, index, frontier) = reservation.dismantle();
        (Self { part: part.map(NonNull::from), index }, frontier)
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
    #[inline]
    pub unsafe fn release_at(self, size: u64, death: Point) {
        // SAFETY: the reference is not used after the release that it makes.
        if let Some(part) = unsafe { self.part() }
            && let Shape::Heap(heap) = &part.shape
            && heap.release_hot(self.index, size.next_multiple_of(GRANULE), death, || {
                part.notification.is_observed()
            })
        {
            return;
        }
        // SAFETY: the caller's.
        unsafe { self.release(death.into()) };
    }

    /// # Safety
    ///
    /// As for [`release_at`](Self::release_at).
    #[inline(never)]
    pub unsafe fn release(self, death: Frontier) {
        // SAFETY: rule 1 covers the reference up to the release, and the pin from there.
        let Some(part) = (unsafe { self.part() }) else { return };
        // Queues have even ids.
        let _pin = part.pins.pin(death.points().first().map_or(0, |point| point.timeline().0 / 2));
        // SAFETY: the caller's.
        unsafe { part.release(self.index, death) };
    }
}

impl Core {
    /// Takes what a queue has freed itself, if the request is a plain one. Returns the address too.
    #[inline]
    pub fn take_own(&self, request: &Request, queue: Timeline, lane: u32) -> Option<(Lease, u64)> {
        let part = self.plain_route(request, lane)?;
        let (index, address) = match &part.shape {
            Shape::Heap(heap) => {
                heap.take_hot(queue, request.size.next_multiple_of(GRANULE), &Table)?
            }
            Shape::Blocks(blocks) => {
                let (index, _) = blocks.fixed.take_own(queue.at(u64::MAX))?;
                (index, blocks.address(index))
            }
        };
        Some((Lease { part: Some(part.into()), index }, address))
    }
}
