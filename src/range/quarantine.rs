//! Memory that a failed timeline may still touch, and getting it back.
//!
//! Where timelines can recover, a quarantined range keeps its frontier in the store.

use super::node::{Node, RING, State};
use super::{Ranges, Store};
use crate::timeline::{Frontier, Progress};

impl<S: Store> Ranges<S> {
    /// Files a node that is in no extent and on no list, merged with its like.
    pub(super) fn quarantine(&mut self, mut index: u32, death: Frontier) -> u32 {
        if !S::RECOVERS {
            return self.settle(index, State::Quarantined);
        }
        self.counts.quarantined += self.size(index);
        self.node_mut(index).state = State::Quarantined;
        self.store.replace_death(index, death);
        let Node { prev, next, .. } = *self.node(index);
        if self.wait_for_the_same(index, next) {
            self.fuse_quarantined(index);
        }
        if self.wait_for_the_same(index, prev) {
            index = self.fuse_quarantined(prev);
        }
        index
    }

    fn wait_for_the_same(&self, index: u32, other: u32) -> bool {
        let same = |one: &Frontier, two: &Frontier| {
            let [one, two] = [one, two].map(|it| it.points().iter().map(|at| at.timeline()));
            one.eq(two)
        };
        self.node(other).state == State::Quarantined
            && self.store.death(index, |ours| self.store.death(other, |its| same(ours, its)))
    }

    /// Merges the next node, which is quarantined too, into this one.
    pub(super) fn fuse_quarantined(&mut self, index: u32) -> u32 {
        let next = self.node(index).next;
        let mut death = self.store.replace_death(index, Frontier::new());
        death.join(&self.store.replace_death(next, Frontier::new()));
        self.store.replace_death(index, death);
        self.unlink(next);
        index
    }

    /// Frees the quarantined ranges that no failed timeline holds any more. It reads the whole ring.
    pub fn recover(&mut self, progress: &impl Progress) {
        let is_lost = |death: &Frontier| death.points().iter().any(|&at| progress.is_lost(at));
        let mut index = self.node(RING).next;
        while index != RING {
            if self.node(index).state == State::Quarantined && !self.store.death(index, is_lost) {
                let (death, size) =
                    (self.store.replace_death(index, Frontier::new()), self.size(index));
                self.counts.quarantined -= size;
                self.counts.pending += size;
                self.node_mut(index).state = State::Withdrawn;
                index = self.file(index, death, progress);
            }
            index = self.node(index).next;
        }
    }
}
