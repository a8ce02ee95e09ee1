//! A queue's newest frees, in segregated bins: the path that steady work takes.
//!
//! All nodes of a hot list have one frontier, so they merge freely and their owner takes any of them
//! with no check.

use core::hint::select_unpredictable as select;

use super::bins::{Bins, LARGE, bin_of};
use super::node::{HOT, IDLE, LIVE, NIL};
use super::{LARGEST, Node, Ranges, Store};
use crate::timeline::{Point, Timeline};

/// The smallest size that a pool with hot lists hands out. Half of the tensors that a training step
/// allocates are scalars, which all have it.
const CRUMB: u64 = 256;

pub struct Hot {
    pub(super) point: Point,
    pub(super) bytes: u64,
    /// The heap's count of hand-outs when another requester last took this timeline's memory, or
    /// found none.
    pub(super) wanted_at: u64,
    /// The smallest size of the used memory that its owner could take elsewhere, when it last
    /// searched. `u64::MAX` if there was none.
    pub(super) rival: u64,
    /// A stack of free ranges of the smallest size. They count in `bytes`, but are still live in the
    /// ring until [`sweep_crumbs`](Ranges::sweep_crumbs).
    crumbs: [u32; 7],
    crumb_count: u32,
    bins: Bins,
}

impl Hot {
    pub fn new(timeline: Timeline) -> Self {
        Self {
            point: timeline.at(0),
            bytes: 0,
            wanted_at: 0,
            rival: u64::MAX,
            crumbs: [NIL; 7],
            crumb_count: 0,
            bins: Bins::EMPTY,
        }
    }

    #[inline(always)]
    fn pop_crumb(&mut self) -> Option<u32> {
        let index = *self.crumbs.get(self.crumb_count.wrapping_sub(1) as usize)?;
        self.crumb_count -= 1;
        self.bytes -= CRUMB;
        Some(index)
    }

    /// A crumb, if one serves. A large request has them swept, lest one split the range it fits best.
    #[inline(always)]
    fn crumb_for(
        &mut self,
        nodes: &mut [Node],
        list: u32,
        size: u64,
        spares: &mut u32,
    ) -> Option<u32> {
        if size == CRUMB {
            return self.pop_crumb();
        }
        if size * u64::from(self.crumb_count.min(1)) >= LARGE {
            self.sweep(nodes, list, spares);
        }
        None
    }

    #[inline(never)]
    fn sweep(&mut self, nodes: &mut [Node], list: u32, spares: &mut u32) {
        while let Some(index) = self.pop_crumb() {
            self.insert(nodes, list, index, spares);
        }
    }

    /// Cuts `size` bytes from a node in the bins: from its start, or given the time `now`, from the
    /// end that has the older neighbour.
    #[inline(always)]
    fn take(
        &mut self,
        nodes: &mut [Node],
        list: u32,
        size: u64,
        spares: &mut u32,
        now: Option<u64>,
    ) -> Option<u32> {
        let (index, spare) = (self.bins.choose(nodes, size), *spares);
        if index == NIL || spare == NIL {
            return None;
        }
        let Node { start, prev, next, left, right, rank, .. } = nodes[index as usize];
        let rest = nodes[next as usize].start - start - size;
        // With memory to choose from elsewhere, a choice that matters is left to the full search.
        if self.rival != u64::MAX {
            let in_run = nodes[prev as usize].list.max(nodes[next as usize].list) >= IDLE;
            if in_run || (rest != 0 && size + rest >= self.rival.max(LARGE)) {
                return None;
            }
        }
        self.bins.pull(nodes, left, right, rank.into());

        self.bytes -= size;
        if let Some(now) = now
            && rest != 0
            && nodes[next as usize].is_older(&nodes[prev as usize], now)
        {
            *spares = nodes[spare as usize].next;
            nodes[spare as usize] =
                Node { start: start + rest, prev: index, next, list: LIVE, ..Node::BLANK };
            (nodes[index as usize].next, nodes[next as usize].prev) = (spare, spare);
            self.bins.push(nodes, index, bin_of(rest));
            return Some(spare);
        }

        let split = rest != 0;
        let (tail, after) = (select(split, spare, NIL), select(split, spare, next));
        *spares = select(split, nodes[spare as usize].next, spare);
        let node = &mut nodes[tail as usize];
        (node.start, node.prev, node.next) = (start + size, index, next);
        (node.list, node.fresh) = (HOT + list, false);
        nodes[next as usize].prev = select(split, spare, index);
        let node = &mut nodes[index as usize];
        (node.next, node.list) = (after, LIVE);
        self.bins.push(nodes, tail, bin_of(rest));
        Some(index)
    }

    /// Enters a node in the bins, merged with its neighbours there.
    #[inline(always)]
    fn insert(&mut self, nodes: &mut [Node], list: u32, index: u32, spares: &mut u32) {
        let Node { start, prev, next, .. } = nodes[index as usize];
        let (before, after) = (nodes[prev as usize], nodes[next as usize]);
        let (down, up) = (before.list == HOT + list, after.list == HOT + list);
        self.bytes += after.start - start;

        let mut spare = *spares;
        self.bins.pull_if(nodes, down, prev, &mut spare);
        self.bins.pull_if(nodes, up, next, &mut spare);
        *spares = spare;

        let start = select(down, before.start, start);
        let (prev, next) = (select(down, before.prev, prev), select(up, after.next, next));
        let node = &mut nodes[index as usize];
        (node.start, node.prev, node.next, node.list) = (start, prev, next, HOT + list);
        nodes[prev as usize].next = index;
        nodes[next as usize].prev = index;
        let size = nodes[next as usize].start - start;
        self.bins.push(nodes, index, bin_of(size));
    }
}

impl<S: Store> Ranges<S> {
    /// Reserves `size` bytes of what `timeline` freed last, and returns the node and its address.
    #[inline(always)]
    pub fn take_hot(&mut self, timeline: Timeline, size: u64) -> Option<(u32, u64)> {
        let list = self.store.hot_of(timeline)?;
        let (nodes, lists) = self.store.hot_mut();
        let hot = lists.get_mut(list as usize)?;
        let index = match hot.crumb_for(nodes, list, size, &mut self.spare) {
            Some(index) => index,
            None => hot.take(
                nodes,
                list,
                size,
                &mut self.spare,
                self.by_age.then_some(self.handed_out),
            )?,
        };
        let node = &mut nodes[index as usize];
        node.set_born(self.handed_out);
        self.handed_out += 1;
        self.live += 1;
        self.live_bytes += size;
        Some((index, node.start))
    }

    /// Takes back a reservation of `size` bytes, if `death` is the frontier of a hot list.
    #[inline(always)]
    pub fn release_hot(&mut self, index: u32, size: u64, death: Point) -> bool {
        let Some(list) = self.store.hot_of(death.timeline()) else { return false };
        let (nodes, lists) = self.store.hot_mut();
        let Some(hot) = lists.get_mut(list as usize) else { return false };
        if hot.point.epoch() != death.epoch() {
            return false;
        }
        self.live -= 1;
        self.live_bytes -= size;
        match hot.crumbs.get_mut(hot.crumb_count as usize) {
            Some(crumb) if size == CRUMB => {
                *crumb = index;
                hot.crumb_count += 1;
                hot.bytes += CRUMB;
            }
            _ => hot.insert(nodes, list, index, &mut self.spare),
        }
        true
    }

    /// Makes a hot list's crumbs free nodes like the rest, which any search can see.
    pub(super) fn sweep_crumbs(&mut self, list: u32) {
        let (nodes, lists) = self.store.hot_mut();
        if let Some(hot) = lists.get_mut(list as usize).filter(|hot| hot.crumb_count != 0) {
            hot.sweep(nodes, list, &mut self.spare);
        }
    }

    /// Enters a node in a hot list, merged with its neighbours in that list.
    pub(super) fn hot_insert(&mut self, list: u32, index: u32) {
        let (nodes, lists) = self.store.hot_mut();
        if let Some(hot) = lists.get_mut(list as usize) {
            hot.insert(nodes, list, index, &mut self.spare);
        }
    }

    pub(super) fn hot_enter(&mut self, list: u32, index: u32) {
        let size = self.size(index);
        let (nodes, lists) = self.store.hot_mut();
        if let Some(hot) = lists.get_mut(list as usize) {
            hot.bytes += size;
            hot.bins.push(nodes, index, bin_of(size));
        }
    }

    pub(super) fn hot_leave(&mut self, list: u32, index: u32) {
        let (size, Node { left, right, rank, .. }) = (self.size(index), *self.node(index));
        let (nodes, lists) = self.store.hot_mut();
        if let Some(hot) = lists.get_mut(list as usize) {
            hot.bytes -= size;
            hot.bins.pull(nodes, left, right, rank.into());
        }
    }

    pub(super) fn hot_lists(&self) -> core::ops::Range<u32> {
        0..self.store.hot().len() as u32
    }

    pub(super) fn hot(&self, list: u32) -> Option<&Hot> {
        self.store.hot().get(list as usize)
    }

    pub(super) fn hot_mut(&mut self, list: u32) -> Option<&mut Hot> {
        self.store.hot_mut().1.get_mut(list as usize)
    }

    pub(super) fn hot_point(&self, list: u32) -> Point {
        self.hot(list).map_or(Point::NONE, |hot| hot.point)
    }

    pub(super) fn hot_bytes(&self, list: u32) -> u64 {
        self.hot(list).map_or(0, |hot| hot.bytes)
    }

    /// Every node, from the highest bin down.
    pub(super) fn hot_descending(&self, list: u32) -> impl Iterator<Item = u32> {
        self.hot_walk(list, 4 * LARGEST, false)
    }

    pub(super) fn hot_walk(&self, list: u32, size: u64, up: bool) -> impl Iterator<Item = u32> {
        self.hot(list).into_iter().flat_map(move |hot| hot.bins.walk(self.store.nodes(), size, up))
    }

    pub(super) fn hot_near(&self, list: u32, size: u64) -> impl Iterator<Item = u32> {
        self.hot(list).into_iter().flat_map(move |hot| hot.bins.near(self.store.nodes(), size))
    }
}
