//! A place in a queue, for others to wait for.

use std::sync::{Arc, Weak};

use super::track::Closed;
use crate::pool::Core;
use crate::timeline::{Point, Table};
use crate::{Deadline, Result};

/// The work that a queue had been given when [`record`](crate::Queue::record) was called. Clones
/// are cheap, and it may outlive its queue.
#[derive(Clone, Debug)]
pub struct Event {
    pub(super) closed: Arc<Closed>,
    /// The pool whose trace it is in.
    pub(super) traced_by: Option<Weak<Core>>,
}

impl Event {
    /// Its place on its queue's timeline.
    pub fn point(&self) -> Point {
        self.closed.point
    }

    /// Whether the work has completed. It asks the driver, and does not wait.
    ///
    /// # Errors
    ///
    /// The queue's error, if it failed before this.
    pub fn is_complete(&self) -> Result<bool> {
        let (timeline, epoch) = (self.point().timeline(), self.point().epoch());
        if let Some(driver) = Table::driver(timeline) {
            driver.poll();
        }
        let reached = Table::slot(timeline).map_or(Ok(false), |slot| slot.reached(epoch))?;
        if reached {
            self.trace_completion();
        }
        Ok(reached)
    }

    /// Blocks until the work has completed.
    ///
    /// # Errors
    ///
    /// [`TimedOut`](crate::ErrorKind::TimedOut), or the queue's error if it failed before this.
    pub fn synchronize(&self, deadline: Deadline) -> Result<()> {
        Table::wait(self.point(), deadline).inspect(|()| self.trace_completion())
    }

    fn trace_completion(&self) {
        if let Some(core) = self.traced_by.as_ref().and_then(Weak::upgrade) {
            core.trace(|trace| trace.synchronize(self.point()));
        }
    }
}
