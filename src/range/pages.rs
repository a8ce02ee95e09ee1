//! Choosing the pages to commit, and the pages and slabs to give back.
//!
//! Holes change only through this file, and the pool lets one thread at a time do that. So a hole's
//! node stays valid while the lock is dropped for the driver's calls.

use core::ops::Range;

use super::carve::Spot;
use super::node::{Holder, State};
use super::{Claim, Ranges, Store, Want};
use crate::timeline::{Progress, Reach};

/// Whole pages, or a whole slab, in one node.
#[derive(Clone, Copy, Debug)]
pub struct Span {
    pub node: u32,
    pub start: u64,
    pub size: u64,
}

/// Pages whose commit would make room for a request.
#[derive(Debug)]
pub struct Plan {
    pub pages: Vec<Span>,
    pub bytes: u64,
    /// Where the request would then lie. Giving back any of that would gain nothing.
    pub window: Range<u64>,
    /// A node that starts no later than the window, until the heap next changes.
    below: u32,
}

impl<S: Store> Ranges<S> {
    /// The fewest pages to commit, counting the usable memory on both sides of a hole. It weighs the
    /// `holes` on each side that are nearest to the request in size, and `steps` fragments beside each.
    pub fn plan<P: Progress>(
        &self,
        want: Want,
        page: u64,
        reach: &Reach<'_, P>,
        (holes, steps): (usize, usize),
    ) -> Option<Plan> {
        let (large, small) =
            (self.ascending(Holder::HOLES, want.size), self.descending(Holder::HOLES, want.size));
        let mut best: Option<((u64, u64), Spot)> = None;
        for hole in large.take(holes).chain(small.take(holes)) {
            let node = self.extend::<false, P>(hole, reach, Holder::NOBODY, steps);
            let last = self.extend::<true, P>(hole, reach, Holder::NOBODY, steps);
            let (low, high) = (self.start(node), self.end(last));
            let from_top = high.saturating_sub(want.size) & !(want.alignment - 1);
            let from_top = Some(from_top).filter(|&address| address > low);
            for address in [want.within(low, u64::MAX), from_top].into_iter().flatten() {
                let (spot, mut bytes) = (Spot { node, address }, 0);
                if self.missing(spot, want.size, page, reach, |span| bytes += span.size)
                    && best.is_none_or(|(least, _)| (bytes, self.size(hole)) < least)
                {
                    best = Some(((bytes, self.size(hole)), spot));
                }
            }
        }
        let (((bytes, _), spot), mut pages) = (best?, Vec::new());
        self.missing(spot, want.size, page, reach, |span| pages.push(span));
        Some(Plan {
            pages,
            bytes,
            window: spot.address..spot.address + want.size,
            below: spot.node,
        })
    }

    /// Reserves the window of a plan that needs no page, which a capped search has overlooked.
    pub fn take_planned(&mut self, plan: &Plan) -> Option<Claim> {
        let (mut node, address) = (plan.below, plan.window.start);
        while self.end(node) <= address {
            node = self.node(node).next;
        }
        self.claim(Spot { node, address }, plan.window.end - address)
    }

    /// Reports the pages that a range at `spot` lacks. False if something else is in its way.
    fn missing<P: Progress>(
        &self,
        spot: Spot,
        size: u64,
        page: u64,
        reach: &Reach<'_, P>,
        mut lacks: impl FnMut(Span),
    ) -> bool {
        let (mut node, end) = (spot.node, spot.address + size);
        loop {
            let (low, high) = (self.start(node), self.end(node));
            if self.node(node).state != State::Hole {
                if !self.is_usable(node, reach) {
                    return false;
                }
            } else if high > spot.address {
                let start = low.max(spot.address & !(page - 1));
                lacks(Span { node, start, size: high.min(end.next_multiple_of(page)) - start });
            }
            if high >= end {
                return true;
            }
            node = self.node(node).next;
        }
    }

    /// The first `size` bytes of a small hole that has them.
    pub fn hole(&self, size: u64) -> Option<Plan> {
        let node = self.ascending(Holder::HOLES, size).find(|&node| self.size(node) >= size)?;
        let pages = vec![Span { node, start: self.start(node), size }];
        Some(Plan { pages, bytes: size, window: 0..0, below: node })
    }

    /// Turns pages of a hole into idle memory, and returns the node that they are now in.
    pub fn fill(&mut self, span: Span) -> Option<u32> {
        self.withdraw(span).map(|index| self.add_fresh(index))
    }

    /// Reserves from the run around a usable node.
    pub fn take_around<P: Progress>(
        &mut self,
        index: u32,
        want: Want,
        reach: &Reach<'_, P>,
    ) -> Option<Claim> {
        let run = self.run_around(index, reach, Holder::NOBODY, usize::MAX);
        self.claim(self.place(run, want)?, want.size)
    }

    /// The idle fragments of about `size` bytes or more, the smallest first.
    pub(super) fn idle(&self, size: u64) -> impl Iterator<Item = u32> {
        let [mut one, mut other] =
            [Holder::IDLE, Holder::ABSORBED].map(|holder| self.ascending(holder, size).peekable());
        core::iter::from_fn(move || match (one.peek(), other.peek()) {
            (Some(&first), Some(&second)) if self.size(second) < self.size(first) => other.next(),
            _ => one.next().or_else(|| other.next()),
        })
    }

    /// The idle pages outside `keep`. The smallest fragments come first, which keeps the large whole.
    pub fn idle_pages(&self, page: u64, keep: &Range<u64>) -> impl Iterator<Item = Span> {
        let spans = self.idle(page).flat_map(move |node| {
            let (start, end) = (self.start(node), self.end(node));
            // From the top down, so that withdrawing one leaves the other its node.
            [start.max(keep.end)..end, start..end.min(keep.start)].map(|part| {
                let start = part.start.next_multiple_of(page);
                Span { node, start, size: (part.end & !(page - 1)).saturating_sub(start) }
            })
        });
        spans.filter(|span| span.size != 0)
    }

    /// The idle slabs, of which none is under `smallest` bytes.
    pub fn idle_slabs(&self, smallest: u64) -> impl Iterator<Item = Span> {
        self.idle(smallest).filter_map(|node| self.whole(node))
    }

    /// The virtual ranges with no page committed.
    pub fn empty_ranges(&self) -> impl Iterator<Item = Span> {
        self.ascending(Holder::HOLES, 1).filter_map(|node| self.whole(node))
    }

    fn whole(&self, node: u32) -> Option<Span> {
        let beside = [self.node(node).prev, self.node(node).next];
        let is_whole = beside.into_iter().all(|at| self.node(at).state == State::Edge);
        is_whole.then(|| Span { node, start: self.start(node), size: self.size(node) })
    }

    /// Takes a span out of use while the driver is called, and returns its node. What lies below it
    /// keeps the span's node.
    pub fn withdraw(&mut self, span: Span) -> Option<u32> {
        self.carve(Spot { node: span.node, address: span.start }, span.size)
    }

    /// All but the first `left` bytes of a withdrawn span have gone back to the driver. It would not
    /// take the last page of those, and was not offered the others.
    pub fn punch(&mut self, index: u32, left: u64, page: u64) {
        let (start, size) = (self.start(index), self.size(index));
        if left == 0 || !self.stock(2) {
            self.settle(index, if left == 0 { State::Hole } else { State::Quarantined });
            return;
        }
        if left < size {
            let gone = self.link_after(index, start + left, State::Withdrawn);
            self.settle(gone, State::Hole);
        }
        if left == page {
            return self.condemn(index);
        }
        let refused = self.link_after(index, start + left - page, State::Withdrawn);
        self.condemn(refused);
        self.put_back(index);
    }

    /// A withdrawn slab has gone back to the driver.
    pub fn remove_slab(&mut self, index: u32) {
        self.unlink(self.node(index).next);
        self.unlink(index);
    }

    /// A withdrawn span stays after all.
    pub fn put_back(&mut self, index: u32) {
        self.counts.idle += self.size(index);
        self.node_mut(index).state = State::Idle;
        self.merge_idle(index);
    }

    /// The driver would not take a withdrawn span back, so its state is not known.
    pub fn condemn(&mut self, index: u32) {
        self.settle(index, State::Quarantined);
    }
}
