//! A semaphore and a value.

use std::fmt;
use std::sync::Arc;

use super::Shared;
use crate::timeline::{Frontier, Point};
use crate::{Deadline, Result};

/// The moment at which a [`Semaphore`](crate::Semaphore) reaches a value. It can be awaited.
///
/// It does not count as a handle that can signal: once the last `Semaphore` has gone and the
/// submitted signals have taken effect, a timepoint that was not reached has failed.
#[derive(Clone)]
pub struct Timepoint {
    pub(crate) shared: Arc<Shared>,
    pub(crate) value: u64,
}

impl Timepoint {
    /// The timepoint that `point` stands for, if it is on a semaphore that is still there.
    pub(crate) fn of(point: Point) -> Option<Self> {
        let shared = Shared::of(point.timeline())?;
        Some(Self { value: shared.scale.value(point.epoch()), shared })
    }

    /// What a queue that waits for it adds to its frontier.
    pub(crate) fn awaited(&self) -> Frontier {
        self.shared.awaited(self.value).into()
    }

    /// The value.
    pub fn value(&self) -> u64 {
        self.value
    }

    /// Its place on the semaphore's timeline: what to release memory at, so that it is reused only
    /// after the semaphore reaches the value. If that can no longer happen, the memory is
    /// quarantined.
    pub fn point(&self) -> Point {
        self.shared.give_out(self.shared.scale.needed(self.value))
    }

    /// Whether the semaphore has reached the value. It does not wait.
    ///
    /// # Errors
    ///
    /// The semaphore's error, if it has failed.
    pub fn is_reached(&self) -> Result<bool> {
        self.shared.poll();
        Ok(self.shared.observe(self.value)? >= self.value)
    }

    /// What a waiter inherits, to [`acquire`](crate::Pool::acquire) with: the frontier of the first
    /// signal at or above the value, less what is known to have completed. `None` until the value
    /// has been reached.
    pub fn frontier(&self) -> Option<Frontier> {
        let mut frontier = self.is_reached().ok()?.then(|| self.shared.inheritance(self.value))?;
        Shared::give_out_all(&mut frontier);
        Some(frontier)
    }

    /// Blocks until the semaphore reaches the value. It does not allocate. For a wait that another
    /// thread can cancel, see [`begin_wait`](Self::begin_wait).
    ///
    /// # Errors
    ///
    /// [`TimedOut`](crate::ErrorKind::TimedOut), the semaphore's error if it has failed, or
    /// [`Invalid`](crate::ErrorKind::Invalid) without [`HOST_WAIT`](crate::Compatibility::HOST_WAIT).
    #[inline]
    pub fn wait(&self, deadline: Deadline) -> Result<()> {
        self.shared.wait(self.value, deadline)
    }
}

impl From<&Timepoint> for Point {
    fn from(timepoint: &Timepoint) -> Self {
        timepoint.point()
    }
}

impl From<&Timepoint> for Frontier {
    fn from(timepoint: &Timepoint) -> Self {
        timepoint.point().into()
    }
}

impl fmt::Debug for Timepoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Timepoint")
            .field("timeline", &self.shared.timeline)
            .field("value", &self.value)
            .finish()
    }
}
