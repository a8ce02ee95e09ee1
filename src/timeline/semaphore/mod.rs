//! Timeline semaphores, their timepoints, and the ways to wait for them.

mod alarm;
mod callback;
mod compatibility;
mod dispatch;
#[cfg(target_os = "linux")]
mod export;
mod history;
#[cfg(target_os = "linux")]
mod import;
mod list;
mod scale;
mod scope;
mod shared;
mod signals;
mod timepoint;
mod wait;

use std::fmt;
use std::sync::Arc;

pub use callback::Callback;
pub use compatibility::Compatibility;
pub use list::Timepoints;
pub use scope::{Identity, Scope};
pub use shared::{Role, Shared, Waiter};
pub use signals::{Promise, Prospect};
pub use timepoint::Timepoint;
pub use wait::Wait;

use super::{Frontier, Kind, Point, Progress, Table};
use crate::{Error, Result};

/// A 64-bit value that only grows, which the host and queues signal and wait for.
///
/// It is a timeline like a queue's, so memory can be released at one of its
/// [points](Timepoint::point). Clones share it. When the last clone has gone and every submitted
/// signal has taken effect, nobody can signal it, and waits for higher values fail.
///
/// ```
/// use fencepool::{Deadline, Device, Semaphore};
///
/// let (queue, semaphore) = (Device::host().queue()?, Semaphore::new(0)?);
/// queue.wait_for(&semaphore.at(1))?;
/// queue.submit([], |[]| println!("runs between 1 and 2"))?;
/// queue.signal(&semaphore.at(2))?;
///
/// semaphore.signal(1)?;
/// semaphore.at(2).wait(Deadline::NEVER)?;
/// # Ok::<(), fencepool::Error>(())
/// ```
pub struct Semaphore(Arc<Shared>);

impl Semaphore {
    /// A semaphore that the host and every queue may wait for and signal.
    /// [`Device::semaphore`](crate::Device::semaphore) makes one for certain queues.
    ///
    /// # Errors
    ///
    /// [`OutOfMemory`](crate::ErrorKind::OutOfMemory) if the process has 2³⁰ semaphores.
    pub fn new(initial: u64) -> Result<Self> {
        Self::with_compatibility(initial, Compatibility::ALL)
    }

    /// A semaphore that allows only what `compatibility` names.
    ///
    /// # Errors
    ///
    /// As for [`new`](Self::new).
    pub fn with_compatibility(initial: u64, compatibility: Compatibility) -> Result<Self> {
        Self::scoped(initial, compatibility, None)
    }

    pub(crate) fn scoped(
        initial: u64,
        compatibility: Compatibility,
        scope: Option<Scope>,
    ) -> Result<Self> {
        Shared::new(initial, compatibility, scope).map(Self)
    }

    /// Who may wait for it, and who may signal it.
    pub fn compatibility(&self) -> Compatibility {
        self.0.compatibility
    }

    /// The moment at which it reaches `value`: what to wait for.
    #[inline]
    pub fn at(&self, value: u64) -> Timepoint {
        Timepoint { shared: self.0.clone(), value }
    }

    /// The timepoint that `point` stands for, if that is on this semaphore. This is how a runtime
    /// waits for the frontier of a reservation that [needs a wait](crate::Outcome::NeedsWait).
    pub fn at_point(&self, point: crate::Point) -> Option<Timepoint> {
        (point.timeline() == self.0.timeline).then(|| self.at(self.0.scale.value(point.epoch())))
    }

    /// The present value. It asks the driver after signals that queues have submitted, and does not
    /// wait.
    ///
    /// # Errors
    ///
    /// The semaphore's error, if it has failed.
    pub fn query(&self) -> Result<u64> {
        self.0.poll();
        self.0.observe(0)
    }

    /// Raises the value from the host. With no waiter it neither allocates nor makes a system call.
    /// The callbacks that become due run on this thread.
    ///
    /// # Errors
    ///
    /// The semaphore's error, if it has failed. [`Invalid`](crate::ErrorKind::Invalid) without
    /// [`HOST_SIGNAL`](Compatibility::HOST_SIGNAL), if `value` is not an increase, or if a lower
    /// signal has been submitted and is still under way. A signal may go below one that has been
    /// submitted only while that one waits for something that has not.
    #[inline]
    pub fn signal(&self, value: u64) -> Result<()> {
        self.0.signal(value, None)
    }

    /// Raises the value from the host, and has its waiters inherit `frontier`: a queue among them
    /// reuses memory that was freed up to there, with no event and no poll.
    ///
    /// # Errors
    ///
    /// As for [`signal`](Self::signal). [`Invalid`](crate::ErrorKind::Invalid) if `frontier` names
    /// an epoch that a queue can still add work to: take points from [events](crate::Event::point).
    ///
    /// # Safety
    ///
    /// All the work that `frontier` covers has finished, and happens before this call.
    pub unsafe fn signal_with(&self, value: u64, frontier: &Frontier) -> Result<()> {
        let is_open = |&point: &Point| {
            point.timeline().kind() == Some(Kind::Queue)
                && !Table.is_complete(point)
                && Table::slot(point.timeline()).is_none_or(|slot| point.epoch() >= slot.open())
        };
        if frontier.points().iter().any(is_open) {
            return Err(Error::invalid("a signal's frontier names a queue's open epoch"));
        }
        self.0.signal(value, Some(frontier.clone()))
    }

    /// Fails the semaphore for good. Every present and later waiter gets the first error, and memory
    /// that waits for a value not yet reached is quarantined.
    pub fn fail(&self, error: Error) {
        self.0.fail(error);
    }
}

impl Clone for Semaphore {
    fn clone(&self) -> Self {
        self.0.state.lock().handles += 1;
        Self(self.0.clone())
    }
}

impl Drop for Semaphore {
    fn drop(&mut self) {
        _ = self.0.change(|state| {
            state.handles -= 1;
            if state.handles == 0 {
                Table::depart(self.0.timeline);
            }
            Ok(())
        });
    }
}

impl fmt::Debug for Semaphore {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Semaphore")
            .field("timeline", &self.0.timeline)
            .field("value", &self.0.observe(0))
            .finish_non_exhaustive()
    }
}
