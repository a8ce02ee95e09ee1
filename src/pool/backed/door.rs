//! What stands between safe code and the memory of a pool that may [sleep](super::sleep).
//!
//! 1. Whoever touches the pool's memory, or enqueues work that does, is a [`Visit`] meanwhile. None
//!    begins while the door is shut.
//! 2. Each queue that may have such work is listed before its visit ends.
//!
//! So once the door is shut, the visits have ended, and the listed queues have finished what they
//! had by then, nothing touches the memory.

use std::collections::BTreeMap;

use crate::sync::shim::Ordering::Relaxed;
use crate::sync::shim::{AtomicBool, Mutex};
use crate::sync::{Notification, Os};
use crate::timeline::{Point, Table, Timeline};
use crate::{Deadline, Error, ErrorKind, Result};

pub const IS_ASLEEP: Error =
    Error::invalid("the pool is asleep, or going to sleep: call `Pool::wake` first");

#[derive(Default)]
pub struct Door {
    /// Written only under the lock.
    is_shut: AtomicBool,
    state: Mutex<State>,
    /// Signalled when a visit ends behind the shut door.
    left: Notification<Os>,
}

#[derive(Default)]
struct State {
    visits: usize,
    /// An epoch of each queue, which tells it from the timeline's later tenants.
    queues: BTreeMap<Timeline, u64>,
    /// The length at which the list is next cleared of queues that have failed.
    sweep_at: usize,
    /// The error of the first of those.
    failure: Option<Error>,
}

#[must_use = "the pool may sleep once this is dropped"]
pub struct Visit<'a>(&'a Door);

/// The point that covers the work so far of the queue that had the epoch `since`.
fn until_now(timeline: Timeline, since: u64) -> Point {
    timeline.at(Table::slot(timeline).map_or(since, |slot| slot.until_now(since)))
}

impl Door {
    /// For a caller that cannot say when its visit would end. It takes no lock.
    #[inline]
    pub fn check(&self) -> Result<()> {
        if self.is_shut.load(Relaxed) { Err(IS_ASLEEP) } else { Ok(()) }
    }

    pub fn enter(&self) -> Result<Visit<'_>> {
        let mut state = self.state.lock();
        self.check()?;
        state.visits += 1;
        Ok(Visit(self))
    }

    /// Rule 2, for the queue whose open epoch is `now`.
    pub fn list(&self, now: Point) {
        let State { queues, sweep_at, failure, .. } = &mut *self.state.lock();
        let since = queues.entry(now.timeline()).or_default();
        *since = now.epoch().max(*since);
        // The id of a queue that has failed is never used again, so those would pile up.
        if queues.len() > *sweep_at {
            queues.retain(|&timeline, &mut since| {
                let epoch = until_now(timeline, since).epoch();
                let error = Table::slot(timeline).and_then(|slot| slot.reached(epoch).err());
                error.map(|error| failure.get_or_insert(error)).is_none()
            });
            *sweep_at = 2 * queues.len();
        }
    }

    pub(super) fn set_shut(&self, is_shut: bool) {
        let _state = self.state.lock();
        self.is_shut.store(is_shut, Relaxed);
    }

    /// Waits behind the shut door until nothing touches the memory.
    pub(super) fn wait_until_still(&self, deadline: Deadline) -> Result<()> {
        let listed = self.left.wait_until(deadline, || {
            let state = self.state.lock();
            (state.visits == 0).then(|| (state.queues.clone(), state.failure.clone()))
        });
        let busy = "the pool cannot sleep while the host has the bytes of one of its buffers";
        let (queues, failure) = listed.ok_or(Error::fixed(ErrorKind::TimedOut, busy))?;
        let wait = |(timeline, since)| Table::wait(until_now(timeline, since), deadline);
        failure.map_or_else(|| queues.into_iter().try_for_each(wait), Err).map_err(|error| {
            let text = format!("the pool cannot sleep before its queues have finished: {error}");
            Error::new(error.kind(), text)
        })
    }
}

impl Drop for Visit<'_> {
    fn drop(&mut self) {
        let mut state = self.0.state.lock();
        state.visits -= 1;
        if self.0.is_shut.load(Relaxed) {
            self.0.left.signal();
        }
    }
}
