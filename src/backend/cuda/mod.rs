//! NVIDIA GPUs, through [cudarc]'s driver API.
//!
//! Programs that use cudarc themselves want [`CudaQueue`](crate::gpu::CudaQueue) on top of this.
//!
//! The driver is loaded when the first [`Cuda`] is made, so a program builds without a toolkit and
//! starts without a GPU. It needs CUDA 12.0 or later. **This backend has run on a stand-in for the
//! driver, and not yet on a GPU.**

mod api;
mod driver;

use std::any::Any;
use std::ffi::c_void;
use std::sync::Arc;

use cudarc::driver::{CudaContext, CudaStream};

pub(crate) use self::api::refusal;
use self::driver::{CudaDriver, keeping_context};
use super::gpu::device::Device;
use super::gpu::driver::Handle;
use super::gpu::marker::DriverEvent;
use super::gpu::owned::OwnedStream;
use super::gpu::{GpuStream, library, memory};
use super::{Backend, Marker, Memory, Stream};
use crate::{Error, Properties, Result};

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
    /// device that is missing. Otherwise whatever the driver reports.
    pub fn new(ordinal: usize) -> Result<Self> {
        library::check_ordinal("CUDA", ordinal, api::load()?)?;
        let context = keeping_context(|| CudaContext::new(ordinal))?;
        Self::from_context(context.map_err(|e| api::refusal("cuDevicePrimaryCtxRetain", e.0))?)
    }

    /// Shares a context that the program already has.
    ///
    /// # Errors
    ///
    /// [`Unavailable`](crate::ErrorKind::Unavailable) if the driver lacks a function.
    pub fn from_context(context: Arc<CudaContext>) -> Result<Self> {
        api::load()?;
        let driver = CudaDriver::new(context);
        Ok(Self { device: Device::new(driver.clone()), driver, paged: true, watchful: true })
    }

    /// Takes device memory in slabs from `cuMemAlloc`. Unlike pages, slabs are open to peer devices
    /// and to `cuIpcGetMemHandle`.
    #[must_use]
    pub fn with_slabs(self) -> Self {
        Self { paged: false, ..self }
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

    /// The context, to load modules and make streams with.
    pub fn context(&self) -> &Arc<CudaContext> {
        &self.driver.context
    }

    pub(crate) fn new_stream(&self) -> Result<Arc<CudaStream>> {
        self.device.call(|_| self.driver.new_stream())
    }

    pub(crate) fn share_stream(&self, stream: Arc<CudaStream>) -> Result<Arc<GpuStream>> {
        if stream.context().cu_ctx() != self.context().cu_ctx() {
            return Err(Error::invalid("the stream belongs to another CUDA context"));
        }
        let handle = Handle(stream.cu_stream().cast());
        let owner: Arc<dyn Any + Send + Sync> = stream;
        // SAFETY: the handle is of this context, and cudarc keeps it for as long as `owner`.
        let stream = unsafe { OwnedStream::borrow(&self.device, handle, Some(owner))? };
        Ok(GpuStream::new(stream, self.watchful))
    }

    /// Sets `size` bytes to zero ahead of every launch of the graph that `stream` is capturing. If the
    /// capture began elsewhere, it waits for that.
    ///
    /// # Safety
    ///
    /// The bytes are the queue's to write. If the capture began elsewhere, no work touches them.
    pub(crate) unsafe fn zero_outside_capture(
        &self,
        stream: &GpuStream,
        at: u64,
        size: usize,
    ) -> Result<()> {
        if stream.is_in_own_capture() {
            // SAFETY: the caller's, and this is the queue's order.
            return stream.in_order(|_, on| unsafe { self.driver.zero(on.handle, at, size) });
        }
        let aside = OwnedStream::create(&self.device)?;
        // SAFETY: the caller's.
        self.device.call(|_| unsafe {
            self.driver.zero(aside.handle, at, size)?;
            self.driver.synchronize(aside.handle)
        })
    }

    /// Whether kernels on `stream` can touch `memory` at its addresses.
    pub(crate) fn reaches(&self, stream: &dyn Stream, memory: &dyn Memory) -> Result<bool> {
        if let Some(known) = memory.is_reached_by(stream) {
            return Ok(known);
        }
        let slab = memory.allocate(memory.conform(memory.alignment()))?;
        let reached =
            self.device.call(|_| Ok(slab.address().is_some_and(|at| self.driver.reaches(at))));
        // SAFETY: nothing has touched it.
        unsafe { memory.release(slab) }.and(reached)
    }

    /// Borrows a `CUstream` or `cudaStream_t`.
    ///
    /// # Errors
    ///
    /// [`Invalid`](crate::ErrorKind::Invalid) for the per-thread default stream.
    ///
    /// # Safety
    ///
    /// The stream belongs to this context, and is not destroyed before the result is dropped.
    pub unsafe fn borrow_stream(&self, stream: *mut c_void) -> Result<Arc<GpuStream>> {
        // SAFETY: the caller's word.
        self.share_stream(unsafe { self.context().wrap_borrowed_stream(stream.cast()) })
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
        // SAFETY: the caller's word.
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
        // SAFETY: the caller's word.
        unsafe { DriverEvent::borrow(&self.device, Handle(event), Box::new(owner)) }
    }
}

// SAFETY: see the implementations of `Memory` and `Stream` that it returns.
unsafe impl Backend for Cuda {
    fn memory(&self, wanted: Properties) -> Result<Arc<dyn Memory>> {
        memory::choose(&self.device, wanted, self.paged)
    }

    fn stream(&self) -> Result<Arc<dyn Stream>> {
        Ok(self.share_stream(self.new_stream()?)?)
    }
}
