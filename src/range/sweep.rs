//! Walks of the ring in instalments, for callers that cap their work, and for a store that has run
//! out of nodes. Both merge fragments under the join of their frontiers, which is stricter than
//! either, but keeps the progress that they have made.

use core::ops::Range;

use super::carve::Spot;
use super::node::{Holder, NIL, RING, State};
use super::{LARGEST, Ranges, Store, Want};
use crate::timeline::{Frontier, Progress, Reach};

/// How many more steps may be taken. Each takes bounded time.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Work(pub u64);

impl Work {
    pub const UNLIMITED: Self = Self(u64::MAX);

    pub fn spend(&mut self) -> bool {
        let any = self.0 > 0;
        self.0 -= u64::from(any);
        any
    }

    pub fn is_spent(self) -> bool {
        self.0 == 0
    }

    pub fn is_capped(self) -> bool {
        self.0 <= u32::MAX.into()
    }
}

/// A place in the ring that can be checked after other calls have changed the ring.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Cursor {
    node: u32,
    steps: u32,
    start: u64,
}

impl Cursor {
    pub const START: Self = Self { node: RING, steps: 0, start: 0 };

    /// The start of the ring, with a count that a search of something else can keep here.
    pub fn after_steps(steps: u32) -> Self {
        Self { steps, ..Self::START }
    }

    pub fn steps(self) -> u32 {
        self.steps
    }
}

impl<S: Store> Ranges<S> {
    /// A glance, and then a sweep of the ring from `sweep`. `Err` says where to go on.
    pub(super) fn find_capped<P: Progress>(
        &mut self,
        want: Want,
        reach: &Reach<'_, P>,
        sweep: Option<Cursor>,
        work: &mut Work,
    ) -> Result<Option<Spot>, Cursor> {
        self.harvest_fronts(reach.progress, work);
        match (self.glance(want, &reach.holding_nothing(), false), sweep) {
            (Some(spot), _) => Ok(Some(spot)),
            _ if work.is_spent() => Err(sweep.unwrap_or(Cursor::START)),
            (None, Some(from)) => self.sweep(want, reach, from, work),
            (None, None) => Ok(None),
        }
    }

    fn sweep<P: Progress>(
        &mut self,
        want: Want,
        reach: &Reach<'_, P>,
        from: Cursor,
        work: &mut Work,
    ) -> Result<Option<Spot>, Cursor> {
        let mut node = self.resume(from);
        while work.spend() {
            // Peeling each extent from its front keeps the sweep from ever being deep inside one.
            if self.node(node).is_pending() && self.node(node).holder.is_queue() {
                self.detach(node, node);
                node = self.file_pending(node, Holder::LIMBO);
            }
            let next = self.node(node).next;
            if self.is_usable(node, reach) {
                if let Some(address) = want.within(self.start(node), self.end(node)) {
                    return Ok(Some(Spot { node, address }));
                }
                if self.is_usable(next, reach) {
                    node = self.fuse(node, next, reach.progress);
                    continue;
                }
            }
            if next == RING {
                return Ok(None);
            }
            node = next;
        }
        Err(self.cursor(node, 0))
    }

    /// Merges two neighbouring fragments, and returns the result.
    fn fuse(&mut self, index: u32, next: u32, progress: &impl Progress) -> u32 {
        self.detach(index, next);
        let mut death = Frontier::new();
        for at in [index, next] {
            if self.node(at).is_idle() {
                self.counts.idle -= self.size(at);
                self.counts.pending += self.size(at);
            } else {
                death.join(&self.unwatch(at));
            }
        }
        self.unlink(next);
        self.file(index, death, progress)
    }

    /// Frees one node by merging two fragments. The merge never crosses an end of `keep`, which has
    /// to stay usable, and it spares the largest idle range, which everybody may need. `None` if the
    /// work ran out first.
    pub(super) fn free_a_node(
        &mut self,
        keep: Range<u64>,
        progress: &impl Progress,
        work: &mut Work,
    ) -> Option<bool> {
        let mut index = self.resume(self.merge_from);
        let largest = self.descending(Holder::IDLE, 4 * LARGEST).next();
        let may_merge = |this: &Self, at| this.node(at).is_fragment() && Some(at) != largest;
        // Steps that earlier calls took say nothing of the ring as it is now. A capped call counts
        // them only to end a search that quarantine may have made hopeless.
        if !work.is_capped() || self.counts.quarantined == 0 {
            self.merge_from.steps = 0;
        }
        while self.merge_from.steps <= self.store.node_count() {
            if !work.spend() {
                return None;
            }
            let next = self.node(index).next;
            if [index, next].iter().all(|&at| self.node(at).state == State::Quarantined) {
                let fused = self.fuse_quarantined(index);
                self.merge_from = self.cursor(fused, 0);
                return Some(true);
            }
            let free = may_merge(self, index) && may_merge(self, next);
            if free && keep.contains(&self.start(index)) == keep.contains(&self.end(index)) {
                let fused = self.fuse(index, next, progress);
                self.merge_from = self.cursor(fused, 0);
                return Some(true);
            }
            index = next;
            self.merge_from = self.cursor(index, self.merge_from.steps + 1);
        }
        self.merge_from.steps = 0;
        Some(false)
    }

    pub(super) fn cursor(&self, node: u32, steps: u32) -> Cursor {
        Cursor { node, steps, start: self.start(node) }
    }

    /// The cursor's node, or the start of the ring if that has been merged away. A cursor may be from
    /// another pool.
    pub(super) fn resume(&self, cursor: Cursor) -> u32 {
        let is_valid = (NIL + 1..self.store.node_count()).contains(&cursor.node)
            && self.node(cursor.node).state != State::Spare
            && self.start(cursor.node) == cursor.start;
        if is_valid { cursor.node } else { RING }
    }
}
