//! How a member of a pool is described.

use std::ops::{Bound, RangeBounds};
use std::sync::Arc;

use crate::Properties;
use crate::backend::Memory;

/// Limits on the slabs that a heap or direct pool obtains. By default there are none.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub struct SlabPolicy {
    pub(super) smallest: u64,
    pub(super) largest: u64,
    pub(super) most: u64,
    pub(super) largest_pool: u64,
    pub(super) multiple: u64,
}

impl SlabPolicy {
    /// No limits: each slab is as large as the request that it is made for.
    pub const fn new() -> Self {
        Self { smallest: 0, largest: u64::MAX, most: u64::MAX, largest_pool: u64::MAX, multiple: 1 }
    }

    /// No slab is smaller, except a dedicated one.
    pub const fn smallest(self, bytes: u64) -> Self {
        Self { smallest: bytes, ..self }
    }

    /// No slab is larger. A request that would need one is an error.
    pub const fn largest(self, bytes: u64) -> Self {
        Self { largest: bytes, ..self }
    }

    /// There are never more slabs.
    pub const fn most(self, slabs: u64) -> Self {
        Self { most: slabs, ..self }
    }

    /// The slabs together are never larger.
    pub const fn largest_pool(self, bytes: u64) -> Self {
        Self { largest_pool: bytes, ..self }
    }

    /// Every slab's size is rounded up to a multiple of this, and of 256.
    pub const fn multiple(self, bytes: u64) -> Self {
        Self { multiple: bytes, ..self }
    }
}

impl Default for SlabPolicy {
    fn default() -> Self {
        Self::new()
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Strategy {
    Heap,
    Direct,
    Fixed { size: u64, alignment: u64, count: u64 },
}

/// One way of serving requests. A pool with several members is a *set*: each request goes to the
/// first member that takes its size and properties, and all share one budget.
#[derive(Clone, Debug)]
#[must_use]
pub struct Member {
    pub(super) strategy: Strategy,
    pub(super) sizes: (u64, u64),
    pub(super) properties: Properties,
    pub(super) memory: Option<Arc<dyn Memory>>,
    pub(super) slabs: Option<SlabPolicy>,
    pub(super) shards: Option<u32>,
}

impl Member {
    fn new(strategy: Strategy) -> Self {
        let sizes = (0, u64::MAX);
        Self {
            strategy,
            sizes,
            properties: Properties::ANY,
            memory: None,
            slabs: None,
            shards: None,
        }
    }

    /// Ranges of any size. It grows one virtual range page by page where the backend can, and
    /// otherwise by slabs that are multiples of 2 MiB.
    pub fn heap() -> Self {
        Self::new(Strategy::Heap)
    }

    /// `count` blocks of `size` bytes in one slab, lock-free in both directions. `size` is rounded
    /// up to `alignment`, which is raised to 256.
    pub fn fixed(size: u64, alignment: u64, count: u64) -> Self {
        Self::new(Strategy::Fixed { size, alignment, count })
    }

    /// One slab for each request, for huge buffers. A slab whose work has completed goes back at
    /// the next request, or at a trim.
    pub fn direct() -> Self {
        Self::new(Strategy::Direct)
    }

    /// Takes only requests of these sizes.
    pub fn sizes(self, sizes: impl RangeBounds<u64>) -> Self {
        let smallest = match sizes.start_bound() {
            Bound::Included(&size) => size,
            Bound::Excluded(&size) => size.saturating_add(1),
            Bound::Unbounded => 0,
        };
        let largest = match sizes.end_bound() {
            Bound::Included(&size) => size,
            Bound::Excluded(&size) => size.saturating_sub(1),
            Bound::Unbounded => u64::MAX,
        };
        Self { sizes: (smallest, largest), ..self }
    }

    /// The kind of memory to ask the backend for. By default it is the device's own.
    pub fn properties(self, properties: Properties) -> Self {
        Self { properties, ..self }
    }

    /// Obtains slabs from `memory`, not from the device's backend.
    pub fn memory(self, memory: Arc<dyn Memory>) -> Self {
        Self { memory: Some(memory), ..self }
    }

    /// Uses slabs under this policy, even where the backend has pages. Not for a fixed pool.
    pub fn slabs(self, policy: SlabPolicy) -> Self {
        Self { slabs: Some(policy), ..self }
    }

    /// Splits a heap into 1 to 256 shards, each with its own lock, and deals the pool's queues out
    /// to them in turn. Threads on different shards do not slow each other down. The price is
    /// memory: a queue grows its own shard, up to the budget, before it looks in the others.
    ///
    /// By default all queues start in one shard, and one moves to another only when threads keep
    /// meeting at its lock. `shards(1)` rules that out.
    pub fn shards(self, shards: u32) -> Self {
        Self { shards: Some(shards), ..self }
    }
}
