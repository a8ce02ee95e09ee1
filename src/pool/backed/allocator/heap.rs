//! Ranges of any size, from slabs or from pages.

use std::ops::Range;

use super::super::backing::{Backing, Denial, NO_METADATA};
use super::super::budget::{Charge, Ledger};
use super::super::store::{Growing, SharedCells};
use super::{Allocator, Demand, Growth, Pinned};
use crate::Result;
use crate::backend::Unfinished;
use crate::pool::{self, Lookup, Survey};
use crate::range::{Claim, Pending, Plan, Ranges, Search, Span};
use crate::sync::{Os, Platform};
use crate::timeline::{Frontier, Reach, Table};
use crate::tuning::GRANULE;

pub type Heap = pool::Heap<Growing, SharedCells, <Os as Platform>::Lock>;

impl Heap {
    pub fn growing(by_age: bool) -> Self {
        let cells = SharedCells::default();
        Self::new(
            Ranges::new(Growing::new(cells.clone()), GRANULE, by_age),
            cells,
            u64::MAX,
            Default::default(),
        )
    }

    fn grow_by_slab(&self, backing: &Backing, ledger: &mut Ledger, demand: &Demand<'_>) -> Growth {
        let place = |start| {
            self.with(&Table, |ranges| {
                let node = ranges.add_slab(start, demand.commit, true)?;
                Some(take_new(ranges, node, demand))
            })
        };
        backing.add_slab(ledger, demand.commit, place).into()
    }

    fn grow_by_pages(
        &self,
        backing: &Backing,
        ledger: &mut Ledger,
        demand: &Demand<'_>,
        page: u64,
    ) -> Growth {
        let Demand { want, commit, .. } = *demand;
        let plan = self.with(&Table, |ranges| {
            let Some(reach) = &demand.reach else { return Some((ranges.hole(commit)?, None)) };
            let plan = demand.plan(ranges, page, reach)?;
            let taken = (plan.bytes == 0).then(|| ranges.take_planned(&plan));
            Some((plan, taken))
        });
        if let Some((_, Some(taken))) = plan {
            return taken.map(Some).ok_or(Denial::Failed(NO_METADATA)).into();
        }
        let Some((Plan { pages, bytes, window, .. }, _)) = plan else {
            let place = |start, size| self.with(&Table, |it| it.add_slab(start, size, false));
            let added = backing.add_range(ledger, (want, page), place);
            return added.map(|()| None).map_err(Denial::Failed).into();
        };
        let filled = backing.charge(ledger, bytes).map_err(Denial::from).and_then(|charge| {
            self.commit(backing, charge, &pages, page).map_err(|error| Denial::of(error, bytes))?;
            self.with(&Table, |ranges| {
                let last = pages.iter().try_fold(None, |_, &span| ranges.fill(span).map(Some));
                let last = last.ok_or(Denial::Failed(NO_METADATA))?;
                Ok(last.and_then(|node| take_new(ranges, node, demand)))
            })
        });
        filled.map_or_else(|denial| Growth::Denied(denial, window), Growth::Grew)
    }

    /// Commits all the pages or none.
    fn commit(
        &self,
        backing: &Backing,
        mut charge: Charge<'_>,
        spans: &[Span],
        page: u64,
    ) -> Result<()> {
        for (at, &span) in spans.iter().enumerate() {
            // SAFETY: a hole is uncommitted, and only the ledger's holder changes that.
            let Err(Unfinished { error, left, .. }) =
                (unsafe { backing.commit(&mut charge, span) })
            else {
                continue;
            };
            let withdraw = |span| self.with(&Table, |ranges| ranges.withdraw(span));
            if let Some(node) =
                Some(Span { size: left * page, ..span }).filter(|_| left != 0).and_then(withdraw)
            {
                self.with(&Table, |ranges| ranges.condemn(node));
            }
            for &span in &spans[..at] {
                withdraw(span)
                    .map(|node| self.give_back(backing, charge.ledger, Span { node, ..span }));
            }
            return Err(error);
        }
        Ok(())
    }

    /// Gives back a withdrawn span, from its top down, as far as the driver takes it.
    fn give_back(&self, backing: &Backing, ledger: &mut Ledger, span: Span) -> Result<()> {
        let Some(page) = backing.page else {
            // SAFETY: the slab was idle, so its work has completed, and it is withdrawn.
            let result = unsafe { backing.remove_slab(ledger, span.start) };
            self.with(&Table, |ranges| match result {
                Ok(()) => ranges.remove_slab(span.node),
                Err(_) => ranges.condemn(span.node),
            });
            return result;
        };
        let (mut left, mut result) = (span.size, Ok(()));
        while left != 0 && result.is_ok() {
            // SAFETY: as for a slab.
            result = unsafe { backing.decommit(ledger, span.start + left - page) };
            left -= if result.is_ok() { page } else { 0 };
        }
        self.with(&Table, |ranges| ranges.punch(span.node, left, page));
        result
    }
}

impl Demand<'_> {
    /// The pages to commit. If none of the holes that its effort weighs will do, it weighs them all.
    pub(super) fn plan(
        &self,
        ranges: &Ranges<Growing>,
        page: u64,
        reach: &Reach<'_, Table>,
    ) -> Option<Plan> {
        let (holes, steps) = self.effort.bounds();
        let among = |holes| ranges.plan(self.want, page, reach, (holes, steps));
        among(holes).or_else(|| among(usize::MAX))
    }
}

/// The request's part of new memory. This runs under the lock that added it, so no other request
/// gets there first.
fn take_new(ranges: &mut Ranges<Growing>, node: u32, demand: &Demand<'_>) -> Option<Claim> {
    ranges.take_around(node, demand.want, demand.reach.as_ref()?)
}

/// The idle pages or slabs that make up `bytes`, or all if they do not.
fn spare(ranges: &Ranges<Growing>, backing: &Backing, keep: &Range<u64>, bytes: u64) -> Vec<Span> {
    let (mut spans, mut left) = (Vec::new(), bytes);
    let mut add = |span: Span| {
        let size =
            backing.page.map_or(span.size, |page| span.size.min(left).next_multiple_of(page));
        spans.push(Span { start: span.start + span.size - size, size, ..span });
        left = left.saturating_sub(size);
        left == 0
    };
    let smallest = backing.policy.multiple.max(backing.policy.smallest);
    _ = match backing.page {
        _ if bytes == 0 => true,
        Some(page) => ranges.idle_pages(page, keep).any(&mut add),
        None => ranges.idle_slabs(smallest).any(&mut add),
    };
    spans
}

impl Allocator for Heap {
    fn take(&self, lookup: Lookup<'_, Table>, _count: u32, _more: &mut Vec<Claim>) -> Search {
        self.take(lookup)
    }

    unsafe fn release(&self, index: u32, death: Frontier) {
        // SAFETY: the two calls have one contract.
        unsafe { self.release(index, death) };
    }

    fn grow(&self, backing: &Backing, ledger: &mut Ledger, demand: &Demand<'_>) -> Growth {
        if let Err(error) = self.unmap_retired(backing) {
            return Growth::Denied(Denial::Failed(error), 0..0);
        }
        match backing.page {
            Some(page) => self.grow_by_pages(backing, ledger, demand, page),
            None => self.grow_by_slab(backing, ledger, demand),
        }
    }

    fn make_way(
        &self,
        backing: &Backing,
        demand: &Demand<'_>,
        headroom: u64,
    ) -> Result<bool, Denial> {
        if backing.memory.moves_pages() {
            self.move_pages(backing, demand, headroom)
        } else {
            Ok(false)
        }
    }

    fn spare(&self, backing: &Backing, keep: &Range<u64>, enough: u64) -> u64 {
        let spans = self.with(&Table, |ranges| spare(ranges, backing, keep, enough));
        spans.iter().map(|span| span.size).sum()
    }

    fn shrink(
        &self,
        backing: &Backing,
        ledger: &mut Ledger,
        goal: u64,
        keep: &Range<u64>,
    ) -> Result<()> {
        // A page may be idle at its new place because of work that nobody has yet seen complete.
        backing
            .retired_on()
            .filter_map(|it| Table::driver(it.next.timeline()))
            .for_each(|it| it.poll());
        let mut result = self.unmap_retired(backing);
        let withdrawn: Vec<_> = self.with(&Table, |ranges| {
            let spans = spare(ranges, backing, keep, ledger.committed.saturating_sub(goal));
            let withdraw = |span| Some(Span { node: ranges.withdraw(span)?, ..span });
            spans.into_iter().filter_map(withdraw).collect()
        });
        for span in withdrawn {
            match result {
                Ok(()) => result = self.give_back(backing, ledger, span),
                Err(_) => self.with(&Table, |ranges| ranges.put_back(span.node)),
            }
        }
        result
    }

    fn unreserve(&self, backing: &Backing, ledger: &mut Ledger) -> Result<()> {
        let starts: Vec<_> = self.with(&Table, |ranges| {
            let empty: Vec<_> = ranges.empty_ranges().collect();
            let remove = |span: Span| {
                ranges.withdraw(span).map(|node| (ranges.remove_slab(node), span.start).1)
            };
            empty.into_iter().filter_map(remove).collect()
        });
        // SAFETY: each was one hole, and the heap has forgotten it.
        let results = starts.into_iter().map(|at| unsafe { backing.remove_range(ledger, at) });
        results.fold(Ok(()), Result::and)
    }

    fn pending(&self, pending: &mut Vec<Pending>, files: bool) {
        self.state.lock().with(|state| {
            if files {
                self.catch_up(state, &Table);
                state.ranges.harvest(&Table);
            }
            state.ranges.pending(&Table, |each| pending.push(each));
        });
    }

    fn survey(&self, survey: &mut Survey) {
        self.survey(&Table, survey);
    }

    fn free_and_quarantined(&self) -> (u64, u64) {
        self.with(&Table, |ranges| {
            ranges.harvest(&Table);
            (ranges.free(), ranges.quarantined())
        })
    }

    fn within(&self, reach: &Reach<'_, Table>) -> u64 {
        self.state.lock().with(|state| state.ranges.within(reach))
    }

    fn has_live(&self) -> bool {
        self.with(&Table, |ranges| ranges.live() != 0)
    }

    fn pinned(&self, backing: &Backing) -> Pinned {
        let (bytes, slabs) = self.with(&Table, |ranges| {
            // The request may be for another shard, and so not have searched this one.
            ranges.harvest(&Table);
            ranges.pinned(backing.page)
        });
        Pinned { bytes, slabs }
    }

    fn room(&self, backing: &Backing, demand: &Demand<'_>, growth: u64) -> u64 {
        let growth = match backing.page {
            Some(page) => growth & !(page - 1),
            None if growth >= demand.commit => growth,
            None => 0,
        };
        let beside =
            |it: &mut Ranges<_>| it.room_beside_quarantine(demand.want, backing.page, growth);
        if growth >= demand.want.size { growth } else { self.with(&Table, beside).max(growth) }
    }
}
