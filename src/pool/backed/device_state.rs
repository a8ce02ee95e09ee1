//! What all the pools of one device share: who owns which address, and which pools there are.

use std::any::Any;
use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::sync::{Arc, Weak};

use super::Core;
use crate::Result;
use crate::backend::{Backend, Slab};
use crate::sync::shim::{AtomicU64, Mutex};
use crate::sync::{Published, Registry, pin};

pub struct DeviceState {
    pub backend: Arc<dyn Backend>,
    /// The buffers that are held by address.
    pub raw: Registry<dyn Any + Send + Sync>,
    /// Foreign pointers that have been freed, and are waiting for their frontier.
    pub foreign: Mutex<BTreeSet<u64>>,
    /// A pool that the driver refuses takes back the others' idle memory.
    pub(super) pools: Mutex<Vec<Weak<Core>>>,
    /// Counts transient buffers.
    pub generations: AtomicU64,
    slabs: Mutex<Slabs>,
    /// The start and end of each slab, in order. It is kept only once somebody has looked.
    table: Published<Box<[(u64, u64)]>>,
}

#[derive(Default)]
struct Slabs {
    ends: BTreeMap<u64, u64>,
    is_published: bool,
}

impl DeviceState {
    pub fn new(backend: Arc<dyn Backend>) -> Arc<Self> {
        Arc::new(Self {
            backend,
            raw: Registry::default(),
            foreign: Mutex::default(),
            pools: Mutex::default(),
            generations: AtomicU64::default(),
            slabs: Mutex::default(),
            table: Published::default(),
        })
    }

    /// Whether `address` lies in a slab or a virtual range of one of the device's pools. After the
    /// first call it takes no lock.
    pub fn is_pooled(&self, address: u64) -> bool {
        let guard = pin();
        if self.table.get(&guard).is_none() {
            self.change(|slabs| slabs.is_published = true);
        }
        self.table.get(&guard).is_some_and(|table| {
            let below = &table[..table.partition_point(|&(start, _)| start <= address)];
            below.last().is_some_and(|&(_, end)| address < end)
        })
    }

    pub(super) fn add_pool(&self, pool: &Arc<Core>) {
        let mut pools = self.pools.lock();
        pools.retain(|other| other.strong_count() > 0);
        pools.push(Arc::downgrade(pool));
    }

    pub(super) fn pools(&self) -> Vec<Arc<Core>> {
        self.pools.lock().iter().filter_map(Weak::upgrade).collect()
    }

    pub(super) fn list(&self, slab: &Slab) {
        if let Some(start) = slab.address() {
            self.change(|slabs| _ = slabs.ends.insert(start, start.saturating_add(slab.size())));
        }
    }

    fn change(&self, change: impl FnOnce(&mut Slabs)) {
        let mut slabs = self.slabs.lock();
        change(&mut slabs);
        if slabs.is_published {
            self.table.set(slabs.ends.iter().map(|(&start, &end)| (start, end)).collect(), &pin());
        }
    }

    /// A slab is unlisted first, since the driver may give its addresses to anybody at once.
    pub(super) fn give_back(&self, slab: Slab, call: impl FnOnce() -> Result<()>) -> Result<()> {
        if let Some(start) = slab.address() {
            self.change(|slabs| _ = slabs.ends.remove(&start));
        }
        call().inspect_err(|_| self.list(&slab))
    }
}

impl fmt::Debug for DeviceState {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.backend.fmt(f)
    }
}
