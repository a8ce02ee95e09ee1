//! The default backend: real memory, and streams that are worker threads.

mod memory;
#[cfg(unix)]
mod pages;
mod worker;

use std::sync::Arc;

pub(crate) use worker::Worker;

use super::{Backend, Memory, Stream};
use crate::{Properties, Result};

#[derive(Debug)]
pub struct Host;

// SAFETY: see the two objects that it returns.
unsafe impl Backend for Host {
    fn memory(&self, wanted: Properties) -> Result<Arc<dyn Memory>> {
        Ok(Arc::new(memory::HostMemory::new(wanted.or_device())))
    }

    fn stream(&self) -> Result<Arc<dyn Stream>> {
        Ok(Arc::new(Worker::default()))
    }
}
