//! The simulated address space.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use super::{Call, Sim};
use crate::backend::memory::no_moves;
use crate::backend::{Memory, Slab, Stream, Unfinished};
use crate::{Error, ErrorKind, Properties, Result};

const NO_ROOM: Error = Error::fixed(ErrorKind::OutOfMemory, "the simulated device has no room");
const BREACH: Error = Error::fixed(ErrorKind::Failed, "the call does not match what is committed");

/// What CUDA takes for a page of 2 MiB, by vAttention's measurements (arXiv 2405.04437).
const CREATE: Duration = Duration::from_micros(29);
const MAP: Duration = Duration::from_micros(2);
const SET_ACCESS: Duration = Duration::from_micros(38);
const UNMAP: Duration = Duration::from_micros(34);
const RELEASE: Duration = Duration::from_micros(23);

struct Mapping {
    /// The size of the slab or page, with one reference for each of its mappings.
    size: Arc<u64>,
    retired: bool,
}

pub struct Space {
    pub page: Option<u64>,
    pub moves: bool,
    pub time: Duration,
    pub capacity: u64,
    pub committed: u64,
    /// Addresses are never used again, so that a stale one is noticed.
    next: u64,
    /// Slabs and pages, by address.
    mapped: BTreeMap<u64, Mapping>,
}

impl Default for Space {
    fn default() -> Self {
        Self {
            page: Some(2 << 20),
            moves: true,
            time: Duration::ZERO,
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
    pub moves: bool,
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
        state.memory.mapped.insert(address, Mapping { size: Arc::new(size), retired: false });
        state.memory.time +=
            if matches!(call, Call::Commit { .. }) { CREATE + MAP } else { CREATE };
        state.memory.committed += size;
        Ok(())
    }

    fn remove(&self, address: u64, size: u64, call: Call) -> Result<()> {
        let (mut state, retired) = (self.sim.0.lock(), matches!(call, Call::Unmap { .. }));
        if state
            .memory
            .mapped
            .get(&address)
            .is_none_or(|it| (*it.size, it.retired) != (size, retired))
        {
            return Err(BREACH);
        }
        state.call(call)?;
        let space = &mut state.memory;
        if space.mapped.remove(&address).and_then(|it| Arc::into_inner(it.size)).is_some() {
            space.committed -= size;
            space.time += RELEASE;
        }
        if !matches!(call, Call::Release { .. }) {
            space.time += UNMAP;
        }
        Ok(())
    }

    /// Logs a call that touches `size` bytes, all of which have to be in committed pages.
    fn touch(&self, range: &Slab, offset: u64, size: u64, call: Call) -> Result<()> {
        let ((first, page), mut state) = (self.page_at(range, offset)?, self.sim.0.lock());
        let is_committed = |at| state.memory.mapped.get(&at).is_some_and(|it| !it.retired);
        match offset + size <= range.size()
            && (first..first + size).step_by(page as usize).all(is_committed)
        {
            true => state.call(call),
            false => Err(BREACH),
        }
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

    fn capacity(&self) -> u64 {
        self.sim.0.lock().memory.capacity
    }

    fn allocate(&self, size: u64) -> Result<Slab> {
        let slab = self.place(size, 512, 256)?;
        let address = slab.handle();
        self.map(address, size, Call::Allocate { address, size }).map(|()| slab)
    }

    unsafe fn release(&self, slab: Slab) -> Result<()> {
        let (address, size) = (slab.handle(), slab.size());
        self.remove(address, size, Call::Release { address, size })
    }

    fn page_size(&self) -> Option<u64> {
        self.page
    }

    fn reserve(&self, size: u64) -> Result<Slab> {
        let range = self.place(size, self.page.ok_or(BREACH)?, 0)?;
        self.sim.0.lock().call(Call::Reserve { address: range.handle(), size }).map(|()| range)
    }

    unsafe fn commit(&self, range: &Slab, offset: u64) -> Result<()> {
        // SAFETY: a run of one page asks the same as this call.
        unsafe { self.commit_run(range, offset, 1) }.map_err(|unfinished| unfinished.error)
    }

    unsafe fn commit_run(&self, range: &Slab, offset: u64, pages: u64) -> Result<(), Unfinished> {
        let size = self.page.ok_or(BREACH)?;
        let commit = |page| {
            let (address, size) = self.page_at(range, offset + page * size)?;
            self.map(address, size, Call::Commit { address, size })
        };
        // SAFETY: there is no memory to touch.
        Unfinished::run(pages, commit, |page| unsafe {
            self.decommit(range, offset + page * size)
        })?;
        self.sim.0.lock().memory.time += SET_ACCESS;
        Ok(())
    }

    fn moves_pages(&self) -> bool {
        self.moves && self.page.is_some()
    }

    unsafe fn remap(
        &self,
        from: &[(Slab, u64)],
        range: &Slab,
        offset: u64,
    ) -> Result<(), Unfinished> {
        let size = self.page.filter(|_| self.moves).ok_or_else(no_moves)?;
        let moves = from.iter().zip(0..).map(|((old, at), page)| {
            Ok((self.page_at(old, *at)?.0, self.page_at(range, offset + page * size)?.0))
        });
        let moves: Vec<(u64, u64)> = moves.collect::<Result<_>>()?;
        let state = &mut *self.sim.0.lock();
        let (mapped, mut seen) = (&state.memory.mapped, BTreeSet::new());
        let is_legal = |&(old, new): &(u64, u64)| {
            seen.insert(old)
                && mapped.get(&old).is_some_and(|it| !it.retired)
                && !mapped.contains_key(&new)
        };
        if !moves.iter().all(is_legal) {
            return Err(BREACH.into());
        }
        let retires = moves.iter().map(|&(address, _)| Call::Retire { address, size });
        let calls = retires.chain(moves.iter().map(|&(_, address)| Call::Remap { address, size }));
        calls.clone().try_for_each(|call| state.ask(&call))?;
        state.log.extend(calls);
        for &(old, new) in &moves {
            let Some(old) = state.memory.mapped.get_mut(&old) else { continue };
            old.retired = true;
            let mapping = Mapping { size: old.size.clone(), retired: false };
            state.memory.mapped.insert(new, mapping);
            state.memory.time += MAP;
        }
        state.memory.time += SET_ACCESS;
        Ok(())
    }

    unsafe fn unmap(&self, range: &Slab, offset: u64) -> Result<()> {
        let (address, size) = self.page_at(range, offset)?;
        self.remove(address, size, Call::Unmap { address, size })
    }

    unsafe fn decommit(&self, range: &Slab, offset: u64) -> Result<()> {
        let (address, size) = self.page_at(range, offset)?;
        self.remove(address, size, Call::Decommit { address, size })
    }

    fn can_sleep(&self) -> bool {
        true
    }

    unsafe fn save(&self, range: &Slab, offset: u64, size: u64) -> Result<Vec<u8>> {
        let call = Call::Save { address: range.handle() + offset, size };
        self.touch(range, offset, size, call).map(|()| Vec::new())
    }

    unsafe fn restore(&self, range: &Slab, offset: u64, size: u64, _: Option<&[u8]>) -> Result<()> {
        self.touch(range, offset, size, Call::Restore { address: range.handle() + offset, size })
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
