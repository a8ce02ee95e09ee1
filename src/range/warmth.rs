//! What belongs in a hot list, as its queue's epoch moves on and others come to want its memory.

use super::node::{FIRST_PENDING, IDLE};
use super::runs::GLANCE;
use super::tree::Seek;
use super::{Ranges, Store, Work};
use crate::timeline::{Frontier, Point, Progress, Timeline};

/// A node of this size or more always keeps its own epoch.
const SMALL: u64 = 16 << 20;
/// The hand-outs after which a hot list that nobody else has wanted counts as private.
const QUIET: u64 = 1024;

impl<S: Store> Ranges<S> {
    /// Makes `to` the frontier of a hot list, by moving an earlier epoch's nodes to a tree. The small
    /// nodes of a private list come along instead.
    pub(super) fn restamp(
        &mut self,
        list: u32,
        to: Point,
        progress: &impl Progress,
        work: &mut Work,
    ) -> bool {
        if self.hot_point(list).epoch() < to.epoch() {
            let stay = if self.may_keep(list, to, progress) { SMALL } else { 0 };
            if self.cool(list, stay, progress, work)
                && let Some(hot) = self.hot_mut(list)
            {
                hot.point = to;
            }
        }
        self.hot_point(list) == to
    }

    /// Whether small nodes may wait for `point` when an earlier one would do: only their owner has had
    /// a use for them lately, and that does not put them behind a gate.
    fn may_keep(&self, list: u32, point: Point, progress: &impl Progress) -> bool {
        self.hot(list).is_some_and(|hot| self.handed_out - hot.wanted_at >= QUIET)
            && !progress.is_gated(point)
    }

    /// Moves the nodes of `size` and more out of a hot list, and returns whether that is done.
    pub(super) fn cool(
        &mut self,
        list: u32,
        size: u64,
        progress: &impl Progress,
        work: &mut Work,
    ) -> bool {
        self.sweep_crumbs(list);
        loop {
            let largest = self.hot_descending(list).next().map(|index| (index, self.size(index)));
            let Some((index, size)) = largest.filter(|&(_, its)| its >= size) else { return true };
            if !work.spend() {
                return false;
            }
            self.refile(index, progress);
            if let Some(hot) = self.hot_mut(list) {
                hot.rival = hot.rival.min(size);
            }
        }
    }

    /// Notes which other queues' frees a search had a use for: those in `birth`, or all if it missed.
    pub(super) fn note_demand(
        &mut self,
        birth: Option<&Frontier>,
        reach: &impl Fn(Timeline) -> u64,
    ) {
        let now = self.handed_out;
        for hot in self.store.hot_mut().1 {
            let timeline = hot.point.timeline();
            if birth.is_none_or(|birth| birth.epoch(timeline) != 0) && reach(timeline) != u64::MAX {
                hot.wanted_at = now;
            }
        }
    }

    /// Readies the requester's own hot list to serve its next request without a search.
    pub(super) fn warm(&mut self, reach: &impl Fn(Timeline) -> u64, progress: &impl Progress) {
        let is_own = |&list: &u32| reach(self.hot_point(list).timeline()) == u64::MAX;
        let mut own = self.hot_lists().filter(is_own);
        // A requester that can wait for anything is not a queue.
        let (Some(list), None) = (own.next(), own.next()) else { return };
        let point = self.hot_point(list);
        if self.may_keep(list, point, progress) && !progress.is_complete(point) {
            self.gather(list, point);
        }
        let rival = self.smallest_rival(list, reach);
        if let Some(hot) = self.hot_mut(list) {
            hot.rival = rival;
        }
    }

    /// Moves into a private hot list the small nodes that wait for nothing later than it does.
    fn gather(&mut self, hot: u32, point: Point) {
        let key = [point.timeline(), Timeline::NONE];
        let earlier = (FIRST_PENDING..self.list_count()).find(|&list| self.list(list).key == key);
        for list in earlier.into_iter().chain([IDLE]) {
            let (mut seek, mut fresh) = (Seek::at_least(0, [point.epoch(), 0]), Work(GLANCE));
            while let Some(index) = self.seek(self.list(list).root, &seek, &mut { Work::UNLIMITED })
                && self.size(index) < SMALL
            {
                seek.pass(self.key(index));
                if !self.node(index).fresh {
                    self.leave(index);
                    self.take_death(index);
                    self.hot_insert(hot, index);
                } else if !fresh.spend() {
                    break;
                }
            }
        }
    }

    /// The smallest size of the used memory that is within reach outside the hot list `own`.
    fn smallest_rival(&self, own: u32, reach: &impl Fn(Timeline) -> u64) -> u64 {
        let hot = self.usable_hot(reach).filter(|&hot| hot != own);
        let trees = (IDLE..self.list_count()).filter_map(|list| {
            let smallest = self.walk(list, Seek::at_least(0, self.reach_in(list, reach)));
            smallest.take(2).find(|&index| !self.node(index).fresh)
        });
        let nodes = hot.filter_map(|hot| self.hot_walk(hot, 1 << 8, true).next()).chain(trees);
        nodes.map(|index| self.size(index)).min().unwrap_or(u64::MAX)
    }
}
