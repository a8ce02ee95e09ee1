//! A Vulkan 1.2 backend for fencepool, written against its public traits alone.
//!
//! | fencepool | Vulkan |
//! |---|---|
//! | memory | A memory type |
//! | slab | A `VkDeviceMemory`, named by the one `VkBuffer` that spans it. It has no address. |
//! | stream | A timeline semaphore. All streams share one `VkQueue`. |
//! | marker | A value of that semaphore |

mod context;
mod memory;
mod scheduler;
mod stream;
mod timeline;

use std::sync::Arc;
use std::sync::mpsc::{self, Receiver};

use fencepool::backend::{Backend, Memory, Stream};
use fencepool::{Properties, Result};

use crate::context::Context;
use crate::memory::MemoryType;
pub use crate::memory::locate;
use crate::scheduler::Scheduler;
pub use crate::stream::VulkanStream;

#[cfg(doctest)]
#[doc = include_str!("../../../docs/backends.md")]
struct VulkanManual;

/// The first Vulkan 1.2 device that can compute.
#[derive(Debug)]
pub struct Vulkan(Arc<Scheduler>);

impl Vulkan {
    /// Opens the device.
    ///
    /// # Errors
    ///
    /// [`Unavailable`](fencepool::ErrorKind::Unavailable) if there is no loader or no such device.
    pub fn new() -> Result<Self> {
        Scheduler::start(Context::open(None)?).map(Self)
    }

    /// The same with Khronos's validation layer, and its warnings and errors. They end when the
    /// device has been destroyed, which is once nothing uses it.
    ///
    /// # Errors
    ///
    /// As for [`new`](Self::new), and if the layer is missing.
    pub fn validated() -> Result<(Self, Receiver<String>)> {
        let (tell, told) = mpsc::channel();
        Ok((Self(Scheduler::start(Context::open(Some(tell))?)?), told))
    }
}

// SAFETY: see the implementations of `Memory` and `Stream` that it returns.
unsafe impl Backend for Vulkan {
    fn memory(&self, wanted: Properties) -> Result<Arc<dyn Memory>> {
        Ok(Arc::new(MemoryType::choose(&self.0.context, wanted)?))
    }

    fn stream(&self) -> Result<Arc<dyn Stream>> {
        Ok(Arc::new(VulkanStream::new(&self.0)?))
    }
}
