//! Watch lists: the pending fragments by time.
//!
//! Each list is a circle through a sentinel node, whose `start` is the list's *floor*: no fragment
//! on it has an earlier epoch. Frees come in order of their epochs, and go on the back. One that
//! does not goes on the front, marked as unsorted, so filing takes constant time either way.

use super::cache::Cache;
use super::node::{BY_TIME, Holder, Links, NIL, State};
use super::{Ranges, Store, Work};
use crate::timeline::{Frontier, Point, Progress, Reach, Timeline};
use crate::tuning::{GLANCE, IDLE_QUEUES};

/// What waits for one timeline.
#[derive(Clone, Copy, Debug)]
pub struct Watch {
    pub timeline: Timeline,
    /// Where its frees go: its queue, or else limbo.
    pub holder: Holder,
    pub(super) sentinel: u32,
    /// How many wide fragments on other lists wait for this timeline too, and bounds on their epochs.
    pub(super) mentions: u32,
    earliest: u64,
    latest: u64,
    /// The epoch up to which the resident has been through the list.
    pub(super) adopted: u64,
    pub(super) cache: Cache,
}

impl Watch {
    pub const BLANK: Self = Self {
        timeline: Timeline::NONE,
        holder: Holder::LIMBO,
        sentinel: NIL,
        mentions: 0,
        earliest: u64::MAX,
        latest: 0,
        adopted: 0,
        cache: Cache::EMPTY,
    };
}

/// Free memory that waits for a timeline.
#[derive(Clone, Copy, Debug)]
pub struct Pending {
    /// Nothing of it completes before this does.
    pub next: Point,
    /// All of it is past this timeline by then.
    pub last: u64,
    /// There is no more of it than this.
    pub bytes: u64,
}

impl<S: Store> Ranges<S> {
    #[inline(always)]
    pub(super) fn watch(&self, timeline: Timeline) -> Option<&Watch> {
        self.store.watches().get(self.store.watch_of(timeline)?)
    }

    /// A timeline's watch, made if it has none. `None` if there is no node for that.
    pub fn watch_for(&mut self, timeline: Timeline) -> Option<Watch> {
        if self.watch(timeline).is_none() && self.stock(1) {
            let sentinel = self.spare;
            self.spare = self.node(sentinel).next;
            let node = self.node_mut(sentinel);
            (node.start, node.epoch, node.is_unsorted) = (u64::MAX, 0, false);
            node.links[BY_TIME] = Links { before: sentinel, after: sentinel };
            self.store.add_watch(Watch { timeline, sentinel, ..Watch::BLANK });
        }
        self.watch(timeline).copied()
    }

    #[inline(always)]
    pub(super) fn later(&self, index: u32) -> u32 {
        self.node(index).links[BY_TIME].after
    }

    #[inline(always)]
    pub(super) fn earlier(&self, index: u32) -> u32 {
        self.node(index).links[BY_TIME].before
    }

    #[inline(always)]
    pub(super) fn link_later(&mut self, before: u32, index: u32) {
        let after = core::mem::replace(&mut self.node_mut(before).links[BY_TIME].after, index);
        self.node_mut(after).links[BY_TIME].before = index;
        self.node_mut(index).links[BY_TIME] = Links { before, after };
    }

    /// Puts a fragment on the list of `sentinel`, which is that of the point's timeline.
    #[inline(always)]
    pub(super) fn enlist(&mut self, index: u32, sentinel: u32, point: Point) {
        let back = self.earlier(sentinel);
        let is_unsorted = self.node(back).epoch > point.epoch();
        let node = self.node_mut(index);
        (node.timeline, node.epoch, node.is_unsorted) =
            (point.timeline(), point.epoch(), is_unsorted);
        let floor = &mut self.node_mut(sentinel).start;
        *floor = point.epoch().min(*floor);
        self.link_later(if is_unsorted { sentinel } else { back }, index);
    }

    #[inline(always)]
    pub(super) fn delist(&mut self, index: u32) {
        let Links { before, after } = self.node(index).links[BY_TIME];
        self.node_mut(before).links[BY_TIME].after = after;
        self.node_mut(after).links[BY_TIME].before = before;
    }

    /// Whether a fragment that is watched at `point` would go on the back of its list.
    pub(super) fn is_in_order(&self, point: Point) -> bool {
        let back = self.watch(point.timeline()).map(|watch| self.earlier(watch.sentinel));
        back.is_some_and(|back| self.node(back).epoch <= point.epoch())
    }

    /// Counts a wide fragment in or out with the timelines whose lists it is not on.
    #[inline]
    pub(super) fn mention(&mut self, index: u32, death: &Frontier, is_added: bool) {
        let watched = self.node(index).timeline;
        for point in death.points().iter().filter(|point| point.timeline() != watched) {
            let at = self.store.watch_of(point.timeline());
            let Some(watch) = at.and_then(|at| self.store.watches_mut().get_mut(at)) else {
                continue;
            };
            if watch.mentions == 0 {
                (watch.earliest, watch.latest) = (u64::MAX, 0);
            }
            watch.mentions = if is_added { watch.mentions + 1 } else { watch.mentions - 1 };
            watch.earliest = watch.earliest.min(point.epoch());
            watch.latest = watch.latest.max(point.epoch());
        }
    }

    /// Moves a wide fragment to the list of another of its points.
    pub(super) fn rewatch(&mut self, index: u32, point: Point) {
        if let Some(&Watch { sentinel, .. }) = self.watch(point.timeline()) {
            let death = self.unwatch(index);
            self.enlist(index, sentinel, point);
            self.mention(index, &death, true);
            self.store.replace_death(index, death);
        }
    }

    /// The first fragment from `at` on that is watched at `epoch` or before.
    #[inline]
    pub(super) fn due(&self, mut at: u32, sentinel: u32, epoch: u64) -> Option<u32> {
        while self.node(at).is_unsorted && self.node(at).epoch > epoch {
            at = self.later(at);
        }
        (at != sentinel && self.node(at).epoch <= epoch).then_some(at)
    }

    /// The same from the front of a list, unless its floor rules that out.
    #[inline]
    pub(super) fn first_due(&self, sentinel: u32, epoch: u64) -> Option<u32> {
        (self.start(sentinel) <= epoch).then(|| self.due(self.later(sentinel), sentinel, epoch))?
    }

    /// The fragments whose watched point is within `reach`.
    pub(super) fn all_due<P: Progress>(&self, reach: &Reach<'_, P>) -> impl Iterator<Item = u32> {
        self.store.watches().iter().flat_map(move |watch| {
            let (sentinel, epoch) = (watch.sentinel, reach.on(watch.timeline));
            let next = move |&at: &u32| self.due(self.later(at), sentinel, epoch);
            core::iter::successors(self.first_due(sentinel, epoch), next)
        })
    }

    fn earliest(&self, sentinel: u32) -> u64 {
        let (mut at, mut earliest) = (self.later(sentinel), u64::MAX);
        while self.node(at).is_unsorted {
            (at, earliest) = (self.later(at), earliest.min(self.node(at).epoch));
        }
        if at == sentinel { earliest } else { earliest.min(self.node(at).epoch) }
    }

    /// Makes idle what has completed, and quarantines what never will.
    pub fn harvest(&mut self, progress: &impl Progress) {
        let (mut waiting, mut sole) = (0, Holder::NOBODY);
        for at in (0..self.store.watches().len()).rev() {
            let Some(&Watch { timeline, sentinel, cache, .. }) = self.store.watches().get(at)
            else {
                continue;
            };
            if !cache.is_empty() {
                self.flush(at);
            }
            let (has_failed, completed) = progress.state(timeline);
            let epoch = if has_failed { u64::MAX } else { completed };
            if self.start(sentinel) <= epoch {
                let mut next = self.later(sentinel);
                while let Some(index) = self.due(next, sentinel, epoch) {
                    next = self.later(index);
                    self.refile(index, progress);
                }
                self.node_mut(sentinel).start = self.earliest(sentinel);
            }
            if has_failed {
                self.quarantine_mentions(at, completed, progress);
            }
            let Some(&watch) = self.store.watches().get(at) else { continue };
            let is_empty = self.later(sentinel) == sentinel && watch.mentions == 0;
            let holds =
                watch.holder.is_queue() && self.bins(watch.holder).is_some_and(|it| !it.is_empty());
            if !is_empty || holds {
                (waiting, sole) = (waiting + 1, watch.holder);
            } else if (has_failed || !watch.holder.is_queue() || at >= IDLE_QUEUES)
                && self.store.remove_watch(at)
            {
                self.retire(sentinel);
            }
        }
        let is_sole = waiting == 1 && self.bins(Holder::LIMBO).is_some_and(|bins| bins.is_empty());
        self.sole = if is_sole && sole.is_queue() { sole } else { Holder::NOBODY };
    }

    /// The same for the front of each list, as far as `work` goes.
    pub(super) fn harvest_fronts(&mut self, progress: &impl Progress, work: &mut Work) {
        for at in 0..self.store.watches().len() {
            let Some(&Watch { timeline, sentinel, cache, .. }) = self.store.watches().get(at)
            else {
                continue;
            };
            if !cache.is_empty() {
                self.flush(at);
            }
            let (has_failed, completed) = progress.state(timeline);
            while self.later(sentinel) != sentinel
                && (has_failed || self.node(self.later(sentinel)).epoch <= completed)
                && work.spend()
            {
                self.refile(self.later(sentinel), progress);
            }
        }
    }

    /// Finds the wide fragments on other lists that a failed timeline has lost. It reads every list,
    /// once for each failure.
    fn quarantine_mentions(&mut self, at: usize, completed: u64, progress: &impl Progress) {
        let Some(watch) = self.store.watches_mut().get_mut(at) else { return };
        if watch.mentions == 0 || watch.latest <= completed {
            return;
        }
        let failed = watch.timeline;
        for list in 0..self.store.watches().len() {
            let sentinel = self.store.watches().get(list).map_or(NIL, |watch| watch.sentinel);
            let mut next = self.later(sentinel);
            while let Some(index) = self.due(next, sentinel, u64::MAX) {
                next = self.later(index);
                if self.node(index).state == State::Wide
                    && self.store.death(index, |death| death.epoch(failed) > completed)
                {
                    self.refile(index, progress);
                }
            }
        }
        self.store.watches_mut().get_mut(at).into_iter().for_each(|it| it.latest = completed);
    }

    /// Reports what the fragments wait for. A caller that harvests, does this, searches, and then
    /// arms these points, is woken for everything that its search did not see.
    pub fn pending(&self, progress: &impl Progress, mut visit: impl FnMut(Pending)) {
        for &Watch { timeline, sentinel, mentions, earliest, latest, .. } in self.store.watches() {
            if self.later(sentinel) != sentinel {
                let list = core::iter::successors(Some(sentinel), |&at| Some(self.earlier(at)));
                let newest = list.skip(1).take_while(|&at| at != sentinel).take(GLANCE + 1);
                let (count, bytes, last) = newest.fold((0, 0, 0), |(count, bytes, last), at| {
                    (count + 1, bytes + self.size(at), self.node(at).epoch.max(last))
                });
                let bytes = if count > GLANCE { u64::MAX } else { bytes };
                let last =
                    if self.node(self.earlier(sentinel)).is_unsorted { u64::MAX } else { last };
                visit(Pending { next: timeline.at(self.earliest(sentinel)), last, bytes });
            }
            // Which of these epochs matters is not known, so any progress may.
            let completed = progress.completed(timeline);
            if mentions != 0 && latest > completed {
                let next = timeline.at(earliest.max(completed + 1));
                visit(Pending { next, last: latest, bytes: u64::MAX });
            }
        }
    }
}
