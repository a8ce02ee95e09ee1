//! Typed buffers that work wherever cudarc takes a device pointer.

mod buffer;
mod growable;
mod home;
mod lent;
mod queue;
mod uses;

pub use buffer::{CudaBuffer, KernelArgument};
pub use queue::CudaQueue;
