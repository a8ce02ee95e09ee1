//! Real bytes in small pages, whose every commit the oracle hears of.
//!
//! Addresses are the same in every run, since the library hashes them and a schedule has to replay.

use std::ptr::NonNull;
use std::sync::{Arc, LazyLock, Mutex, MutexGuard};

use fencepool::backend::{Memory, Slab, Unfinished};
use fencepool::{Error, ErrorKind, Properties, Result};
use fencepool_testkit::op::Setup;
use fencepool_testkit::oracle::{Chunk, Oracle};
use rustix::mm::{MapFlags, MremapFlags, ProtFlags, mmap_anonymous, mremap_fixed};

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

/// Puts new pages of zeroes at an address. They are shared, so that they can have a second one.
fn renew(address: u64, size: u64) {
    let access = ProtFlags::READ | ProtFlags::WRITE;
    let flags = MapFlags::SHARED | MapFlags::FIXED | MapFlags::NORESERVE;
    // SAFETY: the place is within the device's own mapping, and stays mapped.
    unsafe { mmap_anonymous(pointer(address).as_ptr().cast(), size as usize, access, flags) }
        .expect("there is memory");
}

#[derive(Debug)]
pub struct Books {
    pub oracle: Oracle,
    /// How many more commits and moves pass, and how the next one fails.
    pub fault: Option<(u16, ErrorKind)>,
    pub has_faulted: bool,
    pub has_moved: bool,
    capacity: u64,
    next_address: u64,
    /// The last number that a piece of work, or an owner's stamp, was given.
    pub serial: usize,
}

impl Books {
    /// Counts a call towards the injected fault, and fails if that is due.
    fn inject(&mut self) -> Result<()> {
        let Some((after, kind)) = self.fault else { return Ok(()) };
        self.fault = after.checked_sub(1).map(|after| (after, kind));
        self.has_faulted |= after == 0;
        if after == 0 { Err(Error::new(kind, "injected")) } else { Ok(()) }
    }
}

/// What the scenario's threads, its kernels and its memory all write in.
#[derive(Clone, Debug)]
pub struct Shared(Arc<Mutex<Books>>);

impl Shared {
    pub fn new(setup: Setup) -> Self {
        let mut oracle = Oracle::default();
        oracle.budget = (!setup.driver_limits).then_some(setup.room());
        let capacity = if setup.driver_limits { setup.room() } else { u64::MAX };
        let (fault, has_faulted, has_moved, next_address) = (None, false, false, setup.page());
        Self(Arc::new(
            Books { oracle, fault, has_faulted, has_moved, capacity, next_address, serial: 0 }
                .into(),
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
        books.inject()?;
        if size > books.capacity - books.oracle.committed() {
            return Err(no_room());
        }
        let (slab, start) = (slab.handle(), slab.handle() + offset);
        books.oracle.commit(Chunk { range: start..start + size, slab, member: Some(self.member) });
        renew(start, size);
        Ok(())
    }

    fn give_back(&self, address: u64, size: u64) -> Result<()> {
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
        self.give_back(slab.handle(), slab.size())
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
        self.give_back(range.handle() + offset, self.page)
    }

    fn moves_pages(&self) -> bool {
        true
    }

    unsafe fn remap(
        &self,
        from: &[(Slab, u64)],
        range: &Slab,
        offset: u64,
    ) -> Result<(), Unfinished> {
        step();
        let mut books = self.books.lock();
        books.inject()?;
        books.has_moved = true;
        let places = (range.handle() + offset..).step_by(self.page as usize);
        for (old, new) in from.iter().map(|(range, offset)| range.handle() + offset).zip(places) {
            books.oracle.retire(old);
            books.oracle.remap(new, range.handle());
            let [old, new] = [old, new].map(|address| pointer(address).as_ptr().cast());
            // SAFETY: both places are within the mapping. With an old size of 0, the page keeps both.
            unsafe { mremap_fixed(old, 0, self.page as usize, MremapFlags::MAYMOVE, new) }
                .expect("a shared page can be mapped again");
        }
        Ok(())
    }

    unsafe fn unmap(&self, range: &Slab, offset: u64) -> Result<()> {
        step();
        self.books.lock().oracle.unmap(range.handle() + offset);
        renew(range.handle() + offset, self.page);
        Ok(())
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
