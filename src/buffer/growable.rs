//! A buffer that grows and shrinks in place.
//!
//! 1. Every handle shows a prefix that was mapped when the handle was made. So the buffer shrinks only
//!    while it has one handle.
//! 2. A handle's birth is after that of every page which it shows, and so is the last access.

use std::ops::Deref;

use super::{Backing, Buffer, Shared};
use crate::pool::{Allocation, Core, Pages};
use crate::timeline::{Frontier, Point, Slot};
use crate::{Error, Result};

/// A [`Buffer`] whose length changes while its address does not, such as a KV cache that takes memory
/// as its sequence lengthens. It comes from [`Queue::alloc_growable`](crate::Queue::alloc_growable),
/// and [`Queue::resize`](crate::Queue::resize) sets its length.
///
/// It dereferences to a buffer of its present length. A clone or a view of that keeps its own length,
/// and keeps this from shrinking. Dropping the last of them frees the memory in stream order, and
/// never waits, allocates or calls the driver.
#[derive(Debug)]
#[repr(transparent)]
pub struct Growable {
    buffer: Buffer,
}

impl Growable {
    /// # Safety
    ///
    /// The allocation is an empty growable one, with `capacity` bytes of addresses from `address` on.
    /// `birth` is on `home`.
    pub(crate) unsafe fn new(
        allocation: Allocation,
        (address, capacity): (u64, u64),
        birth: Point,
        home: &'static Slot,
    ) -> Self {
        // SAFETY: the caller's. No handle that shows all of the capacity gives access to the bytes.
        let shared =
            unsafe { Shared::new(Backing::Pooled(allocation), (address, capacity), birth, home) };
        let mut buffer = Buffer::from_shared(shared);
        buffer.len = 0;
        Self { buffer }
    }

    /// # Safety
    ///
    /// `buffer` is the handle that a growable buffer was turned into.
    #[cfg(feature = "cuda")]
    pub(crate) unsafe fn restored(buffer: &mut Buffer) -> &mut Self {
        // SAFETY: this is a transparent wrapper.
        unsafe { &mut *std::ptr::from_mut(buffer).cast() }
    }

    /// The greatest length that it can have.
    pub fn capacity(&self) -> u64 {
        self.shared().len
    }

    pub(crate) fn pages<'p>(&self, pool: &'p Core) -> Result<Pages<'p>> {
        match &self.shared().backing {
            Backing::Pooled(allocation) => pool.pages_of(allocation),
            _ => Err(Error::invalid("the buffer is not growable")),
        }
    }

    /// Rule 1: everything that may ever touch the bytes that a shrink gives up.
    pub(crate) fn last_touch(&self) -> Result<Frontier> {
        if !self.is_last_handle() {
            return Err(Error::invalid(
                "a growable buffer cannot shrink while a clone, a view or a graph has it",
            ));
        }
        Ok(self.shared().touched(&self.shared().uses()))
    }

    /// # Safety
    ///
    /// The buffer has the pages for `len` bytes.
    pub(crate) unsafe fn set_len(&mut self, len: u64) {
        self.buffer.len = len;
    }

    /// Rule 2. `birth` is on `home`, and after the birth so far.
    pub(crate) fn set_birth(&mut self, birth: Point, home: &'static Slot) {
        (self.buffer.birth, self.buffer.home) = (birth, home);
    }
}

impl Deref for Growable {
    type Target = Buffer;

    fn deref(&self) -> &Buffer {
        &self.buffer
    }
}

/// It keeps its length for good.
impl From<Growable> for Buffer {
    fn from(growable: Growable) -> Self {
        growable.buffer
    }
}
