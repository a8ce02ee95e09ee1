//! A reservation that does not borrow its pool.
//!
//! Counting references to the pool would cost two contended writes for each buffer. Instead:
//!
//! 1. Tear-down frees a shard only when none of its reservations is live, so an allocation keeps its
//!    shard alive up to the step that publishes its release.
//! 2. A release either ends with that step, or takes a pin before it. Tear-down waits out the pins.
//!    No function that has a reference to the shard as an argument runs past either.

use std::ptr::NonNull;

use super::{Shard, fast};
use crate::Reservation;
use crate::range::Claim;
use crate::timeline::{Frontier, Point};

/// Owns a live reservation. It has no frontier of its own, so dropping it keeps the memory for ever.
#[derive(Debug, Default)]
#[must_use = "only a release gives the memory back"]
#[repr(C, packed(4))]
pub struct Allocation {
    /// `None` for an empty reservation.
    shard: Option<NonNull<Shard>>,
    index: u32,
}

// SAFETY: it stands for a shared reference to a shard, which is `Sync`.
unsafe impl Send for Allocation {}
// SAFETY: as for `Send`.
unsafe impl Sync for Allocation {}

impl Allocation {
    /// # Safety
    ///
    /// The shard has just handed out `index`, and nothing else will release it.
    #[inline(always)]
    pub(super) unsafe fn new(shard: &Shard, index: u32) -> Self {
        Self { shard: Some(shard.into()), index }
    }

    /// Takes over a reservation, whose frontier the new owner answers for.
    pub fn of(reservation: Reservation<'_>) -> Self {
        let (shard, index, _) = reservation.dismantle();
        Self { shard: shard.map(NonNull::from), index }
    }

    /// Moves it out from behind a shared reference.
    ///
    /// # Safety
    ///
    /// This one is never released, and not used once the new one has been.
    #[inline(always)]
    pub unsafe fn take_over(&self) -> Self {
        Self { shard: self.shard, index: self.index }
    }

    /// The reservation that this took over, with a new frontier.
    ///
    /// # Safety
    ///
    /// That had `size` bytes at `address`, and the pool lives for `'a`.
    pub unsafe fn restore<'a>(self, address: u64, size: u64, death: Frontier) -> Reservation<'a> {
        let claim = Claim { index: self.index, address, birth: death, fresh: false };
        // SAFETY: the shard lives as long as its pool, and this gives up the index to the result.
        self.shard.map_or(Reservation::empty(), |shard| unsafe {
            Reservation::new(shard.as_ref().source(claim.index), claim, size)
        })
    }

    pub fn shard(&self) -> Option<&Shard> {
        // SAFETY: rule 1. A release takes this by value, so none comes during the borrow.
        self.shard.map(|shard| unsafe { shard.as_ref() })
    }

    pub(super) fn index(&self) -> u32 {
        self.index
    }

    /// Whether a trace or a meter waits for its release. Only [`release`](Self::release) tells them.
    pub fn is_recorded(&self) -> bool {
        self.shard().is_some_and(|shard| shard.is_marked(self.index))
    }

    /// Gives the memory back, to be reused after one point.
    #[inline(always)]
    pub fn release_at(self, death: Point) {
        if let Some(shard) = self.shard {
            // SAFETY: this owned the index, and ends here.
            unsafe { fast::release_at(shard, self.index, death.timeline(), death.epoch()) };
        }
    }

    /// Gives the memory back, to be reused after `death`.
    pub fn release(self, death: Frontier) {
        self.shard().inspect(|shard| shard.note(self.index, &death));
        if let Some(shard) = self.shard {
            // SAFETY: this owned the index, and ends here.
            unsafe { fast::release(shard, self.index, death) };
        }
    }
}
