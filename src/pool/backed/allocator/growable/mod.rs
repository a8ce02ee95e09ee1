//! The pages of growable buffers. Each buffer has a virtual range to itself, and its pages lie at the
//! start of that.
//!
//! 1. A growth is a request like any other, for the places that follow its buffer. It is served only
//!    under the ledger, so free pages stay where they are while the lock is dropped for the driver.
//! 2. What a shrink or a drop frees stays mapped, for the next growth there, until it is given back
//!    or [moved](moves).

mod moves;
mod table;
#[cfg(all(test, not(any(loom, shuttle))))]
mod tests;

use std::ops::Range;
use std::ptr::NonNull;

use table::{Busy, Pages};

use super::super::Shard;
use super::super::backing::{Backing, Denial};
use super::super::budget::{Charge, Ledger};
use super::{Allocator, Demand, Growth, Pinned};
use crate::backend::Unfinished;
use crate::pool::{Death, Lookup, Survey};
use crate::range::{Claim, Pending, Search, Span};
use crate::sync::shim::Ordering::Relaxed;
use crate::sync::shim::{AtomicU32, Mutex};
use crate::sync::{Inbox, Segments};
use crate::timeline::{Frontier, Reach, Table};
use crate::{Error, Result};

pub struct Growables {
    pub page: u64,
    pages: Mutex<Pages>,
    /// A release leaves its frontier and its link here, by the rules of a heap's inbox.
    notes: Segments<(Death, AtomicU32)>,
    inbox: Inbox,
    /// The other shards of its route.
    siblings: NonNull<[Shard]>,
}

// SAFETY: the pointer stands for a shared reference to shards, which are `Sync`.
unsafe impl Send for Growables {}
// SAFETY: as for `Send`.
unsafe impl Sync for Growables {}

impl Growables {
    /// # Safety
    ///
    /// The siblings stay where they are for as long as this is used.
    pub unsafe fn new(page: u64, siblings: &[Shard]) -> Self {
        let (notes, inbox) = Default::default();
        Self { page, pages: Mutex::new(Pages::new(page)), notes, inbox, siblings: siblings.into() }
    }

    /// Runs `access` under the lock, with every release so far filed.
    fn with<R>(&self, access: impl FnOnce(&mut Pages) -> R) -> R {
        let (mut pages, mut index) = (self.pages.lock(), self.inbox.take());
        while let Some((death, link)) = self.notes.get(index).filter(|_| index != 0) {
            // SAFETY: its holder has pushed it, and only the lock's holder hands it out again.
            pages.release(index, &unsafe { death.replace(Frontier::new()) });
            index = link.load(Relaxed);
        }
        access(&mut pages)
    }

    /// The same with what has completed filed too.
    fn harvested<R>(&self, access: impl FnOnce(&mut Pages) -> R) -> R {
        self.with(|pages| {
            pages.harvest();
            access(pages)
        })
    }

    /// Makes an empty buffer in a range of `size` bytes, and returns its index and address.
    pub fn open(
        &self,
        backing: &Backing,
        ledger: &mut Ledger,
        size: u64,
        reach: &Reach<'_, Table>,
    ) -> Result<(u32, u64)> {
        let own = |pages: &mut Pages, start| {
            let index = pages.own(start, size);
            self.notes.get_or_grow(index);
            (index, start)
        };
        if let Some(reused) = self.harvested(|it| it.vacancy(size, reach).map(|at| own(it, at))) {
            return Ok(reused);
        }
        self.unmap_retired(backing)?;
        self.unreserve(backing, ledger)?;
        let range = backing.memory.reserve(size)?;
        let place = |start| Some(self.with(|pages| own(pages, start)));
        backing.keep_range(ledger, range, (size, self.page), place)
    }

    /// The addresses of a buffer's pages.
    pub fn span(&self, index: u32) -> Range<u64> {
        self.pages.lock().span(index)
    }

    /// Adds a growth to the buffer that it was claimed for.
    pub fn join(&self, index: u32, growth: u32) {
        self.pages.lock().join(index, growth);
    }

    /// Frees all but the first `size` bytes of a buffer. The caller then signals the notification.
    pub fn cut(&self, index: u32, size: u64, death: &Frontier) {
        self.pages.lock().cut(index, size, death);
    }

    /// The addresses that a demand is for, and its requester's reach.
    fn aim<'a>(&self, demand: &Demand<'a>) -> Result<(Range<u64>, Reach<'a, Table>)> {
        let stray = Error::invalid("only a growable buffer takes pages of its range");
        let (place, reach) = demand.place.zip(demand.reach).ok_or(stray)?;
        Ok((self.pages.lock().window(place.index.get(), demand.want.size), reach))
    }

    fn try_grow(
        &self,
        backing: &Backing,
        ledger: &mut Ledger,
        (window, reach): &(Range<u64>, Reach<'_, Table>),
    ) -> Result<Growth, Denial> {
        self.unmap_retired(backing).map_err(Denial::Failed)?;
        let way = self.harvested(|it| it.way(window.clone(), reach)).map_err(Denial::Failed)?;
        if way.missing != 0 {
            // Without a budget, nothing else would ever give these back.
            let count = (way.missing / self.page) as usize;
            let orphans: Vec<_> = self.with(|pages| pages.orphans().take(count).collect());
            self.give_back(backing, ledger, &orphans).map_err(Denial::Failed)?;
            // Asked even if it is blocked, so that the later stages know what else it lacks.
            let charge = backing.charge(ledger, way.missing)?;
            if !way.is_blocked {
                let committed = self.commit(backing, charge, &way.holes);
                committed.map_err(|error| Denial::of(error, way.missing))?;
            }
        }
        if way.is_blocked {
            return Ok(Growth::Full);
        }
        let fresh = way.missing == window.end - window.start;
        Ok(Growth::Grew(self.with(|pages| {
            let claim = pages.claim(window.clone(), reach)?;
            self.notes.get_or_grow(claim.index);
            Some(Claim { fresh, ..claim })
        })))
    }

    /// Makes idle pages of all the holes, or of none.
    fn commit(
        &self,
        backing: &Backing,
        mut charge: Charge<'_>,
        holes: &[Range<u64>],
    ) -> Result<()> {
        for (at, hole) in holes.iter().enumerate() {
            // SAFETY: a hole is uncommitted, and only the ledger's holder changes that.
            let result = unsafe { backing.commit(&mut charge, span(hole)) };
            let Err(Unfinished { error, left, .. }) = result else {
                self.with(|pages| pages.free(hole.clone(), &Frontier::new()));
                continue;
            };
            let done: Vec<_> = self.with(|pages| {
                let stuck = pages.each(hole.start..hole.start + left * self.page);
                stuck.for_each(|at| pages.set(at, Some(Busy::Quarantined)));
                holes[..at].iter().flat_map(|hole| pages.each(hole.clone())).collect()
            });
            _ = self.give_back(backing, charge.ledger, &done);
            return Err(error);
        }
        Ok(())
    }

    /// Gives back idle pages, as far as the driver takes them.
    fn give_back(&self, backing: &Backing, ledger: &mut Ledger, idle: &[u64]) -> Result<()> {
        if !idle.is_empty() {
            self.unmap_old_places(backing, ledger)?;
        }
        idle.iter().try_for_each(|&at| {
            // SAFETY: it is idle, and by rule 1 nobody has taken it since.
            let result = unsafe { backing.decommit(ledger, at) };
            self.with(|pages| pages.set(at, result.is_err().then_some(Busy::Quarantined)));
            result
        })
    }
}

fn span(range: &Range<u64>) -> Span {
    Span { node: 0, start: range.start, size: range.end - range.start }
}

impl Allocator for Growables {
    fn take(&self, _lookup: Lookup<'_, Table>, _count: u32, _more: &mut Vec<Claim>) -> Search {
        Search::Missed
    }

    unsafe fn release(&self, index: u32, death: Frontier) {
        if let Some((note, link)) = self.notes.get(index) {
            // SAFETY: the caller holds the reservation, and so its note, until the push.
            unsafe { note.replace(death) };
            self.inbox.push(index, link);
        }
    }

    fn grow(&self, backing: &Backing, ledger: &mut Ledger, demand: &Demand<'_>) -> Growth {
        match self.aim(demand) {
            Ok(aim) => (self.try_grow(backing, ledger, &aim))
                .unwrap_or_else(|denial| Growth::Denied(denial, aim.0)),
            Err(error) => Growth::Denied(Denial::Failed(error), 0..0),
        }
    }

    fn make_way(
        &self,
        backing: &Backing,
        demand: &Demand<'_>,
        headroom: u64,
    ) -> Result<bool, Denial> {
        match backing.memory.moves_pages() {
            true => self.move_pages(backing, demand, headroom),
            false => Ok(false),
        }
    }

    fn spare(&self, _backing: &Backing, keep: &Range<u64>, enough: u64) -> u64 {
        let count = enough.div_ceil(self.page).try_into().unwrap_or(usize::MAX);
        self.harvested(|pages| pages.idle(keep).take(count).count() as u64 * self.page)
    }

    fn shrink(
        &self,
        backing: &Backing,
        ledger: &mut Ledger,
        goal: u64,
        keep: &Range<u64>,
    ) -> Result<()> {
        let count = ledger.committed.saturating_sub(goal).div_ceil(self.page) as usize;
        let idle: Vec<_> = self.harvested(|pages| pages.idle(keep).take(count).collect());
        self.unmap_retired(backing)?;
        self.give_back(backing, ledger, &idle)
    }

    fn unreserve(&self, backing: &Backing, ledger: &mut Ledger) -> Result<()> {
        let starts = self.with(Pages::remove_empty_ranges);
        // SAFETY: nothing is mapped in them, and the table has forgotten them.
        let results = starts.into_iter().map(|at| unsafe { backing.remove_range(ledger, at) });
        results.fold(Ok(()), Result::and)
    }

    fn pending(&self, pending: &mut Vec<Pending>, _files: bool) {
        pending.extend(self.harvested(|pages| pages.pending()));
    }

    fn survey(&self, survey: &mut Survey) {
        self.harvested(|pages| {
            pages.pending().filter(|it| it.bytes != 0).for_each(|it| survey.note(it));
            survey.add(pages.totals());
        });
    }

    fn free_and_quarantined(&self) -> (u64, u64) {
        let totals = self.harvested(|pages| pages.totals());
        (totals.idle + totals.pending, totals.quarantined)
    }

    fn within(&self, reach: &Reach<'_, Table>) -> u64 {
        self.with(|pages| pages.movable(reach, &(0..0)).len() as u64 * self.page)
    }

    fn has_live(&self) -> bool {
        self.with(|pages| pages.totals().reservations != 0)
    }

    fn pinned(&self, _backing: &Backing) -> Pinned {
        Pinned { bytes: self.free_and_quarantined().1, slabs: 0 }
    }

    fn room(&self, _backing: &Backing, demand: &Demand<'_>, growth: u64) -> u64 {
        let held = demand.place.map_or(0..0, |place| self.span(place.index.get()));
        (growth & !(self.page - 1)).saturating_sub(held.end - held.start)
    }
}
