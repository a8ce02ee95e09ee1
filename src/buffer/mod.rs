//! Buffers: memory with a home queue, which is released when the last reference goes.
//!
//! A buffer starts as one plain handle, and dropping that is the fast path. The first call that
//! needs more (a clone, another queue, host access) moves ownership into a [`Shared`].

mod access;
mod describe;
mod door;
mod external;
mod growable;
#[cfg(any(feature = "cuda", feature = "hip"))]
mod part;
mod raw;
mod shared;
mod transient;

use std::fmt;
use std::mem::ManuallyDrop;
use std::sync::{Arc, OnceLock};

pub(crate) use access::Bytes;
pub use describe::Resolved;
pub(crate) use external::{External, defer};
pub use growable::Growable;
pub(crate) use shared::{Backing, Shared};
pub use transient::Handle;
pub(crate) use transient::{Transient, Unbound};

use crate::Reservation;
use crate::pool::Allocation;
use crate::sync::shim::{Counted, Ordering, fence};
use crate::timeline::{Frontier, Point, Slot};

/// Memory from a [`Queue`](crate::Queue). Clones share it.
///
/// Dropping it frees it in the order of the queue that it came from, so work that is already
/// enqueued there may still use it. That never waits, allocates or calls the driver, and is legal in
/// a driver's host callback. A buffer may outlive its queue and its pool.
pub struct Buffer {
    /// Owned by this handle until `shared` is set, and by that from then on.
    allocation: Allocation,
    birth: Point,
    home: &'static Slot,
    address: u64,
    len: u64,
    /// The drop takes it out by value, so that no drop glue needs the address of the handle.
    shared: ManuallyDrop<OnceLock<Counted<Shared>>>,
}

impl Buffer {
    /// # Safety
    ///
    /// The allocation was made for `len` bytes at `address`. `birth` is on `home`, and is ordered after
    /// every earlier use of those bytes.
    #[inline]
    pub(crate) unsafe fn new(
        allocation: Allocation,
        address: u64,
        len: u64,
        birth: Point,
        home: &'static Slot,
    ) -> Self {
        Self { allocation, birth, home, address, len, shared: ManuallyDrop::default() }
    }

    /// The same handle, moved a field at a time. Where a rare call takes or returns a buffer, this
    /// keeps the fast path's in registers: a copy of fields that have just been stored would stall.
    #[inline(always)]
    pub(crate) fn moved(self) -> Self {
        let mut this = ManuallyDrop::new(self);
        let shared = this.shared.take().map_or_else(OnceLock::new, OnceLock::from);
        let allocation = std::mem::take(&mut this.allocation);
        Self { allocation, shared: ManuallyDrop::new(shared), ..*this }
    }

    /// The device address of the first byte; 0 for an empty buffer. It means nothing on a backend
    /// without addresses, or for a transient buffer: see [`resolve`](Self::resolve).
    #[inline]
    pub fn address(&self) -> u64 {
        self.address
    }

    /// The length in bytes, as it was asked for.
    #[inline]
    pub fn len(&self) -> u64 {
        self.len
    }

    /// Whether the length is 0.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    #[inline]
    pub(crate) fn birth(&self) -> Point {
        self.birth
    }

    pub(crate) fn shared(&self) -> &Counted<Shared> {
        // SAFETY: only one `Shared` is ever set, and the handle then leaves the release to it.
        self.shared.get_or_init(|| unsafe {
            Shared::new(
                Backing::Pooled(self.allocation.take_over()),
                (self.address, self.len),
                self.birth,
                self.home,
            )
            .into()
        })
    }

    /// Whether every other handle has been dropped. If so, what their threads did before is visible.
    pub(crate) fn is_last_handle(&self) -> bool {
        let is_last = self.shared().owners() == 1;
        // Acquire: pairs with the drop of each other handle, for the work that was enqueued before it.
        fence(Ordering::Acquire);
        is_last
    }

    /// A handle of the whole allocation.
    pub(crate) fn from_shared(shared: Arc<Shared>) -> Self {
        let Shared { address, len, birth, home, .. } = *shared;
        Self {
            allocation: Allocation::default(),
            birth,
            home,
            address,
            len,
            shared: ManuallyDrop::new(Counted::from(shared).into()),
        }
    }

    /// The reservation that this was made from, if this is its only handle. Otherwise it is dropped.
    ///
    /// # Safety
    ///
    /// This has the reservation's address and size, and the pool lives for `'a`.
    pub(crate) unsafe fn into_reservation<'a>(self) -> Option<Reservation<'a>> {
        let (shared, address, len) = (self.shared().clone(), self.address, self.len);
        drop(self);
        let (allocation, death) = shared.into_inner()?.dismantle()?;
        // SAFETY: the caller vouches for the address, the size and the pool's life.
        Some(unsafe { allocation.restore(address, len, death) })
    }

    /// Gives up this handle at `now`, on a queue other than its home. `ordered` says that `now` is
    /// after the buffer's birth.
    #[inline(always)]
    pub(crate) fn free_elsewhere(self, now: Point, ordered: bool) {
        let mut this = ManuallyDrop::new(self);
        match this.shared.take() {
            Some(shared) => shared.uses().add_user(now),
            None => {
                let allocation = std::mem::take(&mut this.allocation);
                // An earlier tenant of this queue's timeline has completed.
                match if ordered { now } else { this.birth } {
                    birth if birth.timeline() == now.timeline() => allocation.release_at(now),
                    birth => allocation.release(Frontier::two(birth, now)),
                }
            }
        }
    }
}

impl Clone for Buffer {
    fn clone(&self) -> Self {
        let shared = ManuallyDrop::new(self.shared().clone().into());
        Self { allocation: Allocation::default(), shared, ..*self }
    }
}

impl Drop for Buffer {
    #[inline(always)]
    fn drop(&mut self) {
        match self.shared.take() {
            Some(shared) => Shared::dropped_at_home(shared),
            None => {
                let death = self.birth.timeline().at(self.home.until_now(self.birth.epoch()));
                std::mem::take(&mut self.allocation).release_at(death);
            }
        }
    }
}

impl fmt::Debug for Buffer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Buffer")
            .field("address", &format_args!("{:#x}", self.address))
            .field("len", &self.len)
            .finish_non_exhaustive()
    }
}
