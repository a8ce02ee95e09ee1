//! What stands for an epoch in a driver. Queues and semaphores hand these to each other.

use std::any::Any;
use std::fmt::Debug;
use std::sync::Arc;

use super::{Frontier, Point};
use crate::Result;
use crate::sync::shim::AtomicBool;

/// Told once how something ended.
pub type Completion = Box<dyn FnOnce(Result<()>) + Send>;

/// A driver's event: a place in a stream. It is only used after it has been recorded.
///
/// # Safety
///
/// It reports completion only when the work before it has finished, and that work happens before
/// the report.
pub unsafe trait Marker: Any + Debug + Send + Sync {
    /// Whether the work has finished. It does not wait.
    ///
    /// # Errors
    ///
    /// The work failed, or can no longer be observed. The queue then fails.
    fn query(&self) -> Result<bool>;

    /// Calls `done` once the work has finished or failed, without being asked again.
    ///
    /// `done` may call this backend, so run it with no lock held and outside the driver's
    /// callbacks. It may run before `notify` returns.
    fn notify(self: Arc<Self>, done: Completion);

    /// Whether no stream can [`wait`](crate::backend::Stream::wait) for it at present, as when
    /// another library is capturing its stream. The pool then waits for it only on the host.
    fn is_withheld(&self) -> bool {
        false
    }
}

/// A queue's epoch whose marker has been recorded.
#[derive(Debug)]
pub struct Closed {
    pub point: Point,
    pub marker: Arc<dyn Marker>,
    /// What the queue was ordered after by then.
    pub known: Frontier,
    /// The marker has been asked to report.
    pub armed: AtomicBool,
}
