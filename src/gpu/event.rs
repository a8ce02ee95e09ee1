//! A timepoint as a CUDA or HIP event.

use std::any::Any;
use std::ffi::c_void;
use std::sync::Arc;

use crate::backend::gpu::driver::Handle;
use crate::backend::gpu::marker::GpuMarker;
use crate::{Error, ErrorKind, Result, Timepoint};

/// A driver's event that completes with a [`Timepoint`]. See [`Timepoint::gpu_event`].
#[derive(Debug)]
pub struct GpuEvent {
    handle: Handle,
    /// Keeps the queue from recording the event again.
    _marker: Arc<GpuMarker>,
}

impl GpuEvent {
    /// The `CUevent` or `hipEvent_t`, to query or wait for, and not to record or destroy. It is
    /// valid for as long as `self`, and a wait that has been enqueued outlasts it.
    ///
    /// On HIP, do not use it while the queue that signals is capturing a graph.
    pub fn handle(&self) -> *mut c_void {
        self.handle.0
    }
}

impl Timepoint {
    /// Exports this as an event, for streams that have no queue. `None` if the value has been
    /// reached, so that there is nothing to wait for.
    ///
    /// The event follows the signal's work, and knows nothing of a later
    /// [`fail`](crate::Semaphore::fail).
    ///
    /// # Errors
    ///
    /// As for [`marker`](Self::marker). [`Unsupported`](ErrorKind::Unsupported) if the queue that
    /// signals is neither CUDA's nor HIP's.
    pub fn gpu_event(&self) -> Result<Option<GpuEvent>> {
        let Some(marker) = self.marker()? else { return Ok(None) };
        let other = |_| Error::fixed(ErrorKind::Unsupported, "no CUDA or HIP queue signals this");
        let marker: Arc<GpuMarker> =
            (marker as Arc<dyn Any + Send + Sync>).downcast().map_err(other)?;
        Ok(Some(GpuEvent { handle: marker.0.handle()?, _marker: marker }))
    }
}
