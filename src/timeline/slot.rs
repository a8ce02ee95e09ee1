//! The shared state of one queue's or semaphore's timeline.

use std::collections::BTreeSet;
use std::sync::{Arc, Weak};

use super::semaphore::Shared;
use super::{Closed, Completed};
use crate::sync::shim::Ordering::{Acquire, Relaxed, Release};
use crate::sync::shim::{AtomicU32, AtomicU64, Mutex};
use crate::sync::{Deadline, Job, Notification, Os, Sleepers};
use crate::{Error, ErrorKind, Result};

const FORGOTTEN: Error = Error::fixed(
    ErrorKind::Failed,
    "the timeline failed and was dropped, so long ago that the cause is no longer kept",
);

/// What a pool has done to streams on its own account.
#[derive(Debug, Default)]
pub struct Tally {
    pub events: AtomicU64,
    pub waits: AtomicU64,
    pub stalls: AtomicU64,
}

/// The side of a timeline that has to be asked before it reports progress: a stream.
pub trait Driver: Send + Sync {
    /// Publishes whatever has completed or failed by now.
    fn poll(&self);

    /// Closes `epoch` if it is open, so that a later poll can see it complete. Unless `insist` is
    /// set, it leaves a stream alone that has an earlier epoch under way.
    fn nudge(&self, epoch: u64, insist: bool, tally: &Tally);

    /// Sees to it that `epoch` is published when it completes or fails, with no further call.
    fn arm(&self, epoch: u64, tally: &Tally);

    /// The first closed epoch from `epoch` on, closing the open one if need be. `None` if `epoch`
    /// has completed.
    fn cover(&self, epoch: u64, tally: &Tally) -> Result<Option<Arc<Closed>>>;

    /// Lowers [`Slot::waitable`] to below an epoch whose marker is withheld.
    fn bar(&self, withheld: &Closed);
}

/// A slot outlives its timelines. Each takes up the epochs where the last left off, so a point that
/// names an earlier tenant reads as complete, which it is.
///
/// It fills one cache line: queues do not share one, and that is all that a failed tenant leaves.
#[derive(Default)]
#[repr(align(64))]
pub struct Slot {
    pub completed: Completed,
    /// The epoch that work enqueued now belongs to.
    open: AtomicU64,
    /// The first epoch of the present tenant.
    first: AtomicU64,
    /// A hint: the last epoch that a stream may wait for without risk of deadlock.
    pub waitable: AtomicU64,
    /// A hint: 0 while the tenant has a handle, and then its number among those that have lost theirs.
    pub(super) departure: AtomicU32,
    /// Made on first use, and given up by [`Self::shrink`].
    state: Mutex<Option<Box<State>>>,
}

#[derive(Default)]
struct State {
    error: Option<Error>,
    driver: Option<Arc<dyn Driver>>,
    /// A semaphore's signals report themselves, so it has this and no driver.
    semaphore: Weak<Shared>,
    /// One for each pool. Each is signalled once: when its epoch completes, or when it is roused.
    watchers: Vec<(u64, Weak<Notification<Os>>)>,
    /// Each is posted once, when its epoch completes.
    jobs: BTreeSet<(u64, Job)>,
    /// The threads that are blocked in [`Slot::wait`], once there has been one.
    sleepers: Option<Arc<Sleepers>>,
}

impl Slot {
    /// Starts a new tenant, after the last has completed.
    pub(super) fn begin(&self) {
        debug_assert!(!self.completed.has_failed(), "a failed slot is never handed on");
        let first = self.completed.epoch() + 1;
        self.departure.store(0, Relaxed);
        self.first.store(first, Relaxed);
        // Release: pairs with `until_now`, for `first`.
        self.open.store(first, Release);
    }

    /// Lets go of the tenant.
    pub(super) fn end(&self) {
        let driver = self.with_state(|state| {
            state.semaphore = Weak::new();
            state.driver.take()
        });
        // Its markers go back to the driver outside the lock.
        drop(driver);
    }

    /// Frees all but the slot itself, for one that will have no other tenant. Its epochs read as
    /// before, and only the cause of its failure is lost.
    pub(super) fn shrink(&self) {
        let state = self.state.lock().take();
        debug_assert!(state.is_none_or(|state| state.driver.is_none()), "its tenant has gone");
    }

    fn with_state<R>(&self, access: impl FnOnce(&mut State) -> R) -> R {
        access(self.state.lock().get_or_insert_default())
    }

    pub fn set_driver(&self, driver: Option<Arc<dyn Driver>>) {
        drop(self.with_state(|state| std::mem::replace(&mut state.driver, driver)));
    }

    pub fn driver(&self) -> Option<Arc<dyn Driver>> {
        self.state.lock().as_ref()?.driver.clone()
    }

    pub(super) fn set_semaphore(&self, semaphore: Weak<Shared>) {
        self.with_state(|state| state.semaphore = semaphore);
    }

    pub(super) fn semaphore(&self) -> Option<Arc<Shared>> {
        self.state.lock().as_ref()?.semaphore.upgrade()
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
        self.state.lock().as_ref().and_then(|state| state.error.clone()).unwrap_or(FORGOTTEN)
    }

    pub fn advance(&self, epoch: u64) {
        self.publish(epoch, |_| self.completed.advance(epoch));
    }

    /// Fails the timeline, unless `epoch` has completed: a late report about it must not hit the
    /// slot's next tenant. The first error wins.
    pub fn fail(&self, epoch: u64, error: Error) {
        self.publish(u64::MAX, |state| {
            if self.settled() < epoch {
                state.get_or_insert_default().error = Some(error);
                super::Table::note_failure();
                self.completed.fail();
            }
        });
    }

    /// Signals every watcher: something other than progress has changed what they can do.
    pub fn rouse(&self) {
        self.publish(u64::MAX, |_| {});
    }

    /// The epoch up to which every wait is over. Only under the lock, which `fail` holds.
    fn settled(&self) -> u64 {
        if self.completed.has_failed() { u64::MAX } else { self.completed.epoch() }
    }

    /// Makes a change, and tells the watchers up to an epoch, and whoever else has no more to wait
    /// for.
    fn publish(&self, up_to: u64, change: impl FnOnce(&mut Option<Box<State>>)) {
        let mut guard = self.state.lock();
        change(&mut guard);
        let (Some(state), settled) = (guard.as_mut(), self.settled()) else { return };
        state.watchers.retain(|(epoch, watcher)| {
            let due = *epoch <= up_to;
            if let Some(watcher) = due.then(|| watcher.upgrade()).flatten() {
                watcher.signal();
            }
            !due
        });
        while state.jobs.first().is_some_and(|&(epoch, _)| epoch <= settled)
            && let Some((_, job)) = state.jobs.pop_first()
        {
            job.post();
        }
        let sleepers = state.sleepers.clone();
        drop(guard);
        sleepers.inspect(|sleepers| sleepers.wake(settled));
    }

    /// Has `watcher` signalled when `epoch` completes or the timeline fails, at once if it has.
    pub fn watch(&self, epoch: u64, watcher: &Arc<Notification<Os>>) {
        let mut state = self.state.lock();
        if epoch <= self.settled() {
            return watcher.signal();
        }
        let watchers = &mut state.get_or_insert_default().watchers;
        watchers.retain(|(_, other)| other.strong_count() > 0);
        match watchers.iter_mut().find(|(_, other)| other.as_ptr() == Arc::as_ptr(watcher)) {
            Some((earliest, _)) => *earliest = epoch.min(*earliest),
            None => watchers.push((epoch, Arc::downgrade(watcher))),
        }
    }

    /// Has `job` posted when `epoch` completes or the timeline fails, at once if it has.
    pub fn post_when(&self, epoch: u64, job: Job) {
        let mut state = self.state.lock();
        if epoch <= self.settled() {
            return job.post();
        }
        state.get_or_insert_default().jobs.insert((epoch, job));
    }

    /// Blocks until `epoch` has completed.
    pub fn wait(&self, epoch: u64, deadline: Deadline) -> Result<()> {
        if self.reached(epoch)? {
            return Ok(());
        }
        let (driver, sleepers) = self.with_state(|state| {
            (state.driver.clone(), state.sleepers.get_or_insert_default().clone())
        });
        driver.inspect(|driver| driver.arm(epoch, &Tally::default()));
        let outcome = sleepers.wait_until(epoch, deadline, || {
            self.reached(epoch).map(|reached| reached.then_some(())).transpose()
        });
        outcome.unwrap_or(Err(Error::fixed(ErrorKind::TimedOut, "the deadline passed first")))
    }
}
