//! Filing a range by its death frontier: when it comes back, and again as timelines progress.

use super::node::{BY_SIZE, BY_TIME, Holder, Node, State};
use super::{Ranges, Store, Watch};
use crate::timeline::{Frontier, Point, Progress};

impl<S: Store> Ranges<S> {
    /// Takes back a reservation whose frontier the store has.
    pub fn release(&mut self, index: u32, progress: &impl Progress) {
        let death = self.store.replace_death(index, Frontier::new());
        self.counts.release(self.size(index));
        self.file(index, death, progress);
    }

    /// The same for a frontier that it takes from `death`, unless it would have to allocate (promise 6).
    #[cfg(feature = "std")]
    pub fn try_release(
        &mut self,
        index: u32,
        death: &mut Frontier,
        progress: &impl Progress,
    ) -> bool {
        let is_lost = progress.prune_unless_lost(death);
        if death.points().iter().any(|point| self.watch(point.timeline()).is_none()) {
            return false;
        }
        self.counts.release(self.size(index));
        self.file_pruned(index, core::mem::take(death), is_lost);
        true
    }

    /// Files a node that counts as pending, at a point of the queue that has `watch`.
    #[inline(always)]
    pub(super) fn file_own(&mut self, index: u32, watch: &Watch, death: Point) {
        let (Node { start, prev, next, .. }, holder) = (*self.node(index), watch.holder);
        let beside = [self.node(prev).holder, self.node(next).holder];
        let is_twin = |node: &Node| node.state == State::Pending && node.point() == death;

        // Takes the queue's extents on either side out of the bins, and merges twins.
        let (mut first, mut last, mut merged) = (index, index, index);
        if beside[1] == holder {
            self.unbin::<BY_SIZE>(holder, next);
            last = self.node(next).other_end;
            if is_twin(self.node(next)) {
                self.node_mut(next).start = start;
                self.unlink(index);
                (first, merged) = (next, next);
            }
        }
        if beside[0] == holder {
            first = self.node(prev).other_end;
            self.unbin::<BY_SIZE>(holder, first);
            if is_twin(self.node(prev)) {
                if merged != index {
                    self.delist(merged);
                }
                self.unlink(merged);
                last = if last == merged { prev } else { last };
                merged = prev;
            }
        }
        if merged == index {
            let node = self.node_mut(index);
            (node.state, node.holder) = (State::Pending, holder);
            self.enlist(index, watch.sentinel, death);
        }
        match beside.contains(&Holder::IDLE) || self.sole != holder && self.sole != Holder::NOBODY {
            true => self.join(first, last, holder),
            false => self.enter(first, last, holder),
        }
    }

    /// Files a node that counts as pending, and is in no extent and on no list. Returns the node that
    /// has its first byte.
    pub(super) fn file(
        &mut self,
        index: u32,
        mut death: Frontier,
        progress: &impl Progress,
    ) -> u32 {
        let is_lost = progress.prune_unless_lost(&mut death);
        // With no node for a watch, nothing would ever tell that the range has completed.
        let is_lost = is_lost
            || death.points().iter().any(|point| self.watch_for(point.timeline()).is_none());
        self.file_pruned(index, death, is_lost)
    }

    fn file_pruned(&mut self, index: u32, death: Frontier, is_lost: bool) -> u32 {
        let size = self.size(index);
        if is_lost {
            self.counts.pending -= size;
            return self.quarantine(index, death);
        }
        if death.points().is_empty() {
            self.counts.complete(size);
            self.node_mut(index).state = State::Idle;
            return self.merge_idle(index);
        }
        let holder = self.set_pending(index, death);
        self.file_pending(index, holder)
    }

    /// Puts a node on a watch list, and returns the holder that its frontier alone entitles to it.
    #[inline]
    fn set_pending(&mut self, index: u32, death: Frontier) -> Holder {
        let points = death.points();
        // It is best watched where it is held back for the queue that is likeliest to want it.
        let is_apt = |point: Point| !self.resident.is(point.timeline()) && self.is_in_order(point);
        let in_order = points.iter().find(|&&point| points.len() > 1 && is_apt(point));
        let Some(&point) = in_order.or(points.first()) else { return Holder::LIMBO };
        let Some(&watch) = self.watch(point.timeline()) else { return Holder::LIMBO };
        self.enlist(index, watch.sentinel, point);
        if points.len() == 1 {
            self.node_mut(index).state = State::Pending;
            return watch.holder;
        }
        self.node_mut(index).state = State::Wide;
        self.mention(index, &death, true);
        self.store.replace_death(index, death);
        Holder::LIMBO
    }

    /// Takes a pending fragment off its watch list, and returns its frontier.
    pub(super) fn unwatch(&mut self, index: u32) -> Frontier {
        self.delist(index);
        if self.node(index).state == State::Pending {
            return self.node(index).point().into();
        }
        let death = self.store.replace_death(index, Frontier::new());
        self.mention(index, &death, false);
        death
    }

    /// Gives a holder a pending fragment that is in no extent, merged with its twins.
    pub(super) fn file_pending(&mut self, mut index: u32, holder: Holder) -> u32 {
        let Node { prev, next, .. } = *self.node(index);
        if self.are_twins(index, next) {
            self.detach(next, next);
            self.unwatch(next);
            self.unlink(next);
        }
        if self.are_twins(index, prev) {
            self.detach(prev, prev);
            self.unwatch(index);
            self.unlink(index);
            index = prev;
        }
        self.node_mut(index).holder = holder;
        if holder.is_queue() {
            self.join(index, index, holder);
        } else {
            self.sole = Holder::NOBODY;
            self.enter(index, index, holder);
        }
        index
    }

    /// Whether `other` has the same frontier as a pending fragment.
    fn are_twins(&self, index: u32, other: u32) -> bool {
        let (one, two) = (self.node(index), self.node(other));
        one.state == two.state
            && match one.state {
                State::Pending => one.point() == two.point(),
                _ if one.timeline == two.timeline && one.epoch != two.epoch => false,
                _ => self.store.death(index, |ours| self.store.death(other, |its| ours == its)),
            }
    }

    /// Files an idle fragment that is in no extent, merged with its idle neighbours.
    pub(super) fn merge_idle(&mut self, mut index: u32) -> u32 {
        let Node { prev, next, .. } = *self.node(index);
        if self.node(next).is_idle() {
            self.detach(next, next);
            self.absorb_idle(index, next);
        }
        if self.node(prev).is_idle() {
            self.detach(prev, prev);
            self.absorb_idle(prev, index);
            index = prev;
        }
        self.file_idle(index);
        index
    }

    fn absorb_idle(&mut self, index: u32, next: u32) {
        self.node_mut(index).state = self.node(index).state.max(self.node(next).state);
        self.unlink(next);
    }

    /// Makes idle memory of a withdrawn node that has just been committed.
    pub(super) fn add_fresh(&mut self, index: u32) -> u32 {
        self.counts.idle += self.size(index);
        self.node_mut(index).state = State::Fresh;
        self.merge_idle(index)
    }

    /// Makes a hole or a quarantined range of a withdrawn node, merged with its like.
    pub(super) fn settle(&mut self, mut index: u32, state: State) -> u32 {
        let (Node { prev, next, .. }, is_hole) = (*self.node(index), state == State::Hole);
        self.counts.quarantined += if is_hole { 0 } else { self.size(index) };
        for (beside, upper) in [(next, next), (prev, index)] {
            if self.node(beside).state == state {
                if is_hole {
                    self.leave(beside);
                }
                index = self.node(upper).prev;
                self.unlink(upper);
            }
        }
        self.node_mut(index).state = state;
        if is_hole {
            self.node_mut(index).holder = Holder::HOLES;
            self.enter(index, index, Holder::HOLES);
        }
        index
    }

    /// Files a pending fragment anew, because a timeline that it waits for has moved or failed.
    pub(super) fn refile(&mut self, index: u32, progress: &impl Progress) {
        let mut death = self.unwatch(index);
        let is_lost = progress.prune_unless_lost(&mut death);
        if !is_lost && self.node(index).holder.is_queue() {
            if !death.points().is_empty() {
                self.set_pending(index, death);
                return;
            }
            if self.complete_in_place(index) {
                return;
            }
        }
        self.detach(index, index);
        self.file_pruned(index, death, is_lost);
    }

    /// Makes a fragment idle without taking its extent apart, if it is not near an end of that.
    fn complete_in_place(&mut self, index: u32) -> bool {
        let Node { prev, next, holder, .. } = *self.node(index);
        let [first, last] = [prev, next].map(|at| if self.node(at).is_idle() { at } else { index });
        let around = [self.node(first).prev, first, last, self.node(last).next];
        if around.into_iter().any(|at| self.node(at).holder != holder) {
            return false;
        }
        self.counts.complete(self.size(index));
        for (beside, upper) in [(last, last), (first, index)] {
            if beside != index {
                self.unbin::<BY_TIME>(Holder::ABSORBED, beside);
                self.unlink(upper);
            }
        }
        self.node_mut(first).state = State::Idle;
        self.bin::<BY_TIME>(Holder::ABSORBED, first, self.size(first));
        true
    }
}
