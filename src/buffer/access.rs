//! The CPU's access to a buffer's bytes (promise 9).
//!
//! All of it is exclusive for the whole allocation, whichever view it goes through:
//!
//! 1. The host sets `borrowed`, and then waits for every use so far.
//! 2. A closure is enqueued only while `borrowed` is clear, after the closure before it, and is a use.

use std::ptr::NonNull;

use super::shared::Uses;
use super::{Buffer, Handle, Shared};
use crate::backend::Slab;
use crate::pool::Visit;
use crate::timeline::Table;
use crate::{Access, Deadline, Error, ErrorKind, Result};

struct Borrow<'a> {
    shared: &'a Shared,
    _visit: Option<Visit<'a>>,
}

impl Drop for Borrow<'_> {
    fn drop(&mut self) {
        self.shared.uses().borrowed = false;
    }
}

impl Uses {
    /// Whether the CPU may be given the bytes for `access`.
    pub fn admit(&self, access: Access) -> Result<()> {
        if self.borrowed {
            Err(Error::invalid("the host is reading or writing this buffer"))
        } else if !self.access.contains(access) {
            let text = format!("the buffer allows {:?}, not {access:?}", self.access);
            Err(Error::new(ErrorKind::Invalid, text))
        } else {
            Ok(())
        }
    }
}

/// The way to a buffer's bytes. It does not keep them alive.
pub enum Bytes {
    Known(NonNull<[u8]>),
    Transient { handle: Handle, offset: u64, len: u64 },
}

// SAFETY: it only names the bytes, and whoever touches them answers for that.
unsafe impl Send for Bytes {}

impl Bytes {
    /// Only after the buffer's birth.
    pub fn get(&self) -> Result<NonNull<[u8]>> {
        match *self {
            Self::Known(bytes) => Ok(bytes),
            Self::Transient { ref handle, offset, len } => {
                bytes_at(handle.memory_in_order()?.map(|(slab, at)| (slab, at + offset)), len)
            }
        }
    }
}

/// `place` is where a buffer of `len` bytes lies, if it has memory.
fn bytes_at(place: Option<(Slab, u64)>, len: u64) -> Result<NonNull<[u8]>> {
    let Some((slab, offset)) = place else {
        return Ok(NonNull::slice_from_raw_parts(NonNull::dangling(), 0));
    };
    let hidden = Error::fixed(ErrorKind::Unsupported, "the CPU cannot see this buffer's memory");
    // SAFETY: the buffer lies in the slab, all of which is in the address space.
    let first = unsafe { slab.host_pointer().ok_or(hidden)?.add(offset as usize) };
    Ok(NonNull::slice_from_raw_parts(first, len as usize))
}

impl Buffer {
    /// Waits until the buffer's birth and every use so far have completed, and lends its bytes. They
    /// hold whatever was last written there, by this owner or an earlier one.
    ///
    /// A closure that runs on a queue which uses the buffer would be waiting for itself: it gets the
    /// bytes from [`submit`](crate::Queue::submit) instead.
    ///
    /// # Errors
    ///
    /// [`Unsupported`](ErrorKind::Unsupported) if the CPU cannot see this memory.
    /// [`Invalid`](ErrorKind::Invalid) if any bytes of the allocation are lent already, its
    /// [`access`](Self::access) is restricted, or its pool sleeps. [`TimedOut`](ErrorKind::TimedOut),
    /// or the error of a queue that has failed.
    pub fn with_bytes<R>(
        &self,
        deadline: Deadline,
        access: impl FnOnce(&mut [u8]) -> R,
    ) -> Result<R> {
        let (mut bytes, _borrow) = self.borrow(Access::all(), deadline)?;
        // SAFETY: rules 1 and 2, and the memory's owner vouches that the bytes are initialised.
        Ok(access(unsafe { bytes.as_mut() }))
    }

    /// As [`with_bytes`](Self::with_bytes), for a buffer that may only be read.
    ///
    /// # Errors
    ///
    /// As for `with_bytes`.
    pub fn read_bytes<R>(&self, deadline: Deadline, read: impl FnOnce(&[u8]) -> R) -> Result<R> {
        let (bytes, _borrow) = self.borrow(Access::READ, deadline)?;
        // SAFETY: as in `with_bytes`.
        Ok(read(unsafe { bytes.as_ref() }))
    }

    fn borrow(&self, access: Access, deadline: Deadline) -> Result<(NonNull<[u8]>, Borrow<'_>)> {
        let (bytes, shared) = (self.bytes()?, &***self.shared());
        let _visit = shared.door().map(|door| door.enter()).transpose()?;
        let mut uses = shared.uses();
        uses.admit(access)?;
        uses.borrowed = true;
        let touched = shared.touched(&uses);
        drop(uses);
        let borrow = Borrow { shared, _visit };
        touched.points().iter().try_for_each(|&point| Table::wait(point, deadline))?;
        Ok((bytes.get()?, borrow))
    }

    pub(crate) fn bytes(&self) -> Result<Bytes> {
        match self.transient().cloned() {
            Some(handle) => Ok(Bytes::Transient { handle, offset: self.offset(), len: self.len }),
            None => bytes_at(self.locate(), self.len).map(Bytes::Known),
        }
    }

    /// Whether some byte is in both.
    pub(crate) fn overlaps(&self, other: &Self) -> bool {
        let end = (self.address + self.len).min(other.address + other.len);
        std::sync::Arc::ptr_eq(self.shared(), other.shared())
            && self.address.max(other.address) < end
    }
}
