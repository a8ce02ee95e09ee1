//! What the CUDA and HIP backends have in common.

mod breach;
mod contents;
pub(crate) mod device;
pub(crate) mod driver;
pub(crate) mod hold;
pub(crate) mod library;
pub(crate) mod marker;
pub(crate) mod memory;
mod monitor;
pub(crate) mod owned;
mod pages;
pub(crate) mod process;
mod stream;

pub(crate) use stream::Executable;
pub use stream::GpuStream;
