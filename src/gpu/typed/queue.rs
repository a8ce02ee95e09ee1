//! A queue on one of cudarc's streams.

use std::any::Any;
use std::mem::ManuallyDrop;
use std::sync::Arc;

use cudarc::driver::{CudaStream, DeviceRepr, ValidAsZeroBits};

use super::CudaBuffer;
use super::home::{Home, HomeRef};
use crate::backend::cuda::Cuda;
use crate::backend::gpu::process;
use crate::gpu::{Graph, GraphPool};
use crate::queue::capture::Origin;
use crate::queue::conflicts::Access;
use crate::{Buffer, Error, ErrorKind, Pool, Queue, Request, Resolved, Result};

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
/// If it is dropped before buffers that it allocated, a helper thread keeps the stream until
/// the last of them has gone.
#[derive(Debug)]
pub struct CudaQueue(ManuallyDrop<Arc<HomeRef>>);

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
    /// The per-thread default stream is that of the calling thread, and no other may give the queue
    /// work. Its buffers may go to any thread, and outlive this one.
    ///
    /// A stream may have several queues, such as one for each of two pools. While one of them
    /// captures, each use on the stream counts as that one's.
    ///
    /// # Errors
    ///
    /// [`Unsupported`](ErrorKind::Unsupported) for a pool of another backend, or one that has
    /// [memory](crate::Member::memory) which the stream cannot reach.
    /// [`Invalid`](ErrorKind::Invalid) for a stream of another context than the pool's.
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
        Ok(Self::of(HomeRef::open(Home::new(queue, stream))))
    }

    pub(super) fn of(home: Arc<HomeRef>) -> Self {
        Self(ManuallyDrop::new(home))
    }

    /// The stream, to launch kernels and copies on.
    pub fn stream(&self) -> &Arc<CudaStream> {
        &self.0.stream
    }

    /// The untyped queue: for events, semaphores and graphs.
    pub fn queue(&self) -> &Queue {
        &self.0.queue
    }

    pub(super) fn home(&self) -> &Arc<HomeRef> {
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
        // SAFETY: both calls leave the elements unwritten, under the same rule for reading them.
        unsafe { self.alloc_with(len, |request| request) }
    }

    /// The same with options, such as `|request| request.deadline(soon).alignment(4096)`. The size
    /// stays that of the elements, and the alignment at least theirs.
    ///
    /// # Errors
    ///
    /// As for [`Queue::alloc`].
    ///
    /// # Safety
    ///
    /// As for [`alloc`](Self::alloc).
    #[inline]
    pub unsafe fn alloc_with<T: DeviceRepr>(
        &self,
        len: usize,
        options: impl FnOnce(Request) -> Request,
    ) -> Result<CudaBuffer<T>> {
        self.typed(self.untyped(request::<T>(len, options))?, len, false)
    }

    #[inline]
    fn untyped(&self, request: Request) -> Result<Buffer> {
        process::check()?;
        self.0.check_sees_capture()?;
        self.queue().alloc(request)
    }

    /// The same as a future, like [`Queue::alloc_async`].
    ///
    /// # Errors
    ///
    /// As for [`Queue::alloc`]. [`Invalid`](ErrorKind::Invalid) during a capture.
    ///
    /// # Safety
    ///
    /// As for [`alloc`](Self::alloc).
    pub async unsafe fn alloc_async<T: DeviceRepr>(
        &self,
        len: usize,
        options: impl FnOnce(Request) -> Request,
    ) -> Result<CudaBuffer<T>> {
        self.typed(self.untyped_async(request::<T>(len, options)).await?, len, false)
    }

    async fn untyped_async(&self, request: Request) -> Result<Buffer> {
        let cause = "a task cannot wait for memory during a capture: use the call that blocks";
        process::check()?;
        self.0.outside_capture(cause)?;
        let buffer = self.queue().alloc_async(request).await?;
        // Another task may have begun one meanwhile.
        self.0.outside_capture(cause).map(|()| buffer)
    }

    #[inline]
    fn typed<T>(&self, buffer: Buffer, len: usize, may_be_zeroed: bool) -> Result<CudaBuffer<T>> {
        let buffer = CudaBuffer::new(buffer, len, self.home().clone()).may_be_zeroed(may_be_zeroed);
        if self.queue().own_capture().is_some() {
            buffer.tracked.declare_private()?;
        }
        Ok(buffer)
    }

    /// Allocates `len` elements, and enqueues setting them to zero. During a capture they are zero
    /// before any launch too, unless it was [announced](Queue::announce_capture), and each launch
    /// sets them again.
    ///
    /// # Errors
    ///
    /// As for [`Queue::alloc`], or the driver's. During a capture that another library began
    /// unannounced, it does not wait for memory, and gives [`OutOfMemory`](ErrorKind::OutOfMemory) if
    /// none is idle.
    pub fn alloc_zeros<T: DeviceRepr + ValidAsZeroBits>(
        &self,
        len: usize,
    ) -> Result<CudaBuffer<T>> {
        self.alloc_zeros_with(len, |request| request)
    }

    /// The same with options, as for [`alloc_with`](Self::alloc_with).
    ///
    /// # Errors
    ///
    /// As for [`alloc_zeros`](Self::alloc_zeros).
    pub fn alloc_zeros_with<T: DeviceRepr + ValidAsZeroBits>(
        &self,
        len: usize,
        options: impl FnOnce(Request) -> Request,
    ) -> Result<CudaBuffer<T>> {
        let request = request::<T>(len, options);
        let buffer = match self.queue().is_in_capture()? {
            true => self.zeros_before_any_launch(request)?,
            false => self.untyped(request)?,
        };
        self.zeroed(buffer, len)
    }

    /// The same as a future, like [`Queue::alloc_async`].
    ///
    /// # Errors
    ///
    /// As for [`alloc_async`](Self::alloc_async), or the driver's.
    pub async fn alloc_zeros_async<T: DeviceRepr + ValidAsZeroBits>(
        &self,
        len: usize,
        options: impl FnOnce(Request) -> Request,
    ) -> Result<CudaBuffer<T>> {
        self.zeroed(self.untyped_async(request::<T>(len, options)).await?, len)
    }

    fn zeroed<T: ValidAsZeroBits>(&self, buffer: Buffer, len: usize) -> Result<CudaBuffer<T>> {
        let buffer = self.typed(buffer, len, true)?;
        if let Some((at, size)) = buffer.at_home(Access::Write)? {
            let _visit = self.queue().visit_to(&buffer.tracked.buffer)?;
            // SAFETY: the buffer is this queue's.
            unsafe { backend_of(self.queue().pool())?.zero(self.queue().gpu_stream()?, at, size)? };
        }
        Ok(buffer)
    }

    /// A captured fill may never run, and the buffer can be read all the same.
    #[cold]
    fn zeros_before_any_launch(&self, request: Request) -> Result<Buffer> {
        let (queue, cuda) = (self.queue(), backend_of(self.queue().pool())?);
        let origin = queue.capture_under_way()?.map_or(Origin::Foreign, |it| it.origin);
        let buffer = match origin {
            Origin::Queue | Origin::Announced => queue.alloc(request)?,
            Origin::Foreign => queue.alloc_idle(request)?,
        };
        let (at, size) = (buffer.address(), buffer.len() as usize);
        let visit = queue.visit_to(&buffer)?;
        match origin {
            // SAFETY: the buffer is this queue's.
            Origin::Queue if size > 0 => unsafe {
                cuda.zero_outside_capture(queue.gpu_stream()?, at, size)?;
            },
            // SAFETY: the buffer is idle, and nobody else has it.
            Origin::Foreign if size > 0 => unsafe { cuda.zero_at_once(at, size)? },
            // Whoever announces a capture has promised not to read it first.
            _ => {}
        }
        drop(visit);
        Ok(buffer)
    }

    /// Gives a type to `buffer`, and makes this its queue. The queue is first ordered after all that
    /// the pool knows to touch it. [`CudaBuffer::into_buffer`] is the way back.
    ///
    /// # Errors
    ///
    /// [`Invalid`](ErrorKind::Invalid) if it is transient, is not a whole number of aligned elements,
    /// or is memory that this device cannot reach. Otherwise as for [`Queue::wait`].
    ///
    /// # Safety
    ///
    /// The device may read and write the bytes, and from now on nothing touches them through another
    /// handle. Nothing reads an element before it is written, unless its bytes are a valid `T`.
    pub unsafe fn from_buffer<T: DeviceRepr>(&self, buffer: Buffer) -> Result<CudaBuffer<T>> {
        let (queue, size, alignment) =
            (self.queue(), size_of::<T>() as u64, align_of::<T>() as u64);
        process::check()?;
        if matches!(buffer.resolve(), Resolved::Handle { .. }) {
            return Err(Error::invalid("a transient buffer has no address, so it cannot be typed"));
        } else if buffer.is_out_of_reach(queue.stream()) {
            return Err(Error::invalid("this CUDA device cannot reach the buffer's memory"));
        } else if !buffer.len().is_multiple_of(size) || !buffer.address().is_multiple_of(alignment)
        {
            let text = format!("{buffer:?} is no array of {size} bytes aligned to {alignment}");
            return Err(Error::new(ErrorKind::Invalid, text));
        }
        buffer.touched().points().iter().try_for_each(|&point| queue.order_after(point))?;
        queue.record_use(&buffer);
        let len = buffer.len().checked_div(size).unwrap_or(0) as usize;
        let typed = CudaBuffer::new(buffer, len, self.home().clone());
        typed.tracked.declare_arrival().map(|()| typed)
    }

    /// Allocates room for `values`, and enqueues copying them there.
    ///
    /// # Errors
    ///
    /// As for [`Queue::alloc`], or the driver's. [`Invalid`](ErrorKind::Invalid) during a capture,
    /// since the graph would read `values` at each launch.
    pub fn clone_htod<T: DeviceRepr>(&self, values: &[T]) -> Result<CudaBuffer<T>> {
        self.0.outside_capture("a copy from a slice cannot be captured: copy a `PinnedBuffer`")?;
        // SAFETY: every element is written, in stream order, before anybody else has it.
        let buffer = unsafe { self.alloc(values.len())? };
        if let Some((at, _)) = buffer.at_home(Access::Write)? {
            let _visit = self.queue().visit_to(&buffer.tracked.buffer)?;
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

    /// The same with private memory that the graphs of `pool` share.
    ///
    /// # Errors
    ///
    /// As for [`Queue::capture_in`].
    ///
    /// # Safety
    ///
    /// As for that call.
    pub unsafe fn capture_in<R>(
        &self,
        pool: &GraphPool,
        work: impl FnOnce() -> R,
    ) -> Result<(Graph, R)> {
        // SAFETY: the buffers that a launch may overwrite are the same, under the same rule.
        unsafe { self.queue().capture_in(pool, |_| work()) }
    }

    /// As [`Queue::join`]: what cudarc's `CudaStream::join` does, and how a capture forks.
    ///
    /// # Errors
    ///
    /// As for that call.
    pub fn join(&self, other: &Self) -> Result<()> {
        self.queue().join(other.queue())
    }
}

/// A size that overflows is refused as too large.
#[inline]
pub(super) fn request<T>(len: usize, options: impl FnOnce(Request) -> Request) -> Request {
    let (size, least) =
        ((len as u64).saturating_mul(size_of::<T>() as u64), align_of::<T>() as u64);
    let request = options(Request::new(size).alignment(least));
    // One that is no power of two stays as it is, to be refused.
    let is_too_small = request.alignment.is_power_of_two() && request.alignment < least;
    Request { size, alignment: if is_too_small { least } else { request.alignment }, ..request }
}

impl Drop for CudaQueue {
    fn drop(&mut self) {
        // SAFETY: it is not used again.
        let home = unsafe { ManuallyDrop::take(&mut self.0) };
        match process::check() {
            Ok(()) => home.close(),
            // cudarc's destructors would call a driver that is lost.
            Err(_) => std::mem::forget(home),
        }
    }
}
