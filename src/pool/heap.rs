//! A heap: the range allocator behind a lock, and an inbox for releases that must not take it.
//!
//! Who may touch a node's death frontier:
//!
//! 1. The holder of its reservation, from the hand-out until it pushes the node on the inbox.
//! 2. Otherwise, the holder of the lock. It learns of a push by emptying the inbox.

use super::stats::Survey;
use crate::range::{Cursor, Pending, Ranges, Search, Store, Want, Work};
use crate::sync::shim::Ordering::Relaxed;
use crate::sync::shim::{AtomicU32, UnsafeCell};
use crate::sync::{Inbox, Lock, Locked};
use crate::timeline::{Frontier, Progress, Timeline};

/// A node's death frontier, shared by the rules at the top of this file.
#[derive(Debug, Default)]
pub struct Death(UnsafeCell<Frontier>);

// SAFETY: its methods make their callers answer for exclusive access.
unsafe impl Sync for Death {}

impl Death {
    /// # Safety
    ///
    /// The caller has the only access.
    #[inline]
    pub unsafe fn read<R>(&self, read: impl FnOnce(&Frontier) -> R) -> R {
        // SAFETY: nothing writes it meanwhile.
        self.0.with_mut(|death| read(unsafe { &*death }))
    }

    /// # Safety
    ///
    /// The caller has the only access.
    #[inline]
    pub unsafe fn replace(&self, new: Frontier) -> Frontier {
        // SAFETY: nothing else refers to it.
        self.0.with_mut(|death| core::mem::replace(unsafe { &mut *death }, new))
    }
}

/// The metadata that a release writes without the lock. It never moves.
pub trait Cells {
    fn death(&self, index: u32) -> Option<&Death>;
    fn link(&self, index: u32) -> Option<&AtomicU32>;

    /// # Safety
    ///
    /// The caller holds the lock, and the node is free or has just left the inbox.
    #[inline]
    unsafe fn read<R>(&self, index: u32, read: impl FnOnce(&Frontier) -> R) -> R {
        match self.death(index) {
            // SAFETY: rule 2.
            Some(death) => unsafe { death.read(read) },
            None => read(&Frontier::new()),
        }
    }

    /// # Safety
    ///
    /// One of the rules gives the caller access.
    #[inline]
    unsafe fn replace(&self, index: u32, new: Frontier) -> Frontier {
        // SAFETY: the caller's.
        self.death(index).map(|death| unsafe { death.replace(new) }).unwrap_or_default()
    }
}

pub struct Heap<S, C, L> {
    state: Locked<State<S>, L>,
    inbox: Inbox,
    cells: C,
    most_live: u64,
}

struct State<S> {
    ranges: Ranges<S>,
    /// Releases that have left the inbox, but that a capped call had no time for.
    backlog: u32,
}

/// One search of a heap.
pub struct Lookup<'a, R> {
    pub want: Want,
    pub reach: &'a R,
    /// Where a search that must not overlook anything starts.
    pub thorough: Option<Cursor>,
    pub work: Work,
}

impl<S: Store, C: Cells, L: Lock> Heap<S, C, L> {
    pub fn new(ranges: Ranges<S>, cells: C, most_live: u64) -> Self {
        let state = Locked::new(State { ranges, backlog: 0 });
        Self { state, inbox: Inbox::default(), cells, most_live }
    }

    /// The caller then signals the notification.
    ///
    /// # Safety
    ///
    /// The caller holds the node's reservation, and gives it up.
    pub unsafe fn release(&self, index: u32, death: Frontier) {
        // SAFETY: rule 1.
        unsafe { self.cells.replace(index, death) };
        if let Some(link) = self.cells.link(index) {
            self.inbox.push(index, link);
        }
    }

    /// Runs `access` under the lock, with every release so far filed.
    pub fn with<R>(&self, progress: &impl Progress, access: impl FnOnce(&mut Ranges<S>) -> R) -> R {
        self.state.lock().with(|state| {
            self.drain(state, progress, &mut { Work::UNLIMITED });
            access(&mut state.ranges)
        })
    }

    /// Returns whether the backlog is empty. Later releases signal the notification.
    fn drain(&self, state: &mut State<S>, progress: &impl Progress, work: &mut Work) -> bool {
        let mut emptied = false;
        loop {
            if state.backlog == 0 && !core::mem::replace(&mut emptied, true) {
                state.backlog = self.inbox.take();
            }
            let index = state.backlog;
            if index == 0 || !work.spend() {
                return index == 0;
            }
            state.backlog = self.cells.link(index).map_or(0, |link| link.load(Relaxed));
            state.ranges.release(index, progress, work);
        }
    }

    /// After a miss, `pending` has been told of every point whose completion the search did not
    /// see.
    pub fn take(
        &self,
        lookup: Lookup<'_, impl Fn(Timeline) -> u64>,
        progress: &impl Progress,
        mut pending: Option<&mut dyn FnMut(Pending)>,
    ) -> Search {
        let Lookup { want, reach, thorough, mut work } = lookup;
        self.state.lock().with(|state| {
            let drained = self.drain(state, progress, &mut work);
            loop {
                if let Some(pending) = &mut pending {
                    state.ranges.pending(progress, pending);
                }
                let before = state.ranges.moves();
                let search = match state.ranges.live() < self.most_live {
                    true => state.ranges.take(want, reach, thorough, progress, &mut work),
                    false => Search::Missed,
                };
                match search {
                    Search::Missed if !drained => {
                        return Search::Paused(thorough.unwrap_or(Cursor::START));
                    }
                    Search::Missed if pending.is_some() && state.ranges.moves() != before => {
                        continue;
                    }
                    _ => {}
                }
                return search;
            }
        })
    }

    pub fn survey(&self, progress: &impl Progress, survey: &mut Survey) {
        self.state.lock().with(|state| {
            self.drain(state, progress, &mut { Work::UNLIMITED });
            state.ranges.harvest(progress, &mut { Work::UNLIMITED });
            state.ranges.pending(progress, |pending| survey.note(pending));
            survey.add(state.ranges.totals(), state.ranges.handed_out());
        });
    }
}

#[cfg(feature = "std")]
impl<S: Store, C: Cells, L: Lock> Heap<S, C, L> {
    pub fn pending(&self, progress: &impl Progress, visit: impl FnMut(Pending)) {
        self.state.lock().with(|state| state.ranges.pending(progress, visit));
    }

    /// The free bytes that have completed, apart from the inbox. It moves nothing.
    pub fn completed(&self, progress: &impl Progress) -> u64 {
        self.state.lock().with(|state| state.ranges.completed(progress))
    }

    /// The steady path of a queue's allocation: a node and its address.
    #[inline]
    pub fn take_hot(
        &self,
        timeline: Timeline,
        size: u64,
        progress: &impl Progress,
    ) -> Option<(u32, u64)> {
        self.state.lock().with(|state| {
            if !self.inbox.is_empty() {
                self.drain_all(state, progress);
            }
            state.ranges.take_hot(timeline, size)
        })
    }

    #[inline(never)]
    fn drain_all(&self, state: &mut State<S>, progress: &impl Progress) {
        self.drain(state, progress, &mut { Work::UNLIMITED });
    }

    /// The steady path of a queue's free. It needs no signal: `is_observed` is asked under the
    /// lock, so an observer that it misses has its search still to come. The unlock is the last
    /// touch of the heap. On `false` nothing has happened.
    #[inline]
    pub fn release_hot(
        &self,
        index: u32,
        size: u64,
        death: crate::Point,
        is_observed: impl FnOnce() -> bool,
    ) -> bool {
        self.state.try_lock().is_some_and(|mut state| {
            state.with(|state| !is_observed() && state.ranges.release_hot(index, size, death))
        })
    }
}
