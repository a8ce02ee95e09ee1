//! What holds of the ring, the trees and the bins between any two calls.

use std::collections::BTreeSet;

use super::super::bins::bin_of;
use super::super::node::{EDGE, FIRST_PENDING, HOLES, HOT, IDLE, LIVE, NIL, RING, SPARE};
use super::super::{LARGEST, Ranges, SENTINELS, Store};
use super::rig::Plain;
use crate::timeline::{Frontier, Progress, Timeline};

impl Ranges<Plain> {
    /// Every node in address order, edges included.
    pub fn ring(&self) -> Vec<u32> {
        let next = |&index: &u32| Some(self.node(index).next);
        std::iter::successors(next(&RING), next).take_while(|&index| index != RING).collect()
    }

    pub fn frontier(&self, index: u32) -> Frontier {
        match self.node(index).list {
            list if list >= HOT => self.hot_point(list - HOT).into(),
            _ => self.store.death(index, Frontier::clone),
        }
    }

    /// Checks a subtree, adds its nodes in order, and returns its height and earliest epochs.
    fn subtree(&self, root: u32, nodes: &mut Vec<u32>) -> (u16, [u64; 2]) {
        if root == NIL {
            return (0, [u64::MAX; 2]);
        }
        let left = self.subtree(self.node(root).left, nodes);
        nodes.push(root);
        let right = self.subtree(self.node(root).right, nodes);
        assert!(left.0.abs_diff(right.0) <= 1, "a tree is out of balance");
        let (key, death) = (self.list(self.node(root).list).key, self.frontier(root));
        let floor = [0, 1].map(|side| death.epoch(key[side]).min(left.1[side]).min(right.1[side]));
        assert_eq!((self.height(root), self.floor(root)), (left.0.max(right.0) + 1, floor));
        (self.height(root), floor)
    }

    fn check_lists(&self, ring: &[u32]) {
        let members = |list| ring.iter().copied().filter(move |&at| self.node(at).list == list);
        let mut keys = BTreeSet::new();
        for list in HOLES..self.list_count() {
            let (mut found, mut expected) = (Vec::new(), members(list).collect::<Vec<_>>());
            self.subtree(self.list(list).root, &mut found);
            expected.sort_by_key(|&index| self.key(index));
            assert_eq!(found, expected);
            assert_eq!(self.list(list).bytes, found.iter().map(|&at| self.size(at)).sum());
            let ceiling = self.list(list).ceiling;
            assert!(
                found.iter().all(|&at| (0..2).all(|side| self.epochs(at)[side] <= ceiling[side]))
            );
            assert!(!found.is_empty() || ceiling == [0; 2]);
            assert!(
                list < FIRST_PENDING || keys.insert(self.list(list).key),
                "two lists have one key"
            );
        }
        for hot in self.hot_lists() {
            let down: Vec<_> = self.hot_descending(hot).collect();
            assert!(down.is_sorted_by_key(|&at| usize::MAX - bin_of(self.size(at))));
            assert_eq!(BTreeSet::from_iter(down.clone()), members(HOT + hot).collect());
            assert_eq!(self.hot_bytes(hot), down.iter().map(|&at| self.size(at)).sum());
            for size in down.iter().map(|&at| self.size(at)).take(3).chain([256, LARGEST]) {
                let [up, below] =
                    [true, false].map(|up| self.hot_walk(hot, size, up).collect::<Vec<_>>());
                assert!(up.iter().all(|&at| bin_of(self.size(at)) >= bin_of(size)));
                assert!(below.iter().all(|&at| bin_of(self.size(at)) < bin_of(size)));
                assert_eq!(up.len() + below.len(), down.len());
            }
        }
    }

    /// The summaries agree with a walk of the ring.
    fn check_summaries(&self, ring: &[u32], progress: &impl Progress) {
        let free = || ring.iter().copied().filter(|&at| self.node(at).list >= IDLE);
        let live = || ring.iter().copied().filter(|&at| self.node(at).list == LIVE);
        let (totals, size) = (self.totals(), |index| self.size(index));
        assert_eq!(
            (totals.reservations, totals.reserved),
            (live().count() as u64, live().map(size).sum())
        );
        assert_eq!(totals.idle + totals.pending, free().map(size).sum());
        assert_eq!(totals.largest_free, free().map(size).max().unwrap_or(0));
        let is_done =
            |&at: &u32| self.frontier(at).points().iter().all(|&it| progress.is_complete(it));
        let in_trees = |at: &u32| {
            self.node(*at).list < HOT
                && (0..2).any(|side| progress.has_failed(self.list(self.node(*at).list).key[side]))
        };
        if !free().any(|at| in_trees(&at)) {
            assert_eq!(self.completed(progress), free().filter(is_done).map(size).sum());
        }

        let mut reported = Vec::new();
        self.pending(progress, |pending| reported.push(pending));
        for index in free() {
            let (list, death) = (self.node(index).list, self.frontier(index));
            let is_watched = |line: Timeline| list >= HOT || self.list(list).key.contains(&line);
            for &point in death.points().iter().filter(|&&it| !progress.is_complete(it)) {
                let covers = reported.iter().any(|it| {
                    it.next.timeline() == point.timeline()
                        && (it.next.epoch()..=it.last).contains(&point.epoch())
                        && !progress.is_complete(it.next)
                        && it.bytes >= size(index)
                });
                assert!(
                    covers || !is_watched(point.timeline()),
                    "{point:?} is not in {reported:?}"
                );
            }
        }
        let is_hot = |point| self.hot_lists().any(|hot| self.hot_point(hot) == point);
        for pending in reported {
            assert!(pending.bytes != 0 && pending.next.epoch() <= pending.last);
            assert!(is_hot(pending.next) || !progress.is_complete(pending.next));
        }
    }

    /// Sweeps the crumbs, and checks everything.
    pub fn check(&mut self, progress: &impl Progress) {
        self.hot_lists().for_each(|hot| self.sweep_crumbs(hot));
        let ring = self.ring();
        for &index in &ring {
            let (node, next) = (self.node(index), self.node(self.node(index).next));
            assert_eq!(next.prev, index);
            assert!(node.list == EDGE || next.start > node.start);
            let in_a_tree = (FIRST_PENDING..HOT).contains(&node.list);
            assert_eq!(self.store.death(index, |death| !death.points().is_empty()), in_a_tree);
            let is_twin = node.list == next.list && !in_a_tree;
            assert!(!is_twin || node.list < HOLES, "two neighbours have not merged");
            assert!(!node.fresh || [HOLES, IDLE].contains(&node.list));
        }
        let next = |&index: &u32| Some(self.node(index).next);
        let spares = std::iter::successors(Some(self.spare), next).take_while(|&at| at != NIL);
        let spares = spares.inspect(|&at| assert_eq!(self.node(at).list, SPARE)).count();
        assert_eq!(SENTINELS + ring.len() + spares, self.store.nodes().len(), "a node was lost");
        self.check_lists(&ring);
        self.check_summaries(&ring, progress);
    }
}
