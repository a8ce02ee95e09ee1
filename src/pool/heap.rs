//! A heap: the range allocator behind a lock, and an inbox for releases that must not take it.
//!
//! Who may touch a node's death frontier:
//!
//! 1. The holder of its reservation, from the hand-out until it pushes the node on the inbox.
//! 2. Otherwise, the holder of the lock. It learns of a push by emptying the inbox.

use super::death::{Death, Stored};
use super::stats::Survey;
use crate::range::{Cursor, Ranges, Search, Store, Want, Work};
use crate::sync::shim::Ordering::Relaxed;
use crate::sync::shim::{AtomicU32, const_fn};
use crate::sync::{Inbox, Lock, Locked};
use crate::timeline::{Frontier, Progress, Reach};

/// The metadata that a release writes without the lock. It never moves.
pub trait Cells {
    type Stored: Stored;

    fn death(&self, index: u32) -> Option<&Death<Self::Stored>>;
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
        // SAFETY: the rule that the caller names makes this the only access.
        self.death(index).map(|death| unsafe { death.replace(new) }).unwrap_or_default()
    }
}

pub struct Heap<S, C, L> {
    pub(super) state: Locked<State<S>, L>,
    inbox: Inbox,
    cells: C,
    most_live: u64,
}

pub struct State<S> {
    pub ranges: Ranges<S>,
    /// Releases that have left the inbox, newest first, which a capped call had no time to reverse.
    arrivals: u32,
    /// The same once reversed. They are filed oldest first, which keeps the watch lists sorted.
    backlog: u32,
    #[cfg(feature = "std")]
    pub contention: super::backed::Contention,
}

/// One search of a heap.
pub struct Lookup<'a, P> {
    pub want: Want,
    pub reach: Reach<'a, P>,
    /// Where a capped search that must not overlook anything starts.
    pub sweep: Option<Cursor>,
    pub work: Work,
}

impl<S: Store, C: Cells, L: Lock> Heap<S, C, L> {
    const_fn! {
        pub fn new(ranges: Ranges<S>, cells: C, most_live: u64, lock: L) -> Self {
            let state = Locked::new(lock, State {
                ranges,
                arrivals: 0,
                backlog: 0,
                #[cfg(feature = "std")]
                contention: super::backed::Contention::NONE,
            });
            Self { state, inbox: Inbox::new(), cells, most_live }
        }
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

    /// Files the inbox, for one who holds the lock.
    #[cfg(feature = "std")]
    #[inline(always)]
    pub(super) fn catch_up(&self, state: &mut State<S>, progress: &impl Progress) {
        if !self.inbox.is_empty() || state.backlog | state.arrivals != 0 {
            self.drain(state, progress, &mut { Work::UNLIMITED });
        }
    }

    /// Returns whether the backlog is empty. Later releases signal the notification.
    #[inline(never)]
    fn drain(&self, state: &mut State<S>, progress: &impl Progress, work: &mut Work) -> bool {
        let mut has_looked = false;
        loop {
            if state.arrivals | state.backlog == 0 && !core::mem::replace(&mut has_looked, true) {
                state.arrivals = self.inbox.take();
            }
            let index = if state.arrivals != 0 { state.arrivals } else { state.backlog };
            let Some(link) = self.cells.link(index).filter(|_| index != 0) else { return true };
            if !work.spend() {
                return false;
            }
            if state.arrivals != 0 {
                state.arrivals = link.load(Relaxed);
                link.store(core::mem::replace(&mut state.backlog, index), Relaxed);
            } else {
                state.backlog = link.load(Relaxed);
                state.ranges.release(index, progress);
            }
        }
    }

    pub fn take<P: Progress>(&self, lookup: Lookup<'_, P>) -> Search {
        let Lookup { want, reach, sweep, mut work } = lookup;
        self.state.lock().with(|state| {
            let is_drained = self.drain(state, reach.progress, &mut work);
            let search = match state.ranges.live() < self.most_live {
                true => state.ranges.take(want, &reach, sweep, &mut work),
                false => Search::Missed,
            };
            match search {
                Search::Missed if !is_drained => Search::Paused(sweep.unwrap_or(Cursor::START)),
                answer => answer,
            }
        })
    }

    pub fn survey(&self, progress: &impl Progress, survey: &mut Survey) {
        self.with(progress, |ranges| {
            ranges.harvest(progress);
            ranges.pending(progress, |pending| survey.note(pending));
            survey.add(ranges.totals());
        });
    }
}
