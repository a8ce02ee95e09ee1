//! What holds of the ring, the extents and the watch lists between any two calls.

use std::collections::BTreeSet;

use super::super::node::{Holder, NIL, RING, State};
use super::super::{Bins, LARGEST, Ranges, SENTINELS, Store};
use super::rig::Plain;
use crate::timeline::{Frontier, Point, Progress, Reach};

impl Ranges<Plain> {
    /// Every node in address order, edges included.
    pub fn ring(&self) -> Vec<u32> {
        let next = |&index: &u32| Some(self.node(index).next);
        std::iter::successors(next(&RING), next).take_while(|&index| index != RING).collect()
    }

    pub fn cached(&self, index: u32) -> Option<Point> {
        let watch = self.store.watches().iter().find(|it| it.cache.nodes().contains(&index))?;
        Some(watch.timeline.at(self.node(index).epoch))
    }

    pub fn frontier(&self, index: u32) -> Frontier {
        match self.node(index).state {
            State::Withdrawn => self.cached(index).into_iter().collect(),
            State::Pending => self.node(index).point().into(),
            _ => self.store.death(index, Frontier::clone),
        }
    }

    fn check_extents(&self, ring: &[u32]) {
        let mut expected = BTreeSet::new();
        for extent in ring.chunk_by(|&one, &next| self.goes_on(one, next)) {
            let (first, last) = (extent[0], extent[extent.len() - 1]);
            let (node, holder) = (self.node(first), self.node(first).holder);
            let beside = [node.prev, self.node(last).next].map(|at| self.node(at).holder);
            match holder {
                Holder::NOBODY => assert!(node.state < State::Hole),
                Holder::HOLES => assert_eq!(node.state, State::Hole),
                Holder::IDLE => assert!(node.is_idle()),
                Holder::LIMBO => assert!(node.is_pending()),
                _ => {
                    assert!(extent.iter().any(|&at| self.node(at).is_pending()));
                    assert!(!beside.contains(&Holder::IDLE));
                    let idle = extent.iter().filter(|&&at| self.node(at).is_idle());
                    expected.extend(idle.map(|&at| (Holder::ABSORBED.0, at)));
                }
            }
            if holder != Holder::NOBODY {
                assert_eq!((node.other_end, self.node(last).other_end), (last, first));
                expected.insert((holder.0, first));
            }
            let is_anothers = node.is_fragment() && holder != Holder::IDLE && holder != self.sole;
            assert!(self.sole == Holder::NOBODY || !is_anothers);
        }
        let mut found = BTreeSet::new();
        for holder in (0..self.store.bins().len() as u16).map(Holder) {
            let links = usize::from(holder == Holder::ABSORBED);
            let up: Vec<_> = self.ascending(holder, 1).collect();
            for &at in &up {
                let size = if links == 1 { self.size(at) } else { self.extent_size(at) };
                assert_eq!(usize::from(self.node(at).bins[links]), Bins::<[u32; 32]>::bin_of(size));
                assert!(found.insert((holder.0, at)));
            }
            assert!(up.is_sorted_by_key(|&at| self.node(at).bins[links]));
            assert_eq!(self.descending(holder, 4 * LARGEST).count(), up.len());
        }
        assert_eq!(found, expected);
    }

    fn check_watches(&self, ring: &[u32], progress: &impl Progress) {
        let pending = || ring.iter().copied().filter(|&at| self.node(at).is_pending());
        let mut listed = BTreeSet::new();
        for watch in self.store.watches() {
            let next = |&at: &u32| Some(self.later(at));
            let list = std::iter::successors(next(&watch.sentinel), next);
            let list: Vec<_> = list.take_while(|&at| at != watch.sentinel).collect();
            let sorted = list.iter().skip_while(|&&at| self.node(at).is_unsorted);
            assert!(sorted.clone().all(|&at| !self.node(at).is_unsorted));
            assert!(sorted.is_sorted_by_key(|&at| self.node(at).epoch));
            for &at in &list {
                assert_eq!(
                    self.node(at).point(),
                    watch.timeline.at(self.frontier(at).epoch(watch.timeline))
                );
                assert!(self.node(at).epoch >= self.start(watch.sentinel) && listed.insert(at));
            }
            let waits = pending().filter(|&at| self.frontier(at).epoch(watch.timeline) != 0);
            assert_eq!(waits.count(), list.len() + watch.mentions as usize);
        }
        assert_eq!(listed, pending().collect());

        let mut reported = Vec::new();
        self.pending(progress, |pending| reported.push(pending));
        for index in pending() {
            for &point in
                self.frontier(index).points().iter().filter(|&&it| !progress.is_complete(it))
            {
                let covers = reported.iter().any(|it| {
                    it.next.timeline() == point.timeline()
                        && (it.next.epoch()..=it.last).contains(&point.epoch())
                        && it.bytes >= self.size(index)
                });
                assert!(covers, "{point:?} is not in {reported:?}");
            }
        }
    }

    fn check_totals(&self, ring: &[u32], progress: &impl Progress) {
        let bytes = |test: &dyn Fn(u32) -> bool| -> u64 {
            ring.iter().filter(|&&at| test(at)).map(|&at| self.size(at)).sum()
        };
        let (totals, is) = (self.totals(), |at, state| self.node(at).state == state);
        assert_eq!(
            totals.reservations,
            ring.iter().filter(|&&at| is(at, State::Live)).count() as u64
        );
        assert_eq!(totals.reserved, bytes(&|at| is(at, State::Live)));
        assert_eq!(totals.quarantined, bytes(&|at| is(at, State::Quarantined)));
        assert_eq!(totals.idle, bytes(&|at| self.node(at).is_idle()));
        assert_eq!(totals.pending, bytes(&|at| self.node(at).is_pending()));
        let is_complete = |at| {
            self.node(at).is_fragment()
                && self.frontier(at).points().iter().all(|&it| progress.is_complete(it))
        };
        assert_eq!(self.within(&Reach::new(&Frontier::new(), progress)), bytes(&is_complete));
    }

    /// Empties the caches, and checks everything.
    pub fn check(&mut self, progress: &impl Progress) {
        (0..self.store.watches().len()).for_each(|at| self.flush(at));
        let ring = self.ring();
        for &index in &ring {
            let (node, next) = (self.node(index), self.node(self.node(index).next));
            assert_eq!(next.prev, index);
            assert!(node.state == State::Edge || next.start > node.start);
            let has_frontier = self.store.death(index, |death| !death.points().is_empty());
            assert_eq!(has_frontier, node.state == State::Wide);
            let merges = matches!(node.state, State::Hole | State::Quarantined);
            assert!(!(merges && next.state == node.state || node.is_idle() && next.is_idle()));
        }
        let next = |&index: &u32| Some(self.node(index).next);
        let spares = std::iter::successors(Some(self.spare), next).take_while(|&at| at != NIL);
        let spares = spares.inspect(|&at| assert_eq!(self.node(at).state, State::Spare)).count();
        let counted = SENTINELS + ring.len() + spares + self.store.watches().len();
        assert_eq!(counted, self.store.node_count() as usize, "a node was lost");
        self.check_extents(&ring);
        self.check_watches(&ring, progress);
        self.check_totals(&ring, progress);
    }
}
