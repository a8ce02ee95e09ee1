//! The default backend: real memory, and streams that are worker threads.
//!
//! Every kind of memory is the process's own, and the CPU can see it. On Unix a heap commits pages
//! of a virtual range, and an uncommitted page faults. Give a queue work with
//! [`Queue::submit`](crate::Queue::submit). Its thread, `fencepool-queue`, starts with its first
//! closure and ends after its last, once the queue has been dropped.

mod memory;
mod worker;

use std::sync::Arc;

pub(crate) use worker::Worker;

use super::{Backend, Memory, Stream};
use crate::{Properties, Result};

/// The CPU as a device. [`Device::host`](crate::Device::host) makes one.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Host;

impl Host {
    /// The backend.
    pub fn new() -> Self {
        Self
    }
}

// SAFETY: see the two objects that it returns.
unsafe impl Backend for Host {
    fn memory(&self, wanted: Properties) -> Result<Arc<dyn Memory>> {
        Ok(Arc::new(memory::HostMemory(wanted.or_device())))
    }

    fn stream(&self) -> Result<Arc<dyn Stream>> {
        Ok(Arc::new(Worker::default()))
    }
}
