//! The CPU's access to a buffer's bytes.

use std::ptr::NonNull;

use super::{Buffer, Shared};
use crate::timeline::Table;
use crate::{Deadline, Error, ErrorKind, Result};

pub(crate) const BORROWED: Error = Error::invalid("the host is reading or writing this buffer");

struct Borrow<'a>(&'a Shared);

impl Drop for Borrow<'_> {
    fn drop(&mut self) {
        self.0.uses().borrowed = false;
    }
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
    /// [`Unsupported`](ErrorKind::Unsupported) if the CPU cannot see this memory,
    /// [`Invalid`](ErrorKind::Invalid) if the bytes are lent already,
    /// [`TimedOut`](ErrorKind::TimedOut), or the error of a queue that has failed.
    pub fn with_bytes<R>(
        &self,
        deadline: Deadline,
        access: impl FnOnce(&mut [u8]) -> R,
    ) -> Result<R> {
        let (mut bytes, shared) = (self.host_bytes()?, &**self.shared());
        let mut uses = shared.uses();
        if std::mem::replace(&mut uses.borrowed, true) {
            return Err(BORROWED);
        }
        let touched = shared.touched(&uses);
        drop(uses);
        let _borrow = Borrow(shared);
        for point in touched.points() {
            Table::wait(*point, deadline)?;
        }
        // SAFETY: earlier work has completed, `borrowed` keeps out later work, and the backend vouches
        // that the bytes are initialised.
        Ok(access(unsafe { bytes.as_mut() }))
    }

    pub(crate) fn host_bytes(&self) -> Result<NonNull<[u8]>> {
        let Some((slab, offset)) = self.shared().part().and_then(|part| part.locate(self.address))
        else {
            return Ok(NonNull::slice_from_raw_parts(NonNull::dangling(), 0));
        };
        let hidden =
            Error::fixed(ErrorKind::Unsupported, "the CPU cannot see this buffer's memory");
        // SAFETY: the buffer lies in the slab, all of which is in the address space.
        let first = unsafe { slab.host_pointer().ok_or(hidden)?.add(offset as usize) };
        Ok(NonNull::slice_from_raw_parts(first, self.len as usize))
    }
}
