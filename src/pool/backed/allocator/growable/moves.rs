//! Moving free pages to where a buffer grows: from other growable buffers, and from the heaps of the
//! same member. The rules are those of [a heap's moves](super::super::moves). A heap keeps the places
//! that it retires.

use std::ops::Range;

use super::super::super::Shard;
use super::super::super::backing::{Backing, Denial};
use super::super::super::budget::Ledger;
use super::super::super::shard::Kind;
use super::super::{Allocator, Demand, Heap};
use super::table::{Busy, Pages};
use super::{Growables, span};
use crate::Result;
use crate::backend::Unfinished;
use crate::range::Moving;
use crate::timeline::{Reach, Table};

impl Growables {
    fn heaps(&self) -> impl Iterator<Item = (&Shard, &Heap)> {
        // SAFETY: whoever made this vouched for it.
        unsafe { self.siblings.as_ref() }.iter().filter_map(|shard| match &shard.kind {
            Kind::Heap(heap) => Some((shard, heap)),
            _ => None,
        })
    }

    /// Moves pages until the growth lacks only `room` bytes, if there are enough. Returns whether it did.
    pub(super) fn move_pages(
        &self,
        backing: &Backing,
        demand: &Demand<'_>,
        mut room: u64,
    ) -> Result<bool, Denial> {
        let (window, reach) = self.aim(demand).map_err(Denial::Failed)?;
        let way = self.harvested(|it| it.way(window.clone(), &reach)).map_err(Denial::Failed)?;
        let mut free = self.with(|it| it.movable(&reach, &window).len() as u64 * self.page);
        for (shard, heap) in self.heaps() {
            // The room includes its idle pages, which must not count twice.
            room = room.saturating_sub(heap.spare(&shard.backing, &(0..0), demand.commit));
            free += heap.with(&Table, |ranges| {
                ranges.harvest(&Table);
                ranges.movable(self.page, &reach)
            });
        }
        let wanted = way.missing.saturating_sub(room & !(self.page - 1));
        if way.is_blocked || wanted > free {
            return Ok(false);
        }
        let mut left = wanted;
        for hole in way.holes {
            let hole = hole.start..hole.end.min(hole.start + left);
            left -= self.fill(backing, hole, &reach, &window)?;
        }
        Ok(left < wanted)
    }

    /// Maps free pages from outside `keep` at the start of `hole`, in one step, and returns their size.
    fn fill(
        &self,
        backing: &Backing,
        hole: Range<u64>,
        reach: &Reach<'_, Table>,
        keep: &Range<u64>,
    ) -> Result<u64, Denial> {
        let (page, size) = (self.page, hole.end - hole.start);
        let mut own = self.with(|pages| pages.movable(reach, keep));
        own.truncate((size / page) as usize);
        let mut from: Vec<_> = own.iter().filter_map(|&(at, _)| backing.locate(at)).collect();
        let mut deaths: Vec<_> = own.iter().map(|(_, death)| death.clone()).collect();
        let mut lent = Vec::new();
        for (shard, heap) in self.heaps() {
            let gathered = heap.with(&Table, |ranges| {
                let bytes = ranges.movable(page, reach).min(size - from.len() as u64 * page);
                ranges.gather(bytes, page, reach, &(0..0)).unwrap_or_default()
            });
            for Moving { span, death } in &gathered {
                from.extend(shard.backing.pages(*span));
                deaths.resize(from.len(), death.clone());
            }
            lent.push((shard, heap, gathered));
        }
        if from.is_empty() {
            return Ok(0);
        }
        // SAFETY: the pages are committed, and out of others' reach while the ledger is held. The
        // places are a hole.
        let result = unsafe { backing.remap_pages(&from, hole.start) };
        if let Err(Unfinished { error, left, .. }) = result {
            for (_, heap, gathered) in lent {
                heap.with(&Table, |ranges| {
                    gathered.into_iter().for_each(|it| ranges.restore(it.span, it.death, &Table));
                });
            }
            self.with(|pages| {
                let stuck = pages.each(hole.start..hole.start + left * page);
                stuck.for_each(|at| pages.set(at, Some(Busy::Barred)));
            });
            return Err(Denial::of(error, size));
        }
        self.with(|pages| {
            own.into_iter().for_each(|(at, death)| pages.set(at, Some(Busy::Retired(death))));
            for (at, death) in pages.each(hole).zip(deaths) {
                pages.set(at, Some(Busy::Pending(death)));
            }
        });
        lent.into_iter().for_each(|(shard, _, moved)| shard.backing.retired.lock().extend(moved));
        Ok(from.len() as u64 * page)
    }

    /// Makes holes of the retired places whose work has completed. One that the driver will not unmap
    /// stays out of use.
    pub(super) fn unmap_retired(&self, backing: &Backing) -> Result<()> {
        self.with(Pages::ripe).into_iter().try_for_each(|at| {
            // SAFETY: the place is retired, and its work has completed.
            let result = unsafe { backing.unmap(span(&(at..at + self.page))) };
            self.with(|pages| pages.set(at, result.is_err().then_some(Busy::Barred)));
            result
        })
    }

    /// Unmaps every old place of the pages that are idle by now, since the driver keeps a page until
    /// its last mapping goes. Nobody may have seen the work there complete yet.
    pub(super) fn unmap_old_places(&self, backing: &Backing, ledger: &mut Ledger) -> Result<()> {
        let pending = self.with(|pages| pages.pending());
        pending.filter_map(|it| Table::driver(it.next.timeline())).for_each(|it| it.poll());
        self.unmap_retired(backing)?;
        // With this goal a heap gives back no page, and only unmaps.
        self.heaps().try_for_each(|(shard, _)| shard.shrink(ledger, u64::MAX, &(0..0)))
    }
}
