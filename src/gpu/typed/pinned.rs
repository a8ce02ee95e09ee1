//! Pinned host memory for copies to and from the device.

use std::marker::PhantomData;
use std::ptr::NonNull;

use cudarc::driver::{CudaStream, DeviceRepr, HostSlice, SyncOnDrop, ValidAsZeroBits};

use super::CudaQueue;
use super::home::{Home, HomeRef};
use super::lent::Lent;
use super::queue::{backend_of, request};
use super::refusal::store_error;
use super::tracked::Tracked;
use crate::backend::gpu::process;
use crate::queue::conflicts::Access;
use crate::{
    Buffer, Device, DeviceWait, Error, ErrorKind, Member, Pool, Properties, Request, Result,
};

/// Pinned host memory under a budget of its own. It belongs to no stream, and any thread may use it.
///
/// It gives out only memory that no copy touches any more, so a new buffer can be filled at once.
/// At the budget, a request waits for a buffer to be dropped and for that one's copies.
#[derive(Debug)]
pub struct Staging(CudaQueue);

/// An array of `T` from a [`Staging`], for wherever cudarc takes a `PinnedHostSlice`.
///
/// Each copy records an event, and the host waits only for those, not for the stream's later work.
/// Where cudarc's event tracking is off, call [`end_uses`](Self::end_uses) after a copy for that.
///
/// Dropping it never waits or calls the driver. A graph may copy from it, and while one does,
/// only the host may write it. No graph may copy to it, since a launch could then write it while the
/// host has the elements.
///
/// cudarc's traits cannot return an error. If a copy is refused, they give it no elements and store
/// `CUDA_ERROR_ILLEGAL_STATE` in the context, for cudarc's next call to return.
///
/// Safe code gets no slice of it, since nothing could track a copy that was given one:
///
/// ```compile_fail,E0133
/// fn lend(pinned: &mut fencepool::gpu::PinnedBuffer<u32>) -> &mut [u32] {
///     pinned.as_mut_slice().unwrap()
/// }
/// ```
#[derive(Debug)]
pub struct PinnedBuffer<T> {
    tracked: Tracked,
    elements: NonNull<[T]>,
    owns: PhantomData<T>,
}

// SAFETY: it owns its elements, as a box does.
unsafe impl<T: Send> Send for PinnedBuffer<T> {}
// SAFETY: as for `Send`.
unsafe impl<T: Sync> Sync for PinnedBuffer<T> {}

impl Staging {
    /// One that never pins more than `budget` bytes for `device`.
    ///
    /// It pins whole slabs, mostly multiples of 2 MiB, and a buffer lies within one. So a budget may
    /// hold less than its size: 3 MiB does not hold one buffer of 2.5 MiB.
    ///
    /// # Errors
    ///
    /// [`Unsupported`](ErrorKind::Unsupported) unless the device is CUDA's, or the driver's.
    pub fn new(device: &Device, budget: u64) -> Result<Self> {
        process::check()?;
        let member = Member::heap().properties(Properties::HOST);
        let pool = Pool::builder(device).member(member).budget(budget).build()?;
        let cuda = backend_of(&pool)?;
        // The buffers' home has no work, so that only their copies are in their death frontiers.
        let stream = cuda.default_stream()?;
        let Lent { queue, .. } = Lent::new(&pool, (cuda.clone(), &stream, 0))?;
        Ok(Self(CudaQueue::of(HomeRef::new(Home::new(queue, stream)))))
    }

    /// Its pool: for statistics, to trim, and to change the budget.
    pub fn pool(&self) -> &Pool {
        self.0.queue().pool()
    }

    /// Allocates `len` zeros. It waits for room for as long as that takes.
    ///
    /// # Errors
    ///
    /// As for [`Queue::alloc`](crate::Queue::alloc).
    pub fn alloc_zeros<T: DeviceRepr + ValidAsZeroBits>(
        &self,
        len: usize,
    ) -> Result<PinnedBuffer<T>> {
        self.alloc_zeros_with(len, |request| request)
    }

    /// The same with options, as for [`CudaQueue::alloc_with`].
    ///
    /// # Errors
    ///
    /// As for [`Queue::alloc`](crate::Queue::alloc).
    pub fn alloc_zeros_with<T: DeviceRepr + ValidAsZeroBits>(
        &self,
        len: usize,
        options: impl FnOnce(Request) -> Request,
    ) -> Result<PinnedBuffer<T>> {
        self.zeros(self.0.queue().alloc(idle::<T>(len, options)?)?, len)
    }

    /// The same as a future, like [`Queue::alloc_async`](crate::Queue::alloc_async).
    ///
    /// # Errors
    ///
    /// As for [`Queue::alloc`](crate::Queue::alloc).
    pub async fn alloc_zeros_async<T: DeviceRepr + ValidAsZeroBits>(
        &self,
        len: usize,
        options: impl FnOnce(Request) -> Request,
    ) -> Result<PinnedBuffer<T>> {
        self.zeros(self.0.queue().alloc_async(idle::<T>(len, options)?).await?, len)
    }

    fn zeros<T: ValidAsZeroBits>(&self, buffer: Buffer, len: usize) -> Result<PinnedBuffer<T>> {
        let first = match buffer.is_empty() {
            true => NonNull::dangling(),
            false => buffer.bytes()?.get()?.cast::<T>(),
        };
        // SAFETY: the buffer has room for them, is aligned for them, and no work touches it.
        unsafe { first.write_bytes(0, len) };
        let elements = NonNull::slice_from_raw_parts(first, len);
        let tracked = Tracked::idle(buffer, self.0.home().clone());
        Ok(PinnedBuffer { tracked, elements, owns: PhantomData })
    }
}

/// The home queue follows no other, so without a wait it gets only memory that has completed.
fn idle<T>(len: usize, options: impl FnOnce(Request) -> Request) -> Result<Request> {
    process::check().map(|()| request::<T>(len, options).device_wait(DeviceWait::Never))
}

impl<T> PinnedBuffer<T> {
    /// The number of elements.
    pub fn len(&self) -> usize {
        self.elements.len()
    }

    /// Whether there are no elements.
    pub fn is_empty(&self) -> bool {
        self.elements.is_empty()
    }

    /// Blocks until the copies to it have completed, and returns its elements.
    ///
    /// # Errors
    ///
    /// The error of such a copy, if it failed.
    pub fn to_vec(&self) -> Result<Vec<T>>
    where
        T: Copy,
    {
        // SAFETY: only the host reads the slice.
        Ok(unsafe { self.as_slice()? }.to_vec())
    }

    /// Blocks until the copies to and from it have completed, and sets the elements from `at` on.
    ///
    /// # Errors
    ///
    /// The error of such a copy, if it failed. [`Invalid`](ErrorKind::Invalid) if `values` do not fit.
    pub fn write(&mut self, at: usize, values: &[T]) -> Result<()>
    where
        T: Copy,
    {
        let (count, len) = (values.len(), self.len());
        if at > len || count > len - at {
            let text = format!("{count} elements from {at} on do not fit in {len}");
            return Err(Error::new(ErrorKind::Invalid, text));
        }
        // SAFETY: only the host writes the slice, and this thread launches nothing meanwhile.
        let elements = unsafe { self.as_mut_slice()? };
        elements[at..at + count].copy_from_slice(values);
        Ok(())
    }

    /// As [`to_vec`](Self::to_vec), but lends the elements in place.
    ///
    /// # Errors
    ///
    /// As for that call.
    ///
    /// # Safety
    ///
    /// No copy is given the slice. A copy of pinned memory outlasts its call, and so the borrow. Give
    /// it the buffer.
    pub unsafe fn as_slice(&self) -> Result<&[T]> {
        self.tracked.wait_on_host(Access::Read)?;
        // SAFETY: they are initialised, and another copy to them needs the only borrow.
        Ok(unsafe { self.elements.as_ref() })
    }

    /// Blocks until the copies to and from it have completed, and lends the elements.
    ///
    /// # Errors
    ///
    /// The error of such a copy, if it failed.
    ///
    /// # Safety
    ///
    /// As for [`as_slice`](Self::as_slice), and no graph that copies from the buffer is launched while
    /// the slice is in use.
    pub unsafe fn as_mut_slice(&mut self) -> Result<&mut [T]> {
        self.tracked.wait_on_host(Access::Write)?;
        // SAFETY: they are initialised, and this is the only borrow.
        Ok(unsafe { self.elements.as_mut() })
    }

    /// As [`CudaBuffer::end_uses`](super::CudaBuffer::end_uses), for copies that record no event:
    /// those of a graph, and all where cudarc's event tracking is off.
    ///
    /// # Errors
    ///
    /// As for that call.
    pub fn end_uses(&mut self) -> Result<()> {
        self.tracked.end_uses(&self.tracked.whole())
    }

    fn declare<'a>(&'a self, stream: &'a CudaStream, access: Access) -> Result<SyncOnDrop<'a>> {
        process::check()?;
        let (bytes, about) = (self.tracked.whole(), self.tracked.ask_about(stream)?);
        let (.., capturing) = about;
        // A launch borrows nothing, so it could take a copy for ended that has yet to be enqueued.
        if access == Access::Write && (capturing || self.tracked.is_in_a_graph()) {
            return Err(Error::invalid("only the host may write pinned memory that a graph has"));
        }
        let records = stream.context().is_managing_stream_synchronization() && !capturing;
        match HomeRef::on(stream).filter(|_| !records) {
            Some(home) => {
                self.tracked.declare(&home, &bytes, access).map(|()| SyncOnDrop::Sync(None))
            }
            None => self.tracked.lend((stream, about), &bytes, access),
        }
    }
}

/// A copy of no elements succeeds, so the error has to stay for the next call.
fn refuse(stream: &CudaStream) -> SyncOnDrop<'static> {
    store_error(stream);
    SyncOnDrop::Sync(None)
}

impl<T> HostSlice<T> for PinnedBuffer<T> {
    fn len(&self) -> usize {
        self.elements.len()
    }

    unsafe fn stream_synced_slice<'a>(
        &'a self,
        stream: &'a CudaStream,
    ) -> (&'a [T], SyncOnDrop<'a>) {
        match self.declare(stream, Access::Read) {
            // SAFETY: the caller only passes them to work on the stream, which may read them.
            Ok(guard) => (unsafe { self.elements.as_ref() }, guard),
            Err(_) => (&[], refuse(stream)),
        }
    }

    unsafe fn stream_synced_mut_slice<'a>(
        &'a mut self,
        stream: &'a CudaStream,
    ) -> (&'a mut [T], SyncOnDrop<'a>) {
        let mut elements = self.elements;
        match self.declare(stream, Access::Write) {
            // SAFETY: the caller only passes them to work on the stream, which may write them.
            Ok(guard) => (unsafe { elements.as_mut() }, guard),
            Err(_) => (&mut [], refuse(stream)),
        }
    }
}
