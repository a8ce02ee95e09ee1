//! What a buffer is, and where.

use std::sync::Arc;

use super::{Backing, Buffer, Handle};
use crate::backend::Slab;
use crate::{Access, Device, Properties, Result, Timeline};

/// Where a buffer's bytes are, for a command that is about to use them.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Resolved {
    /// They start at `offset` in `slab`. The device pointer is the slab's address plus the offset,
    /// where the backend has addresses.
    Memory {
        /// The slab, virtual range or external memory.
        slab: Slab,
        /// The place of the buffer's first byte in it.
        offset: u64,
    },
    /// The buffer is transient. They start at `offset` from the address that work reads in `handle`.
    Handle {
        /// Where the address of the allocation is found.
        handle: Handle,
        /// The place of the buffer's first byte in the allocation.
        offset: u64,
    },
    /// The buffer was allocated empty, and has no memory.
    Empty,
}

impl Buffer {
    /// Where the bytes are. This is how a backend without addresses names them.
    pub fn resolve(&self) -> Resolved {
        match (self.transient(), self.locate()) {
            (Some(handle), _) => Resolved::Handle { handle: handle.clone(), offset: self.offset() },
            (_, Some((slab, offset))) => Resolved::Memory { slab, offset },
            _ => Resolved::Empty,
        }
    }

    pub(super) fn locate(&self) -> Option<(Slab, u64)> {
        match self.shared.get() {
            Some(shared) => shared.locate().map(|(slab, at)| (slab, at + self.offset())),
            None => self.allocation.shard()?.backing.locate(self.address),
        }
    }

    /// Where this starts in its allocation: 0, unless it is a [`view`](Self::view).
    pub fn offset(&self) -> u64 {
        self.shared.get().map_or(0, |shared| self.address - shared.address)
    }

    /// The size of the whole allocation, with what the pool rounded it up by.
    pub fn allocation_size(&self) -> u64 {
        let shared = self.shared();
        match &shared.backing {
            Backing::External(external) => external.slab.size(),
            Backing::Transient(transient) => transient.size,
            _ => shared.shard().map_or(0, |shard| shard.reserved_for(shared.len)),
        }
    }

    /// What the memory really is, with the [`Usage`](crate::Usage) that it allows. That may be more
    /// than was asked for. A buffer with no memory has [`Properties::ANY`].
    pub fn properties(&self) -> Properties {
        let shared = self.shared();
        match &shared.backing {
            Backing::External(external) => external.properties,
            Backing::Transient(transient) => transient.properties,
            _ => shared.shard().map_or(Properties::ANY, |shard| shard.backing.memory.properties()),
        }
    }

    /// What may be done with the bytes. It starts as everything.
    pub fn access(&self) -> Access {
        self.shared.get().map_or(Access::all(), |shared| shared.uses().access)
    }

    /// Takes away all access but `allowed`, for good, and from every clone and view. Closures that
    /// are already enqueued keep what they were given.
    pub fn restrict(&self, allowed: Access) {
        self.shared().uses().access &= allowed;
    }

    /// Whether the memory is from a pool of `device`, or was wrapped on one of its queues.
    pub fn is_on(&self, device: &Device) -> bool {
        self.shared().device().is_some_and(|own| Arc::ptr_eq(&own, &device.state))
    }

    /// The queues that it is placed on: its home, and then those that have declared a use.
    pub fn queues(&self) -> Vec<Timeline> {
        let (home, uses) = (self.birth.timeline(), self.shared().uses());
        [home].into_iter().chain(uses.users().filter(|&user| user != home)).collect()
    }

    /// The `len` bytes from `offset` on. The view keeps the whole allocation alive, and a use of
    /// either is a use of both.
    ///
    /// # Errors
    ///
    /// [`Invalid`](crate::ErrorKind::Invalid) if the range does not lie in this buffer.
    pub fn view(&self, offset: u64, len: u64) -> Result<Self> {
        if offset.checked_add(len).is_none_or(|end| end > self.len) {
            let text = format!("{len} bytes at {offset} are outside a buffer of {}", self.len);
            return Err(crate::Error::new(crate::ErrorKind::Invalid, text));
        }
        let mut view = self.clone();
        (view.address, view.len) = (self.address + offset, len);
        Ok(view)
    }
}
