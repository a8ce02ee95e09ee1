//! A place in a queue, for others to wait for.

use std::pin::Pin;
use std::sync::{Arc, Weak};
use std::task::{Context, Poll, Waker};

use super::track::Closed;
use crate::buffer::defer;
use crate::pool::Core;
use crate::sync::Job;
use crate::sync::shim::Mutex;
use crate::timeline::{Point, Table};
use crate::{Deadline, Result};

/// The work that a queue had been given when [`record`](crate::Queue::record) was called. Clones
/// are cheap, and it may outlive its queue.
///
/// It is a future, on any executor, which ends as [`synchronize`](Self::synchronize) does with no
/// deadline. The waker is called by a helper thread.
#[derive(Debug)]
pub struct Event {
    pub(super) closed: Arc<Closed>,
    /// The pool whose trace it is in.
    traced_by: Option<Weak<Core>>,
    /// From the first poll that finds the work under way.
    alarm: Option<Alarm>,
}

/// A job that calls a waker once a point has completed or failed. Dropping it ends the job.
#[derive(Debug)]
struct Alarm {
    job: Job,
    waker: Arc<Mutex<Option<Waker>>>,
}

impl Alarm {
    fn new(point: Point, waker: Waker) -> Result<Self> {
        let waker = Arc::new(Mutex::new(Some(waker)));
        let theirs = waker.clone();
        let wake = move |_| {
            let waker = theirs.lock().take();
            waker.into_iter().for_each(Waker::wake);
        };
        let job = defer(move || point.into(), wake)?;
        job.post();
        Ok(Self { job, waker })
    }

    /// Dropping a waker is the executor's code, so it happens outside the lock.
    fn leave(&self, waker: Option<Waker>) {
        let old = std::mem::replace(&mut *self.waker.lock(), waker);
        drop(old);
    }
}

impl Drop for Alarm {
    fn drop(&mut self) {
        self.leave(None);
        self.job.cancel();
    }
}

impl Clone for Event {
    fn clone(&self) -> Event {
        Self::new(self.closed.clone(), self.traced_by.clone())
    }
}

impl Future for Event {
    type Output = Result<()>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Result<()>> {
        // The alarm rings once, so the new waker has to be there before the check.
        self.alarm.iter().for_each(|alarm| alarm.leave(Some(context.waker().clone())));
        if self.is_complete()? {
            return Poll::Ready(Ok(()));
        }
        if self.alarm.is_none() {
            self.alarm = Some(Alarm::new(self.point(), context.waker().clone())?);
        }
        Poll::Pending
    }
}

impl Event {
    pub(super) fn new(closed: Arc<Closed>, traced_by: Option<Weak<Core>>) -> Self {
        Self { closed, traced_by, alarm: None }
    }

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
