//! What CUDA and HIP queues can do beyond other queues: graphs, events, and cudarc's typed buffers.

mod doors;
mod event;
mod graph;
mod share;
#[cfg(feature = "cuda")]
mod typed;

pub use event::GpuEvent;
pub use graph::{Capture, Graph, GraphPool};
#[cfg(feature = "cuda")]
pub use typed::{
    CudaBuffer, CudaQueue, CudaView, CudaViewMut, KernelArgument, PinnedBuffer, Staging,
};

pub use crate::backend::gpu::GpuStream;
