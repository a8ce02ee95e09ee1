//! A queue's newest frees, in segregated bins: the path that steady work takes.
//!
//! All nodes of a hot list have one frontier, so they merge freely and their owner takes any of them
//! with no check. Which way a split or a merge goes is as good as random, so those steps select
//! between a real node and `NIL` instead of branching.

use core::hint::select_unpredictable as select;

use super::node::{HOT, IDLE, LIVE, NIL, SPARE};
use super::{Node, Ranges, Store};
use crate::timeline::{Frontier, Point, Timeline};

/// Hot lists serve pools whose granule is 256 bytes.
const GRANULE_BITS: u32 = 8;
/// Each doubling of size has 32 bins.
const STEP_BITS: u32 = 5;
const WORDS: usize = 32;
const BINS: usize = 64 * WORDS;
/// How many nodes of one bin a search for the best fit looks at.
const GLANCE: usize = 8;

/// From this size up, a fair fit wastes enough to make the best one worth looking for.
const LARGE: u64 = 1 << 20;

/// The hand-outs after which a hot list that nobody else has wanted counts as private.
const QUIET: u64 = 1024;

pub struct Hot {
    point: Point,
    bytes: u64,
    /// The heap's count of hand-outs when another requester last took this timeline's memory, or
    /// found none.
    wanted_at: u64,
    /// Its owner could use other free memory too, when it last searched.
    rivals: bool,
    /// Bit `w` is set if and only if `words[w]` is not 0.
    summary: u64,
    /// Bit `b` is set if and only if bin `b` has a node. Bin 0 is `NIL`'s, and never has.
    words: [u64; WORDS],
    heads: [u32; BINS],
}

/// Rounds down: a node is at least as large as the smallest size of its bin.
#[inline(always)]
fn bin_of(size: u64) -> usize {
    let units = size >> GRANULE_BITS;
    let shift = (units | 1 << STEP_BITS).ilog2() - STEP_BITS;
    (((shift as usize) << STEP_BITS) + (units >> shift) as usize) % BINS
}

impl Hot {
    pub fn new(timeline: Timeline) -> Self {
        Self {
            point: timeline.at(0),
            bytes: 0,
            wanted_at: 0,
            rivals: false,
            summary: 0,
            words: [0; WORDS],
            heads: [NIL; BINS],
        }
    }

    /// The first bin above `bin` that has a node, or 0.
    #[inline(always)]
    fn bin_above(&self, bin: usize) -> usize {
        let word = bin / 64 % WORDS;
        let near = self.words[word] & !1 << (bin % 64);
        let later = (self.summary & !1 << word).trailing_zeros() as usize;
        let far = later % WORDS * 64 + self.words[later % WORDS].trailing_zeros() as usize;
        select(near != 0, word * 64 + near.trailing_zeros() as usize, select(later < WORDS, far, 0))
    }

    /// The last bin under `bin` that has a node, or 0.
    fn bin_below(&self, bin: usize) -> usize {
        let word = bin / 64;
        let near = self.words.get(word).map_or(0, |bits| bits & !(!0 << (bin % 64)));
        let earlier = (self.summary & !(!0 << word)).checked_ilog2().map(|word| word as usize);
        let last = |word: usize, bits: u64| Some(64 * word + bits.checked_ilog2()? as usize);
        last(word, near).or_else(|| last(earlier?, self.words[earlier? % WORDS])).unwrap_or(0)
    }

    /// The best fit for `size`, of which `first` is a fair one. A node that ends where the used memory
    /// does comes last: it alone can grow to serve any size.
    #[inline(never)]
    fn closest(&self, nodes: &[Node], size: u64, first: u32) -> u32 {
        let (mut bin, mut best) = (bin_of(size), ((true, u64::MAX, 0), first));
        while best.0.0 && bin != 0 {
            let mut index = self.heads[bin % BINS];
            for _ in 0..GLANCE {
                if index == NIL {
                    break;
                }
                let node = &nodes[index as usize];
                let after = &nodes[node.next as usize];
                let rank = (after.fresh, after.start - node.start, node.start);
                if rank.1 >= size && rank < best.0 {
                    best = (rank, index);
                }
                index = node.right;
            }
            bin = self.bin_above(bin);
        }
        best.1
    }

    /// Pushes `index` on `bin`. `NIL` on bin 0 changes nothing.
    #[inline(always)]
    fn push(&mut self, nodes: &mut [Node], index: u32, bin: usize) {
        let (bin, real) = (bin % BINS, u64::from(index != NIL));
        let head = core::mem::replace(&mut self.heads[bin], index);
        nodes[head as usize].left = index;
        let node = &mut nodes[index as usize];
        (node.left, node.right, node.rank) = (NIL, head, bin as u16);
        self.words[bin / 64] |= real << (bin % 64);
        self.summary |= real << (bin / 64);
    }

    /// Unlinks a node that is between `left` and `right` in `bin`. Three zeros change nothing.
    #[inline(always)]
    fn pull(&mut self, nodes: &mut [Node], left: u32, right: u32, bin: usize) {
        let bin = bin % BINS;
        nodes[left as usize].right = right;
        nodes[right as usize].left = left;
        self.heads[bin] = select(left == NIL, right, self.heads[bin]);
        let word = self.words[bin / 64] & !(u64::from(left | right == NIL) << (bin % 64));
        self.words[bin / 64] = word;
        self.summary &= !(u64::from(word == 0) << (bin / 64));
    }

    /// Unlinks `index` from its bin and makes it spare, if `merge` is set.
    #[inline(always)]
    fn pull_if(&mut self, nodes: &mut [Node], merge: bool, index: u32, spare: &mut u32) {
        let (node, mask) = (&nodes[index as usize], u32::from(merge).wrapping_neg());
        let (left, right, bin) = (node.left & mask, node.right & mask, u32::from(node.rank) & mask);
        self.pull(nodes, left, right, bin as usize);
        let gone = &mut nodes[(index & mask) as usize];
        (gone.next, gone.list) = (*spare, SPARE);
        *spare = select(merge, index, *spare);
    }
}

impl<S: Store> Ranges<S> {
    /// Reserves `size` bytes of what `timeline` freed last, and returns the node and its address.
    #[inline(always)]
    pub fn take_hot(&mut self, timeline: Timeline, size: u64) -> Option<(u32, u64)> {
        let list = self.store.hot_of(timeline)?;
        let (nodes, lists) = self.store.hot_mut();
        let hot = lists.get_mut(list as usize)?;

        // The newest node of the size's own bin is often the very range that had this size before.
        let own = bin_of(size);
        let newest = &nodes[hot.heads[own] as usize];
        let room = nodes[newest.next as usize].start.wrapping_sub(newest.start);
        let mut bin = select((hot.heads[own] != NIL) & (room >= size), own, hot.bin_above(own));
        let mut index = hot.heads[bin % BINS];
        if index == NIL || self.spare == NIL {
            return None;
        }
        let head = &nodes[index as usize];
        let choice = (head.right != NIL) | (bin != own) & (hot.heads[own] != NIL);
        if (size >= LARGE) & (choice | nodes[head.next as usize].fresh) {
            index = hot.closest(nodes, size, index);
            bin = nodes[index as usize].rank.into();
        }
        let Node { start, prev, next, left, right, .. } = nodes[index as usize];
        let rest = nodes[next as usize].start - start - size;
        // With memory to choose from elsewhere, a choice that matters is left to the full search.
        if hot.rivals {
            let in_run = nodes[prev as usize].list.max(nodes[next as usize].list) >= IDLE;
            if in_run || (rest != 0 && size + rest >= LARGE) {
                return None;
            }
        }
        hot.pull(nodes, left, right, bin);

        let (split, spare) = (rest != 0, self.spare);
        let (tail, after) = (select(split, spare, NIL), select(split, spare, next));
        self.spare = select(split, nodes[spare as usize].next, spare);
        let node = &mut nodes[tail as usize];
        (node.start, node.prev, node.next) = (start + size, index, next);
        (node.list, node.fresh) = (HOT + list, false);
        nodes[next as usize].prev = select(split, spare, index);
        let node = &mut nodes[index as usize];
        (node.next, node.list) = (after, LIVE);
        hot.push(nodes, tail, bin_of(rest));

        hot.bytes -= size;
        self.handed_out += 1;
        self.live += 1;
        self.live_bytes += size;
        Some((index, start))
    }

    /// Takes back a reservation of `size` bytes, if `death` is the frontier of a hot list.
    #[inline(always)]
    pub fn release_hot(&mut self, index: u32, size: u64, death: Point) -> bool {
        let Some(list) = self.store.hot_of(death.timeline()) else { return false };
        if self.hot_point(list).epoch() != death.epoch() {
            return false;
        }
        self.live -= 1;
        self.live_bytes -= size;
        self.hot_insert(list, index);
        true
    }

    /// Enters a node in a hot list, merged with its neighbours in that list.
    #[inline(always)]
    pub(super) fn hot_insert(&mut self, list: u32, index: u32) {
        let (nodes, lists) = self.store.hot_mut();
        let Some(hot) = lists.get_mut(list as usize) else { return };
        let Node { start, prev, next, .. } = nodes[index as usize];
        let (before, after) = (nodes[prev as usize], nodes[next as usize]);
        let (down, up) = (before.list == HOT + list, after.list == HOT + list);
        hot.bytes += after.start - start;

        let mut spare = self.spare;
        hot.pull_if(nodes, down, prev, &mut spare);
        hot.pull_if(nodes, up, next, &mut spare);
        self.spare = spare;

        let start = select(down, before.start, start);
        let (prev, next) = (select(down, before.prev, prev), select(up, after.next, next));
        let node = &mut nodes[index as usize];
        (node.start, node.prev, node.next, node.list) = (start, prev, next, HOT + list);
        nodes[prev as usize].next = index;
        nodes[next as usize].prev = index;
        let size = nodes[next as usize].start - start;
        hot.push(nodes, index, bin_of(size));
    }

    pub(super) fn hot_enter(&mut self, list: u32, index: u32) {
        let size = self.size(index);
        let (nodes, lists) = self.store.hot_mut();
        if let Some(hot) = lists.get_mut(list as usize) {
            hot.bytes += size;
            hot.push(nodes, index, bin_of(size));
        }
    }

    pub(super) fn hot_leave(&mut self, list: u32, index: u32) {
        let (size, Node { left, right, rank, .. }) = (self.size(index), *self.node(index));
        let (nodes, lists) = self.store.hot_mut();
        if let Some(hot) = lists.get_mut(list as usize) {
            hot.bytes -= size;
            hot.pull(nodes, left, right, rank.into());
        }
    }

    #[inline(always)]
    pub(super) fn hot_point(&self, list: u32) -> Point {
        self.store.hot().get(list as usize).map_or(Point::NONE, |hot| hot.point)
    }

    pub(super) fn set_hot_point(&mut self, list: u32, point: Point) {
        if let Some(hot) = self.store.hot_mut().1.get_mut(list as usize) {
            hot.point = point;
        }
    }

    /// Notes which queues' frees a search had a use for: those in `birth`, or all if it missed.
    pub(super) fn note_demand(
        &mut self,
        birth: Option<&Frontier>,
        reach: &impl Fn(Timeline) -> u64,
    ) {
        for list in 0..self.store.hot().len() as u32 {
            let (timeline, now) = (self.hot_point(list).timeline(), self.handed_out);
            let rivals = (reach(timeline) == u64::MAX).then(|| self.has_rivals(list, reach));
            let Some(hot) = self.store.hot_mut().1.get_mut(list as usize) else { return };
            match rivals {
                Some(rivals) => hot.rivals = rivals,
                None if birth.is_none_or(|birth| birth.epoch(timeline) != 0) => hot.wanted_at = now,
                None => {}
            }
        }
    }

    /// Some of a hot list has moved to a tree, where its owner can still use it.
    pub(super) fn note_rival(&mut self, list: u32) {
        if let Some(hot) = self.store.hot_mut().1.get_mut(list as usize) {
            hot.rivals = true;
        }
    }

    /// Whether only its owner has had a use for a hot list lately.
    pub(super) fn is_private(&self, list: u32) -> bool {
        self.store
            .hot()
            .get(list as usize)
            .is_some_and(|hot| self.handed_out - hot.wanted_at >= QUIET)
    }

    pub(super) fn hot_bytes(&self, list: u32) -> u64 {
        self.store.hot().get(list as usize).map_or(0, |hot| hot.bytes)
    }

    /// A node of the highest bin.
    pub(super) fn hot_largest(&self, list: u32) -> Option<u32> {
        self.hot_descending(list).next()
    }

    /// Every node, from the highest bin down.
    pub(super) fn hot_descending(&self, list: u32) -> impl Iterator<Item = u32> {
        self.hot_bins(list, BINS, Hot::bin_below)
    }

    /// The nodes of the bins under the one for `size`, from the highest down.
    pub(super) fn hot_down(&self, list: u32, size: u64) -> impl Iterator<Item = u32> {
        self.hot_bins(list, bin_of(size), Hot::bin_below)
    }

    /// The nodes of the bin for `size`, and of those above it.
    pub(super) fn hot_up(&self, list: u32, size: u64) -> impl Iterator<Item = u32> {
        self.hot_bins(list, bin_of(size).saturating_sub(1), Hot::bin_above)
    }

    /// The nodes of the bins that `step` leads to from `past`.
    fn hot_bins(
        &self,
        list: u32,
        past: usize,
        step: impl Fn(&Hot, usize) -> usize,
    ) -> impl Iterator<Item = u32> {
        let (hot, mut bin, mut at) = (self.store.hot().get(list as usize), past, NIL);
        core::iter::from_fn(move || {
            if at == NIL {
                bin = step(hot?, bin);
                at = hot?.heads[bin % BINS];
            }
            let index = Some(at).filter(|&at| at != NIL)?;
            at = self.node(index).right;
            Some(index)
        })
    }

    /// Nodes that are near the smallest of at least `size`. Some may be too small.
    pub(super) fn hot_near(&self, list: u32, size: u64) -> impl Iterator<Item = u32> {
        self.store.hot().get(list as usize).into_iter().flat_map(move |hot| {
            let own = bin_of(size);
            [own, hot.bin_above(own)].into_iter().flat_map(|bin| self.bin(hot, bin).take(GLANCE))
        })
    }

    fn bin(&self, hot: &Hot, bin: usize) -> impl Iterator<Item = u32> {
        core::iter::successors(Some(hot.heads[bin % BINS]), |&at| Some(self.node(at).right))
            .take_while(|&index| index != NIL)
    }
}
