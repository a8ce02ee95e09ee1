//! Best fit among runs. Free neighbours stay apart while their frontiers differ, so the smallest
//! node that fits is often part of a large run, and cutting it there would strand both sides.

use super::node::{EDGE, HOLES, IDLE};
use super::runs::{GLANCE, Spot};
use super::tree::Seek;
use super::{Ranges, Store, Want, Work};
use crate::timeline::Timeline;

/// Cutting a lone node under this size wastes too little to look for a better place.
const SLIGHT: u64 = 64 << 10;
/// A run is noticed if one of its nodes is at least this fraction of the request.
const PIECES: u64 = 8;

/// Less is better: whether the run could still grow, its size, and its address.
type Rank = (bool, u64, u64);

impl<S: Store> Ranges<S> {
    /// The best place for a request that `first` would serve. It looks at a bounded number of nodes
    /// near the request's size in each list, and at none that is out of reach.
    pub(super) fn tighten(
        &self,
        first: Spot,
        want: Want,
        reach: &impl Fn(Timeline) -> u64,
    ) -> Spot {
        let Some(mut best) = self.rank(first.node, want, reach) else { return first };
        let alone = best.0 == (false, self.size(first.node), self.node(first.node).start);
        if alone && (best.0.1 == want.size || best.0.1 < SLIGHT) {
            return best.1;
        }
        let mut look = |nodes: &mut dyn Iterator<Item = u32>| {
            for index in nodes.take(GLANCE as usize) {
                let size = self.size(index);
                if size < want.size / PIECES || (false, size, 0) > best.0 {
                    break;
                }
                if self.is_usable(index, reach)
                    && let Some(run) = self.rank(index, want, reach)
                    && run.0 < best.0
                {
                    best = run;
                }
            }
        };
        for list in IDLE..self.list_count() {
            let reach = self.reach_in(list, reach);
            look(&mut self.walk(list, Seek::at_least(want.size, reach)));
            look(&mut self.walk(list, Seek::below(want.size, reach)));
        }
        for hot in self.usable_hot(reach) {
            look(&mut self.hot_walk(hot, want.size, true));
            look(&mut self.hot_walk(hot, want.size, false));
        }
        best.1
    }

    /// The run at the end of what is committed comes last: it alone can serve any size.
    fn rank(
        &self,
        index: u32,
        want: Want,
        reach: &impl Fn(Timeline) -> u64,
    ) -> Option<(Rank, Spot)> {
        let mut steps = Work(GLANCE);
        let node = self.extend(index, false, reach, &mut steps);
        let after = self.node(self.node(self.extend(index, true, reach, &mut steps)).next);
        let (start, open) =
            (self.node(node).start, after.list == HOLES && self.node(after.next).list == EDGE);
        let mut address = want.within(start, after.start)?;
        if self.by_age && after.is_older(self.node(self.node(node).prev), self.handed_out) {
            address = (after.start - want.size) & !(want.alignment - 1);
        }
        Some(((open, after.start - start, start), Spot { node, address }))
    }
}
