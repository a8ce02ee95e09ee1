//! What stands between safe code and the memory of a pool that may [sleep](super::sleep).
//!
//! 1. Whoever touches the pool's memory, or enqueues work that does, is a [`Visit`] meanwhile. None
//!    begins while the door is shut.
//! 2. Each queue that may have such work is listed before its visit ends.
//!
//! So once the door is shut, the visits have ended, and the listed queues have finished what they
//! had by then, nothing touches the memory.
//!
//! A visit has to have an end that can be seen. Where there is none, or where zeros would do harm, a
//! [`Veto`] keeps the door from being shut at all.

use std::collections::BTreeMap;
#[cfg(any(feature = "cuda", loom))]
use std::sync::Arc;

use crate::sync::shim::Ordering::{Acquire, Relaxed};
use crate::sync::shim::{AtomicBool, AtomicU64, Mutex};
use crate::sync::{Notification, Os};
use crate::timeline::{Point, Table, Timeline};
use crate::{Contents, Deadline, Error, ErrorKind, Result};

pub const IS_ASLEEP: Error =
    Error::invalid("the pool is asleep, or going to sleep: call `Pool::wake` first");

#[derive(Default)]
pub struct Door {
    /// Written only under the lock.
    is_shut: AtomicBool,
    state: Mutex<State>,
    /// Signalled when a visit ends behind the shut door.
    left: Notification<Os>,
    /// The vetoes of each [`Against`]. Not under the lock, since a buffer's drop must not wait.
    vetoes: [AtomicU64; 2],
}

/// What a veto forbids.
#[derive(Clone, Copy, Debug)]
pub enum Against {
    /// Other code has an address, and does not say when it has enqueued its work.
    Sleep,
    /// Some elements may not be valid as zeros.
    Discard,
}

/// It binds each sleep that shuts the door after the holder's next visit has begun.
#[cfg(any(feature = "cuda", loom))]
pub struct Veto(Arc<Door>, Against);

#[cfg(any(feature = "cuda", loom))]
impl Veto {
    pub fn new(door: &Arc<Door>, against: Against) -> Self {
        door.vetoes[against as usize].fetch_add(1, Relaxed);
        Self(door.clone(), against)
    }
}

#[cfg(any(feature = "cuda", loom))]
impl Drop for Veto {
    fn drop(&mut self) {
        // Pairs with the load in `shut`: the holder's work has been enqueued, and its queue listed.
        self.0.vetoes[self.1 as usize].fetch_sub(1, crate::sync::shim::Ordering::Release);
    }
}

#[cfg(any(feature = "cuda", loom))]
impl std::fmt::Debug for Veto {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("Veto").field(&self.1).finish()
    }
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

    /// Shuts it, unless there is a veto on a sleep with `checked`.
    pub fn shut(&self, checked: Option<Contents>) -> Result<()> {
        let _state = self.state.lock();
        // Pairs with the release as a veto is dropped.
        let is_vetoed = |against: Against| self.vetoes[against as usize].load(Acquire) != 0;
        if checked.is_some() && is_vetoed(Against::Sleep) {
            return Err(Error::invalid(
                "cudarc has had the address of a typed buffer, and may still be enqueuing its work: \
                 call `end_uses` on each such buffer or drop it, or call `sleep_unchecked`",
            ));
        } else if checked == Some(Contents::Discard) && is_vetoed(Against::Discard) {
            return Err(Error::invalid(
                "zeros may not be valid in a typed buffer that is not from `alloc_zeros` or \
                 `alloc_growable`: keep the contents, drop it, or call `sleep_unchecked`",
            ));
        }
        self.is_shut.store(true, Relaxed);
        Ok(())
    }

    pub(super) fn open(&self) {
        let _state = self.state.lock();
        self.is_shut.store(false, Relaxed);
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

#[cfg(all(test, not(any(loom, shuttle))))]
#[test]
fn the_list_of_queues_is_swept_each_time_that_it_has_more_than_doubled() {
    let door = Door::default();
    let sweeps_at = (0..8).map(|id| (door.list(Timeline(id).at(1)), door.state.lock().sweep_at).1);
    assert_eq!(sweeps_at.collect::<Vec<_>>(), [2, 2, 6, 6, 6, 6, 14, 14]);
}
