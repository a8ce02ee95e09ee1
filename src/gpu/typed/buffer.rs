//! A buffer as cudarc sees one. What it has in common with its views is in `view.rs`.

use std::sync::Arc;

use cudarc::driver::DeviceRepr;

use super::home::HomeRef;
use super::queue::request;
use super::tracked::Tracked;
use super::view::Span;
use crate::queue::conflicts::Access;
use crate::{Buffer, Properties, Result};

/// An array of `T` from a [`CudaQueue`](super::CudaQueue), for wherever cudarc takes a `CudaSlice`.
///
/// Pass it to cudarc's copies and fills as it is, and to a kernel through [`on`](Self::on) or
/// [`on_mut`](Self::on_mut). On any stream, a read is ordered after the last write of the same
/// elements, a write after every earlier use of them, and the memory is not reused before all uses
/// have completed. See [`end_uses`](Self::end_uses) to keep those waits short.
///
/// Dropping it never waits or calls the driver, and is legal in a host function.
///
/// cudarc's traits cannot return an error. If a stream cannot be ordered, they give a null pointer
/// and store `CUDA_ERROR_ILLEGAL_STATE` in its context until the guard is dropped, so that the
/// work fails and does not race.
///
/// A kernel argument has to name its queue:
///
/// ```compile_fail,E0277
/// # use cudarc::driver::{LaunchArgs, PushKernelArg};
/// fn pass<'a>(launch: &mut LaunchArgs<'a>, buffer: &'a fencepool::gpu::CudaBuffer<f32>) {
///     launch.arg(buffer);
/// }
/// ```
#[derive(Debug)]
pub struct CudaBuffer<T> {
    pub(super) tracked: Tracked,
    pub(super) span: Span<T>,
    /// Its buffer was a [`Growable`](crate::Growable).
    pub(super) is_growable: bool,
}

impl<T> CudaBuffer<T> {
    /// `buffer` has `len` elements.
    #[inline]
    pub(super) fn new(buffer: Buffer, len: usize, home: Arc<HomeRef>) -> Self {
        let span = Span::new(buffer.address(), len);
        Self { tracked: Tracked::new(buffer, home), span, is_growable: false }
    }

    /// For elements that are valid as zeros, before the first use.
    pub(super) fn may_be_zeroed(mut self, may: bool) -> Self {
        self.tracked.may_be_zeroed = may;
        self
    }

    pub(super) fn end_loan(&mut self) {
        self.tracked.loan.take();
    }

    /// Declares a use of it all on the home queue. Returns the address and the size, unless that is 0.
    pub(super) fn at_home(&self, access: Access) -> Result<Option<(u64, usize)>> {
        let bytes = self.span.bytes();
        self.tracked.declare(&self.tracked.home, &bytes, access)?;
        Ok((!bytes.is_empty()).then(|| (bytes.start, self.num_bytes())))
    }

    /// Gives up the type. The queue that allocated it is first ordered after all its uses, so work
    /// there may touch the bytes at once. [`CudaQueue::from_buffer`](super::CudaQueue::from_buffer) is
    /// the way back.
    ///
    /// If a graph touches it, the result is [restricted](Buffer::restrict) so that the CPU cannot.
    ///
    /// # Errors
    ///
    /// As for [`on`](Self::on) with that queue, which other threads cannot use if it is on a
    /// per-thread default stream. The buffer is then freed.
    pub fn into_buffer(self) -> Result<Buffer> {
        self.tracked.declare(&self.tracked.home, &self.tracked.whole(), Access::Write)?;
        if self.tracked.is_in_a_graph() || self.tracked.home.is_in_capture()? {
            self.tracked.buffer.restrict(crate::Access::empty());
        }
        Ok(self.tracked.buffer)
    }
}

impl<T: DeviceRepr> CudaBuffer<T> {
    /// Allocates the same kind of memory on the queue that allocated this, and enqueues a copy. The
    /// copy has no [tag](crate::Request::tag), and cannot grow.
    ///
    /// # Errors
    ///
    /// Those of [`CudaQueue::alloc_zeros`](super::CudaQueue::alloc_zeros) and [`on`](Self::on).
    /// [`Invalid`](crate::ErrorKind::Invalid) during a capture, since the copy could be read before it
    /// has run. So it is if that queue is on the per-thread default stream of another thread.
    pub fn try_clone(&self) -> Result<Self> {
        let Tracked { buffer, home, .. } = &self.tracked;
        home.outside_capture("`try_clone` cannot be captured: copy into `alloc_zeros`")?;
        let kind = Properties::new(buffer.properties().visibility());
        let request = request::<T>(self.len(), |it| it.properties(kind));
        let copy = Self::new(home.queue.alloc(request)?, self.len(), home.clone())
            .may_be_zeroed(self.tracked.may_be_zeroed);
        if let Some(((from, size), (to, _))) =
            self.at_home(Access::Read)?.zip(copy.at_home(Access::Write)?)
        {
            let _visits =
                (home.queue.visit_to(buffer)?, home.queue.visit_to(&copy.tracked.buffer)?);
            // SAFETY: they are two buffers of that size, and the queue may read and write them.
            unsafe { home.queue.gpu_stream()?.copy(to, from, size)? };
        }
        Ok(copy)
    }
}
