//! The process's own memory, in slabs everywhere and in pages on Unix.

use std::alloc::{self, Layout};
use std::ptr::NonNull;

use crate::backend::{Memory, Slab};
use crate::{Error, ErrorKind, Properties, Result};

const NO_ROOM: Error = Error::fixed(ErrorKind::OutOfMemory, "the host has no room");
const ALIGNMENT: usize = 256;

#[derive(Debug)]
pub struct HostMemory(pub Properties);

/// The handle is the start of the allocation, and the slab the first aligned place in it.
fn slab(allocation: NonNull<u8>, size: u64, alignment: usize) -> Slab {
    let first = allocation.map_addr(|at| at.saturating_add(at.get().wrapping_neg() % alignment));
    let handle = allocation.expose_provenance().get() as u64;
    Slab::new(handle, size).with_address(first.addr().get() as u64).with_host_pointer(first)
}

fn allocation(slab: &Slab) -> *mut u8 {
    std::ptr::with_exposed_provenance_mut(slab.handle() as usize)
}

/// Aligned by hand: an aligned layout would be zeroed by writing it, not by fresh pages.
fn layout(size: u64) -> Result<Layout> {
    let size = usize::try_from(size).ok().and_then(|size| size.checked_add(ALIGNMENT));
    size.and_then(|size| Layout::from_size_align(size, 1).ok()).ok_or(NO_ROOM)
}

// SAFETY: slabs and pages come zeroed from the system, and are the size asked for.
unsafe impl Memory for HostMemory {
    fn properties(&self) -> Properties {
        self.0
    }

    fn allocate(&self, size: u64) -> Result<Slab> {
        // SAFETY: the layout is not empty.
        let allocation = NonNull::new(unsafe { alloc::alloc_zeroed(layout(size)?) });
        Ok(slab(allocation.ok_or(NO_ROOM)?, size, ALIGNMENT))
    }

    unsafe fn release(&self, slab: Slab) -> Result<()> {
        // SAFETY: `allocate` got it with this layout.
        unsafe { alloc::dealloc(allocation(&slab), layout(slab.size())?) };
        Ok(())
    }

    #[cfg(unix)]
    fn page_size(&self) -> Option<u64> {
        Some(pages::PAGE as u64)
    }

    #[cfg(unix)]
    fn reserve(&self, size: u64) -> Result<Slab> {
        let padded = usize::try_from(size).ok().and_then(|size| size.checked_add(pages::PAGE));
        Ok(slab(pages::reserve(padded.ok_or(NO_ROOM)?)?, size, pages::PAGE))
    }

    #[cfg(unix)]
    unsafe fn commit(&self, range: &Slab, offset: u64) -> Result<()> {
        // SAFETY: the caller's.
        unsafe { pages::commit(pages::at(range, offset)) }
    }

    #[cfg(unix)]
    unsafe fn decommit(&self, range: &Slab, offset: u64) -> Result<()> {
        // SAFETY: the caller's.
        unsafe { pages::decommit(pages::at(range, offset)) }
    }

    #[cfg(unix)]
    unsafe fn unreserve(&self, range: Slab) -> Result<()> {
        // SAFETY: `reserve` mapped exactly this.
        unsafe { pages::unreserve(allocation(&range).cast(), range.size() as usize + pages::PAGE) }
    }
}

#[cfg(unix)]
mod pages {
    use std::ffi::c_void;
    use std::ptr::{self, NonNull};

    use rustix::io::Errno;
    use rustix::mm::{self, MapFlags, MprotectFlags, ProtFlags};

    use super::{Error, ErrorKind, NO_ROOM, Result, Slab};

    /// As on CUDA, so that a replay here commits what it would there.
    pub const PAGE: usize = 2 << 20;

    fn error(errno: Errno) -> Error {
        match errno {
            Errno::NOMEM => NO_ROOM,
            _ => Error::new(ErrorKind::Failed, format_args!("cannot map host memory: {errno}")),
        }
    }

    pub fn at(range: &Slab, offset: u64) -> *mut c_void {
        let first = range.host_pointer().map_or(ptr::null_mut(), NonNull::as_ptr);
        first.wrapping_add(offset as usize).cast()
    }

    pub fn reserve(size: usize) -> Result<NonNull<u8>> {
        // SAFETY: the system picks the place.
        let mapped = unsafe {
            mm::mmap_anonymous(ptr::null_mut(), size, ProtFlags::empty(), MapFlags::PRIVATE)
        };
        // Some systems call a size that they have no address space for invalid.
        mapped.ok().and_then(|first| NonNull::new(first.cast())).ok_or(NO_ROOM)
    }

    pub unsafe fn commit(page: *mut c_void) -> Result<()> {
        // SAFETY: the page is in a range of ours.
        unsafe { mm::mprotect(page, PAGE, MprotectFlags::READ | MprotectFlags::WRITE) }
            .map_err(error)
    }

    pub unsafe fn decommit(page: *mut c_void) -> Result<()> {
        let flags = MapFlags::PRIVATE | MapFlags::FIXED;
        // SAFETY: the page is in a range of ours, and unused. Mapping over it drops its contents.
        unsafe { mm::mmap_anonymous(page, PAGE, ProtFlags::empty(), flags) }
            .map(drop)
            .map_err(error)
    }

    pub unsafe fn unreserve(first: *mut c_void, size: usize) -> Result<()> {
        // SAFETY: the range is ours, and unused.
        unsafe { mm::munmap(first, size) }.map_err(error)
    }
}
