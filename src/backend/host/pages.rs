//! Virtual ranges of the process's own memory.
//!
//! On Linux a page is a piece of one anonymous file, so that it can be mapped in two places at once.
//! Such mappings are shared, also with the child of a fork. Elsewhere pages are private, and stay
//! where they are.

use std::collections::HashMap;
use std::ffi::c_void;
use std::os::fd::OwnedFd;
use std::ptr::{self, NonNull};
use std::sync::{Arc, OnceLock};

use rustix::io::Errno;
use rustix::mm::{self, MapFlags, ProtFlags};

use super::memory::NO_ROOM;
use crate::backend::Slab;
use crate::backend::memory::no_moves;
use crate::sync::shim::Mutex;
use crate::{Error, ErrorKind, Result};

/// As on CUDA, so that a replay here commits what it would there.
pub const PAGE: usize = 2 << 20;

const READ_WRITE: ProtFlags = ProtFlags::READ.union(ProtFlags::WRITE);
const OVER: MapFlags = MapFlags::PRIVATE.union(MapFlags::FIXED);

#[derive(Debug, Default)]
pub struct Pages {
    /// Made on first use.
    file: OnceLock<Option<OwnedFd>>,
    state: Mutex<State>,
}

#[derive(Debug, Default)]
struct State {
    /// No piece of the file is used twice, so each starts as zeros.
    next: u64,
    /// By address, the piece that is mapped there, with one reference for each mapping.
    mapped: HashMap<usize, Arc<u64>>,
}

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
    let mapped =
        unsafe { mm::mmap_anonymous(ptr::null_mut(), size, ProtFlags::empty(), MapFlags::PRIVATE) };
    // Some systems call a size that they have no address space for invalid.
    mapped.ok().and_then(|first| NonNull::new(first.cast())).ok_or(NO_ROOM)
}

/// # Safety
///
/// The range is from [`reserve`], and unused.
pub unsafe fn unreserve(first: *mut c_void, size: usize) -> Result<()> {
    // SAFETY: this is the whole of one mapping of ours, and nothing points into it.
    unsafe { mm::munmap(first, size) }.map_err(error)
}

#[cfg(target_os = "linux")]
mod file {
    use rustix::fs::{self, FallocateFlags, MemfdFlags};
    use rustix::process::{Resource, getrlimit};

    use super::{OwnedFd, PAGE};

    /// It takes memory only where it is written.
    pub fn create() -> Option<OwnedFd> {
        // Passing a limit on the size of files would kill the process.
        getrlimit(Resource::Fsize).current.is_none().then_some(())?;
        let file = fs::memfd_create("fencepool", MemfdFlags::CLOEXEC).ok()?;
        fs::ftruncate(&file, 1 << 62).ok().map(|()| file)
    }

    pub fn discard(file: &OwnedFd, piece: u64) -> rustix::io::Result<()> {
        fs::fallocate(
            file,
            FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE,
            piece,
            PAGE as u64,
        )
    }
}

#[cfg(not(target_os = "linux"))]
mod file {
    pub fn create() -> Option<super::OwnedFd> {
        None
    }

    pub fn discard(_: &super::OwnedFd, _: u64) -> rustix::io::Result<()> {
        Ok(())
    }
}

impl Pages {
    fn file(&self) -> Option<&OwnedFd> {
        self.file.get_or_init(file::create).as_ref()
    }

    pub fn can_move(&self) -> bool {
        self.file().is_some()
    }

    /// Maps a new page at `place`, or else the one that is mapped at `from`.
    ///
    /// # Safety
    ///
    /// The place is in a range of ours, and has no page.
    pub unsafe fn map(&self, place: *mut c_void, from: Option<*mut c_void>) -> Result<()> {
        let Some(file) = self.file() else {
            return match from {
                // SAFETY: the fixed mapping replaces only an unused part of a range of ours.
                None => unsafe { mm::mmap_anonymous(place, PAGE, READ_WRITE, OVER) }
                    .map(drop)
                    .map_err(error),
                Some(_) => Err(no_moves()),
            };
        };
        let state = &mut *self.state.lock();
        let piece = match from {
            Some(from) => state.mapped.get(&from.addr()).cloned(),
            None => {
                state.next += PAGE as u64;
                Some(Arc::new(state.next))
            }
        };
        let piece = piece.ok_or(Error::invalid("the page is not committed"))?;
        let flags = MapFlags::SHARED | MapFlags::FIXED;
        // SAFETY: the fixed mapping replaces only an unused part of a range of ours.
        unsafe { mm::mmap(place, PAGE, READ_WRITE, flags, file, *piece) }.map_err(error)?;
        state.mapped.insert(place.addr(), piece);
        Ok(())
    }

    /// Removes one mapping, and drops the page's contents with its last.
    ///
    /// # Safety
    ///
    /// The place is in a range of ours, and unused.
    pub unsafe fn unmap(&self, place: *mut c_void) -> Result<()> {
        // SAFETY: nothing points into the page, and the range stays reserved.
        unsafe { mm::mmap_anonymous(place, PAGE, ProtFlags::empty(), OVER) }.map_err(error)?;
        let piece = self.state.lock().mapped.remove(&place.addr()).and_then(Arc::into_inner);
        let discard = |(file, piece)| file::discard(file, piece).map_err(error);
        self.file().zip(piece).map_or(Ok(()), discard)
    }
}
