//! Real bytes in small pages, whose every commit the oracle hears of.
//!
//! Addresses are the same in every run, since the library hashes them and a schedule has to replay.

use std::ptr::NonNull;
use std::sync::{Arc, LazyLock, Mutex, MutexGuard};

use fencepool::backend::{Memory, Slab};
use fencepool::{Error, ErrorKind, Properties, Result};
use fencepool_testkit::op::Setup;
use fencepool_testkit::oracle::{Chunk, Oracle};
use rustix::mm::{MapFlags, ProtFlags, mmap_anonymous};

use crate::explore::step;

/// The addresses that one execution can use.
const SPACE: u64 = 1 << 44;

/// Where the CPU sees an address. Only bytes that are touched take memory.
pub fn pointer(address: u64) -> NonNull<u8> {
    static BASE: LazyLock<usize> = LazyLock::new(|| {
        let (access, flags) =
            (ProtFlags::READ | ProtFlags::WRITE, MapFlags::PRIVATE | MapFlags::NORESERVE);
        // SAFETY: the system picks the place.
        let base = unsafe { mmap_anonymous(std::ptr::null_mut(), SPACE as usize, access, flags) };
        base.expect("there is address space").expose_provenance()
    });
    assert!(address < SPACE, "{address:#x} is not an address of this device");
    NonNull::new(std::ptr::with_exposed_provenance_mut(*BASE + address as usize)).unwrap()
}

#[derive(Debug)]
pub struct Books {
    pub oracle: Oracle,
    /// How many more commits pass, and how the next one fails.
    pub fault: Option<(u16, ErrorKind)>,
    pub has_faulted: bool,
    capacity: u64,
    next_address: u64,
    /// The last number that a piece of work, or an owner's stamp, was given.
    pub serial: usize,
}

/// What the scenario's threads, its kernels and its memory all write in.
#[derive(Clone, Debug)]
pub struct Shared(Arc<Mutex<Books>>);

impl Shared {
    pub fn new(setup: Setup) -> Self {
        let mut oracle = Oracle::default();
        oracle.budget = (!setup.driver_limits).then_some(setup.room());
        let capacity = if setup.driver_limits { setup.room() } else { u64::MAX };
        let (fault, has_faulted, next_address) = (None, false, setup.page());
        Self(Arc::new(
            Books { oracle, fault, has_faulted, capacity, next_address, serial: 0 }.into(),
        ))
    }

    pub fn lock(&self) -> MutexGuard<'_, Books> {
        self.0.try_lock().expect("no thread is switched away from under this lock")
    }
}

/// The memory of one member.
#[derive(Debug)]
pub struct Pages {
    pub books: Shared,
    pub member: usize,
    pub page: u64,
}

fn no_room() -> Error {
    Error::new(ErrorKind::OutOfMemory, "the device is full")
}

impl Pages {
    fn place(&self, size: u64) -> Result<Slab> {
        let mut books = self.books.lock();
        let address = books.next_address.next_multiple_of(self.page);
        books.next_address =
            address.checked_add(size).filter(|&end| end < SPACE).ok_or_else(no_room)?;
        Ok(Slab::new(address, size).with_address(address).with_host_pointer(pointer(address)))
    }

    fn map(&self, slab: &Slab, offset: u64, size: u64) -> Result<()> {
        step();
        let mut books = self.books.lock();
        if let Some((after, kind)) = books.fault {
            books.fault = after.checked_sub(1).map(|after| (after, kind));
            if after == 0 {
                books.has_faulted = true;
                return Err(Error::new(kind, "injected"));
            }
        }
        if size > books.capacity - books.oracle.committed() {
            return Err(no_room());
        }
        let (slab, start) = (slab.handle(), slab.handle() + offset);
        books.oracle.commit(Chunk { range: start..start + size, slab, member: Some(self.member) });
        Ok(())
    }

    fn unmap(&self, address: u64, size: u64) -> Result<()> {
        step();
        self.books.lock().oracle.decommit(address);
        // SAFETY: the bytes are in the mapping, which lasts. No stamp is 0.
        unsafe { pointer(address).write_bytes(0, size as usize) };
        Ok(())
    }
}

// SAFETY: no address is given out twice in one execution, and the whole mapping is initialised.
unsafe impl Memory for Pages {
    fn properties(&self) -> Properties {
        Properties::SHARED
    }

    fn allocate(&self, size: u64) -> Result<Slab> {
        let slab = self.place(size)?;
        self.map(&slab, 0, size).map(|()| slab)
    }

    unsafe fn release(&self, slab: Slab) -> Result<()> {
        self.unmap(slab.handle(), slab.size())
    }

    fn page_size(&self) -> Option<u64> {
        Some(self.page)
    }

    fn reserve(&self, size: u64) -> Result<Slab> {
        self.place(size)
    }

    unsafe fn commit(&self, range: &Slab, offset: u64) -> Result<()> {
        self.map(range, offset, self.page)
    }

    unsafe fn decommit(&self, range: &Slab, offset: u64) -> Result<()> {
        self.unmap(range.handle() + offset, self.page)
    }

    fn can_sleep(&self) -> bool {
        true
    }

    unsafe fn save(&self, range: &Slab, offset: u64, size: u64) -> Result<Vec<u8>> {
        step();
        let bytes = NonNull::slice_from_raw_parts(pointer(range.handle() + offset), size as usize);
        // SAFETY: the bytes are in the mapping, and only one thread runs at a time.
        Ok(unsafe { bytes.as_ref() }.to_vec())
    }

    unsafe fn restore(
        &self,
        range: &Slab,
        offset: u64,
        size: u64,
        saved: Option<&[u8]>,
    ) -> Result<()> {
        step();
        let mut bytes =
            NonNull::slice_from_raw_parts(pointer(range.handle() + offset), size as usize);
        // SAFETY: as in `save`.
        let bytes = unsafe { bytes.as_mut() };
        match saved {
            Some(saved) => bytes.copy_from_slice(saved),
            None => bytes.fill(0),
        }
        Ok(())
    }

    unsafe fn unreserve(&self, _range: Slab) -> Result<()> {
        Ok(())
    }
}
