//! A wait that is under way: a future, which a thread can also block on or cancel.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};

use super::shared::{Key, TIMED_OUT};
use super::{Compatibility, Timepoint, Waiter};
use crate::sync::shim::Mutex;
use crate::sync::{Deadline, Notification, Os};
use crate::{Error, ErrorKind, Result};

/// A wait for a [`Timepoint`]. Await it, on any executor, or [`block`](Self::block) on it. Dropping
/// it ends the wait and leaves nothing behind.
#[derive(Debug)]
#[must_use = "a wait does nothing for its owner until it is awaited or blocked on"]
pub struct Wait {
    timepoint: Timepoint,
    key: Option<Key>,
    ending: Arc<Ending>,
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
    /// Starts a wait that can be awaited, blocked on and cancelled. It ends with any of the errors
    /// of [`wait`](Self::wait).
    pub fn begin_wait(&self) -> Wait {
        let ending = Arc::<Ending>::default();
        let key = match self.shared.compatibility.require(Compatibility::HOST_WAIT) {
            Ok(()) => {
                let ending = ending.clone();
                self.shared.poll();
                self.shared.register(self.value, Waiter::new(move |outcome| ending.set(outcome)))
            }
            Err(error) => {
                ending.set(Err(error));
                None
            }
        };
        Wait { timepoint: self.clone(), key, ending }
    }
}

impl Wait {
    /// Blocks until the wait ends. After a time-out it is still under way.
    ///
    /// # Errors
    ///
    /// [`Cancelled`](ErrorKind::Cancelled), or those of [`Timepoint::wait`].
    pub fn block(&self, deadline: Deadline) -> Result<()> {
        let outcome = || self.ending.state.lock().0.clone();
        self.ending.ended.wait_until(deadline, outcome).unwrap_or(Err(TIMED_OUT))
    }

    /// Ends the wait with [`Cancelled`](ErrorKind::Cancelled), for every thread that blocks on it.
    /// Returns `false` if something else ended it first.
    pub fn cancel(&self) -> bool {
        let cancelled = Error::fixed(ErrorKind::Cancelled, "the wait was cancelled");
        self.withdraw().map(|waiter| waiter.end(Err(cancelled))).is_some()
    }

    fn withdraw(&self) -> Option<Waiter> {
        self.timepoint.shared.withdraw(self.key?)
    }
}

impl Future for Wait {
    type Output = Result<()>;

    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Result<()>> {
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
        self.begin_wait()
    }
}

impl Drop for Wait {
    fn drop(&mut self) {
        self.withdraw();
    }
}
