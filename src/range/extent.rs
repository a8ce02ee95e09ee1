//! Extents: runs of fragments under one holder.
//!
//! Between any two calls:
//!
//! 1. No two idle fragments are neighbours.
//! 2. A queue's extent has a pending fragment, and no neighbour of the same queue or of `IDLE`.

use super::node::{BY_SIZE, BY_TIME, Holder};
use super::{Ranges, Store};

impl<S: Store> Ranges<S> {
    /// The bytes of the extent that starts at `first`.
    #[inline(always)]
    pub(super) fn extent_size(&self, first: u32) -> u64 {
        self.end(self.node(first).other_end) - self.start(first)
    }

    /// Gives a node that is in no extent's bins to another holder.
    #[inline(always)]
    pub(super) fn hand_to(&mut self, index: u32, holder: Holder) {
        let old = core::mem::replace(&mut self.node_mut(index).holder, holder);
        match (old.is_queue(), holder.is_queue()) {
            _ if !self.node(index).is_idle() => {}
            (false, true) => self.bin::<BY_TIME>(Holder::ABSORBED, index, self.size(index)),
            (true, false) => self.unbin::<BY_TIME>(Holder::ABSORBED, index),
            _ => {}
        }
    }

    /// Makes an extent of nodes that name `holder` already, and have nothing to join.
    #[inline(always)]
    pub(super) fn enter(&mut self, first: u32, last: u32, holder: Holder) {
        self.node_mut(last).other_end = first;
        self.node_mut(first).other_end = last;
        self.bin::<BY_SIZE>(holder, first, self.end(last) - self.start(first));
    }

    /// Takes an extent out of its holder's bins. Its nodes still name the holder.
    #[inline(always)]
    pub(super) fn leave(&mut self, first: u32) {
        self.unbin::<BY_SIZE>(self.node(first).holder, first);
    }

    /// Makes an extent of nodes that name a queue, with the neighbours that rule 2 calls for.
    pub(super) fn join(&mut self, mut first: u32, mut last: u32, queue: Holder) {
        let joins = |holder| holder == queue || holder == Holder::IDLE;
        while joins(self.node(self.node(first).prev).holder) {
            first = self.node(self.node(first).prev).other_end;
            self.leave(first);
            self.hand_to(first, queue);
        }
        while joins(self.node(self.node(last).next).holder) {
            let above = self.node(last).next;
            last = self.node(above).other_end;
            self.leave(above);
            self.hand_to(above, queue);
        }
        if self.sole != queue {
            self.sole = Holder::NOBODY;
        }
        self.enter(first, last, queue);
    }

    /// Files an idle fragment with a queue whose extent lies beside it, or else by itself.
    pub(super) fn file_idle(&mut self, index: u32) {
        let node = self.node(index);
        let beside = [self.node(node.prev).holder, self.node(node.next).holder];
        let queue = beside.into_iter().find(|holder| holder.is_queue());
        self.hand_to(index, queue.unwrap_or(Holder::IDLE));
        match queue {
            Some(queue) => self.join(index, index, queue),
            None => self.enter(index, index, Holder::IDLE),
        }
    }

    /// Files what is left of an extent when one end of it has gone.
    #[inline(always)]
    pub(super) fn file_rest(&mut self, first: u32, last: u32, holder: Holder) {
        match first == last && self.node(first).is_idle() {
            true => self.file_idle(first),
            false => self.enter(first, last, holder),
        }
    }

    /// Whether the extent of `index` goes on to its neighbour `beside`.
    #[inline(always)]
    pub(super) fn goes_on(&self, index: u32, beside: u32) -> bool {
        let holder = self.node(index).holder;
        holder.is_queue() && self.node(beside).holder == holder
    }

    /// The first and last node of the extent that `index` is in. It walks both ways at once, so
    /// taking an extent apart costs each node a logarithm at worst.
    #[inline(always)]
    fn ends(&self, index: u32) -> (u32, u32) {
        let (mut low, mut high) = (index, index);
        loop {
            if !self.goes_on(low, self.node(low).prev) {
                return (low, self.node(low).other_end);
            }
            if !self.goes_on(high, self.node(high).next) {
                return (self.node(high).other_end, high);
            }
            (low, high) = (self.node(low).prev, self.node(high).next);
        }
    }

    /// Takes the nodes from `first` to `last` out of their extents, which keep the rest.
    #[inline]
    pub(super) fn detach(&mut self, first: u32, last: u32) {
        if first == last && !self.node(first).holder.is_queue() {
            self.leave(first);
            self.node_mut(first).holder = Holder::NOBODY;
        } else {
            self.detach_many(first, last);
        }
    }

    fn detach_many(&mut self, first: u32, last: u32) {
        let (low, mut high) = self.ends(first);
        let holders = [self.node(first).holder, self.node(last).holder];
        self.leave(low);
        let mut at = first;
        loop {
            self.hand_to(at, Holder::NOBODY);
            if at == last {
                break;
            }
            let next = self.node(at).next;
            if at == high {
                high = self.node(next).other_end;
                self.leave(next);
            }
            at = next;
        }
        if low != first {
            self.file_rest(low, self.node(first).prev, holders[0]);
        }
        if high != last {
            self.file_rest(self.node(last).next, high, holders[1]);
        }
    }

    /// Makes the fragments from `first` to `last` part of an extent of `queue`. One is pending.
    pub(super) fn adopt(&mut self, first: u32, last: u32, queue: Holder) {
        self.detach(first, last);
        let (mut at, after) = (first, self.node(last).next);
        while at != after {
            self.hand_to(at, queue);
            at = self.node(at).next;
        }
        self.join(first, last, queue);
    }
}
