//! Cutting a reservation out of free nodes.

use super::node::{FIRST_PENDING, HOT, IDLE, LIVE};
use super::runs::Spot;
use super::tree::Seek;
use super::{Ranges, Store, Work};
use crate::timeline::{Frontier, Progress};

/// A range that has just been reserved.
#[derive(Debug)]
pub struct Claim {
    pub index: u32,
    pub address: u64,
    /// The join of the death frontiers that its bytes had.
    pub birth: Frontier,
    pub fresh: bool,
}

impl<S: Store> Ranges<S> {
    /// Reserves `size` bytes at `spot`, unless there are no nodes for what is left on either side.
    pub(super) fn reserve(&mut self, spot: Spot, size: u64) -> Option<Claim> {
        let claim = self.carve(spot, size)?;
        let now = self.handed_out;
        self.node_mut(claim.index).set_born(now);
        self.handed_out += 1;
        self.live += 1;
        self.live_bytes += size;
        Some(claim)
    }

    /// Makes one live node of `size` bytes at `spot`. What is left keeps its frontier.
    pub(super) fn carve(&mut self, spot: Spot, size: u64) -> Option<Claim> {
        if !self.stock(2) {
            return None;
        }
        let (mut index, end) = (spot.node, spot.address + size);
        while self.end(index) <= spot.address {
            index = self.node(index).next;
        }
        self.leave(index);
        if self.node(index).start < spot.address {
            let before = index;
            index = self.cut(before, spot.address);
            self.enter(before);
        }
        let mut birth = self.trim_to(index, end);
        while self.end(index) < end {
            let next = self.node(index).next;
            self.leave(next);
            birth.join(&self.trim_to(next, end));
            self.absorb(index, next);
        }
        let node = self.node_mut(index);
        node.list = LIVE;
        let fresh = core::mem::take(&mut node.fresh);
        Some(Claim { index, address: spot.address, birth, fresh })
    }

    /// Puts back what lies past `end` of a node that has left its list, and takes its frontier.
    fn trim_to(&mut self, index: u32, end: u64) -> Frontier {
        if self.end(index) > end {
            let rest = self.cut(index, end);
            self.enter(rest);
        }
        self.take_death(index)
    }

    /// Splits a node that has left its list, and returns the half from `address` up.
    fn cut(&mut self, index: u32, address: u64) -> u32 {
        let (list, fresh) = (self.node(index).list, self.node(index).fresh);
        let upper = self.insert_after(index, address, list);
        self.node_mut(upper).fresh = fresh;
        if (FIRST_PENDING..HOT).contains(&list) {
            let death = self.store.death(index, Frontier::clone);
            self.store.replace_death(upper, death);
        }
        upper
    }

    /// Merges two free neighbours under the join of their frontiers, and returns the result.
    pub(super) fn fuse(&mut self, index: u32, next: u32, progress: &impl Progress) -> u32 {
        self.leave(index);
        self.leave(next);
        let mut death = self.take_death(index);
        death.join(&self.take_death(next));
        self.absorb(index, next);
        let prev = self.node(index).prev;
        self.file(index, death, progress);
        // Filing may have merged it into the node before.
        if self.node(prev).next == index { index } else { prev }
    }

    /// Frees one node by merging two free neighbours, when the store has no more. The merge is
    /// stricter than either, so it never crosses an end of `keep`, which has to stay usable, and
    /// it spares the largest idle range, which everybody may need. `None` if the work ran out first.
    pub(super) fn economise(
        &mut self,
        keep: core::ops::Range<u64>,
        progress: &impl Progress,
        work: &mut Work,
    ) -> Option<bool> {
        let mut index = self.resume(self.thrift);
        let largest = self.walk(IDLE, Seek::largest([0; 2])).next();
        let may_merge = |this: &Self, at| this.node(at).list >= IDLE && Some(at) != largest;
        // Steps that earlier calls took say nothing of the ring as it is now. A capped call counts
        // them only to end a search that quarantine may have made hopeless.
        if !work.is_capped() || self.quarantined() == 0 {
            self.thrift.steps = 0;
        }
        while self.thrift.steps <= self.store.nodes().len() as u32 {
            if !work.spend() {
                return None;
            }
            let next = self.node(index).next;
            let free = may_merge(self, index) && may_merge(self, next);
            if free && keep.contains(&self.node(index).start) == keep.contains(&self.end(index)) {
                let fused = self.fuse(index, next, progress);
                self.thrift = self.cursor(fused, 0);
                return Some(true);
            }
            index = next;
            self.thrift = self.cursor(index, self.thrift.steps + 1);
        }
        self.thrift.steps = 0;
        Some(false)
    }
}
