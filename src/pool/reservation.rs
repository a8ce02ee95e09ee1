//! A range that one holder owns.

use core::fmt;
use core::mem::ManuallyDrop;

use crate::range::Claim;
use crate::timeline::{Frontier, Point, Timeline};

/// Whatever a reservation goes back to.
pub trait Source: Sync {
    /// Keeps promise 6: it cannot fail, and does not wait, allocate or call a driver.
    ///
    /// # Safety
    ///
    /// `index` was handed out by this source, and has not been released since.
    unsafe fn release(&self, index: u32, death: Frontier);

    /// The same at one point, which is passed in registers.
    ///
    /// # Safety
    ///
    /// As for [`release`](Self::release).
    unsafe fn release_at(&self, index: u32, timeline: Timeline, epoch: u64) {
        // SAFETY: the two calls have one contract.
        unsafe { self.release(index, timeline.at(epoch).into()) }
    }

    #[cfg(feature = "std")]
    fn shard(&self) -> Option<&super::Shard> {
        None
    }
}

struct Nowhere;

impl Source for Nowhere {
    unsafe fn release(&self, _index: u32, _death: Frontier) {}
}

/// A range of a pool's memory, and the frontier after which nothing touches it.
///
/// That frontier starts as the range's birth, so giving it back unused is always safe. Raise it to
/// cover your own work with [`release`](Self::release), and with [`use_until`](Self::use_until)
/// before that if the work is on several timelines. Dropping it releases it at the frontier that
/// it has.
#[must_use = "dropping a reservation releases it"]
pub struct Reservation<'pool> {
    source: &'pool dyn Source,
    index: u32,
    address: u64,
    size: u64,
    /// Always has room for one more point.
    death: Frontier,
}

impl<'pool> Reservation<'pool> {
    /// # Safety
    ///
    /// `source` has just handed out the claim, and nothing else will release it.
    #[inline]
    pub(crate) unsafe fn new(source: &'pool dyn Source, claim: Claim, size: u64) -> Self {
        let Claim { index, address, mut birth, .. } = claim;
        birth.reserve_one();
        Self { source, index, address, size, death: birth }
    }

    /// # Safety
    ///
    /// As for [`new`](Self::new). The birth was a point of a frontier, so its epoch is not 0.
    #[inline(always)]
    pub(crate) unsafe fn born_at(
        source: &'pool dyn Source,
        index: u32,
        address: u64,
        size: u64,
        birth: Point,
    ) -> Self {
        Self { source, index, address, size, death: Frontier::one(birth) }
    }

    pub(crate) fn empty() -> Self {
        Self { source: &Nowhere, index: 0, address: 0, size: 0, death: Frontier::new() }
    }

    /// The address of the first byte; 0 for an empty reservation. On a backend without addresses it
    /// only tells reservations apart.
    #[inline]
    pub fn address(&self) -> u64 {
        self.address
    }

    /// The bytes reserved, which may be more than were asked for.
    #[inline]
    pub fn size(&self) -> u64 {
        self.size
    }

    /// The point after which nothing touches the range: its birth, until that is raised.
    #[inline]
    pub fn frontier(&self) -> &Frontier {
        &self.death
    }

    /// The slab that it lies in, and its offset there. `None` if it is empty, or is from an
    /// [`arena`](crate::arena) pool.
    #[cfg(feature = "std")]
    pub fn locate(&self) -> Option<(crate::backend::Slab, u64)> {
        self.shard()?.backing.locate(self.address)
    }

    /// Says that work up to `frontier` may touch the range. Whatever room that needs is claimed
    /// here, so that the release does not have to.
    pub fn use_until(&mut self, frontier: &Frontier) {
        self.death.join(frontier);
        self.death.reserve_one();
    }

    /// Gives the range back, to be reused after `last_use` and all that was said before. This
    /// cannot fail, and does not wait, allocate or call a driver.
    #[inline(always)]
    pub fn release(self, last_use: Point) {
        let mut this = ManuallyDrop::new(self);
        let (source, index) = (this.source, this.index);
        match this.death.only().filter(|birth| birth.timeline() == last_use.timeline()) {
            // SAFETY: `new` made this the one owner of the index. One point is inline: nothing leaks.
            Some(birth) => unsafe {
                source.release_at(index, birth.timeline(), birth.epoch().max(last_use.epoch()));
            },
            // SAFETY: `new` made this the one owner of the index, and the frontier is moved out.
            None => unsafe {
                release_joined(source, index, core::mem::take(&mut this.death), last_use);
            },
        }
    }

    /// Gives up ownership without releasing.
    #[cfg(feature = "std")]
    pub(crate) fn dismantle(mut self) -> (Option<&'pool super::Shard>, u32, Frontier) {
        let source = core::mem::replace(&mut self.source, &Nowhere);
        (source.shard(), self.index, core::mem::take(&mut self.death))
    }

    #[cfg(feature = "std")]
    pub(crate) fn shard(&self) -> Option<&'pool super::Shard> {
        self.source.shard()
    }
}

/// Takes a reservation's fields, so that the steady path need not put a whole one in memory.
///
/// # Safety
///
/// As for [`Source::release`].
#[inline(never)]
unsafe fn release_joined(source: &dyn Source, index: u32, mut death: Frontier, last_use: Point) {
    death.insert(last_use);
    // SAFETY: the reservation that owned the index has been taken apart for this.
    unsafe { source.release(index, death) };
}

impl Drop for Reservation<'_> {
    #[inline]
    fn drop(&mut self) {
        // SAFETY: `new` made this the one owner of the index, and it is dropped once.
        unsafe { self.source.release(self.index, core::mem::take(&mut self.death)) };
    }
}

impl fmt::Debug for Reservation<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Reservation")
            .field("address", &format_args!("{:#x}", self.address))
            .field("size", &self.size)
            .field("frontier", &self.death)
            .finish()
    }
}
