//! AVL trees of nodes, ordered by size and then address. Recursion is as deep as a tree is high:
//! under 1.45 log₂ of its nodes.

use super::node::{FIRST_PENDING, NIL};
use super::{Ranges, Store, Work};

/// Size, then address.
pub type Key = (u64, u64);

/// What to look for: the node nearest to `from`, in one direction, whose epochs are within `reach`.
pub struct Seek {
    pub from: Key,
    pub down: bool,
    pub reach: [u64; 2],
}

impl Seek {
    pub fn at_least(size: u64, reach: [u64; 2]) -> Self {
        Self { from: (size, 0), down: false, reach }
    }

    pub fn largest(reach: [u64; 2]) -> Self {
        Self { from: (u64::MAX, u64::MAX), down: true, reach }
    }

    /// From the largest that is smaller than `size`, which is not 0.
    pub fn below(size: u64, reach: [u64; 2]) -> Self {
        Self { from: (size - 1, u64::MAX), down: true, reach }
    }

    /// Goes on from just past `key`.
    pub fn pass(&mut self, (size, start): Key) {
        self.from = match start.checked_sub(1) {
            _ if !self.down => (size, start + 1),
            Some(before) => (size, before),
            None => (size - 1, u64::MAX),
        };
    }

    fn admits(&self, epochs: [u64; 2]) -> bool {
        epochs[0] <= self.reach[0] && epochs[1] <= self.reach[1]
    }
}

impl<S: Store> Ranges<S> {
    #[inline]
    pub(super) fn key(&self, index: u32) -> Key {
        (self.size(index), self.node(index).start)
    }

    /// The earliest epochs in a subtree, on its list's two timelines.
    pub(super) fn floor(&self, index: u32) -> [u64; 2] {
        match self.store.floors().get(index as usize) {
            _ if index == NIL => [u64::MAX; 2],
            Some(&floor) if self.node(index).list >= FIRST_PENDING => floor,
            _ => [0; 2],
        }
    }

    /// A node's own epochs on its list's two timelines.
    pub(super) fn epochs(&self, index: u32) -> [u64; 2] {
        let list = self.node(index).list;
        if list < FIRST_PENDING {
            return [0; 2];
        }
        let [first, second] = self.list(list).key;
        self.store.death(index, |death| [death.epoch(first), death.epoch(second)])
    }

    /// One path down the tree, unless the two timelines' epochs disagree about which nodes are early.
    pub(super) fn seek(&self, root: u32, seek: &Seek, steps: &mut Work) -> Option<u32> {
        if root == NIL || !seek.admits(self.floor(root)) || !steps.spend() {
            return None;
        }
        let (node, key) = (self.node(root), self.key(root));
        let (near, far, in_range) = match seek.down {
            true => (node.right, node.left, key <= seek.from),
            false => (node.left, node.right, key >= seek.from),
        };
        if in_range {
            let found = self.seek(near, seek, steps);
            if found.is_some() || seek.admits(self.epochs(root)) {
                return found.or(Some(root));
            }
        }
        self.seek(far, seek, steps)
    }

    /// Returns the new root.
    pub(super) fn tree_insert(&mut self, root: u32, index: u32, key: Key) -> u32 {
        if root == NIL {
            return self.rejoin(index, NIL, NIL);
        }
        let (mut left, mut right) = self.children(root);
        if key < self.key(root) {
            left = self.tree_insert(left, index, key);
        } else {
            right = self.tree_insert(right, index, key);
        }
        self.balance(root, left, right)
    }

    /// Returns the new root.
    pub(super) fn tree_remove(&mut self, root: u32, index: u32, key: Key) -> u32 {
        let (mut left, mut right) = self.children(root);
        if root == index {
            if right == NIL {
                return left;
            }
            let (least, rest) = self.remove_least(right);
            return self.balance(least, left, rest);
        }
        if key < self.key(root) {
            left = self.tree_remove(left, index, key);
        } else {
            right = self.tree_remove(right, index, key);
        }
        self.balance(root, left, right)
    }

    fn remove_least(&mut self, root: u32) -> (u32, u32) {
        let (left, right) = self.children(root);
        if left == NIL {
            return (root, right);
        }
        let (least, rest) = self.remove_least(left);
        (least, self.balance(root, rest, right))
    }

    fn children(&self, index: u32) -> (u32, u32) {
        (self.node(index).left, self.node(index).right)
    }

    pub(super) fn height(&self, index: u32) -> u16 {
        if index == NIL { 0 } else { self.node(index).rank }
    }

    /// Joins two subtrees whose heights differ by two at most.
    fn balance(&mut self, top: u32, left: u32, right: u32) -> u32 {
        if self.height(left) > self.height(right) + 1 {
            let (outer, inner) = self.children(left);
            if self.height(outer) >= self.height(inner) {
                let top = self.rejoin(top, inner, right);
                return self.rejoin(left, outer, top);
            }
            let (low, high) = self.children(inner);
            let (left, top) = (self.rejoin(left, outer, low), self.rejoin(top, high, right));
            return self.rejoin(inner, left, top);
        }
        if self.height(right) > self.height(left) + 1 {
            let (inner, outer) = self.children(right);
            if self.height(outer) >= self.height(inner) {
                let top = self.rejoin(top, left, inner);
                return self.rejoin(right, top, outer);
            }
            let (low, high) = self.children(inner);
            let (top, right) = (self.rejoin(top, left, low), self.rejoin(right, high, outer));
            return self.rejoin(inner, top, right);
        }
        self.rejoin(top, left, right)
    }

    /// Gives `top` these children, and works out what it knows about its subtree.
    fn rejoin(&mut self, top: u32, left: u32, right: u32) -> u32 {
        let rank = self.height(left).max(self.height(right)) + 1;
        let node = self.node_mut(top);
        (node.left, node.right, node.rank) = (left, right, rank);
        if node.list >= FIRST_PENDING {
            let (own, left, right) = (self.epochs(top), self.floor(left), self.floor(right));
            if let Some(floor) = self.store.floors_mut().get_mut(top as usize) {
                *floor = [own[0].min(left[0]).min(right[0]), own[1].min(left[1]).min(right[1])];
            }
        }
        top
    }
}
