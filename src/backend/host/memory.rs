//! The process's own memory, in slabs everywhere and in pages on Unix.

use std::alloc::{self, Layout};
use std::ptr::NonNull;

#[cfg(unix)]
use super::pages;
#[cfg(unix)]
use crate::backend::Unfinished;
use crate::backend::{Memory, Slab};
use crate::{Error, ErrorKind, Properties, Result};

pub const NO_ROOM: Error = Error::fixed(ErrorKind::OutOfMemory, "the host has no room");
const ALIGNMENT: usize = 256;

#[derive(Debug)]
pub struct HostMemory {
    properties: Properties,
    #[cfg(unix)]
    pages: pages::Pages,
}

impl HostMemory {
    pub fn new(properties: Properties) -> Self {
        Self {
            properties,
            #[cfg(unix)]
            pages: pages::Pages::default(),
        }
    }
}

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
        self.properties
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
        // SAFETY: the place lies in a range that this memory reserved, and has no page.
        unsafe { self.pages.map(pages::at(range, offset), None) }
    }

    #[cfg(unix)]
    unsafe fn decommit(&self, range: &Slab, offset: u64) -> Result<()> {
        // SAFETY: the place lies in a range of ours, and its work has completed.
        unsafe { self.pages.unmap(pages::at(range, offset)) }
    }

    #[cfg(unix)]
    fn moves_pages(&self) -> bool {
        self.pages.can_move()
    }

    #[cfg(unix)]
    unsafe fn remap(
        &self,
        from: &[(Slab, u64)],
        range: &Slab,
        offset: u64,
    ) -> Result<(), Unfinished> {
        let old = |page| Some(pages::at(&from[page as usize].0, from[page as usize].1));
        let new = |page| pages::at(range, offset + page * pages::PAGE as u64);
        // SAFETY: the new places are ours and have no page, and nothing has touched one that is undone.
        unsafe {
            Unfinished::run(
                from.len() as u64,
                |page| self.pages.map(new(page), old(page)),
                |page| self.pages.unmap(new(page)),
            )
        }
    }

    #[cfg(unix)]
    unsafe fn unmap(&self, range: &Slab, offset: u64) -> Result<()> {
        // SAFETY: the place is retired, and the work at that address has completed.
        unsafe { self.pages.unmap(pages::at(range, offset)) }
    }

    #[cfg(unix)]
    fn can_sleep(&self) -> bool {
        true
    }

    #[cfg(unix)]
    unsafe fn save(&self, range: &Slab, offset: u64, size: u64) -> Result<Vec<u8>> {
        let mut saved = crate::backend::memory::room_to_save(size)?;
        let first = pages::at(range, offset).cast();
        // SAFETY: committed bytes are initialised, and nothing writes these.
        saved.extend_from_slice(unsafe { std::slice::from_raw_parts(first, size as usize) });
        Ok(saved)
    }

    /// New pages are zeros already, and writing more would make the system find memory for them.
    #[cfg(unix)]
    unsafe fn restore(
        &self,
        range: &Slab,
        offset: u64,
        _: u64,
        saved: Option<&[u8]>,
    ) -> Result<()> {
        let (first, saved) = (pages::at(range, offset).cast::<u8>(), saved.unwrap_or_default());
        // SAFETY: so many bytes are committed there, and nothing else touches them.
        unsafe { first.copy_from_nonoverlapping(saved.as_ptr(), saved.len()) };
        Ok(())
    }

    #[cfg(unix)]
    unsafe fn unreserve(&self, range: Slab) -> Result<()> {
        // SAFETY: `reserve` mapped exactly this.
        unsafe { pages::unreserve(allocation(&range).cast(), range.size() as usize + pages::PAGE) }
    }
}
