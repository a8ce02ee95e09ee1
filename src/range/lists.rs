//! Which list a free node belongs in, and moving it as timelines progress.

use super::node::{FIRST_PENDING, HOT, IDLE, NIL, QUARANTINE};
use super::tree::Seek;
use super::{Ranges, Store, Work};
use crate::timeline::{Frontier, Progress, Timeline};

/// A tree of free nodes.
#[derive(Clone, Copy, Debug)]
pub struct List {
    /// The timelines that its nodes wait for, in order. A node that waits for more than two is
    /// filed under two of them.
    pub(super) key: [Timeline; 2],
    pub(super) root: u32,
    pub(super) bytes: u64,
    /// No node has later epochs.
    pub(super) ceiling: [u64; 2],
}

impl List {
    pub const EMPTY: Self = Self { key: [Timeline::NONE; 2], root: NIL, bytes: 0, ceiling: [0; 2] };
}

impl<S: Store> Ranges<S> {
    pub(super) fn list(&self, list: u32) -> &List {
        self.store.lists().get(list as usize).unwrap_or(&List::EMPTY)
    }

    fn list_mut(&mut self, list: u32) -> &mut List {
        self.store.lists_mut().get_mut(list as usize).unwrap_or(&mut self.scratch.1)
    }

    pub(super) fn list_count(&self) -> u32 {
        self.store.lists().len() as u32
    }

    /// Takes back a reservation.
    pub fn release(&mut self, index: u32, progress: &impl Progress, work: &mut Work) {
        self.live -= 1;
        self.live_bytes -= self.size(index);
        let death = self.store.replace_death(index, Frontier::new());
        if let [point] = *death.points()
            && !progress.is_complete(point)
            && !progress.has_failed(point.timeline())
            && let Some(hot) = self.store.add_hot(point.timeline())
            && self.restamp(hot, point, progress, work)
        {
            return self.hot_insert(hot, index);
        }
        self.file(index, death, progress);
    }

    pub(super) fn refile(&mut self, index: u32, progress: &impl Progress) {
        self.leave(index);
        let death = self.take_death(index);
        self.file(index, death, progress);
    }

    /// Puts a node that is in no list into the tree that `death` calls for.
    pub(super) fn file(&mut self, index: u32, mut death: Frontier, progress: &impl Progress) {
        progress.prune(&mut death);
        let list = match *death.points() {
            _ if death.points().iter().any(|&point| progress.is_lost(point)) => {
                return self.settle(index, QUARANTINE);
            }
            [] => return self.settle(index, IDLE),
            [only] => self.list_for([only.timeline(), Timeline::NONE]),
            [first, second, ..] => self.list_for([first.timeline(), second.timeline()]),
        };
        self.store.replace_death(index, death);
        self.settle(index, list);
    }

    /// Files a node under `blocker`, which its list's key left out, so that the next search skips it.
    pub(super) fn watch(&mut self, index: u32, blocker: Timeline) {
        let [kept, _] = self.list(self.node(index).list).key;
        self.leave(index);
        self.node_mut(index).list = self.list_for([kept.min(blocker), kept.max(blocker)]);
        self.enter(index);
    }

    fn list_for(&mut self, key: [Timeline; 2]) -> u32 {
        self.moves = self.moves.wrapping_add(1);
        let mut pending = FIRST_PENDING..self.list_count();
        if let Some(list) = pending.clone().find(|&list| self.list(list).key == key) {
            return list;
        }
        let list = pending.find(|&list| self.list(list).root == NIL).unwrap_or_else(|| {
            self.store.add_list();
            self.list_count() - 1
        });
        *self.list_mut(list) = List { key, ..List::EMPTY };
        list
    }

    /// Enters a node in a tree, merged with those neighbours that have the same frontier.
    pub(super) fn settle(&mut self, mut index: u32, list: u32) {
        self.node_mut(index).list = list;
        let (prev, next) = (self.node(index).prev, self.node(index).next);
        if self.is_twin(index, next) {
            self.leave(next);
            self.absorb(index, next);
        }
        if self.is_twin(index, prev) {
            self.leave(prev);
            self.absorb(prev, index);
            index = prev;
        }
        self.enter(index);
    }

    fn is_twin(&self, index: u32, other: u32) -> bool {
        let list = self.node(index).list;
        self.node(other).list == list
            && (list < FIRST_PENDING
                || self.store.death(index, |ours| self.store.death(other, |its| ours == its)))
    }

    /// Adds `next`, which is in no list, to the node before it, and forgets its frontier.
    pub(super) fn absorb(&mut self, index: u32, next: u32) {
        self.node_mut(index).fresh &= self.node(next).fresh;
        self.store.replace_death(next, Frontier::new());
        self.unlink(next);
    }

    /// The frontier of a node that has left its list.
    pub(super) fn take_death(&mut self, index: u32) -> Frontier {
        match self.node(index).list {
            list if list >= HOT => self.hot_point(list - HOT).into(),
            _ => self.store.replace_death(index, Frontier::new()),
        }
    }

    /// Puts a node in the list that it names.
    pub(super) fn enter(&mut self, index: u32) {
        let (list, key) = (self.node(index).list, self.key(index));
        if list >= HOT {
            return self.hot_enter(list - HOT, index);
        }
        let (root, epochs) =
            (self.tree_insert(self.list(list).root, index, key), self.epochs(index));
        let list = self.list_mut(list);
        list.root = root;
        list.bytes += key.0;
        list.ceiling = [list.ceiling[0].max(epochs[0]), list.ceiling[1].max(epochs[1])];
    }

    /// Takes a node out of its list. It still names the list, and keeps its frontier.
    pub(super) fn leave(&mut self, index: u32) {
        let (list, key) = (self.node(index).list, self.key(index));
        if list >= HOT {
            return self.hot_leave(list - HOT, index);
        }
        let root = self.tree_remove(self.list(list).root, index, key);
        let list = self.list_mut(list);
        list.root = root;
        list.bytes -= key.0;
        if root == NIL {
            list.ceiling = [0; 2];
        }
    }

    /// Moves what has completed to the idle tree, where it merges, and what never will to
    /// quarantine. Returns whether anything moved.
    pub fn harvest(&mut self, progress: &impl Progress, work: &mut Work) -> bool {
        let before = *work;
        for hot in self.hot_lists() {
            self.sweep_crumbs(hot);
            let point = self.hot_point(hot);
            if progress.is_complete(point) || progress.has_failed(point.timeline()) {
                self.cool(hot, 0, progress, work);
            }
        }
        for list in FIRST_PENDING..self.list_count() {
            while let Some(index) = self.ripe(list, progress, work.per_search())
                && work.spend()
            {
                self.refile(index, progress);
            }
        }
        *work != before
    }

    /// A node that belongs in another list by now.
    fn ripe(&self, list: u32, progress: &impl Progress, mut steps: Work) -> Option<u32> {
        let List { key: [first, second], root, .. } = *self.list(list);
        if root == NIL {
            return None;
        }
        if progress.has_failed(first) || progress.has_failed(second) {
            return Some(root);
        }
        let completed = [progress.completed(first), progress.completed(second)];
        self.seek(root, &Seek::at_least(0, completed), &mut steps)
    }
}
