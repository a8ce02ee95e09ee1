//! A wait that is under way: a future, which a thread can also block on or cancel.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};

use super::alarm::Alarm;
use super::shared::{Key, TIMED_OUT};
use super::{Compatibility, Role, Timepoint, Waiter};
use crate::sync::shim::Mutex;
use crate::sync::{Deadline, Notification, Os};
use crate::{Error, ErrorKind, Result};

/// A wait for a [`Timepoint`]. Await it, on any executor, or [`block`](Self::block) on it. Dropping
/// it ends the wait and leaves nothing behind.
///
/// It ends with [`Cancelled`](ErrorKind::Cancelled), or as [`Timepoint::wait`] does.
#[derive(Debug)]
#[must_use = "a wait does nothing for its owner until it is awaited or blocked on"]
pub struct Wait {
    timepoint: Timepoint,
    key: Option<Key>,
    ending: Arc<Ending>,
    deadline: Deadline,
    /// Only a future needs one: a thread that blocks keeps the deadline itself.
    alarm: Option<Alarm>,
}

#[derive(Debug, Default)]
struct Ending {
    state: Mutex<(Option<Result<()>>, Option<Waker>)>,
    ended: Notification<Os>,
}

impl Ending {
    fn set(&self, outcome: Result<()>) {
        let mut state = self.state.lock();
        state.0 = Some(outcome);
        let waker = state.1.take();
        drop(state);
        self.ended.signal();
        waker.into_iter().for_each(Waker::wake);
    }
}

impl Timepoint {
    /// Starts a wait that can be awaited, blocked on and cancelled. Awaiting the timepoint itself is
    /// the same with no deadline.
    ///
    /// A future's deadline is kept as [`on_reached`](Self::on_reached) describes.
    pub fn begin_wait(&self, deadline: Deadline) -> Wait {
        let ending = Arc::<Ending>::default();
        let key = match self.shared.compatibility.require(Compatibility::HOST_WAIT) {
            Ok(()) => {
                let ending = ending.clone();
                self.shared.poll();
                let waiter = Waiter::new(Role::Wake, move |outcome| ending.set(outcome));
                self.shared.register(self.value, waiter)
            }
            Err(error) => {
                ending.set(Err(error));
                None
            }
        };
        Wait { timepoint: self.clone(), key, ending, deadline, alarm: None }
    }
}

impl Wait {
    /// Blocks until the wait ends.
    ///
    /// # Errors
    ///
    /// [`Cancelled`](ErrorKind::Cancelled), or those of [`Timepoint::wait`].
    pub fn block(&self) -> Result<()> {
        let (outcome, mut deadline) = (|| self.ending.state.lock().0.clone(), self.deadline);
        loop {
            if let Some(outcome) = self.ending.ended.wait_until(deadline, outcome) {
                return outcome;
            }
            // If this comes too late, whoever took the waiter is about to say how the wait ended.
            self.cut_short(TIMED_OUT);
            deadline = Deadline::NEVER;
        }
    }

    /// Ends the wait with [`Cancelled`](ErrorKind::Cancelled), for every thread that blocks on it.
    /// Returns `false` if something else ended it first.
    pub fn cancel(&self) -> bool {
        self.cut_short(Error::fixed(ErrorKind::Cancelled, "the wait was cancelled"))
    }

    fn cut_short(&self, error: Error) -> bool {
        self.key.is_some_and(|key| self.timepoint.shared.cut_short(key, error))
    }

    /// Sees to it that the wait ends by its deadline with no thread blocked on it.
    fn keep_deadline(&mut self) -> Result<()> {
        if self.deadline.has_passed::<Os>() {
            return Err(TIMED_OUT);
        }
        if let (Some(key), None) = (self.key, &self.alarm)
            && self.deadline != Deadline::NEVER
        {
            let alarm = self.alarm.insert(Alarm::new(&self.timepoint.shared, key)?);
            alarm.job().post_at(self.deadline);
        }
        Ok(())
    }
}

impl Future for Wait {
    type Output = Result<()>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Result<()>> {
        if let Err(error) = self.keep_deadline() {
            self.cut_short(error);
        }
        // Cloning and dropping a waker is the executor's code, so both happen outside the lock.
        let mut waker = Some(context.waker().clone());
        let mut state = self.ending.state.lock();
        if state.0.is_none() {
            std::mem::swap(&mut state.1, &mut waker);
        }
        state.0.clone().map_or(Poll::Pending, Poll::Ready)
    }
}

impl IntoFuture for Timepoint {
    type Output = Result<()>;
    type IntoFuture = Wait;

    fn into_future(self) -> Wait {
        self.begin_wait(Deadline::NEVER)
    }
}

impl Drop for Wait {
    fn drop(&mut self) {
        drop(self.key.and_then(|key| self.timepoint.shared.withdraw(key)));
    }
}
