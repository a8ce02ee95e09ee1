//! Choosing the pages to commit, and the pages and slabs to give back.
//!
//! Holes change only through this file, and the pool lets one thread at a time do that. So a hole's
//! node stays valid while the lock is dropped for the driver's calls.

use core::ops::Range;

use super::node::{EDGE, HOLES, IDLE, QUARANTINE};
use super::runs::{GLANCE, Spot};
use super::tree::Seek;
use super::{Claim, Ranges, Store, Want, Work};
use crate::timeline::Timeline;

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
    spot: Spot,
}

impl<S: Store> Ranges<S> {
    /// The fewest pages to commit, counting the usable memory on both sides of each hole.
    pub fn plan(
        &self,
        want: Want,
        page: u64,
        reach: &impl Fn(Timeline) -> u64,
        thorough: bool,
    ) -> Option<Plan> {
        let glance = if thorough { u64::MAX } else { GLANCE };
        let large = self.walk(HOLES, Seek::at_least(want.size, [0; 2]));
        let small = Seek::below(want.size, [0; 2]);
        let holes =
            large.take(glance as usize).chain(self.walk(HOLES, small).take(glance as usize));
        let mut best: Option<(u64, Spot)> = None;
        for hole in holes {
            let node = self.extend(hole, false, reach, &mut Work(glance));
            let last = self.extend(hole, true, reach, &mut Work(glance));
            let (low, high) = (self.node(node).start, self.end(last));
            let from_top = high.saturating_sub(want.size) & !(want.alignment - 1);
            let from_top = Some(from_top).filter(|&address| address > low);
            for address in [want.within(low, u64::MAX), from_top].into_iter().flatten() {
                let (spot, mut bytes) = (Spot { node, address }, 0);
                if self.missing(spot, want.size, page, reach, |span| bytes += span.size)
                    && best.is_none_or(|(least, _)| bytes < least)
                {
                    best = Some((bytes, spot));
                }
            }
        }
        let ((bytes, spot), mut pages) = (best?, Vec::new());
        self.missing(spot, want.size, page, reach, |span| pages.push(span));
        Some(Plan { pages, bytes, window: spot.address..spot.address + want.size, spot })
    }

    /// Reserves the window of a plan that has just been made, and needs no page.
    pub fn take_planned(&mut self, plan: &Plan) -> Option<Claim> {
        self.reserve(plan.spot, plan.window.end - plan.window.start)
    }

    /// Reports the pages that a range at `spot` lacks. False if something else is in its way.
    fn missing(
        &self,
        spot: Spot,
        size: u64,
        page: u64,
        reach: &impl Fn(Timeline) -> u64,
        mut lacks: impl FnMut(Span),
    ) -> bool {
        let (mut node, end) = (spot.node, spot.address + size);
        loop {
            let (low, high) = (self.node(node).start, self.end(node));
            if self.node(node).list != HOLES {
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

    /// The first `size` bytes of the smallest hole that has them.
    pub fn hole(&self, size: u64) -> Option<Span> {
        let node = self.walk(HOLES, Seek::at_least(size, [0; 2])).next()?;
        Some(Span { node, start: self.node(node).start, size })
    }

    /// Turns pages of a hole into idle memory, and returns the node that they are now in.
    pub fn fill(&mut self, span: Span) -> Option<u32> {
        let index = self.carve(Spot { node: span.node, address: span.start }, span.size)?.index;
        let prev = self.node(index).prev;
        self.node_mut(index).fresh = true;
        self.settle(index, IDLE);
        Some(if self.node(prev).next == index { index } else { prev })
    }

    /// Reserves from the run around a usable node.
    pub fn take_around(
        &mut self,
        index: u32,
        want: Want,
        reach: &impl Fn(Timeline) -> u64,
    ) -> Option<Claim> {
        let (_, spot) = self.run_around(index, want, reach, &mut { Work::UNLIMITED })?;
        self.reserve(spot, want.size)
    }

    /// What could go back to the driver: idle pages outside `keep`, or with no `page`, idle slabs
    /// of at least `smallest` bytes. The smallest come first, which keeps large ranges whole.
    pub fn idle(
        &self,
        page: Option<u64>,
        smallest: u64,
        keep: &Range<u64>,
    ) -> impl Iterator<Item = Span> {
        let nodes = self.walk(IDLE, Seek::at_least(page.unwrap_or(smallest), [0; 2]));
        let spans = nodes.flat_map(move |node| {
            let (start, end) = (self.node(node).start, self.end(node));
            let parts = match page {
                Some(page) => [start..end.min(keep.start), start.max(keep.end)..end]
                    .map(|part| part.start.next_multiple_of(page)..part.end & !(page - 1)),
                None if self.is_whole(node) => [start..end, 0..0],
                None => [0..0, 0..0],
            };
            parts.map(|part| Span {
                node,
                start: part.start,
                size: part.end.saturating_sub(part.start),
            })
        });
        spans.filter(|span| span.size != 0)
    }

    /// A virtual range with no page committed.
    pub fn empty_range(&self) -> Option<Span> {
        let node = self.walk(HOLES, Seek::at_least(0, [0; 2])).find(|&node| self.is_whole(node))?;
        Some(Span { node, start: self.node(node).start, size: self.size(node) })
    }

    fn is_whole(&self, index: u32) -> bool {
        let node = self.node(index);
        self.node(node.prev).list == EDGE && self.node(node.next).list == EDGE
    }

    /// Takes a span out of use while the driver is called, and returns its node.
    pub fn withdraw(&mut self, span: Span) -> Option<u32> {
        Some(self.carve(Spot { node: span.node, address: span.start }, span.size)?.index)
    }

    /// A withdrawn page has gone back to the driver.
    pub fn punch(&mut self, index: u32) {
        self.settle(index, HOLES);
    }

    /// A withdrawn slab has gone back to the driver.
    pub fn remove_slab(&mut self, index: u32) {
        self.unlink(self.node(index).next);
        self.unlink(index);
    }

    /// The driver would not take a withdrawn span back, so its state is not known.
    pub fn condemn(&mut self, index: u32) {
        self.settle(index, QUARANTINE);
    }
}
