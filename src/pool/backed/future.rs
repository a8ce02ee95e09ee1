//! A blocked request that is a future.
//!
//! Only a poll takes memory, so a future that is dropped has none to lose. The pool's dispatcher
//! observes the notification for it, and wakes it each time that it has taken a new token. So the
//! last try comes after the observation began, as a blocked thread's does (promise 4).

use std::sync::Arc;
use std::task::{Poll, Waker};

use super::{Core, Refusal, Turn};
use crate::sync::Os;
use crate::sync::shim::Mutex;
use crate::{Deadline, Request, Result};

#[derive(Default)]
struct Sleeper {
    waker: Option<Waker>,
    has_ended: bool,
}

/// A future's side of its job. Dropping it ends the job.
struct Alarm<'a> {
    core: &'a Core,
    sleeper: Arc<Mutex<Sleeper>>,
    is_set: bool,
}

impl Alarm<'_> {
    /// Cloning and dropping a waker is the executor's code, so both happen outside the lock.
    fn leave(&self, waker: Option<Waker>) {
        let sleeper = Sleeper { has_ended: waker.is_none(), waker };
        let old = std::mem::replace(&mut *self.sleeper.lock(), sleeper);
        drop(old);
    }

    fn set(&mut self, deadline: Deadline) -> Result<()> {
        if std::mem::replace(&mut self.is_set, true) {
            return Ok(());
        }
        let sleeper = self.sleeper.clone();
        self.core.dispatcher.add(move || {
            // Read first, so that the poll which this wakes sees it too.
            let is_late = deadline.has_passed::<Os>();
            let mut sleeper = sleeper.lock();
            let (waker, has_ended) = (sleeper.waker.take(), sleeper.has_ended);
            drop(sleeper);
            waker.into_iter().for_each(Waker::wake);
            (!has_ended && !is_late).then_some(deadline)
        })
    }
}

impl Drop for Alarm<'_> {
    fn drop(&mut self) {
        if self.is_set {
            self.leave(None);
            self.core.notification.signal();
        }
    }
}

impl Core {
    /// As [`block`](Self::block), with the task asleep in place of the thread.
    pub async fn suspend<T>(
        self: &Arc<Self>,
        request: &Request,
        mut attempt: impl FnMut(&Turn) -> Result<Result<T, Refusal>>,
    ) -> Result<T> {
        let deadline = self.deadline(request);
        if let Ok(granted) = attempt(&Turn::default())? {
            return Ok(granted);
        }
        let turn = self.join_line();
        let mut alarm = Alarm { core: self, sleeper: Arc::default(), is_set: false };
        std::future::poll_fn(|context| {
            alarm.leave(Some(context.waker().clone()));
            let ended = self.retry(request, deadline, || attempt(&turn));
            ended.or_else(|| alarm.set(deadline).err().map(Err)).map_or(Poll::Pending, Poll::Ready)
        })
        .await
    }
}
