//! Giving memory back. Only what has completed goes (promise 2), and only under the ledger.

use std::ops::Range;

use super::group::Route;
use super::growth::disenrol;
use super::ledger::{Lack, Ledger};
use super::part::{Blocks, Heap, Shape};
use super::{Core, Part};
use crate::range::{Pending, Span};
use crate::sync::shim::Ordering::Relaxed;
use crate::timeline::{Progress, Table};
use crate::{Deadline, Error, ErrorKind, Result};

impl Core {
    /// Gives back idle memory if that makes room, and returns whether it gave any. On the
    /// `last_try`, it also does so when that only might: another place may suit the request better.
    pub(super) fn make_room(
        &self,
        ledger: &mut Ledger,
        route: Route<'_>,
        (lack, window): (Lack, &Range<u64>),
        last_try: bool,
    ) -> Result<bool> {
        let (Lack::Budget(bytes) | Lack::Policy(bytes) | Lack::Driver(bytes)) = lack;
        let helps =
            |part: &&Part| !matches!(lack, Lack::Policy(_)) || part.group == route.part.group;
        let keep = |part| if std::ptr::eq(part, route.part) { window.clone() } else { 0..0 };
        let idle: u64 =
            self.parts().filter(helps).map(|part| self.idle(part, &keep(part), bytes)).sum();
        let doubt = match lack {
            Lack::Driver(_) => bytes,
            _ => route.part.page.filter(|_| last_try).map_or(0, |page| 2 * page),
        };
        if idle + doubt < bytes {
            return Ok(false);
        }
        let (before, goal) = (ledger.committed, ledger.committed.saturating_sub(bytes));
        for part in self.parts().filter(helps) {
            self.shrink(ledger, part, goal, &keep(part))?;
        }
        Ok(ledger.committed < before)
    }

    /// The bytes that a part could give back, counted up to `enough`.
    fn idle(&self, part: &Part, keep: &Range<u64>, enough: u64) -> u64 {
        match &part.shape {
            Shape::Heap(heap) => heap.with(&Table, |ranges| {
                let mut total = 0;
                ranges.idle(part.page, self.smallest_slab(part), keep).any(|span| {
                    total += span.size;
                    total >= enough
                });
                total
            }),
            Shape::Blocks(blocks) => {
                let all = blocks.fixed.capacity();
                let idle = blocks.fixed.count(&|timeline| Table.completed(timeline), all) == all;
                if idle { blocks.bytes() + blocks.slack.load(Relaxed) } else { 0 }
            }
        }
    }

    fn smallest_slab(&self, part: &Part) -> u64 {
        let policy = &self.groups[part.group].policy;
        policy.multiple.max(if part.dedicated { 0 } else { policy.smallest })
    }

    /// Gives back a part's idle memory until the pool holds `goal` bytes at most.
    pub(super) fn shrink(
        &self,
        ledger: &mut Ledger,
        part: &Part,
        goal: u64,
        keep: &Range<u64>,
    ) -> Result<()> {
        while ledger.committed > goal {
            let given = match &part.shape {
                Shape::Heap(heap) => self.give_back_one(ledger, part, heap, keep),
                Shape::Blocks(blocks) => self.give_back_blocks(ledger, part, blocks),
            };
            let Some(result) = given else { break };
            self.notification.signal();
            result?;
        }
        Ok(())
    }

    /// One page or slab, if any is idle.
    fn give_back_one(
        &self,
        ledger: &mut Ledger,
        part: &Part,
        heap: &Heap,
        keep: &Range<u64>,
    ) -> Option<Result<()>> {
        let (span, node) = heap.with(&Table, |ranges| {
            let span = ranges.idle(part.page, self.smallest_slab(part), keep).next()?;
            let size = part.page.unwrap_or(span.size);
            let span = Span { start: span.start + span.size - size, size, ..span };
            Some((span, ranges.withdraw(span)?))
        })?;
        let (slab, offset) = part.locate(span.start)?;
        // SAFETY: the span was idle, so its work has completed, and it is withdrawn.
        let result = unsafe {
            match part.page {
                Some(_) => part.memory.decommit(&slab, offset),
                None => part.release_slab(slab),
            }
        };
        heap.with(&Table, |ranges| match (&result, part.page) {
            (Err(_), _) => ranges.condemn(node),
            (Ok(()), Some(_)) => ranges.punch(node),
            (Ok(()), None) => ranges.remove_slab(node),
        });
        Some(result.map(|()| {
            ledger.decommit(part, span.size);
            if part.page.is_none() {
                disenrol(ledger, part, span.start, ());
            }
        }))
    }

    /// A fixed pool's slab, if every block is idle.
    fn give_back_blocks(
        &self,
        ledger: &mut Ledger,
        part: &Part,
        blocks: &Blocks,
    ) -> Option<Result<()>> {
        let completed = |timeline| Table.completed(timeline);
        part.stocking()?;
        blocks.begin_unstocking();
        if blocks.fixed.take(blocks.fixed.capacity(), &completed, &self.notification).is_none() {
            blocks.end_stocking();
            return None;
        }
        let base = blocks.base.load(Relaxed);
        let (slab, offset) = part.locate(base)?;
        // SAFETY: this thread owns every block, and their work has completed.
        let result = unsafe { part.release_slab(slab) };
        blocks.condemned.store(result.is_err(), Relaxed);
        Some(result.map(|()| {
            blocks.base.store(0, Relaxed);
            ledger.decommit(part, slab.size());
            disenrol(ledger, part, base - offset, ());
        }))
    }

    fn unreserve_empty(ledger: &mut Ledger, part: &Part) -> Result<()> {
        let Shape::Heap(heap) = &part.shape else { return Ok(()) };
        while let Some(start) = heap.with(&Table, |ranges| {
            let span = ranges.empty_range()?;
            ranges.withdraw(span).map(|node| ranges.remove_slab(node))?;
            Some(span.start)
        }) {
            let range = disenrol(ledger, part, start, part.locate(start));
            // SAFETY: none of its pages is committed, and the heap has forgotten it.
            range.map_or(Ok(()), |(range, _)| unsafe { part.unreserve(range) })?;
        }
        Ok(())
    }

    fn settle(&self) -> Vec<Pending> {
        let mut pending = Vec::new();
        self.parts().for_each(|part| part.settle(&mut pending));
        pending
    }

    /// Gives back what has completed, down to `goal`, and returns what is still pending. An error
    /// in one part does not spare the others.
    pub(super) fn trim(&self, ledger: &mut Ledger, goal: u64) -> (Vec<Pending>, Result<()>) {
        for Pending { next, last, .. } in self.settle() {
            if let Some(driver) = Table::driver(next.timeline()) {
                driver.nudge(last, true, &self.tally);
                driver.poll();
            }
        }
        let (pending, mut result) = (self.settle(), Ok(()));
        for part in self.parts() {
            result = result.and(self.shrink(ledger, part, goal, &(0..0)));
            result = result.and(Self::unreserve_empty(ledger, part));
        }
        (pending, result)
    }

    pub(super) fn close(&self, deadline: Deadline) -> Result<()> {
        self.state.fetch_or(super::CLOSED, Relaxed);
        self.notification.signal();
        let mut driver_error = None;
        let closed = self.notification.wait_until(deadline, || {
            // Asked first: once nothing is live, the trim sees every release.
            let live = self.parts().any(Part::has_live);
            let mut ledger = self.ledger.0.lock();
            let (pending, result) = self.trim(&mut ledger, 0);
            driver_error = driver_error.take().or(result.err());
            if ledger.committed == 0 {
                return Some(Ok(()));
            }
            drop(ledger);
            if !live && pending.is_empty() && self.is_only_quarantine_left() {
                let text = "the pool keeps the memory that failed timelines may still touch";
                return Some(Err(Error::fixed(ErrorKind::Quarantined, text)));
            }
            self.arm(&pending);
            None
        });
        let shortage = || self.survey().shortage(0, false, self.budget());
        let result = closed.unwrap_or_else(|| Err(Error::short(ErrorKind::TimedOut, shortage())));
        driver_error.filter(|_| !result.as_ref().is_err_and(is_timeout)).map_or(result, Err)
    }

    fn is_only_quarantine_left(&self) -> bool {
        let totals = self.survey().totals;
        let idle = self.parts().any(|part| self.idle(part, &(0..0), 1) > 0);
        totals.quarantined > 0 && totals.reservations == 0 && !idle
    }
}

pub(super) fn is_timeout(error: &Error) -> bool {
    error.kind() == ErrorKind::TimedOut
}
