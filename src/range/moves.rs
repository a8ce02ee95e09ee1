//! Choosing the pages to map at another address. Their frontiers go with them.

use core::ops::Range;

use super::carve::Spot;
use super::node::{Holder, State};
use super::search::Run;
use super::{Ranges, Span, Store};
use crate::timeline::{Frontier, Progress, Reach};

/// Whole pages that have been withdrawn, and the work that may still touch them.
#[derive(Debug)]
pub struct Moving {
    pub span: Span,
    pub death: Frontier,
}

impl<S: Store> Ranges<S> {
    /// Every run that is within `reach`, and has a pending fragment or an idle page.
    fn runs<P: Progress>(&self, page: u64, reach: &Reach<'_, P>) -> impl Iterator<Item = Run> {
        let is_first = |&index: &u32| {
            let prev = self.node(index).prev;
            let below = if self.node(prev).is_idle() { self.node(prev).prev } else { prev };
            self.is_usable(index, reach) && !self.is_usable(below, reach)
        };
        let is_alone = |&index: &u32| {
            [self.node(index).prev, self.node(index).next]
                .iter()
                .all(|&at| !self.is_usable(at, reach))
        };
        let seeds = self.all_due(reach).filter(is_first).chain(self.idle(page).filter(is_alone));
        seeds.map(|index| self.run_around(index, reach, Holder::NOBODY, usize::MAX))
    }

    /// The most that [`gather`](Self::gather) could withdraw.
    pub fn movable<P: Progress>(&self, page: u64, reach: &Reach<'_, P>) -> u64 {
        let whole =
            |run: Run| (run.end & !(page - 1)).saturating_sub(run.start.next_multiple_of(page));
        self.runs(page, reach).map(whole).sum()
    }

    /// Withdraws `bytes` of whole pages that are within `reach` and outside `keep`, or none if there
    /// are not so many. The smallest runs go first, which keeps the large whole.
    pub fn gather<P: Progress>(
        &mut self,
        bytes: u64,
        page: u64,
        reach: &Reach<'_, P>,
        keep: &Range<u64>,
    ) -> Option<Vec<Moving>> {
        // Each has the node below its run, which no withdrawal changes.
        let mut spans = Vec::new();
        for Run { first, start, end, .. } in self.runs(page, reach) {
            for part in [start.max(keep.end)..end, start..end.min(keep.start)] {
                let start = part.start.next_multiple_of(page);
                let size = (part.end & !(page - 1)).saturating_sub(start);
                spans.extend((size != 0).then_some(Span {
                    node: self.node(first).prev,
                    start,
                    size,
                }));
            }
        }
        spans.sort_unstable_by_key(|span| (span.size, span.start));
        let mut left = bytes;
        spans.retain_mut(|span| {
            let size = span.size.min(left);
            (span.start, span.size, left) = (span.start + span.size - size, size, left - size);
            size != 0
        });
        if left != 0 || !self.stock(2 * spans.len() as u32) {
            return None;
        }
        let withdraw = |Span { node, start, size }| {
            let mut spot = Spot { node: self.node(node).next, address: start };
            while self.end(spot.node) <= start {
                spot.node = self.node(spot.node).next;
            }
            let death = self.birth(spot, size);
            Some(Moving { span: Span { node: self.carve(spot, size)?, start, size }, death })
        };
        Some(spans.into_iter().filter_map(withdraw).collect())
    }

    /// Cuts the last `size` bytes off a withdrawn span, and returns them.
    pub fn split_off(&mut self, span: &mut Span, size: u64) -> Option<Span> {
        let start = span.start + span.size - size;
        let node = match size == span.size {
            true => span.node,
            false => self.stock(1).then(|| self.link_after(span.node, start, State::Withdrawn))?,
        };
        span.size -= size;
        Some(Span { node, start, size })
    }

    /// Makes a fragment of a withdrawn span: of pages that have moved there, or that stay after all.
    pub fn restore(&mut self, span: Span, death: Frontier, progress: &impl Progress) {
        self.counts.pending += span.size;
        self.file(span.node, death, progress);
    }
}
