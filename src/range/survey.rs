//! The accounts, and what quarantine leaves.

use super::node::{Holder, RING, State};
use super::{LARGEST, Ranges, Store, Want};
use crate::tuning::RUN;

/// Bytes by state.
#[derive(Clone, Copy, Debug, Default)]
pub struct Totals {
    pub reservations: u64,
    pub reserved: u64,
    pub idle: u64,
    pub pending: u64,
    pub quarantined: u64,
    pub largest_free: u64,
    /// All the ranges that were ever reserved.
    pub handed_out: u64,
    /// Those that a queue's fast path got from fresh memory. The slow path counts its own.
    pub fresh: u64,
}

/// Each is counted where it changes, not derived from the others.
///
/// No two that change together are neighbours. The compiler would change such a pair as one vector,
/// and loading that stalls after a store to either half.
#[derive(Debug, Default)]
#[repr(C)]
pub struct Counts {
    pub handed_out: u64,
    released: u64,
    pub quarantined: u64,
    pub pending: u64,
    _apart: u64,
    pub idle: u64,
    pub fresh: u64,
    _further_apart: u64,
    reserved: u64,
}

impl Counts {
    pub const fn all_idle(idle: u64) -> Self {
        Self {
            handed_out: 0,
            released: 0,
            quarantined: 0,
            pending: 0,
            _apart: 0,
            idle,
            fresh: 0,
            _further_apart: 0,
            reserved: 0,
        }
    }

    #[inline(always)]
    pub fn reserve(&mut self, size: u64) {
        self.handed_out += 1;
        self.reserved += size;
    }

    #[inline(always)]
    pub fn release(&mut self, size: u64) {
        self.released += 1;
        self.reserved -= size;
        self.pending += size;
    }

    pub fn complete(&mut self, size: u64) {
        self.pending -= size;
        self.idle += size;
    }
}

impl<S: Store> Ranges<S> {
    pub fn handed_out(&self) -> u64 {
        self.counts.handed_out
    }

    pub fn live(&self) -> u64 {
        self.counts.handed_out - self.counts.released
    }

    /// The bytes that are idle or pending.
    pub fn free(&self) -> u64 {
        self.counts.idle + self.counts.pending
    }

    pub fn quarantined(&self) -> u64 {
        self.counts.quarantined
    }

    pub fn totals(&self) -> Totals {
        let queues = self.store.watches().iter().map(|it| it.holder).filter(|it| it.is_queue());
        let holders = queues.chain([Holder::IDLE, Holder::LIMBO]);
        let largest = holders.flat_map(|holder| self.descending(holder, 4 * LARGEST).take(RUN));
        let Counts { handed_out, fresh, reserved, idle, pending, quarantined, .. } = self.counts;
        Totals {
            reservations: self.live(),
            reserved,
            idle,
            pending,
            quarantined,
            largest_free: largest.map(|first| self.extent_size(first)).max().unwrap_or(0),
            handed_out,
            fresh,
        }
    }

    /// The free bytes that are within `reach`. It moves nothing.
    #[cfg(feature = "std")]
    pub fn within<P: crate::timeline::Progress>(&self, reach: &crate::timeline::Reach<P>) -> u64 {
        let cached = self.store.watches().iter().flat_map(|watch| {
            let nodes = watch.cache.nodes().iter().copied();
            nodes.filter(|&index| reach.covers(watch.timeline.at(self.node(index).epoch)))
        });
        let usable =
            self.all_due(reach).filter(|&index| self.is_usable(index, reach)).chain(cached);
        self.counts.idle + usable.map(|index| self.size(index)).sum::<u64>()
    }

    /// The bytes, and the slabs, that quarantine keeps from ever going back to the driver. `page` is
    /// the unit that it pins, or `None` for whole slabs.
    pub fn pinned(&self, page: Option<u64>) -> (u64, u64) {
        let (mut bytes, mut slabs) = (self.counts.quarantined, 0);
        self.gaps(false, |gap| {
            bytes += gap.pinned(page);
            slabs += u64::from(!gap.is_below_quarantine);
        });
        (bytes, slabs)
    }

    /// The most bytes at the request's alignment that could ever be free beside a quarantined range,
    /// if the pool can commit `growth` bytes besides those that are pinned. A healthy slab counts too:
    /// it may have an aligned place, where a new one would need padding that does not fit.
    pub fn room_beside_quarantine(&self, want: Want, page: Option<u64>, growth: u64) -> u64 {
        let mut room = 0;
        self.gaps(page.is_none(), |gap| {
            let start = gap.start.checked_next_multiple_of(want.alignment).unwrap_or(u64::MAX);
            let Some(page) = page.filter(|_| gap.end - gap.start > gap.pinned(page) + growth)
            else {
                return room = room.max(gap.end.saturating_sub(start));
            };
            // Not all of it can be committed, so only the pinned part at one end is of use.
            let (head, tail) = gap.pinned_ends(page);
            let from_top = (gap.end - tail - growth).checked_next_multiple_of(want.alignment);
            room = room.max((gap.start + head + growth).saturating_sub(start));
            room = room.max(gap.end.saturating_sub(from_top.unwrap_or(u64::MAX)));
        });
        room
    }

    /// Reports each stretch of a slab that lies beside a quarantined node, and if asked, each slab
    /// that has none.
    fn gaps(&self, healthy: bool, mut visit: impl FnMut(Gap)) {
        let has_any = healthy || self.counts.quarantined != 0;
        let mut index = if has_any { self.node(RING).next } else { RING };
        let (mut start, mut is_above_quarantine) = (self.start(index), false);
        while index != RING {
            let node = self.node(index);
            let is_below_quarantine = node.state == State::Quarantined;
            if is_below_quarantine || node.state == State::Edge {
                if healthy || is_below_quarantine || is_above_quarantine {
                    visit(Gap { start, end: node.start, is_above_quarantine, is_below_quarantine });
                }
                (start, is_above_quarantine) = (self.end(index), is_below_quarantine);
            }
            index = node.next;
        }
    }
}

struct Gap {
    start: u64,
    end: u64,
    is_above_quarantine: bool,
    is_below_quarantine: bool,
}

impl Gap {
    /// The bytes at each end that share a page with quarantined memory.
    fn pinned_ends(&self, page: u64) -> (u64, u64) {
        let head =
            if self.is_above_quarantine { self.start.wrapping_neg() & (page - 1) } else { 0 };
        (head, if self.is_below_quarantine { self.end & (page - 1) } else { 0 })
    }

    fn pinned(&self, page: Option<u64>) -> u64 {
        let ends = page.map(|page| self.pinned_ends(page));
        ends.map_or(u64::MAX, |(head, tail)| head + tail).min(self.end - self.start)
    }
}
