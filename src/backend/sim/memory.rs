//! The simulated address space.

use std::collections::BTreeMap;

use super::{Call, Sim};
use crate::backend::{Memory, Slab, Stream};
use crate::{Error, ErrorKind, Properties, Result};

const NO_ROOM: Error = Error::fixed(ErrorKind::OutOfMemory, "the simulated device has no room");
const BREACH: Error = Error::fixed(ErrorKind::Failed, "the call does not match what is committed");

pub struct Space {
    pub page: Option<u64>,
    pub capacity: u64,
    pub committed: u64,
    /// Addresses are never used again, so that a stale one is noticed.
    next: u64,
    /// Slabs and pages, by address.
    mapped: BTreeMap<u64, u64>,
}

impl Default for Space {
    fn default() -> Self {
        Self {
            page: Some(2 << 20),
            capacity: u64::MAX,
            committed: 0,
            next: 1 << 40,
            mapped: BTreeMap::new(),
        }
    }
}

#[derive(Debug)]
pub struct SimMemory {
    pub sim: Sim,
    pub properties: Properties,
    pub page: Option<u64>,
}

impl SimMemory {
    /// Finds a place for `size` bytes, at `skew` past a multiple of `alignment`.
    fn place(&self, size: u64, alignment: u64, skew: u64) -> Result<Slab> {
        let space = &mut self.sim.0.lock().memory;
        let address = space.next.checked_next_multiple_of(alignment).ok_or(NO_ROOM)? + skew;
        space.next = address.checked_add(size).filter(|&end| end < 1 << 63).ok_or(NO_ROOM)?;
        Ok(Slab::new(address, size).with_address(address))
    }

    fn map(&self, address: u64, size: u64, call: Call) -> Result<()> {
        let mut state = self.sim.0.lock();
        if state.memory.mapped.contains_key(&address) {
            return Err(BREACH);
        }
        if size > state.memory.capacity.saturating_sub(state.memory.committed) {
            return Err(NO_ROOM);
        }
        state.call(call)?;
        state.memory.mapped.insert(address, size);
        state.memory.committed += size;
        Ok(())
    }

    fn unmap(&self, address: u64, size: u64, call: Call) -> Result<()> {
        let mut state = self.sim.0.lock();
        if state.memory.mapped.get(&address) != Some(&size) {
            return Err(BREACH);
        }
        state.call(call)?;
        state.memory.mapped.remove(&address);
        state.memory.committed -= size;
        Ok(())
    }

    /// The address and size of a page.
    fn page_at(&self, range: &Slab, offset: u64) -> Result<(u64, u64)> {
        let page = self.page.filter(|&page| offset.is_multiple_of(page) && offset < range.size());
        Ok((range.handle() + offset, page.ok_or(BREACH)?))
    }
}

// SAFETY: slabs never overlap, and have no host pointer.
unsafe impl Memory for SimMemory {
    fn properties(&self) -> Properties {
        self.properties
    }

    fn is_reached_by(&self, stream: &dyn Stream) -> Option<bool> {
        Some(self.sim.number(stream).is_some())
    }

    fn allocate(&self, size: u64) -> Result<Slab> {
        let slab = self.place(size, 512, 256)?;
        let address = slab.handle();
        self.map(address, size, Call::Allocate { address, size }).map(|()| slab)
    }

    unsafe fn release(&self, slab: Slab) -> Result<()> {
        let (address, size) = (slab.handle(), slab.size());
        self.unmap(address, size, Call::Release { address, size })
    }

    fn page_size(&self) -> Option<u64> {
        self.page
    }

    fn reserve(&self, size: u64) -> Result<Slab> {
        let range = self.place(size, self.page.ok_or(BREACH)?, 0)?;
        self.sim.0.lock().call(Call::Reserve { address: range.handle(), size }).map(|()| range)
    }

    unsafe fn commit(&self, range: &Slab, offset: u64) -> Result<()> {
        let (address, size) = self.page_at(range, offset)?;
        self.map(address, size, Call::Commit { address, size })
    }

    unsafe fn decommit(&self, range: &Slab, offset: u64) -> Result<()> {
        let (address, size) = self.page_at(range, offset)?;
        self.unmap(address, size, Call::Decommit { address, size })
    }

    unsafe fn unreserve(&self, range: Slab) -> Result<()> {
        let (address, size, mut state) = (range.handle(), range.size(), self.sim.0.lock());
        match state.memory.mapped.range(address..address + size).next() {
            Some(_) => Err(BREACH),
            None => state.call(Call::Unreserve { address, size }),
        }
    }

    unsafe fn free_foreign(&self, address: u64) -> Result<()> {
        self.sim.0.lock().call(Call::FreeForeign { address })
    }
}
