//! Waits that end in a call.

use super::alarm::Alarm;
use super::shared::{Key, TIMED_OUT};
use super::{Compatibility, Role, Timepoint, Waiter};
use crate::Result;
use crate::sync::{Deadline, Os};

/// A callback that waits for a [`Timepoint`]. Dropping this leaves the callback in place.
#[derive(Debug)]
pub struct Callback {
    timepoint: Timepoint,
    key: Option<Key>,
}

impl Timepoint {
    /// Calls `callback` once, with what [`wait`](Self::wait) would return.
    ///
    /// It runs on the thread that ends the wait: this one if the wait is over already, the
    /// signaller's, or one that reports a queue's progress, a descriptor or a deadline. It may call
    /// the library, and if it panics, nobody else is affected. It holds that thread up, so it must
    /// not block on something that only that thread can bring about.
    ///
    /// Deadlines are kept by the library's helper threads, which run only while they are needed. A
    /// callback that blocks there holds up no other deadline.
    ///
    /// # Errors
    ///
    /// [`Invalid`](crate::ErrorKind::Invalid) without [`HOST_WAIT`](Compatibility::HOST_WAIT), or
    /// [`Failed`](crate::ErrorKind::Failed) if no thread can start. `callback` is not called.
    pub fn on_reached(
        &self,
        deadline: Deadline,
        callback: impl FnOnce(Result<()>) + Send + 'static,
    ) -> Result<Callback> {
        self.shared.compatibility.require(Compatibility::HOST_WAIT)?;
        let is_over = !matches!(self.is_reached(), Ok(false));
        let passed = deadline.has_passed::<Os>();
        let timed = deadline != Deadline::NEVER && !is_over && !passed;
        let key = self.shared.new_key(self.value);
        let alarm = timed.then(|| Alarm::new(&self.shared, key)).transpose()?;
        let job = alarm.as_ref().map(Alarm::job);
        let waiter = Waiter::new(Role::Callback, move |outcome| {
            drop(alarm);
            callback(outcome);
        });
        let key = self.shared.register_as(key, waiter);
        match (key, job) {
            (Some(_), Some(job)) => job.post_at(deadline),
            (Some(key), None) if passed => _ = self.shared.cut_short(key, TIMED_OUT),
            _ => {}
        }
        Ok(Callback { timepoint: self.clone(), key })
    }
}

impl Callback {
    /// Drops the callback without calling it. Returns `false` if it is too late: the callback has
    /// run, or is about to. It does not wait for that.
    pub fn cancel(self) -> bool {
        self.key.and_then(|key| self.timepoint.shared.withdraw(key)).is_some()
    }
}
