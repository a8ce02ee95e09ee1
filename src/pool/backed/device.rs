//! A backend, and its default pool.

use std::sync::{Arc, OnceLock};

use super::{DeviceState, Member, Pool, PoolBuilder};
use crate::backend::Backend;
use crate::backend::host::Host;
use crate::{Properties, Result};

/// One device. Clones share it and its default pool.
#[derive(Clone, Debug)]
pub struct Device {
    pub(crate) state: Arc<DeviceState>,
    pool: Arc<OnceLock<Pool>>,
}

impl Device {
    /// The device of a backend.
    pub fn new(backend: impl Backend) -> Self {
        Self { state: DeviceState::new(Arc::new(backend)), pool: Arc::default() }
    }

    /// The CPU: real memory, and queues that are worker threads.
    ///
    /// Every kind of memory is the process's own. On Unix a heap commits pages of a virtual range,
    /// and an uncommitted page faults. Give a queue work with [`Queue::submit`](crate::Queue::submit).
    /// Its thread, `fencepool-queue`, starts with its first closure and ends after its last, once the
    /// queue has been dropped.
    pub fn host() -> Self {
        Self::new(Host)
    }

    /// The backend's memory that best serves `wanted`: to wrap, or to pass to [`Member::memory`].
    ///
    /// # Errors
    ///
    /// As for [`Backend::memory`].
    pub fn memory(&self, wanted: Properties) -> Result<Arc<dyn crate::backend::Memory>> {
        self.state.backend.memory(wanted)
    }

    /// The default pool: no budget, and a heap for each of device, shared and pinned host memory
    /// that the device has.
    ///
    /// # Errors
    ///
    /// Whatever the backend reports, if it has none of those.
    pub fn pool(&self) -> Result<&Pool> {
        if let Some(pool) = self.pool.get() {
            return Ok(pool);
        }
        let kinds = [Properties::DEVICE, Properties::SHARED, Properties::HOST];
        let members = kinds.into_iter().filter_map(|kind| self.state.backend.memory(kind).ok());
        let builder = members.fold(PoolBuilder::new(self.state.clone()), |builder, memory| {
            builder.member(Member::heap().memory(memory))
        });
        let pool = builder.build()?;
        Ok(self.pool.get_or_init(|| pool))
    }
}
