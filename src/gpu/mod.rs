//! What CUDA and HIP queues can do beyond other queues: graphs, events, and cudarc's typed buffers.

mod event;
mod graph;
mod share;
#[cfg(feature = "cuda")]
mod typed;

use std::any::Any;

pub use event::GpuEvent;
pub use graph::{Capture, Graph};
#[cfg(feature = "cuda")]
pub use typed::{CudaBuffer, CudaQueue, KernelArgument};

pub use crate::backend::gpu::GpuStream;
use crate::{Error, ErrorKind, Queue, Result};

impl Queue {
    /// The CUDA or HIP stream, to launch work on.
    ///
    /// # Errors
    ///
    /// [`Unsupported`](ErrorKind::Unsupported) on a queue of another backend.
    pub fn gpu_stream(&self) -> Result<&GpuStream> {
        let other = Error::fixed(ErrorKind::Unsupported, "this is not a CUDA or HIP queue");
        (self.stream() as &dyn Any).downcast_ref().ok_or(other)
    }
}
