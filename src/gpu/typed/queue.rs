//! A queue on one of cudarc's streams.

use std::any::Any;
use std::mem::ManuallyDrop;
use std::sync::Arc;

use cudarc::driver::{CudaStream, DeviceRepr, ValidAsZeroBits};

use super::CudaBuffer;
use super::home::{Home, Stay};
use super::uses::{Access, User};
use crate::backend::cuda::Cuda;
use crate::backend::gpu::process;
use crate::gpu::Graph;
use crate::{Buffer, Error, ErrorKind, Pool, Queue, Request, Result};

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
/// If it is dropped before buffers that it allocated or used, a helper thread keeps the stream until
/// the last of them has gone.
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
    /// As for [`on`](Self::on), or the driver's. [`Invalid`](ErrorKind::Invalid) for the first stream
    /// of a [shared context](Cuda::from_context) while any queue waits for a signal that has not been
    /// submitted, since cudarc would wait for the whole device.
    pub fn new(pool: &Pool) -> Result<Self> {
        Self::on(pool, backend_of(pool)?.new_stream()?)
    }

    /// Creates a queue on a stream that the program already has.
    ///
    /// # Errors
    ///
    /// [`Unsupported`](ErrorKind::Unsupported) for a pool of another backend, or one that has
    /// [memory](crate::Member::memory) which the stream cannot reach.
    /// [`Invalid`](ErrorKind::Invalid) for the per-thread default stream, or for a stream of another
    /// context than the pool's.
    pub fn on(pool: &Pool, stream: Arc<CudaStream>) -> Result<Self> {
        process::check()?;
        let cuda = backend_of(pool)?;
        let queue = pool.queue_on(cuda.share_stream(stream.clone())?)?;
        for memory in pool.core.memories() {
            if !cuda.reaches(queue.stream(), &**memory)? {
                let text =
                    format!("the pool has memory that this CUDA device cannot reach: {memory:?}");
                return Err(Error::new(ErrorKind::Unsupported, text));
            }
        }
        let home = Home { stream, queue, lenders: Default::default() };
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
        self.typed(self.queue().alloc(request::<T>(len))?, len)
    }

    #[inline]
    fn typed<T>(&self, buffer: Buffer, len: usize) -> Result<CudaBuffer<T>> {
        let buffer = CudaBuffer::new(buffer, len, self.stay().clone());
        if self.queue().own_capture().is_some() {
            // Whatever this buffer is used for, the graph may write its memory for another.
            buffer.declare(User::Queue(self.stay().clone()), Access::Write)?;
        }
        Ok(buffer)
    }

    /// Allocates `len` elements, and enqueues setting them to zero. During a capture they are zero
    /// before any launch too, and each launch sets them again.
    ///
    /// # Errors
    ///
    /// As for [`Queue::alloc`], or the driver's. During a capture that another library began, it
    /// does not wait for memory, and gives [`OutOfMemory`](ErrorKind::OutOfMemory) if none is idle.
    pub fn alloc_zeros<T: DeviceRepr + ValidAsZeroBits>(
        &self,
        len: usize,
    ) -> Result<CudaBuffer<T>> {
        let buffer = match self.queue().is_in_capture()? {
            true => self.zeros_before_any_launch(len)?,
            // SAFETY: every element is written, in stream order, before anybody else has it.
            false => unsafe { self.alloc(len)? },
        };
        if let Some((at, size)) = buffer.to_fill()? {
            // SAFETY: the buffer is this queue's.
            unsafe { backend_of(self.queue().pool())?.zero(self.queue().gpu_stream()?, at, size)? };
        }
        Ok(buffer)
    }

    /// A captured fill may never run, and the buffer can be read all the same.
    #[cold]
    fn zeros_before_any_launch<T>(&self, len: usize) -> Result<CudaBuffer<T>> {
        let (queue, request) = (self.queue(), request::<T>(len));
        let buffer = match queue.own_capture() {
            Some(_) => queue.alloc(request)?,
            None => queue.alloc_idle(request)?,
        };
        if !buffer.is_empty() {
            let (cuda, size) = (backend_of(queue.pool())?, buffer.len() as usize);
            // SAFETY: nobody else has the buffer, which is idle unless the capture is the queue's.
            unsafe { cuda.zero_outside_capture(queue.gpu_stream()?, buffer.address(), size)? };
        }
        self.typed(buffer, len)
    }

    /// Allocates room for `values`, and enqueues copying them there.
    ///
    /// # Errors
    ///
    /// As for [`Queue::alloc`], or the driver's. [`Invalid`](ErrorKind::Invalid) during a capture,
    /// since the graph would read `values` at each launch.
    pub fn clone_htod<T: DeviceRepr>(&self, values: &[T]) -> Result<CudaBuffer<T>> {
        if self.queue().is_in_capture()? {
            return Err(Error::invalid("a copy from a slice cannot be captured"));
        }
        // SAFETY: every element is written, in stream order, before anybody else has it.
        let buffer = unsafe { self.alloc(values.len())? };
        if let Some((at, _)) = buffer.to_fill()? {
            // SAFETY: the buffer is this queue's, and has room for them.
            unsafe {
                backend_of(self.queue().pool())?.upload(self.queue().gpu_stream()?, at, values)?
            };
        }
        Ok(buffer)
    }

    /// As [`Queue::capture`]. What this queue allocates meanwhile is private to the graph, and the
    /// graph keeps each typed buffer that it uses. Each launch counts as that use again.
    ///
    /// # Errors
    ///
    /// As for [`Queue::capture`].
    pub fn capture<R>(&self, work: impl FnOnce() -> R) -> Result<(Graph, R)> {
        self.queue().capture(|_| work())
    }
}

/// A size that overflows is refused as too large.
pub(super) fn request<T>(len: usize) -> Request {
    let size = (len as u64).saturating_mul(size_of::<T>() as u64);
    Request::new(size).alignment(align_of::<T>() as u64)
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
