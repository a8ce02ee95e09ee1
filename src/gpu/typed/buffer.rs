//! A buffer as cudarc sees one.

use std::marker::PhantomData;
use std::sync::{Arc, OnceLock};

use cudarc::driver::sys::{CUdeviceptr, CUresult};
use cudarc::driver::{
    CudaStream, DevicePtr, DevicePtrMut, DeviceSlice, DriverError, LaunchArgs, PushKernelArg,
    SyncOnDrop,
};

use super::CudaQueue;
use super::home::Stay;
use super::lent::Lent;
use super::queue::backend_of;
use super::uses::{Access, User, Uses};
use crate::backend::cuda::Cuda;
use crate::backend::gpu::driver::Handle;
use crate::backend::gpu::process;
use crate::sync::shim::Mutex;
use crate::{Buffer, Error, Growable, Result};

/// An array of `T` from a [`CudaQueue`], for wherever cudarc takes a `CudaSlice`.
///
/// Pass it to cudarc's copies and fills as it is, and to a kernel through [`on`](Self::on) or
/// [`on_mut`](Self::on_mut). On any stream, a read is ordered after the last write, a write after
/// every earlier use, and the memory is not reused before all of them have completed.
///
/// Dropping it never waits or calls the driver, and is legal in a host function.
///
/// cudarc's traits cannot return an error. If a stream cannot be ordered, they give a null pointer
/// and store `CUDA_ERROR_ILLEGAL_STATE` in its context, so that the work fails and does not race.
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
    /// First, so that it is freed while the queues below are still open.
    buffer: Buffer,
    /// A kernel argument points here.
    address: CUdeviceptr,
    len: usize,
    /// `buffer` was a [`Growable`].
    is_growable: bool,
    /// Made at the first use, and shared with each graph that the buffer is in.
    uses: OnceLock<Arc<Mutex<Uses>>>,
    home: Arc<Stay>,
    element: PhantomData<fn() -> T>,
}

/// A [`CudaBuffer`] that is ready for a kernel on one queue. Pass it to `LaunchArgs::arg`.
#[derive(Debug)]
#[must_use = "pass it to `LaunchArgs::arg`"]
pub struct KernelArgument<'a>(&'a CUdeviceptr);

// SAFETY: the pointer that is pushed is borrowed for as long as the launch, and the buffer with it.
unsafe impl<'a, 'b: 'a> PushKernelArg<KernelArgument<'b>> for LaunchArgs<'a> {
    fn arg(&mut self, argument: KernelArgument<'b>) -> &mut Self {
        self.arg(argument.0)
    }
}

impl<T> CudaBuffer<T> {
    pub(super) fn new(buffer: Buffer, len: usize, home: Arc<Stay>) -> Self {
        let address = buffer.address();
        let (uses, element) = (OnceLock::new(), PhantomData);
        Self { buffer, address, len, is_growable: false, uses, home, element }
    }

    pub(super) fn growable(empty: Growable, home: Arc<Stay>) -> Self {
        Self { is_growable: true, ..Self::new(empty.into(), 0, home) }
    }

    pub(super) fn as_growable(&mut self) -> Option<&mut Growable> {
        // SAFETY: the flag says that it was one.
        self.is_growable.then(|| unsafe { Growable::restored(&mut self.buffer) })
    }

    /// # Safety
    ///
    /// It has the memory for `len` elements, and each is written before any later use.
    pub(super) unsafe fn set_len(&mut self, len: usize) {
        self.len = len;
    }

    /// Declares a write on the home queue. Returns the address and the size, unless that is 0.
    pub(super) fn to_fill(&self) -> Result<Option<(u64, usize)>> {
        if self.buffer.is_empty() {
            return Ok(None);
        }
        self.declare(User::Queue(self.home.clone()), Access::Write)?;
        Ok(Some((self.address, self.buffer.len() as usize)))
    }

    /// The number of elements.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether there are no elements.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// Makes it an argument of a kernel that reads it, and is launched on `queue`'s stream.
    ///
    /// # Errors
    ///
    /// Those of [`Queue::wait`](crate::Queue::wait). [`Invalid`](crate::ErrorKind::Invalid) if it
    /// conflicts with a capture that is under way on another queue.
    pub fn on<'a>(&'a self, queue: &'a CudaQueue) -> Result<KernelArgument<'a>> {
        self.declare(User::Queue(queue.stay().clone()), Access::Read)?;
        Ok(KernelArgument(&self.address))
    }

    /// Makes it an argument of a kernel that writes it, and is launched on `queue`'s stream.
    ///
    /// # Errors
    ///
    /// As for [`on`](Self::on).
    pub fn on_mut<'a>(&'a mut self, queue: &'a CudaQueue) -> Result<KernelArgument<'a>> {
        self.declare(User::Queue(queue.stay().clone()), Access::Write)?;
        Ok(KernelArgument(&self.address))
    }

    fn uses(&self) -> &Arc<Mutex<Uses>> {
        self.uses.get_or_init(|| Arc::new(Mutex::new(Uses::new(&self.home))))
    }

    pub(super) fn declare(&self, user: User, access: Access) -> Result<()> {
        process::check()?;
        let (capture, at_home) = match &user {
            User::Queue(stay) => (stay.queue.own_capture(), Arc::ptr_eq(stay, &self.home)),
            User::Lent(_) => (None, false),
        };
        let mut uses = self.uses().lock();
        let news = uses.join(capture.as_ref(), access)?;
        uses.order(&user, access)?;
        drop(uses);
        match at_home {
            true => user.queue().keep_if_captured(|| self.buffer.clone()),
            false => user.queue().record_use(&self.buffer),
        }
        if let (true, Some(capture)) = (news, capture) {
            let uses = self.uses().clone();
            capture.lock().preludes.push(Box::new(move || uses.lock().order(&user, access)));
        }
        Ok(())
    }

    fn lent_to(&self, stream: &CudaStream) -> Result<Arc<Lent>> {
        let pool = self.home.queue.pool();
        let home = backend_of(pool)?;
        let cuda = match home.is_of(stream.context()) {
            true => home.clone(),
            false => Cuda::from_context(stream.context().clone())?,
        };
        let handle = Handle(stream.cu_stream().cast());
        // SAFETY: the stream is borrowed, and is of this context.
        let (id, capturing) = unsafe {
            (cuda.stream_id(handle.0)?, cuda.device.call(|driver| driver.is_capturing(handle))?)
        };
        if capturing {
            return Err(Error::invalid("a capture of a pooled buffer begins through a queue"));
        }
        let mut uses = self.uses().lock();
        if let Some(lent) = uses.lent.iter().find(|lent| lent.stream_id == id) {
            return Ok(lent.clone());
        }
        let lent = self.home.lenders.lend((home, pool), (cuda, stream, id))?;
        uses.lent.push(lent.clone());
        Ok(lent)
    }

    fn try_pointer<'a>(&'a self, stream: &'a CudaStream, access: Access) -> Result<SyncOnDrop<'a>> {
        process::check()?;
        let home = (*self.home.stream == *stream).then(|| self.home.clone());
        if let Some(stay) = home.or_else(|| Stay::on(stream)) {
            return self.declare(User::Queue(stay), access).map(|()| SyncOnDrop::Sync(None));
        }
        let lent = self.lent_to(stream)?;
        let event = Arc::as_ptr(&lent.event);
        self.declare(User::Lent(lent), access)?;
        Ok(match stream.context().is_managing_stream_synchronization() {
            // SAFETY: `self.uses` keeps the event for as long as `self`.
            true => SyncOnDrop::Record(Some((unsafe { &*event }, stream))),
            // cudarc would skip the record, so the use has to complete before the borrow ends.
            false => SyncOnDrop::sync_stream(stream),
        })
    }

    fn pointer<'a>(&'a self, stream: &'a CudaStream, access: Access) -> (u64, SyncOnDrop<'a>) {
        match self.try_pointer(stream, access) {
            Ok(guard) => (self.address, guard),
            Err(_) => {
                let error = DriverError(CUresult::CUDA_ERROR_ILLEGAL_STATE);
                stream.context().record_err::<()>(Err(error));
                (0, SyncOnDrop::Sync(None))
            }
        }
    }
}

impl<T> DeviceSlice<T> for CudaBuffer<T> {
    fn len(&self) -> usize {
        self.len
    }

    fn stream(&self) -> &Arc<CudaStream> {
        &self.home.stream
    }
}

impl<T> DevicePtr<T> for CudaBuffer<T> {
    fn device_ptr<'a>(&'a self, stream: &'a CudaStream) -> (CUdeviceptr, SyncOnDrop<'a>) {
        self.pointer(stream, Access::Read)
    }
}

impl<T> DevicePtrMut<T> for CudaBuffer<T> {
    fn device_ptr_mut<'a>(&'a mut self, stream: &'a CudaStream) -> (CUdeviceptr, SyncOnDrop<'a>) {
        self.pointer(stream, Access::Write)
    }
}
