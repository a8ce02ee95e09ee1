//! Waits that end in a call.

use super::shared::{Key, TIMED_OUT};
use super::timer::Alarm;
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
    /// Deadlines are kept by one thread, `fencepool-timer`, which runs only while some callback or
    /// future has one.
    ///
    /// # Errors
    ///
    /// [`Invalid`](crate::ErrorKind::Invalid) without [`HOST_WAIT`](Compatibility::HOST_WAIT), or
    /// [`Failed`](crate::ErrorKind::Failed) if the thread cannot start. `callback` is not called.
    pub fn on_reached(
        &self,
        deadline: Deadline,
        callback: impl FnOnce(Result<()>) + Send + 'static,
    ) -> Result<Callback> {
        self.shared.compatibility.require(Compatibility::HOST_WAIT)?;
        let is_over = !matches!(self.is_reached(), Ok(false));
        let passed = deadline.has_passed::<Os>();
        let timed = deadline != Deadline::NEVER && !is_over && !passed;
        let alarm = timed.then(|| Alarm::new(deadline)).transpose()?;
        let id = alarm.as_ref().map(Alarm::id);
        let waiter = Waiter::new(Role::Callback, move |outcome| {
            drop(alarm);
            callback(outcome);
        });
        let key = self.shared.register(self.value, waiter);
        match (key, id) {
            (Some(key), Some(id)) => Alarm::set(id, &self.shared, key),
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
