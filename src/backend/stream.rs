//! The ordering half of a backend.

use std::any::Any;
use std::fmt::Debug;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

pub use crate::timeline::{Completion, Marker};
use crate::{Error, ErrorKind, Result};

pub(super) const NOT_ITS_STREAM: Error = Error::invalid("the marker belongs to another stream");

/// Any code can ask a marker to notify it. One that panics must not take the other waiters with it.
pub(super) fn tell(done: Completion, outcome: Result<()>) {
    let _ = catch_unwind(AssertUnwindSafe(|| done(outcome)));
}

/// A driver's stream: work that runs in the order it was enqueued.
///
/// Any thread may call it. No call waits for the device. Dropping it lets its work finish.
///
/// # Safety
///
/// Each call orders work as it says. Calls on one stream, the user's own among them, take effect in
/// one order that agrees with happens-before, as they do behind a driver's lock.
pub unsafe trait Stream: Any + Debug + Send + Sync {
    /// Creates a marker that this stream can record. It may outlive the stream.
    ///
    /// # Errors
    ///
    /// Whatever the driver reports.
    fn marker(&self) -> Result<Arc<dyn Marker>>;

    /// Makes one of this stream's markers stand for all the work enqueued so far. A marker is
    /// recorded again, even while pending, once nobody can query it, wait on it or be notified by
    /// it; waits already enqueued keep their meaning.
    ///
    /// # Errors
    ///
    /// [`ErrorKind::Invalid`] for a marker that another stream made. Safe code can get hold of one,
    /// and it must not come to stand for other work. Otherwise whatever the driver reports. The queue
    /// then fails.
    fn record(&self, marker: &dyn Marker) -> Result<()>;

    /// Orders all later work after a recorded marker of any stream.
    ///
    /// # Errors
    ///
    /// [`ErrorKind::Unsupported`] for a marker of another driver, or one that is
    /// [withheld](Marker::is_withheld): the queue then falls back to [`hold`](Self::hold). Otherwise whatever the driver reports.
    fn wait(&self, marker: &dyn Marker) -> Result<()>;

    /// Holds up all later work until the returned function is called, from any thread. If it is
    /// given an error, the queue fails, and the stream should skip its later work if it can.
    ///
    /// # Errors
    ///
    /// [`ErrorKind::Unsupported`] if the stream cannot wait for the host.
    fn hold(&self) -> Result<Completion> {
        Err(Error::fixed(ErrorKind::Unsupported, "this stream cannot wait for the host"))
    }

    /// Whether the user's work is going into a graph at present, and not to the device. The other
    /// calls here then apply to the work from before the capture.
    fn is_capturing(&self) -> bool {
        false
    }

    /// Itself, if it is a stream of this crate's CUDA or HIP backend.
    #[cfg(any(feature = "cuda", feature = "hip"))]
    #[doc(hidden)]
    fn gpu(self: Arc<Self>) -> Option<Arc<super::gpu::GpuStream>> {
        None
    }
}
