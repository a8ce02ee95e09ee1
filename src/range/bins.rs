//! Lists of nodes by size, in two levels: a row for each doubling, cut into equal steps. Bitmaps of
//! the lists that are not empty find the next one up in constant time.

use super::node::{Holder, Links, NIL};
use super::{Ranges, Store};

const ROWS: usize = 64;
/// A bin's number is its row times this, plus its step.
const STRIDE: usize = 32;

#[derive(Clone, Copy)]
pub struct Bins<R> {
    /// Bit `r` is set if and only if `steps[r]` is not 0.
    rows: u64,
    /// Bit `s` of `steps[r]` is set if and only if that bin has a node.
    steps: [u32; ROWS],
    heads: [R; ROWS],
}

impl<R: Copy + Default> Default for Bins<R> {
    fn default() -> Self {
        Self { rows: 0, steps: [0; ROWS], heads: [R::default(); ROWS] }
    }
}

impl<const STEPS: usize> Bins<[u32; STEPS]> {
    pub(super) const EMPTY: Self = Self { rows: 0, steps: [0; ROWS], heads: [[NIL; STEPS]; ROWS] };

    /// Bins with one node, of `size` bytes.
    pub(super) const fn holding(index: u32, size: u64) -> Self {
        let (mut bins, bin) = (Self::EMPTY, Self::bin_of(size));
        bins.heads[bin / STRIDE % ROWS][bin % STEPS] = index;
        bins.mark(bin);
        bins
    }
}

impl<R: AsRef<[u32]> + AsMut<[u32]>> Bins<R> {
    const STEPS: usize = size_of::<R>() / size_of::<u32>();

    /// Rounds down: a node is at least as large as the smallest size of its bin.
    #[inline(always)]
    pub(super) const fn bin_of(size: u64) -> usize {
        let row = (size | 1).ilog2();
        let step = (size << Self::STEPS.ilog2() >> row) as usize % Self::STEPS;
        row as usize * STRIDE + step
    }

    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.rows == 0
    }

    #[inline(always)]
    pub(super) fn head(&self, bin: usize) -> u32 {
        self.heads[bin / STRIDE % ROWS].as_ref().get(bin % Self::STEPS).copied().unwrap_or(NIL)
    }

    /// Returns the head that it had.
    #[inline(always)]
    fn set_head(&mut self, bin: usize, head: u32) -> u32 {
        let place = self.heads[bin / STRIDE % ROWS].as_mut().get_mut(bin % Self::STEPS);
        place.map_or(NIL, |place| core::mem::replace(place, head))
    }

    #[inline(always)]
    const fn mark(&mut self, bin: usize) {
        let row = bin / STRIDE % ROWS;
        self.steps[row] |= 1 << (bin % STRIDE);
        self.rows |= 1 << row;
    }

    #[inline(always)]
    fn unmark_if(&mut self, bin: usize, is_empty: bool) {
        let row = bin / STRIDE % ROWS;
        self.steps[row] &= !(u32::from(is_empty) << (bin % STRIDE));
        self.rows &= !(u64::from(self.steps[row] == 0) << row);
    }

    /// The first bin above `bin` that has a node.
    #[inline(always)]
    pub(super) fn above(&self, bin: usize) -> Option<usize> {
        let row = bin / STRIDE % ROWS;
        let (near, rows) = (self.steps[row] & !1 << (bin % STRIDE), self.rows & !1 << row);
        let next = rows.trailing_zeros() as usize % ROWS;
        // Which of the two it is, is as good as random.
        let (row, steps) =
            core::hint::select_unpredictable(near != 0, (row, near), (next, self.steps[next]));
        (u64::from(near) | rows != 0).then(|| row * STRIDE + steps.trailing_zeros() as usize)
    }

    /// The last bin under `bin` that has a node.
    fn below(&self, bin: usize) -> Option<usize> {
        let mut row = bin / STRIDE % ROWS;
        let mut steps = self.steps[row] & !(!0 << (bin % STRIDE));
        if steps == 0 {
            row = (self.rows & !(!0 << row)).checked_ilog2()? as usize;
            steps = self.steps[row % ROWS];
        }
        Some(row * STRIDE + steps.checked_ilog2()? as usize)
    }
}

impl<S: Store> Ranges<S> {
    #[inline(always)]
    pub(super) fn bins(&self, holder: Holder) -> Option<&Bins<S::Row>> {
        self.store.bins().get(usize::from(holder.0))
    }

    /// Puts a node at the head of a holder's bin for `size`, by its pair of links `K`.
    #[inline(always)]
    pub(super) fn bin<const K: usize>(&mut self, holder: Holder, index: u32, size: u64) {
        let Some(bins) = self.store.bins_mut().get_mut(usize::from(holder.0)) else { return };
        let bin = Bins::<S::Row>::bin_of(size);
        let after = bins.set_head(bin, index);
        bins.mark(bin);
        self.node_mut(after).links[K].before = index;
        let node = self.node_mut(index);
        (node.links[K], node.bins[K]) = (Links { before: NIL, after }, bin as u16);
    }

    #[inline(always)]
    pub(super) fn unbin<const K: usize>(&mut self, holder: Holder, index: u32) {
        let node = self.node(index);
        let (Links { before, after }, bin) = (node.links[K], usize::from(node.bins[K]));
        self.node_mut(before).links[K].after = after;
        self.node_mut(after).links[K].before = before;
        let Some(bins) = self.store.bins_mut().get_mut(usize::from(holder.0)) else { return };
        let head = core::hint::select_unpredictable(before == NIL, after, bins.head(bin));
        bins.set_head(bin, head);
        bins.unmark_if(bin, head == NIL);
    }

    /// A holder's nodes from the bin for `size` up. Those of that bin may be too small.
    #[inline(always)]
    pub(super) fn ascending(&self, holder: Holder, size: u64) -> Walk<'_, S, true> {
        let (bins, bin) = (self.bins(holder), Bins::<S::Row>::bin_of(size));
        Walk { ranges: self, bins, bin, at: bins.map_or(NIL, |bins| bins.head(bin)), holder }
    }

    /// A holder's nodes in the bins under that for `size`, from the top down.
    pub(super) fn descending(&self, holder: Holder, size: u64) -> Walk<'_, S, false> {
        let (bins, bin) = (self.bins(holder), Bins::<S::Row>::bin_of(size));
        Walk { ranges: self, bins, bin, at: NIL, holder }
    }
}

/// Goes through a holder's bins in one direction.
pub struct Walk<'a, S: Store, const UP: bool> {
    ranges: &'a Ranges<S>,
    bins: Option<&'a Bins<S::Row>>,
    holder: Holder,
    bin: usize,
    at: u32,
}

impl<S: Store, const UP: bool> Walk<'_, S, UP> {
    /// Leaves out the rest of the present bin.
    #[inline(always)]
    pub fn skip_bin(&mut self) {
        self.at = NIL;
    }

    /// Whether the next node is in another bin than the last.
    #[inline(always)]
    pub fn is_between_bins(&self) -> bool {
        self.at == NIL
    }
}

impl<S: Store, const UP: bool> Iterator for Walk<'_, S, UP> {
    type Item = u32;

    #[inline(always)]
    fn next(&mut self) -> Option<u32> {
        if self.at == NIL {
            let bins = self.bins?;
            self.bin = if UP { bins.above(self.bin)? } else { bins.below(self.bin)? };
            self.at = bins.head(self.bin);
        }
        let links = self.ranges.node(self.at).links[usize::from(self.holder == Holder::ABSORBED)];
        Some(core::mem::replace(&mut self.at, links.after))
    }
}
