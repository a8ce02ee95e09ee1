//! Refusing a use through cudarc's traits, which cannot return an error.
//!
//! An error is stored in the context, for cudarc's next call there to return. That is all that stops a
//! kernel from being launched with the null address. A copy or fill makes no such call, and fails on
//! the address, so the error would be left for some later one. The use's guard therefore takes it out.
//!
//! A guard runs only cudarc's code. When one records an event, it takes the error from the *event's*
//! context object, and stores it in the *stream's*. So the stream is of an object that nobody reads.

use std::sync::Arc;

use cudarc::driver::sys::CUresult;
use cudarc::driver::{CudaContext, CudaEvent, CudaStream, DriverError, SyncOnDrop};

use crate::Result;
use crate::backend::cuda::{Cuda, Shared};
use crate::backend::gpu::process;
use crate::sync::shim::Mutex;

/// Makes cudarc's next call on the context of `stream` fail.
pub fn store_error(stream: &CudaStream) {
    stream.context().record_err::<()>(Err(DriverError(CUresult::CUDA_ERROR_ILLEGAL_STATE)));
}

/// One for each context object that has been refused a buffer of one queue.
#[derive(Debug, Default)]
pub struct Drains(Mutex<Vec<Arc<Drain>>>);

#[derive(Debug)]
struct Drain {
    event: CudaEvent,
    sink: Shared,
}

impl Drain {
    fn new(context: &Arc<CudaContext>) -> Result<Self> {
        let cuda = Cuda::from_context(context.clone())?;
        Ok(Self { event: cuda.new_event(context)?, sink: cuda.private_object()? })
    }
}

impl Drains {
    /// Stores the error for as long as the result lives. Where no drain can be had, it stays until a
    /// call returns it.
    #[cold]
    pub fn refuse<'a>(&'a self, stream: &CudaStream) -> SyncOnDrop<'a> {
        let drain = self.of(stream.context());
        store_error(stream);
        SyncOnDrop::Record(drain.and_then(|it| Some((&it.event, it.sink.anchor()?))))
    }

    /// Only a primary context can have a second object.
    fn of(&self, context: &Arc<CudaContext>) -> Option<&Drain> {
        process::check().ok().filter(|()| context.is_primary())?;
        let mut all = self.0.lock();
        if !all.iter().any(|it| Arc::ptr_eq(it.event.context(), context)) {
            all.push(Arc::new(Drain::new(context).ok()?));
        }
        let drain = all.iter().find(|it| Arc::ptr_eq(it.event.context(), context))?;
        // SAFETY: the list only grows, so it keeps the drain for as long as `self`.
        Some(unsafe { &*Arc::as_ptr(drain) })
    }
}
