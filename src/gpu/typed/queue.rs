//! A queue on one of cudarc's streams.

use std::any::Any;
use std::mem::ManuallyDrop;
use std::sync::Arc;

use cudarc::driver::{CudaStream, DeviceRepr, DriverError, ValidAsZeroBits};

use super::CudaBuffer;
use super::home::{Home, Stay};
use super::uses::{Access, User};
use crate::backend::cuda::Cuda;
use crate::backend::gpu::process;
use crate::gpu::{Graph, graph};
use crate::{Error, ErrorKind, Pool, Queue, Request, Result};

/// A [`Queue`] on one of cudarc's streams, which allocates typed buffers.
///
/// ```no_run
/// # fn main() -> Result<(), Box<dyn std::error::Error>> {
/// use fencepool::{Device, Pool, backend::cuda::Cuda, gpu::CudaQueue};
///
/// # let stream = cudarc::driver::CudaContext::new(0)?.default_stream();
/// let device = Device::new(Cuda::from_context(stream.context().clone())?);
/// let pool = Pool::builder(&device).budget(8 << 30).build()?;
/// let queue = CudaQueue::on(&pool, stream.clone())?;
/// let zeros = queue.alloc_zeros::<f32>(1024)?;
/// assert_eq!(stream.clone_dtoh(&zeros)?, [0.0; 1024]);
/// # Ok(()) }
/// ```
///
/// If it is dropped before buffers that it allocated or used, a thread named `fencepool-close`
/// keeps the stream until the last of them has gone.
#[derive(Debug)]
pub struct CudaQueue(ManuallyDrop<Arc<Stay>>);

pub(super) fn backend_of(pool: &Pool) -> Result<&Cuda> {
    let other = Error::fixed(ErrorKind::Unsupported, "the pool's backend is not CUDA");
    (&*pool.core.backend as &dyn Any).downcast_ref().ok_or(other)
}

impl CudaQueue {
    /// Creates a stream, and a queue on it.
    ///
    /// # Errors
    ///
    /// [`Unsupported`](ErrorKind::Unsupported) for a pool of another backend, or the driver's.
    pub fn new(pool: &Pool) -> Result<Self> {
        Self::on(pool, backend_of(pool)?.new_stream()?)
    }

    /// Creates a queue on a stream that the program already has.
    ///
    /// # Errors
    ///
    /// [`Unsupported`](ErrorKind::Unsupported) for a pool of another backend.
    /// [`Invalid`](ErrorKind::Invalid) for the per-thread default stream, or for a stream of another
    /// context than the pool's.
    pub fn on(pool: &Pool, stream: Arc<CudaStream>) -> Result<Self> {
        process::check()?;
        let queue = pool.queue_on(backend_of(pool)?.share_stream(stream.clone())?)?;
        let home = Home { stream, queue, lenders: Default::default(), capture: Default::default() };
        Ok(Self(ManuallyDrop::new(Stay::open(home))))
    }

    /// The stream, to launch kernels and copies on.
    pub fn stream(&self) -> &Arc<CudaStream> {
        &self.0.stream
    }

    /// The untyped queue: for events, semaphores, and requests with options.
    pub fn queue(&self) -> &Queue {
        &self.0.queue
    }

    pub(super) fn stay(&self) -> &Arc<Stay> {
        &self.0
    }

    /// Allocates `len` elements, which hold whatever the memory's last owner left.
    ///
    /// # Errors
    ///
    /// As for [`Queue::alloc`].
    ///
    /// # Safety
    ///
    /// Nothing reads an element before it is written, unless any bytes are a valid `T`.
    #[inline]
    pub unsafe fn alloc<T: DeviceRepr>(&self, len: usize) -> Result<CudaBuffer<T>> {
        process::check()?;
        // A size that overflows is refused as too large.
        let size = (len as u64).saturating_mul(size_of::<T>() as u64);
        let request = Request::new(size).alignment(align_of::<T>() as u64);
        if self.queue().stream().is_capturing() {
            return self.alloc_captured(request, len);
        }
        Ok(CudaBuffer::new(self.queue().alloc(request)?, len, self.stay().clone()))
    }

    #[cold]
    fn alloc_captured<T>(&self, request: Request, len: usize) -> Result<CudaBuffer<T>> {
        let untyped = Error::invalid("typed buffers need a capture that `CudaQueue` began");
        let kept = self.0.capture.lock().clone().ok_or(untyped)?;
        let buffer = graph::alloc(&kept, self.queue(), request)?;
        let buffer = CudaBuffer::new(buffer, len, self.stay().clone());
        // Whatever this buffer is used for, the graph may write its memory for another.
        buffer.declare(User::Queue(self.stay().clone()), Access::Write)?;
        Ok(buffer)
    }

    /// Allocates `len` elements, and enqueues setting them to zero.
    ///
    /// # Errors
    ///
    /// As for [`Queue::alloc`], or the driver's.
    pub fn alloc_zeros<T: DeviceRepr + ValidAsZeroBits>(
        &self,
        len: usize,
    ) -> Result<CudaBuffer<T>> {
        // SAFETY: every element is written, in stream order, before anybody else has it.
        let mut buffer = unsafe { self.alloc(len)? };
        self.fill(len, || self.stream().memset_zeros(&mut buffer))?;
        Ok(buffer)
    }

    /// Allocates room for `values`, and enqueues copying them there.
    ///
    /// # Errors
    ///
    /// As for [`Queue::alloc`], or the driver's. [`Invalid`](ErrorKind::Invalid) during a capture,
    /// since the graph would read `values` at each launch.
    pub fn clone_htod<T: DeviceRepr>(&self, values: &[T]) -> Result<CudaBuffer<T>> {
        if self.queue().stream().is_capturing() {
            return Err(Error::invalid("a copy from a slice cannot be captured"));
        }
        // SAFETY: every element is written, in stream order, before anybody else has it.
        let mut buffer = unsafe { self.alloc(values.len())? };
        self.fill(values.len(), || self.stream().memcpy_htod(values, &mut buffer))?;
        Ok(buffer)
    }

    /// Runs cudarc's code with the context entered, so that it does not stay current afterwards.
    fn fill(&self, len: usize, call: impl FnOnce() -> Result<(), DriverError>) -> Result<()> {
        if len == 0 {
            return Ok(());
        }
        let device = self.queue().gpu_stream()?.device();
        device.call(|_| call().map_err(|error| crate::backend::cuda::refusal("the fill", error.0)))
    }

    /// As [`Queue::capture`]. What this queue allocates meanwhile is private to the graph, and the
    /// graph keeps each typed buffer that it uses. Each launch counts as that use again.
    ///
    /// # Errors
    ///
    /// As for [`Queue::capture`].
    pub fn capture<R>(&self, work: impl FnOnce() -> R) -> Result<(Graph, R)> {
        struct Open<'q>(&'q Home);
        impl Drop for Open<'_> {
            fn drop(&mut self) {
                *self.0.capture.lock() = None;
            }
        }

        self.queue().capture(|capture| {
            *self.0.capture.lock() = Some(capture.kept.clone());
            let _open = Open(&self.0);
            work()
        })
    }
}

impl Drop for CudaQueue {
    fn drop(&mut self) {
        // SAFETY: it is not used again.
        let stay = unsafe { ManuallyDrop::take(&mut self.0) };
        match process::check() {
            Ok(()) => stay.close(),
            // cudarc's destructors would call a driver that is lost.
            Err(_) => std::mem::forget(stay),
        }
    }
}
