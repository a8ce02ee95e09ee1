//! AMD GPUs, through libamdhip64.
//!
//! The library is loaded when the first [`Hip`] is made, so a program builds without ROCm and
//! starts without a GPU. The environment variable `FENCEPOOL_HIP_LIBRARY` names the file, if the
//! usual names do not find it. **This backend has run on a stand-in for the driver, and not yet on
//! a GPU.**

mod api;
mod driver;
mod runtime;

use std::ffi::c_void;
use std::sync::Arc;

use self::driver::HipDriver;
use self::runtime::Runtime;
use super::gpu::device::Device;
use super::gpu::driver::Handle;
use super::gpu::marker::DriverEvent;
use super::gpu::owned::OwnedStream;
use super::gpu::{GpuStream, library, memory};
use super::{Backend, Marker, Memory, Stream};
use crate::{Properties, Result};

/// One HIP device. No call changes which device is current on the calling thread.
///
/// Device memory comes in slabs, since AMD marks its virtual memory as beta.
#[derive(Clone, Debug)]
pub struct Hip {
    pub(crate) device: Arc<Device>,
    paged: bool,
    watchful: bool,
}

impl Hip {
    /// The device with this number.
    ///
    /// # Errors
    ///
    /// [`Unavailable`](crate::ErrorKind::Unavailable), naming the library, the function or the
    /// device that is missing.
    pub fn new(ordinal: usize) -> Result<Self> {
        let hip = Runtime::get()?;
        let device = library::check_ordinal("HIP", ordinal, hip.devices)?;
        let driver = Arc::new(HipDriver { hip, device });
        Ok(Self { device: Device::new(driver)?, paged: false, watchful: true })
    }

    /// Grows device memory page by page, if the device can and the runtime is HIP 6 or later.
    #[must_use]
    pub fn with_pages(self) -> Self {
        Self { paged: true, ..self }
    }

    /// Promises that every graph capture on a queue's stream begins through that queue, with
    /// [`Queue::capture`](crate::Queue::capture). Allocations and uses then do not ask the driver
    /// whether another library is capturing, and steady reuse makes no driver call at all.
    ///
    /// # Safety
    ///
    /// Or else, whoever captures keeps each buffer that the graph touches for as long as it can run.
    #[must_use]
    pub unsafe fn with_announced_captures(self) -> Self {
        Self { watchful: false, ..self }
    }

    /// Borrows a `hipStream_t`.
    ///
    /// # Errors
    ///
    /// [`Invalid`](crate::ErrorKind::Invalid) for the per-thread default stream.
    ///
    /// # Safety
    ///
    /// The stream belongs to this device. It is not destroyed before the result is dropped, nor
    /// before the pools that it used: HIP looks at a stream when asked about one of its events.
    pub unsafe fn borrow_stream(&self, stream: *mut c_void) -> Result<Arc<GpuStream>> {
        // SAFETY: the stream is of this device, and outlives the wrapper.
        let stream = unsafe { OwnedStream::borrow(&self.device, Handle(stream), None)? };
        Ok(GpuStream::new(stream, self.watchful))
    }

    /// Borrows a `hipEvent_t`, for [`import_marker`](crate::Semaphore::import_marker).
    /// `owner` is dropped, on any thread, once the event is not needed any more.
    ///
    /// # Errors
    ///
    /// [`Invalid`](crate::ErrorKind::Invalid) for a null event, or the driver's if it cannot query it.
    ///
    /// # Safety
    ///
    /// The event belongs to this device, and was recorded outside any capture. While `owner`
    /// lives, it is neither destroyed nor recorded again, and its stream is neither destroyed nor
    /// captured.
    pub unsafe fn borrow_event(
        &self,
        event: *mut c_void,
        owner: impl Send + 'static,
    ) -> Result<Arc<dyn Marker>> {
        // SAFETY: the event is of this device, and `owner` keeps it alive.
        unsafe { DriverEvent::borrow(&self.device, Handle(event), Box::new(owner)) }
    }
}

// SAFETY: see the implementations of `Memory` and `Stream` that it returns.
unsafe impl Backend for Hip {
    fn memory(&self, wanted: Properties) -> Result<Arc<dyn Memory>> {
        memory::choose(&self.device, wanted, self.paged)
    }

    fn stream(&self) -> Result<Arc<dyn Stream>> {
        Ok(GpuStream::new(OwnedStream::create(&self.device)?, self.watchful))
    }
}
