//! Cutting a reservation out of free nodes. What is left of a fragment keeps its frontier.

use super::node::{BY_TIME, Holder, NIL, Node, State};
use super::{Ranges, Store};
use crate::timeline::Frontier;

/// A range that has just been reserved.
#[derive(Debug)]
pub struct Claim {
    pub index: u32,
    pub address: u64,
    /// The join of the death frontiers that its bytes had.
    pub birth: Frontier,
    pub fresh: bool,
}

/// Where a range could go: its address, and the free node that has its first byte.
#[derive(Clone, Copy, Debug)]
pub struct Spot {
    pub node: u32,
    pub address: u64,
}

impl<S: Store> Ranges<S> {
    /// Reserves `size` bytes at `spot`, unless there are no nodes for what is left on either side.
    pub(super) fn claim(&mut self, spot: Spot, size: u64) -> Option<Claim> {
        let (birth, fresh) = (self.birth(spot, size), self.is_fresh(spot, size));
        Some(Claim { index: self.reserve(spot, size)?, address: spot.address, birth, fresh })
    }

    /// The join of the frontiers of the `size` bytes at `spot`.
    pub(super) fn birth(&self, spot: Spot, size: u64) -> Frontier {
        let (mut birth, mut at) = (Frontier::new(), spot.node);
        while self.start(at) < spot.address + size {
            match self.node(at).state {
                State::Pending => birth.insert(self.node(at).point()),
                State::Wide => self.store.death(at, |death| birth.join(death)),
                _ => {}
            }
            at = self.node(at).next;
        }
        birth
    }

    #[inline(always)]
    pub(super) fn is_fresh(&self, spot: Spot, size: u64) -> bool {
        self.node(spot.node).state == State::Fresh && self.end(spot.node) >= spot.address + size
    }

    /// Reserves for a requester that needs only the node.
    pub(super) fn reserve(&mut self, spot: Spot, size: u64) -> Option<u32> {
        let index = self.carve(spot, size)?;
        self.hand_out(index, size);
        Some(index)
    }

    #[inline(always)]
    pub(super) fn hand_out(&mut self, index: u32, size: u64) {
        let now = self.counts.handed_out;
        let node = self.node_mut(index);
        (node.state, node.epoch) = (State::Live, now);
        self.counts.reserve(size);
    }

    /// Withdraws one node of `size` bytes at `spot`.
    pub(super) fn carve(&mut self, spot: Spot, size: u64) -> Option<u32> {
        if !self.stock(2) {
            return None;
        }
        let (mut first, end) = (spot.node, spot.address + size);
        let node = self.node(first);
        if node.start == spot.address
            && !self.goes_on(first, node.prev)
            && self.extent_size(first) >= size
        {
            return Some(self.carve_front(first, size));
        }
        let mut last = first;
        while self.end(last) < end {
            last = self.node(last).next;
        }
        let holders = [self.node(first).holder, self.node(last).holder];
        self.detach(first, last);
        let above = if self.end(last) > end { self.split(last, end) } else { NIL };
        let below = if self.start(first) < spot.address { first } else { NIL };
        if below != NIL {
            first = self.split(below, spot.address);
        }
        loop {
            self.swallow(first, self.size(first));
            if self.end(first) == end {
                break;
            }
            let next = self.node(first).next;
            self.swallow(next, self.size(next));
            self.unlink(next);
        }
        for (rest, holder) in [below, above].into_iter().zip(holders).filter(|it| it.0 != NIL) {
            match self.node(rest).state {
                State::Hole => _ = self.settle(rest, State::Hole),
                State::Fresh | State::Idle => self.file_idle(rest),
                _ => _ = self.file_pending(rest, holder),
            }
        }
        Some(first)
    }

    /// Withdraws one node of the first `size` bytes of an extent. There is a spare node.
    #[inline(always)]
    pub(super) fn carve_front(&mut self, first: u32, size: u64) -> u32 {
        let Node { start, prev, holder, other_end: last, .. } = *self.node(first);
        self.leave(first);
        let (end, after) = (start + size, self.node(last).next);
        let (mut taken, mut at) = (NIL, first);
        while at != after && self.end(at) <= end {
            let next = self.node(at).next;
            self.swallow(at, self.size(at));
            match taken {
                NIL => taken = at,
                _ => self.unlink(at),
            }
            at = next;
        }
        if taken == NIL {
            taken = self.link_after(prev, start, State::Withdrawn);
        }
        if at != after {
            self.shorten(at, end);
            self.file_rest(at, last, holder);
        }
        taken
    }

    /// Takes a whole node of `size` bytes out of the accounts and of all but its extent's bins.
    #[inline(always)]
    fn swallow(&mut self, index: u32, size: u64) {
        match self.node(index).state {
            State::Pending => {
                self.counts.pending -= size;
                self.delist(index);
            }
            State::Wide => {
                self.counts.pending -= size;
                self.unwatch(index);
            }
            State::Fresh | State::Idle => {
                self.counts.idle -= size;
                self.hand_to(index, Holder::NOBODY);
            }
            _ => {}
        }
        let node = self.node_mut(index);
        (node.state, node.holder) = (State::Withdrawn, Holder::NOBODY);
    }

    /// Gives the bytes of a node that lie below `start` to the node before it.
    #[inline(always)]
    fn shorten(&mut self, index: u32, start: u64) {
        let gone = start - core::mem::replace(&mut self.node_mut(index).start, start);
        let node = self.node(index);
        if node.is_pending() {
            self.counts.pending -= gone;
        } else if node.is_idle() {
            if node.holder.is_queue() {
                self.unbin::<BY_TIME>(Holder::ABSORBED, index);
                self.bin::<BY_TIME>(Holder::ABSORBED, index, self.size(index));
            }
            self.counts.idle -= gone;
        }
    }

    /// Cuts a node that is in no extent into twins, and returns the one from `address` up.
    fn split(&mut self, index: u32, address: u64) -> u32 {
        let Node { state, timeline, epoch, is_unsorted, .. } = *self.node(index);
        let upper = self.link_after(index, address, state);
        let node = self.node_mut(upper);
        (node.timeline, node.epoch, node.is_unsorted) = (timeline, epoch, is_unsorted);
        if node.is_pending() {
            self.link_later(index, upper);
        }
        if state == State::Wide {
            let death = self.store.death(index, Frontier::clone);
            self.mention(upper, &death, true);
            self.store.replace_death(upper, death);
        }
        upper
    }
}
