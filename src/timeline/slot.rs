//! The shared state of one queue's or semaphore's timeline.

use std::any::Any;
use std::sync::{Arc, Weak};

use super::Completed;
use crate::sync::shim::Ordering::{Acquire, Relaxed, Release};
use crate::sync::shim::{AtomicU64, Mutex};
use crate::sync::{Deadline, Notification, Os};
use crate::{Error, ErrorKind, Result};

/// What a pool has done to streams on its own account.
#[derive(Debug, Default)]
pub struct Tally {
    pub events: AtomicU64,
    pub waits: AtomicU64,
    pub stalls: AtomicU64,
}

/// The side of a timeline that has to be asked before it reports progress: a stream.
pub trait Driver: Any + Send + Sync {
    /// Publishes whatever has completed or failed by now.
    fn poll(&self);

    /// Closes `epoch` if it is open, so that a later poll can see it complete. Unless `insist` is
    /// set, it leaves a stream alone that has an earlier epoch under way.
    fn nudge(&self, epoch: u64, insist: bool, tally: &Tally);

    /// Sees to it that `epoch` is published when it completes or fails, with no further call.
    fn arm(&self, epoch: u64, tally: &Tally);
}

/// A slot outlives its timelines. Each takes up the epochs where the last left off, so a point that
/// names an earlier tenant reads as complete, which it is.
#[derive(Default)]
pub struct Slot {
    pub completed: Completed,
    /// The epoch that work enqueued now belongs to.
    open: AtomicU64,
    /// The first epoch of the present tenant.
    first: AtomicU64,
    /// A hint: the last epoch that a stream may wait for without risk of deadlock.
    pub waitable: AtomicU64,
    /// Signalled by every change to `completed`.
    pub changed: Notification<Os>,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    error: Option<Error>,
    driver: Option<Arc<dyn Driver>>,
    /// Each is signalled once, when its epoch completes.
    watchers: Vec<(u64, Weak<Notification<Os>>)>,
}

impl Slot {
    /// Starts a new tenant, after the last has completed.
    pub(super) fn begin(&self) {
        let first = self.completed.epoch() + 1;
        self.first.store(first, Relaxed);
        // Release: pairs with `until_now`, for `first`.
        self.open.store(first, Release);
    }

    pub fn set_driver(&self, driver: Option<Arc<dyn Driver>>) {
        let old = std::mem::replace(&mut self.state.lock().driver, driver);
        // Its markers go back to the driver outside the lock.
        drop(old);
    }

    pub fn driver(&self) -> Option<Arc<dyn Driver>> {
        self.state.lock().driver.clone()
    }

    /// The open epoch. The stream's own lock orders this against closing: work that was enqueued
    /// after an epoch's marker is also after the advance that came before the marker.
    #[inline]
    pub fn open(&self) -> u64 {
        self.open.load(Relaxed)
    }

    /// Opens the next epoch. Only one thread at a time may.
    pub fn open_next(&self) {
        // A read-modify-write, so that it carries on the release in `begin`.
        self.open.fetch_add(1, Relaxed);
    }

    /// The epoch that covers all work so far of the tenant whose epoch `since` was.
    #[inline]
    pub fn until_now(&self, since: u64) -> u64 {
        // Acquire: pairs with `begin`.
        let open = self.open.load(Acquire);
        if self.is_tenant(since) { open } else { since }
    }

    /// Whether `epoch` is the present tenant's.
    #[inline]
    pub fn is_tenant(&self, epoch: u64) -> bool {
        epoch >= self.first.load(Relaxed)
    }

    /// `Ok(false)` while `epoch` is under way.
    pub fn reached(&self, epoch: u64) -> Result<bool> {
        let failed = self.completed.has_failed();
        match self.completed.epoch() >= epoch {
            false if failed => Err(self.error()),
            reached => Ok(reached),
        }
    }

    #[inline]
    pub fn check(&self) -> Result<()> {
        if self.completed.has_failed() { Err(self.error()) } else { Ok(()) }
    }

    #[cold]
    fn error(&self) -> Error {
        let error = self.state.lock().error.clone();
        error.unwrap_or(Error::fixed(ErrorKind::Failed, "the timeline has failed"))
    }

    pub fn advance(&self, epoch: u64) {
        self.publish(epoch, |_| self.completed.advance(epoch));
    }

    /// Fails the timeline, unless `epoch` has completed: a late report about it must not hit the
    /// slot's next tenant. The first error wins.
    pub fn fail(&self, epoch: u64, error: Error) {
        self.publish(u64::MAX, |state| {
            if self.completed.epoch() < epoch {
                state.error.get_or_insert(error);
                self.completed.fail();
            }
        });
    }

    /// Signals every watcher: something other than progress has changed what they can do.
    pub fn rouse(&self) {
        self.publish(u64::MAX, |_| {});
    }

    fn publish(&self, up_to: u64, change: impl FnOnce(&mut State)) {
        let mut state = self.state.lock();
        change(&mut state);
        state.watchers.retain(|(epoch, watcher)| {
            let due = *epoch <= up_to;
            if let Some(watcher) = due.then(|| watcher.upgrade()).flatten() {
                watcher.signal();
            }
            !due
        });
        drop(state);
        self.changed.signal();
    }

    /// Has `watcher` signalled when `epoch` completes or the timeline fails, at once if it has.
    pub fn watch(&self, epoch: u64, watcher: &Arc<Notification<Os>>) {
        let mut state = self.state.lock();
        if self.completed.has_failed() || self.completed.epoch() >= epoch {
            return watcher.signal();
        }
        state.watchers.retain(|(_, other)| other.strong_count() > 0);
        match state.watchers.iter_mut().find(|(_, other)| other.as_ptr() == Arc::as_ptr(watcher)) {
            Some((earliest, _)) => *earliest = epoch.min(*earliest),
            None => state.watchers.push((epoch, Arc::downgrade(watcher))),
        }
    }

    /// Blocks until `epoch` has completed.
    pub fn wait(&self, epoch: u64, deadline: Deadline) -> Result<()> {
        if self.reached(epoch)? {
            return Ok(());
        }
        let driver = self.driver();
        let outcome = self.changed.wait_until(deadline, || {
            if let Some(driver) = &driver {
                driver.arm(epoch, &Tally::default());
            }
            self.reached(epoch).map(|reached| reached.then_some(())).transpose()
        });
        outcome.unwrap_or(Err(Error::fixed(ErrorKind::TimedOut, "the deadline passed first")))
    }
}
