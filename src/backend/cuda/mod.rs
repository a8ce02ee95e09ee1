//! NVIDIA GPUs, through the driver API.
//!
//! Programs that use [cudarc] themselves want [`CudaQueue`](crate::gpu::CudaQueue) on top of this.
//!
//! The driver is loaded when the first [`Cuda`] is made, so a program builds without a toolkit and
//! starts without a GPU. It needs CUDA 12.0 or later. **This backend has run on a stand-in for the
//! driver, and not yet on a GPU.**

mod api;
mod driver;
mod interop;
mod runtime;

use std::ffi::c_void;
use std::sync::Arc;

use cudarc::driver::CudaContext;

use self::driver::CudaDriver;
pub(crate) use self::interop::Shared;
use self::runtime::Runtime;
use super::gpu::device::Device;
use super::gpu::driver::Handle;
use super::gpu::marker::DriverEvent;
use super::gpu::owned::OwnedStream;
use super::gpu::{GpuStream, library, memory};
use super::{Backend, Marker, Memory, Stream};
use crate::{Properties, Result};

/// One CUDA context. No call changes which context is current on the calling thread.
///
/// Device memory grows one virtual range page by page, or by slabs on a device that cannot.
#[derive(Clone, Debug)]
pub struct Cuda {
    pub(crate) device: Arc<Device>,
    driver: Arc<CudaDriver>,
    paged: bool,
    watchful: bool,
}

impl Cuda {
    /// The primary context of a device, which is the one that the CUDA runtime uses too.
    ///
    /// # Errors
    ///
    /// [`Unavailable`](crate::ErrorKind::Unavailable), naming the library, the function or the
    /// device that is missing, or the toolkit's stub if cudarc finds that. Otherwise whatever the driver reports.
    pub fn new(ordinal: usize) -> Result<Self> {
        let cuda = Self::without_cudarc(ordinal)?;
        cuda.shared()?;
        Ok(cuda)
    }

    /// The same for a program that does not call cudarc. It opens the driver by its own name,
    /// `libcuda.so.1`, so it works where cudarc would find the toolkit's stub.
    ///
    /// # Errors
    ///
    /// As for [`new`](Self::new).
    pub fn without_cudarc(ordinal: usize) -> Result<Self> {
        let cuda = Runtime::get()?;
        Self::on(CudaDriver::primary(cuda, library::check_ordinal("CUDA", ordinal, cuda.devices)?)?)
    }

    fn on(driver: Arc<CudaDriver>) -> Result<Self> {
        Ok(Self { device: Device::new(driver.clone())?, driver, paged: true, watchful: true })
    }

    /// Shares a context that the program already has.
    ///
    /// # Errors
    ///
    /// [`Unavailable`](crate::ErrorKind::Unavailable) if the driver lacks a function.
    pub fn from_context(context: Arc<CudaContext>) -> Result<Self> {
        let cuda = Runtime::get()?;
        Runtime::check_cudarc()?;
        Self::on(CudaDriver::sharing(cuda, Shared::new(cuda, context)))
    }

    /// Takes device memory in slabs from `cuMemAlloc`. Unlike pages, slabs are open to
    /// `cuIpcGetMemHandle`.
    #[must_use]
    pub fn with_slabs(self) -> Self {
        Self { paged: false, ..self }
    }

    /// Promises that every graph capture on a queue's stream begins through that queue, with
    /// [`Queue::capture`](crate::Queue::capture), or is [announced](crate::Queue::announce_capture).
    /// Allocations and uses then do not ask the driver
    /// whether another library is capturing, and steady reuse makes no driver call at all.
    ///
    /// # Safety
    ///
    /// Or else, whoever captures keeps each buffer that the graph touches for as long as it can run.
    #[must_use]
    pub unsafe fn with_announced_captures(self) -> Self {
        Self { watchful: false, ..self }
    }

    /// The context, to load modules and make streams with.
    ///
    /// # Panics
    ///
    /// Only after [`without_cudarc`](Self::without_cudarc), where [`new`](Self::new) would have failed.
    pub fn context(&self) -> &Arc<CudaContext> {
        &self.shared().unwrap_or_else(|error| panic!("{error}")).context
    }

    /// Borrows a `CUstream` or `cudaStream_t`. The per-thread default stream is that of the calling
    /// thread, and no other may give its queue work.
    ///
    /// # Errors
    ///
    /// None at present.
    ///
    /// # Safety
    ///
    /// The stream belongs to this context, and is not destroyed before the result is dropped.
    pub unsafe fn borrow_stream(&self, stream: *mut c_void) -> Result<Arc<GpuStream>> {
        // SAFETY: the stream is of this context, and outlives the wrapper.
        let stream = unsafe { OwnedStream::borrow(&self.device, Handle(stream), None)? };
        Ok(GpuStream::new(stream, self.watchful))
    }

    /// A number that no other stream ever has. A handle will not do to tell streams apart, because
    /// the driver gives that of a destroyed stream to a new one.
    ///
    /// # Errors
    ///
    /// Whatever the driver reports.
    ///
    /// # Safety
    ///
    /// The stream belongs to this context, and has not been destroyed.
    pub unsafe fn stream_id(&self, stream: *mut c_void) -> Result<u64> {
        // SAFETY: the stream is alive, and its context is made current for the call.
        self.device.call(|_| unsafe { self.driver.stream_id(Handle(stream)) })
    }

    /// Borrows a `CUevent` or `cudaEvent_t`, for [`import_marker`](crate::Semaphore::import_marker).
    /// `owner` is dropped, on any thread, once the event is not needed any more.
    ///
    /// # Errors
    ///
    /// [`Invalid`](crate::ErrorKind::Invalid) for a null event, or the driver's if it cannot query it.
    ///
    /// # Safety
    ///
    /// The event belongs to this context, and was recorded outside any capture. While `owner`
    /// lives, it is neither destroyed nor recorded again.
    pub unsafe fn borrow_event(
        &self,
        event: *mut c_void,
        owner: impl Send + 'static,
    ) -> Result<Arc<dyn Marker>> {
        // SAFETY: the event is of this context, and `owner` keeps it alive.
        unsafe { DriverEvent::borrow(&self.device, Handle(event), Box::new(owner)) }
    }
}

// SAFETY: see the implementations of `Memory` and `Stream` that it returns.
unsafe impl Backend for Cuda {
    fn memory(&self, wanted: Properties) -> Result<Arc<dyn Memory>> {
        memory::choose(&self.device, wanted, self.paged)
    }

    fn stream(&self) -> Result<Arc<dyn Stream>> {
        Ok(GpuStream::new(OwnedStream::create(&self.device)?, self.watchful))
    }
}
