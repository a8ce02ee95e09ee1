//! Equal blocks of one slab.

use std::ops::Range;
use std::sync::Arc;

use super::super::backing::Backing;
use super::super::budget::Ledger;
use super::{Allocator, Demand, Growth, Pinned};
use crate::pool::{self, Block, Lookup, Points, Survey};
use crate::range::{Claim, Pending, Search, Want};
use crate::sync::shim::Ordering::{Acquire, Relaxed, Release};
use crate::sync::shim::{AtomicBool, AtomicU32, AtomicU64, fence};
use crate::sync::{Notification, Os};
use crate::timeline::{Frontier, Progress, Table};
use crate::tuning::BLOCKS_COUNTED;
use crate::{Error, Result};

pub struct Fixed {
    pub blocks: pool::Fixed<Box<[Block<Points>]>>,
    /// The distance between blocks, and their alignment.
    pub block: Want,
    /// The address of block 0, or 0 while there is no slab. It changes only while the ledger's
    /// holder owns every block, so the stacks carry it to whoever pops one.
    base: AtomicU64,
    /// The bytes of the slab that are in no block. They count as free.
    slack: AtomicU64,
    /// The driver would not take the slab back.
    is_condemned: AtomicBool,
    /// Counts the times that the ledger's holder has put the blocks on the stacks or set about taking
    /// them off. So it is odd while they are there for requests.
    stockings: AtomicU32,
    notification: Arc<Notification<Os>>,
}

impl Fixed {
    pub fn new(
        blocks: Box<[Block<Points>]>,
        block: Want,
        notification: Arc<Notification<Os>>,
    ) -> Self {
        let (blocks, (base, slack, is_condemned, stockings)) =
            (pool::Fixed::new(blocks), Default::default());
        Self { blocks, block, base, slack, is_condemned, stockings, notification }
    }

    #[inline]
    pub fn address(&self, index: u32) -> u64 {
        self.base.load(Relaxed) + u64::from(index) * self.block.size
    }

    fn bytes(&self) -> u64 {
        u64::from(self.blocks.capacity()) * self.block.size
    }

    fn slab_bytes(&self) -> u64 {
        self.bytes() + self.slack.load(Relaxed)
    }

    fn is_usable(&self) -> bool {
        self.base.load(Relaxed) != 0 && !self.is_condemned.load(Relaxed)
    }

    fn quarantined(&self) -> u64 {
        match self.is_condemned.load(Relaxed) {
            true => self.bytes(),
            false => u64::from(self.blocks.quarantined(&Table)) * self.block.size,
        }
    }

    /// The ledger's holder has put the blocks on the stacks, or has left them there.
    fn end_stocking(&self) {
        // Release: pairs with `stocking`, so the search that follows finds them.
        self.stockings.fetch_add(1, Release);
    }

    /// The ledger's holder is about to take every block.
    fn begin_unstocking(&self) {
        self.stockings.fetch_add(1, Relaxed);
        // Release: pairs with `TaggedStack::top`, so a search that misses a block sees this count.
        fence(Release);
    }
}

impl Allocator for Fixed {
    fn round(&self, _want: Want) -> (Want, Want) {
        (self.block, Want { size: self.bytes(), ..self.block })
    }

    fn check_count(&self, count: u64) -> Result<()> {
        let size = count.saturating_mul(self.block.size);
        match size <= self.bytes() {
            true => Ok(()),
            false => Err(Error::too_large(size, &"the fixed pool", self.bytes())),
        }
    }

    fn take(&self, lookup: Lookup<'_, Table>, count: u32, more: &mut Vec<Claim>) -> Search {
        let reach = |timeline| lookup.reach.on(timeline);
        let Some(mut taken) = self.blocks.take(count, &reach, &self.notification) else {
            return Search::Missed;
        };
        let mut claims = std::iter::from_fn(|| self.blocks.hand_out(&mut taken, &Table))
            .map(|claim| Claim { address: self.address(claim.index), ..claim });
        let first = claims.next();
        more.extend(claims);
        first.map_or(Search::Missed, Search::Found)
    }

    unsafe fn release(&self, index: u32, death: Frontier) {
        // SAFETY: the two calls have one contract.
        unsafe { self.blocks.release(index, death) };
    }

    fn stocking(&self) -> Option<u32> {
        // Acquire: pairs with `end_stocking`.
        Some(self.stockings.load(Acquire)).filter(|count| count % 2 == 1)
    }

    fn grow(&self, backing: &Backing, ledger: &mut Ledger, demand: &Demand<'_>) -> Growth {
        if self.base.load(Relaxed) != 0 {
            return Growth::Full;
        }
        let stock = |start: u64| {
            self.base.store(start.next_multiple_of(self.block.alignment), Relaxed);
            self.slack.store(demand.commit - self.bytes(), Relaxed);
            // SAFETY: with no slab, the ledger's holder owns every block.
            unsafe { self.blocks.stock() };
            self.end_stocking();
            Some(None)
        };
        backing.add_slab(ledger, demand.commit, stock).into()
    }

    fn spare(&self, _backing: &Backing, _keep: &Range<u64>, _enough: u64) -> u64 {
        let all = self.blocks.capacity();
        let is_idle = self.blocks.count(&|timeline| Table.completed(timeline), all) == all;
        if is_idle { self.slab_bytes() } else { 0 }
    }

    /// The slab goes if every block is idle.
    fn shrink(
        &self,
        backing: &Backing,
        ledger: &mut Ledger,
        goal: u64,
        _keep: &Range<u64>,
    ) -> Result<()> {
        if ledger.committed <= goal || self.stocking().is_none() {
            return Ok(());
        }
        let completed = |timeline| Table.completed(timeline);
        self.begin_unstocking();
        if self.blocks.take(self.blocks.capacity(), &completed, &self.notification).is_none() {
            self.end_stocking();
            return Ok(());
        }
        // SAFETY: this thread owns every block, and their work has completed.
        let result = unsafe { backing.remove_slab(ledger, self.base.load(Relaxed)) };
        self.is_condemned.store(result.is_err(), Relaxed);
        result.inspect(|()| self.base.store(0, Relaxed))
    }

    fn pending(&self, pending: &mut Vec<Pending>, files: bool) {
        if files {
            self.blocks.sift(&Table, &self.notification);
        }
        self.blocks.pending(&Table, files, |each| pending.push(each));
    }

    fn unreported(&self) -> Frontier {
        self.blocks.wide_points(&Table)
    }

    fn survey(&self, survey: &mut Survey) {
        self.blocks.survey(self.block.size, self.is_usable(), &Table, survey);
        if self.is_usable() {
            survey.totals.idle += self.slack.load(Relaxed);
        } else if self.is_condemned.load(Relaxed) {
            survey.totals.quarantined += self.slab_bytes();
        }
    }

    fn free_and_quarantined(&self) -> (u64, u64) {
        let free = match self.blocks.count(&|_| u64::MAX, BLOCKS_COUNTED) {
            0 => 0,
            BLOCKS_COUNTED.. => self.slab_bytes(),
            count => u64::from(count) * self.block.size + self.slack.load(Relaxed),
        };
        (free, self.quarantined())
    }

    fn has_live(&self) -> bool {
        let all = self.blocks.capacity();
        self.is_usable() && self.blocks.count(&|_| u64::MAX, all) < all
    }

    fn pinned(&self, _backing: &Backing) -> Pinned {
        match self.quarantined() {
            0 => Pinned::default(),
            _ => Pinned { bytes: self.slab_bytes(), slabs: 1 },
        }
    }

    fn room(&self, _backing: &Backing, demand: &Demand<'_>, growth: u64) -> u64 {
        match self.quarantined() {
            0 if growth < demand.commit => 0,
            lost => self.bytes() - lost,
        }
    }
}
