//! A queue takes and frees its own memory. Each step takes constant time, apart from swallowing
//! fragments, which each free has paid for.

use super::bins::Bins;
use super::carve::Spot;
use super::node::{BY_SIZE, Holder, NIL, State};
use super::{Ranges, Store, Want};
use crate::timeline::{Point, Timeline};
use crate::tuning::{CLOSE, GLANCE, GRANULE, LARGE};

impl<S: Store> Ranges<S> {
    /// Reserves `size` bytes that are idle or wait only for `queue`, and returns the node and its
    /// address. `None` if that takes a search. `waits` changes when the queue's frontier grows.
    #[inline(always)]
    pub fn take_own(&mut self, queue: Timeline, waits: u32, size: u64) -> Option<(u32, u64)> {
        self.resident.note_request(queue, self.counts.handed_out);
        let at = self.store.watch_of(queue)?;
        let watch = self.store.watches_mut().get_mut(at)?;
        let holder = Some(watch.holder).filter(|holder| holder.is_queue())?;
        if size == GRANULE
            && let Some(index) = watch.cache.pop()
        {
            self.counts.pending -= size;
            self.hand_out(index, size);
            return Some((index, self.start(index)));
        }
        // A cached scalar may split the range that fits best.
        if size >= LARGE && !watch.cache.is_empty() {
            self.flush(at);
        }
        let good = self.good_fit(holder, size);
        // Another holder may have a better place, and a poor one would waste much.
        if !is_close(good.1, size) && self.sole != holder && !self.resident.is_current(queue, waits)
        {
            return None;
        }
        let (first, room) = self.improve(holder, size, good);
        if first == NIL || self.spare == NIL {
            return None;
        }
        if self.by_age && room != size {
            return self.take_by_age(queue, first, size);
        }
        let spot = Spot { node: first, address: self.start(first) };
        if !self.is_own(spot, size, queue) {
            return None;
        }
        self.counts.fresh += u64::from(self.is_fresh(spot, size));
        let index = self.carve_front(first, size);
        self.hand_out(index, size);
        Some((index, spot.address))
    }

    #[inline(never)]
    fn take_by_age(&mut self, queue: Timeline, first: u32, size: u64) -> Option<(u32, u64)> {
        let spot = self.place(self.extent(first), Want { size, alignment: self.granule })?;
        self.is_own(spot, size, queue).then(|| self.take_at(spot, size))?
    }

    /// Reserves for a queue that is ordered after the fragments there.
    pub(super) fn take_at(&mut self, spot: Spot, size: u64) -> Option<(u32, u64)> {
        let is_fresh = self.is_fresh(spot, size);
        let index = self.reserve(spot, size)?;
        self.counts.fresh += u64::from(is_fresh);
        Some((index, spot.address))
    }

    #[inline(always)]
    fn is_own(&self, spot: Spot, size: u64, queue: Timeline) -> bool {
        self.all_in(spot, size, |_, node| {
            node.state == State::Pending && node.timeline == queue || node.is_idle()
        })
    }

    /// One of a queue's extents or of the idle ones, and its size. `NIL` is larger than any.
    #[inline(always)]
    pub(super) fn fit(&self, queue: Holder, size: u64) -> (u32, u64) {
        self.improve(queue, size, self.good_fit(queue, size))
    }

    #[inline(always)]
    fn improve(&self, queue: Holder, size: u64, (first, room): (u32, u64)) -> (u32, u64) {
        let has_idle = self.bins(Holder::IDLE).is_some_and(|bins| !bins.is_empty());
        if size >= LARGE {
            let is_only = self.node(first).links[BY_SIZE].after == NIL;
            if room != size || !is_only || self.extent(first).rank().0 {
                return self.best_fit(queue, size);
            }
        } else if has_idle && room != size {
            let idle = self.good_fit(Holder::IDLE, size);
            if idle.1 < room {
                return idle;
            }
        }
        (first, room)
    }

    /// An extent of `size` bytes or somewhat more.
    #[inline(always)]
    fn good_fit(&self, holder: Holder, size: u64) -> (u32, u64) {
        let Some(bins) = self.bins(holder) else { return (NIL, u64::MAX) };
        // The newest of the size's own bin is often the very range that had this size before.
        let bin = Bins::<S::Row>::bin_of(size);
        let newest = bins.head(bin);
        if newest != NIL && self.extent_size(newest) >= size {
            return (newest, self.extent_size(newest));
        }
        let above = bins.above(bin).map(|bin| bins.head(bin));
        above.map_or((NIL, u64::MAX), |first| (first, self.extent_size(first)))
    }

    #[inline(never)]
    fn best_fit(&self, queue: Holder, size: u64) -> (u32, u64) {
        let mut best = ((true, u64::MAX, 0), NIL);
        for holder in [queue, Holder::IDLE] {
            let (mut extents, mut seen, mut has_fit) = (self.ascending(holder, size), 0, false);
            while let Some(first) = extents.next() {
                let rank = self.extent(first).rank();
                if rank.1 >= size {
                    has_fit |= !rank.0;
                    best = best.min((rank, first));
                }
                seen += 1;
                if seen % GLANCE == 0 {
                    extents.skip_bin();
                }
                if has_fit && extents.is_between_bins() {
                    break;
                }
            }
        }
        (best.1, best.0.1)
    }

    /// Takes back a reservation at one point, if that is on a queue that has a watch.
    #[inline(always)]
    pub fn release_own(&mut self, index: u32, death: Point) -> bool {
        let size = self.size(index);
        let at = self.store.watch_of(death.timeline());
        let watch = at.and_then(|at| self.store.watches_mut().get_mut(at));
        let Some(watch) = watch.filter(|watch| watch.holder.is_queue()) else { return false };
        let (is_cached, watch) = (size == GRANULE && watch.cache.push(index), *watch);
        self.counts.release(size);
        match is_cached {
            true => {
                let node = self.node_mut(index);
                (node.state, node.epoch) = (State::Withdrawn, death.epoch());
            }
            false => self.file_own(index, &watch, death),
        }
        true
    }
}

/// Whether a place is so good that no other is worth looking for.
#[inline(always)]
pub fn is_close(room: u64, size: u64) -> bool {
    size < LARGE || room - size <= size / CLOSE
}
