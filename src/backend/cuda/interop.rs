//! What the backend does through cudarc, or on behalf of the typed buffers that cudarc sees.

use std::mem::ManuallyDrop;
use std::ptr::null_mut;
use std::sync::{Arc, OnceLock};

use cudarc::driver::{CudaContext, CudaEvent, CudaStream, DriverError};

use super::Cuda;
use super::api::CU_POINTER_ATTRIBUTE_DEVICE_POINTER;
use super::runtime::{Runtime, call};
use crate::backend::gpu::driver::{Call, Handle, out};
use crate::backend::gpu::owned::OwnedStream;
use crate::backend::gpu::process::Visit;
use crate::backend::gpu::{GpuStream, hold};
use crate::backend::{Memory, Stream};
use crate::{Error, Result};

/// cudarc's object for a context.
#[derive(Debug)]
pub struct Shared {
    cuda: &'static Runtime,
    pub context: ManuallyDrop<Arc<CudaContext>>,
    /// cudarc waits for the whole device whenever its count of streams leaves 0. This one keeps
    /// that from happening again, when it could wait for a held stream.
    anchor: OnceLock<Arc<CudaStream>>,
}

/// Runs cudarc's code, which makes a context current and leaves it so, and puts the old one back.
fn keeping_context<T>(cuda: &Runtime, calls: impl FnOnce() -> T) -> Call<T> {
    let _visit = Visit::begin()?;
    // SAFETY: it gets room for its result.
    let current = || out(null_mut(), |context| unsafe { call!(cuda, cuCtxGetCurrent(context)) });
    let before = current()?;
    let result = calls();
    if current().is_ok_and(|after| after != before) {
        // SAFETY: it was current a moment ago.
        unsafe { call!(cuda, cuCtxSetCurrent(before))? };
    }
    Ok(result)
}

/// cudarc's calls take an error that is stored in the context, and return it as their own. It is the
/// user's to read, so it is put aside meanwhile.
fn through<T>(
    cuda: &Runtime,
    context: &Arc<CudaContext>,
    function: &str,
    call: impl FnOnce(&Arc<CudaContext>) -> Result<T, DriverError>,
) -> Call<T> {
    let stored = context.check_err();
    let result = call(context);
    context.record_err(stored);
    result.map_err(|error| cuda.refusal(function, error.0 as i32))
}

impl Shared {
    pub fn new(cuda: &'static Runtime, context: Arc<CudaContext>) -> Self {
        Self { cuda, context: ManuallyDrop::new(context), anchor: OnceLock::new() }
    }

    /// A new object for a device's primary context.
    pub fn primary(cuda: &'static Runtime, ordinal: usize) -> Result<Self> {
        Runtime::check_cudarc()?;
        let context = keeping_context(cuda, || CudaContext::new(ordinal))?;
        let refusal = |error: DriverError| cuda.refusal("cuDevicePrimaryCtxRetain", error.0 as i32);
        Ok(Self::new(cuda, context.map_err(refusal)?))
    }

    /// Makes the anchor without waiting for the device.
    ///
    /// # Safety
    ///
    /// Nobody else has had the object, so it has no slices whose work a new stream must follow.
    pub unsafe fn anchor_at_once(&self) -> Call {
        // SAFETY: the context has no slices, so no work is left untracked meanwhile.
        unsafe { self.context.disable_event_tracking() };
        let anchor = self.create_stream();
        // SAFETY: as above.
        unsafe { self.context.enable_event_tracking() };
        anchor.map(|anchor| _ = self.anchor.set(anchor))
    }

    pub fn anchor(&self) -> Option<&CudaStream> {
        self.anchor.get().map(|anchor| &**anchor)
    }

    fn create_stream(&self) -> Call<Arc<CudaStream>> {
        through(self.cuda, &self.context, "cuStreamCreate", CudaContext::new_stream)
    }

    fn new_stream(&self) -> Call<Arc<CudaStream>> {
        let new = || self.create_stream();
        if self.anchor.get().is_none() {
            let waits = self.context.is_event_tracking() && !self.context.is_in_multi_stream_mode();
            let anchor = if waits { hold::unless_any(new) } else { Some(new()) };
            let _ = self.anchor.set(anchor.ok_or(Error::invalid(
                "cudarc would wait for the whole device to make this context's first stream, and a \
                 stream is waiting for a signal: make a stream before that wait",
            ))??);
        }
        new()
    }
}

impl Drop for Shared {
    fn drop(&mut self) {
        // SAFETY: it is not used again.
        let context = unsafe { ManuallyDrop::take(&mut self.context) };
        // Their destructors call the driver, so they are leaked if it is lost.
        let owned = ManuallyDrop::new((self.anchor.take(), context));
        let _ = keeping_context(self.cuda, || {
            // SAFETY: the context is alive. cudarc skips this step if it has an error stored.
            let _ = unsafe { call!(self.cuda, cuCtxSetCurrent(owned.1.cu_ctx().cast())) };
            drop(ManuallyDrop::into_inner(owned));
        });
    }
}

impl Cuda {
    pub(super) fn shared(&self) -> Result<&Shared> {
        if let Some(shared) = self.driver.shared.get() {
            return Ok(shared);
        }
        let shared = self.private_object()?;
        Ok(self.driver.shared.get_or_init(|| shared))
    }

    /// A new object for the device's primary context, with its anchor.
    pub(crate) fn private_object(&self) -> Result<Shared> {
        let shared = Shared::primary(self.driver.cuda, self.driver.ordinal)?;
        // SAFETY: it is new.
        self.device.call(|_| unsafe { shared.anchor_at_once() })?;
        Ok(shared)
    }

    /// Whether this is the backend of `context`.
    pub(crate) fn is_of(&self, context: &CudaContext) -> bool {
        self.driver.context.0 == context.cu_ctx().cast()
    }

    /// A stream that cudarc knows of, so that its own slices are ordered on it too.
    pub(crate) fn new_stream(&self) -> Result<Arc<CudaStream>> {
        let shared = self.shared()?;
        self.device.call(|_| shared.new_stream())
    }

    pub(crate) fn default_stream(&self) -> Result<Arc<CudaStream>> {
        Ok(self.shared()?.context.default_stream())
    }

    /// An event of `context`, which has to be this backend's.
    pub(crate) fn new_event(&self, context: &Arc<CudaContext>) -> Result<CudaEvent> {
        self.device
            .call(|_| through(self.driver.cuda, context, "cuEventCreate", |it| it.new_event(None)))
    }

    pub(crate) fn share_stream(&self, stream: Arc<CudaStream>) -> Result<Arc<GpuStream>> {
        if !self.is_of(stream.context()) {
            return Err(Error::invalid("the stream belongs to another CUDA context"));
        }
        let handle = Handle(stream.cu_stream().cast());
        // SAFETY: the handle is of this context, and cudarc keeps it for as long as the stream.
        let stream = unsafe { OwnedStream::borrow(&self.device, handle, Some(stream))? };
        Ok(GpuStream::new(stream, self.watchful))
    }

    /// Enqueues setting `size` bytes to zero.
    ///
    /// # Safety
    ///
    /// The stream is of this context, and the bytes are its to write when it gets there.
    pub(crate) unsafe fn zero(&self, stream: &GpuStream, at: u64, size: usize) -> Result<()> {
        // SAFETY: `call` makes the stream's context current, and nothing else touches the bytes when
        // the fill runs.
        self.device.call(|_| unsafe { self.set_zero(stream.handle(), at, size) })
    }

    unsafe fn set_zero(&self, stream: super::api::CUstream, at: u64, size: usize) -> Call {
        // SAFETY: as for `zero`.
        unsafe { call!(self.driver.cuda, cuMemsetD8Async(at, 0, size, stream)) }
    }

    /// Enqueues a copy of `values` to `at`.
    ///
    /// # Safety
    ///
    /// As for [`zero`](Self::zero).
    pub(crate) unsafe fn upload<T>(&self, stream: &GpuStream, at: u64, values: &[T]) -> Result<()> {
        let (cuda, from, size) = (self.driver.cuda, values.as_ptr().cast(), size_of_val(values));
        // SAFETY: `at` has room for `size` bytes, which nothing else touches when the copy runs. The
        // driver has read pageable memory by the time it returns, so the borrow lasts long enough.
        self.device
            .call(|_| unsafe { call!(cuda, cuMemcpyHtoDAsync_v2(at, from, size, stream.handle())) })
    }

    /// Sets `size` bytes to zero ahead of every launch of the graph that `stream` is capturing, in a
    /// capture that began through a queue.
    ///
    /// # Safety
    ///
    /// The bytes are the queue's to write.
    pub(crate) unsafe fn zero_outside_capture(
        &self,
        stream: &GpuStream,
        at: u64,
        size: usize,
    ) -> Result<()> {
        // SAFETY: `in_order` gives a live stream of this context that carries the queue's order, so
        // the fill follows the bytes' earlier users.
        stream.in_order(|_, on| unsafe { self.set_zero(on.handle.0, at, size) })
    }

    /// Sets `size` bytes to zero, and waits for that.
    ///
    /// # Safety
    ///
    /// The bytes are committed, and nothing else touches them during the call.
    pub(crate) unsafe fn zero_at_once(&self, at: u64, size: usize) -> Result<()> {
        let aside = OwnedStream::create(&self.device)?;
        // SAFETY: the stream is new and of this context. Idle bytes need no order, and the fill has
        // ended on return.
        self.device.call(|_| unsafe {
            self.set_zero(aside.handle.0, at, size)?;
            call!(self.driver.cuda, cuStreamSynchronize(aside.handle.0))
        })
    }

    /// Whether kernels on `stream` can touch `memory` at its addresses.
    pub(crate) fn reaches(&self, stream: &dyn Stream, memory: &dyn Memory) -> Result<bool> {
        if let Some(known) = memory.is_reached_by(stream) {
            return Ok(known);
        }
        let slab = memory.allocate(memory.conform(memory.alignment()))?;
        let (cuda, which) = (self.driver.cuda, CU_POINTER_ATTRIBUTE_DEVICE_POINTER);
        let seen = |at| {
            // SAFETY: it gets room for its result.
            out(0u64, |seen| unsafe { call!(cuda, cuPointerGetAttribute(seen.cast(), which, at)) })
        };
        let is_itself = |at| seen(at).is_ok_and(|seen| seen == at);
        let reached = self.device.call(|_| Ok(slab.address().is_some_and(is_itself)));
        // SAFETY: nothing has touched it.
        unsafe { memory.release(slab) }.and(reached)
    }
}
