//! The memory half of a backend.

use std::fmt::Debug;
use std::num::NonZeroUsize;
use std::ptr::NonNull;

use super::Stream;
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

/// One kind of memory on one device.
///
/// [`allocate`](Self::allocate) and [`release`](Self::release) are all that is required. Memory
/// that can grow a virtual range also implements [`page_size`](Self::page_size) and the four calls
/// after it. A call that fails changes nothing. When the driver has no room, the error is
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
    /// The range came from this object, and none of its pages is committed.
    unsafe fn unreserve(&self, range: Slab) -> Result<()> {
        let _ = range;
        Err(no_pages())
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

pub(super) fn no_pages() -> Error {
    Error::fixed(ErrorKind::Unsupported, "this memory comes in slabs, not pages")
}
