//! One slab for each request. A heap keeps the accounts, and is never searched.

use std::ops::Range;

use super::super::backing::{Backing, Denial};
use super::super::budget::Ledger;
use super::{Allocator, Demand, Growth, Heap, Pinned};
use crate::pool::{Lookup, Survey};
use crate::range::{Claim, Pending, Search};
use crate::timeline::{Frontier, Reach, Table};
use crate::{Error, ErrorKind, Result};

pub struct Direct(Heap);

impl Default for Direct {
    fn default() -> Self {
        Self(Heap::growing(false))
    }
}

impl Allocator for Direct {
    fn take(&self, _lookup: Lookup<'_, Table>, _count: u32, _more: &mut Vec<Claim>) -> Search {
        Search::Missed
    }

    unsafe fn release(&self, index: u32, death: Frontier) {
        // SAFETY: the heap handed out this reservation, which the caller gives up.
        unsafe { self.0.release(index, death) };
    }

    /// Slabs whose work has completed go back first.
    fn grow(&self, backing: &Backing, ledger: &mut Ledger, demand: &Demand<'_>) -> Growth {
        let ahead =
            Error::fixed(ErrorKind::Unsupported, "a direct pool cannot commit ahead of need");
        self.0.with(&Table, |ranges| ranges.harvest(&Table));
        match demand.reach.ok_or(ahead).and_then(|_| self.shrink(backing, ledger, 0, &(0..0))) {
            Ok(()) => self.0.grow(backing, ledger, demand),
            Err(error) => Growth::Denied(Denial::Failed(error), 0..0),
        }
    }

    fn spare(&self, backing: &Backing, keep: &Range<u64>, enough: u64) -> u64 {
        self.0.spare(backing, keep, enough)
    }

    fn shrink(
        &self,
        backing: &Backing,
        ledger: &mut Ledger,
        goal: u64,
        keep: &Range<u64>,
    ) -> Result<()> {
        self.0.shrink(backing, ledger, goal, keep)
    }

    fn pending(&self, pending: &mut Vec<Pending>, _files: bool) {
        self.0.pending(pending, true);
    }

    fn survey(&self, survey: &mut Survey) {
        self.0.survey(&Table, survey);
    }

    fn free_and_quarantined(&self) -> (u64, u64) {
        self.0.free_and_quarantined()
    }

    fn within(&self, reach: &Reach<'_, Table>) -> u64 {
        self.0.within(reach)
    }

    fn has_live(&self) -> bool {
        self.0.has_live()
    }

    fn pinned(&self, backing: &Backing) -> Pinned {
        self.0.pinned(backing)
    }

    fn room(&self, _backing: &Backing, demand: &Demand<'_>, growth: u64) -> u64 {
        if growth >= demand.commit { growth } else { growth.min(demand.want.size - 1) }
    }
}
