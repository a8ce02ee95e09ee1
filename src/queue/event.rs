//! A place in a queue, for others to wait for.

use std::sync::Arc;

use super::track::Closed;
use crate::timeline::{Point, Table};
use crate::{Deadline, Result};

/// The work that a queue had been given when [`record`](crate::Queue::record) was called. Clones
/// are cheap, and it may outlive its queue.
#[derive(Clone, Debug)]
pub struct Event(pub(super) Arc<Closed>);

impl Event {
    /// Its place on its queue's timeline.
    pub fn point(&self) -> Point {
        self.0.point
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
        Table::slot(timeline).map_or(Ok(false), |slot| slot.reached(epoch))
    }

    /// Blocks until the work has completed.
    ///
    /// # Errors
    ///
    /// [`TimedOut`](crate::ErrorKind::TimedOut), or the queue's error if it failed before this.
    pub fn synchronize(&self, deadline: Deadline) -> Result<()> {
        Table::wait(self.point(), deadline)
    }
}
