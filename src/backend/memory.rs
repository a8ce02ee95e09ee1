//! The memory half of a backend.

use std::fmt::Debug;
use std::num::NonZeroUsize;
use std::ptr::NonNull;

use super::{Backend, Stream};
use crate::{Error, ErrorKind, Properties, Result};

/// Memory obtained from a backend: a handle and a size, with an address where there are addresses.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Slab {
    handle: u64,
    size: u64,
    address: Option<u64>,
    host: Option<NonZeroUsize>,
}

impl Slab {
    /// A slab that only its backend can name.
    pub fn new(handle: u64, size: u64) -> Self {
        Self { handle, size, address: None, host: None }
    }

    /// Says where the device sees the first byte. Without it, alignment applies to offsets.
    #[must_use]
    pub fn with_address(self, address: u64) -> Self {
        Self { address: Some(address), ..self }
    }

    /// Says where the CPU sees the first byte.
    #[must_use]
    pub fn with_host_pointer(self, pointer: NonNull<u8>) -> Self {
        Self { host: Some(pointer.expose_provenance()), ..self }
    }

    /// The backend's name for the slab.
    pub fn handle(&self) -> u64 {
        self.handle
    }

    /// The size in bytes.
    pub fn size(&self) -> u64 {
        self.size
    }

    /// Where the device sees the first byte.
    pub fn address(&self) -> Option<u64> {
        self.address
    }

    /// Where the CPU sees the first byte.
    pub fn host_pointer(&self) -> Option<NonNull<u8>> {
        self.host.map(NonNull::with_exposed_provenance)
    }
}

/// Why a run of pages was not mapped, and what could not be undone.
#[derive(Clone, Debug)]
pub struct Unfinished {
    /// The first error.
    pub error: Error,
    /// 0, unless undoing the run failed too. So many of its first places are then still mapped,
    /// perhaps without access, and the pool quarantines them.
    pub left: u64,
    /// How many of its pages were mapped before the error, which counts towards the pool's peak.
    pub done: u64,
}

impl Unfinished {
    /// Undoes the first `done` pages of a run, from the last, until that fails.
    pub(super) fn after(error: Error, done: u64, mut undo: impl FnMut(u64) -> Result<()>) -> Self {
        let stuck = (0..done).rev().find(|&page| undo(page).is_err());
        Self { error, left: stuck.map_or(0, |page| page + 1), done }
    }

    /// Maps `count` pages one by one, or none.
    pub(super) fn run(
        count: u64,
        mut map: impl FnMut(u64) -> Result<()>,
        undo: impl FnMut(u64) -> Result<()>,
    ) -> Result<(), Self> {
        let failure = (0..count).find_map(|page| Some((map(page).err()?, page)));
        failure.map_or(Ok(()), |(error, done)| Err(Self::after(error, done, undo)))
    }
}

impl From<Error> for Unfinished {
    fn from(error: Error) -> Self {
        Self { error, left: 0, done: 0 }
    }
}

/// One kind of memory on one device.
///
/// [`allocate`](Self::allocate) and [`release`](Self::release) are all that is required. Memory
/// that can grow a virtual range also implements [`page_size`](Self::page_size), `reserve`,
/// `commit`, `decommit` and `unreserve`. A call that fails changes nothing. When the driver has no room, the error is
/// [`ErrorKind::OutOfMemory`], which the pool waits out; it reports any other to its caller.
///
/// # Safety
///
/// A slab overlaps no other, has the size asked for and stays valid until it is given back. Its
/// address has the stated [`alignment`](Self::alignment). Behind a host pointer, every committed
/// byte is initialised, readable and writable.
pub unsafe trait Memory: Debug + Send + Sync + 'static {
    /// What this memory really is, which may be more than was asked for.
    fn properties(&self) -> Properties;

    /// Whether work on `stream` can touch this memory at its slabs' addresses, if that is known.
    /// Typed CUDA buffers need it. Given `None`, they ask the driver about a small slab.
    fn is_reached_by(&self, stream: &dyn Stream) -> Option<bool> {
        let _ = stream;
        None
    }

    /// What the address of every slab is a multiple of: a power of two, and at least 256.
    fn alignment(&self) -> u64 {
        256
    }

    /// The bytes that a slab of `size` really takes, which the pool then asks for. Never less.
    fn conform(&self, size: u64) -> u64 {
        size
    }

    /// The most bytes that [`allocate`](Self::allocate) can ever give in one slab. A request that
    /// needs more fails at once, and does not wait for room.
    fn largest_slab(&self) -> u64 {
        u64::MAX
    }

    /// The most bytes of this memory that the device could ever hold, whoever has them now. A request
    /// that needs more fails at once. It makes no driver call.
    fn capacity(&self) -> u64 {
        u64::MAX
    }

    /// Whether obtaining `size` more bytes keeps the driver within the `room` that the budget has
    /// left, which is at least `size`. Only memory that puts off its frees can say no. The pool then
    /// waits, as if the driver had no room.
    fn admits(&self, size: u64, room: u64) -> bool {
        let _ = (size, room);
        true
    }

    /// Obtains a slab of `size` bytes, all committed. `size` is never 0.
    ///
    /// # Errors
    ///
    /// See the [trait](Memory).
    fn allocate(&self, size: u64) -> Result<Slab>;

    /// Gives back a slab from [`allocate`](Self::allocate).
    ///
    /// # Errors
    ///
    /// Whatever the driver reports. The pool then quarantines the slab.
    ///
    /// # Safety
    ///
    /// The slab came from this object, and nothing touches it any more.
    unsafe fn release(&self, slab: Slab) -> Result<()>;

    /// The unit in which a virtual range is committed (a power of two, at least 256), if this
    /// memory can do that.
    fn page_size(&self) -> Option<u64> {
        None
    }

    /// Reserves a virtual range of whole pages, at a page boundary, with none of them committed.
    ///
    /// # Errors
    ///
    /// See the [trait](Memory).
    fn reserve(&self, size: u64) -> Result<Slab> {
        let _ = size;
        Err(no_pages())
    }

    /// Commits the one page at `offset` in a reserved range.
    ///
    /// # Errors
    ///
    /// See the [trait](Memory).
    ///
    /// # Safety
    ///
    /// The range came from this object, and the page lies in it and is not committed.
    unsafe fn commit(&self, range: &Slab, offset: u64) -> Result<()> {
        let _ = (range, offset);
        Err(no_pages())
    }

    /// Commits `pages` pages from `offset` on, all or none, in as few steps as the driver allows.
    /// Each is then as if [`commit`](Self::commit) had committed it.
    ///
    /// # Errors
    ///
    /// See the [trait](Memory), and [`Unfinished`].
    ///
    /// # Safety
    ///
    /// As for `commit`, of each page.
    unsafe fn commit_run(&self, range: &Slab, offset: u64, pages: u64) -> Result<(), Unfinished> {
        let size = self.page_size().ok_or_else(no_pages)?;
        // SAFETY: each page of the run is uncommitted, and nothing has touched one that is undone.
        unsafe {
            Unfinished::run(
                pages,
                |page| self.commit(range, offset + page * size),
                |page| self.decommit(range, offset + page * size),
            )
        }
    }

    /// Whether [`remap`](Self::remap) and [`unmap`](Self::unmap) work.
    fn moves_pages(&self) -> bool {
        false
    }

    /// Maps the pages at `from`, each a range and an offset, side by side from `offset` on in `range`
    /// too, all or none. They keep their bytes, and work may still touch them at their old places.
    ///
    /// Each new place then holds a committed page like any other. Each old one is *retired*, and
    /// stays mapped until [`unmap`](Self::unmap). A page is released with its last mapping.
    ///
    /// # Errors
    ///
    /// See the [trait](Memory), and [`Unfinished`]. No page is then retired.
    ///
    /// # Safety
    ///
    /// All the ranges came from this object. The pages are committed, and differ from each other.
    /// Nothing is mapped at the new places, which lie in `range`.
    unsafe fn remap(
        &self,
        from: &[(Slab, u64)],
        range: &Slab,
        offset: u64,
    ) -> Result<(), Unfinished> {
        let _ = (from, range, offset);
        Err(no_moves().into())
    }

    /// Removes the mapping at a place that [`remap`](Self::remap) retired.
    ///
    /// # Errors
    ///
    /// Whatever the driver reports. The pool then never uses the place again, and gives no page back
    /// until another try succeeds.
    ///
    /// # Safety
    ///
    /// The place was retired through this object, or a `remap` that failed has left it mapped,
    /// and nothing touches the page there any more.
    unsafe fn unmap(&self, range: &Slab, offset: u64) -> Result<()> {
        let _ = (range, offset);
        Err(no_moves())
    }

    /// Gives back the one page at `offset` in a reserved range.
    ///
    /// # Errors
    ///
    /// Whatever the driver reports. The pool then quarantines the page.
    ///
    /// # Safety
    ///
    /// The page was committed through this object, and nothing touches it any more.
    unsafe fn decommit(&self, range: &Slab, offset: u64) -> Result<()> {
        let _ = (range, offset);
        Err(no_pages())
    }

    /// Gives back a range from [`reserve`](Self::reserve).
    ///
    /// # Errors
    ///
    /// Whatever the driver reports.
    ///
    /// # Safety
    ///
    /// The range came from this object, and nothing is mapped in it.
    unsafe fn unreserve(&self, range: Slab) -> Result<()> {
        let _ = range;
        Err(no_pages())
    }

    /// Whether [`save`](Self::save) and [`restore`](Self::restore) work. The pool may then call
    /// [`decommit`](Self::decommit) again for a page after an error.
    fn can_sleep(&self) -> bool {
        false
    }

    /// Copies the `size` bytes from `offset` on to the host, and returns when it has them. Memory
    /// that has no bytes, such as a simulator's, returns none.
    ///
    /// # Errors
    ///
    /// [`ErrorKind::OutOfMemory`] if the host has no room, or whatever the driver reports.
    ///
    /// # Safety
    ///
    /// They are whole committed pages of a range from this object, and nothing touches them.
    unsafe fn save(&self, range: &Slab, offset: u64, size: u64) -> Result<Vec<u8>> {
        let _ = (range, offset, size);
        Err(NO_SLEEP)
    }

    /// Sets the `size` bytes from `offset` on to `saved`, or else to 0, and returns when that is done.
    ///
    /// # Errors
    ///
    /// Whatever the driver reports. The bytes may then be anything.
    ///
    /// # Safety
    ///
    /// They are whole pages of a range from this object, which nothing has touched since they were
    /// committed. `saved` has `size` bytes.
    unsafe fn restore(
        &self,
        range: &Slab,
        offset: u64,
        size: u64,
        saved: Option<&[u8]>,
    ) -> Result<()> {
        let _ = (range, offset, size, saved);
        Err(NO_SLEEP)
    }

    /// Lets work on another device touch all that this object has obtained, and obtains later.
    ///
    /// # Errors
    ///
    /// [`ErrorKind::Unsupported`] if that device has no way to this memory.
    fn allow_peer(&self, peer: &dyn Backend) -> Result<()> {
        let _ = peer;
        Err(Error::fixed(ErrorKind::Unsupported, "this memory cannot be opened to another device"))
    }

    /// The same for a network card that registers it for RDMA.
    ///
    /// # Errors
    ///
    /// [`ErrorKind::Unsupported`] if the driver does not offer that.
    fn allow_rdma(&self) -> Result<()> {
        Err(Error::fixed(ErrorKind::Unsupported, "this memory cannot be opened to a network card"))
    }

    /// Frees memory of this kind that its owner allocated straight from the driver.
    ///
    /// # Errors
    ///
    /// [`ErrorKind::Unsupported`] if the driver has no free by address.
    ///
    /// # Safety
    ///
    /// The driver's own allocator returned `address`, and nothing touches it any more.
    unsafe fn free_foreign(&self, address: u64) -> Result<()> {
        let _ = address;
        Err(Error::fixed(ErrorKind::Unsupported, "this memory has no free by address"))
    }
}

const NO_SLEEP: Error = Error::fixed(ErrorKind::Unsupported, "this memory cannot sleep");

/// An empty vector with room for what [`Memory::save`] returns.
#[cfg(any(unix, feature = "cuda", feature = "hip"))]
pub(super) fn room_to_save(size: u64) -> Result<Vec<u8>> {
    let (mut room, text) = (Vec::new(), "the host has no room for the contents of a pool");
    let reserved = room.try_reserve_exact(size.try_into().unwrap_or(usize::MAX));
    reserved.map(|()| room).map_err(|_| Error::fixed(ErrorKind::OutOfMemory, text))
}

pub(super) fn no_pages() -> Error {
    Error::fixed(ErrorKind::Unsupported, "this memory comes in slabs, not pages")
}

pub(super) fn no_moves() -> Error {
    Error::fixed(ErrorKind::Unsupported, "this memory cannot move its pages")
}
