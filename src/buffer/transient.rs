//! Buffers that exist before their memory does, and the handles through which work finds it.
//!
//! 1. A handle's cell is a reservation in a pool of pinned memory, released at the buffer's death
//!    frontier. So it is recycled only when no work can read it any more.
//! 2. The free may come before the allocation has run. Each holds the [`Tenancy`], and the later of
//!    the two releases the memory.

use std::sync::{Arc, OnceLock};

use super::{Backing, Buffer};
use crate::backend::Slab;
use crate::pool::{Allocation, Door, Shard};
use crate::sync::shim::Ordering::Relaxed;
use crate::sync::shim::{AtomicBool, Mutex};
use crate::{Error, ErrorKind, Frontier, Pool, Properties, Request, Result};

/// How work finds the memory of a transient buffer. [`Buffer::handle`] gives it.
///
/// At its [`address`](Self::address), in pinned host memory, are two `u64`. The first is the device
/// address of the allocation: it is set for all work that is ordered after the allocation, and stays
/// 0 if that failed. The second is the [`generation`](Self::generation). The place is recycled once
/// the buffer's free has completed. A handle does not keep its buffer alive.
#[derive(Clone, Debug)]
pub struct Handle(Arc<Cell>);

#[derive(Debug)]
struct Cell {
    address: u64,
    place: (Slab, u64),
    generation: u64,
    /// How the allocation ended. An empty one has no place.
    memory: OnceLock<Result<Option<(Slab, u64)>>>,
    is_freed: AtomicBool,
}

impl Handle {
    /// Where the device reads it.
    pub fn address(&self) -> u64 {
        self.0.address
    }

    /// Tells this buffer from all others of its device, and so from any that had or gets the same
    /// [`address`](Self::address). Work that may hold a stale handle compares it with the second word.
    pub fn generation(&self) -> u64 {
        self.0.generation
    }

    /// The slab that the allocation lies in, and its offset there. `None` until the allocation has
    /// run, and for an empty buffer. It does not wait.
    ///
    /// # Errors
    ///
    /// [`Invalid`](ErrorKind::Invalid) if the handle is stale, or the error of the allocation.
    pub fn memory(&self) -> Result<Option<(Slab, u64)>> {
        match self.0.is_freed.load(Relaxed) {
            true => Err(Error::invalid("the handle is stale: its buffer has been freed")),
            false => self.memory_in_order(),
        }
    }

    /// The same for work that was enqueued before the free.
    pub(super) fn memory_in_order(&self) -> Result<Option<(Slab, u64)>> {
        self.0.memory.get().cloned().unwrap_or(Ok(None))
    }

    /// # Safety
    ///
    /// The cell has not been recycled, and no work that reads it is running.
    unsafe fn write(&self, address: u64) {
        let Cell { place: (slab, offset), generation, .. } = *self.0;
        if let Some(first) = slab.host_pointer() {
            // SAFETY: the cell lies in the slab, and nothing reads it now. Its host address may be unaligned.
            unsafe { first.add(offset as usize).cast().write_unaligned([address, generation]) };
        }
    }
}

/// The memory, and when it is freed. Each lock has one user until the drop, so none waits.
struct Tenancy {
    allocation: Mutex<Allocation>,
    death: Mutex<Frontier>,
}

impl Drop for Tenancy {
    fn drop(&mut self) {
        let death = std::mem::take(&mut *self.death.lock());
        std::mem::take(&mut *self.allocation.lock()).release(death);
    }
}

/// The buffer's side.
pub struct Transient {
    pub(super) handle: Handle,
    pub(super) size: u64,
    pub(super) properties: Properties,
    pub(super) door: Arc<Door>,
    cell: Allocation,
    tenancy: Arc<Tenancy>,
}

/// The allocation's side.
pub struct Unbound {
    handle: Handle,
    tenancy: Arc<Tenancy>,
}

impl Transient {
    /// Fails if `request` can never succeed.
    pub fn new(pool: &Pool, request: &Request) -> Result<(Box<Self>, Unbound)> {
        let (size, properties) = pool.core.describe(request)?;
        let no_room = || Error::fixed(ErrorKind::OutOfMemory, "no pinned memory for a handle");
        let cell = pool.core.cells()?.acquire(size_of::<[u64; 2]>() as u64, &Frontier::new())?;
        let cell = cell.ready().ok_or_else(no_room)?;
        let handle = Handle(Arc::new(Cell {
            address: cell.address(),
            place: cell.locate().ok_or_else(no_room)?,
            generation: pool.core.device.generations.fetch_add(1, Relaxed) + 1,
            memory: OnceLock::new(),
            is_freed: AtomicBool::new(false),
        }));
        // SAFETY: with no frontier, the pool gives only what has completed.
        unsafe { handle.write(0) };
        let tenancy = Arc::new(Tenancy { allocation: Mutex::default(), death: Mutex::default() });
        let unbound = Unbound { handle: handle.clone(), tenancy: tenancy.clone() };
        let (cell, door) = (Allocation::of(cell), pool.core.door.clone());
        Ok((Box::new(Self { handle, size, properties, door, cell, tenancy }), unbound))
    }

    /// What the handle's cell lies in, which is on the buffer's device.
    pub(super) fn cell_shard(&self) -> Option<&Shard> {
        self.cell.shard()
    }

    /// Takes the death frontier twice, since a copy could allocate (promise 6).
    pub(super) fn release(&mut self, death: Frontier, twin: Frontier) {
        self.handle.0.is_freed.store(true, Relaxed);
        *self.tenancy.death.lock() = death;
        std::mem::take(&mut self.cell).release(twin);
    }
}

impl Drop for Transient {
    fn drop(&mut self) {
        // It is empty unless no buffer was made, and so no work saw it.
        std::mem::take(&mut self.cell).release(Frontier::new());
    }
}

impl Unbound {
    /// # Safety
    ///
    /// The allocation is at `address`. The buffer's birth is ordered after
    /// the earlier users of that memory and after this call, or never completes.
    pub unsafe fn bind(self, allocation: Allocation, address: u64) {
        let memory = allocation.shard().and_then(|shard| shard.backing.locate(address));
        *self.tenancy.allocation.lock() = allocation;
        // SAFETY: the cell is read, and recycled, only after the birth.
        unsafe { self.handle.write(address) };
        _ = self.handle.0.memory.set(Ok(memory));
    }

    pub fn fail(self, error: Error) {
        _ = self.handle.0.memory.set(Err(error));
    }
}

impl Buffer {
    /// The handle of a [transient](crate::Queue::alloc_transient) buffer. A view has its parent's.
    ///
    /// # Errors
    ///
    /// [`Invalid`](ErrorKind::Invalid) if the buffer is not transient.
    pub fn handle(&self) -> Result<Handle> {
        self.transient().cloned().ok_or(Error::invalid("only a transient buffer has a handle"))
    }

    pub(super) fn transient(&self) -> Option<&Handle> {
        match &self.shared.get()?.backing {
            Backing::Transient(transient) => Some(&transient.handle),
            _ => None,
        }
    }
}
