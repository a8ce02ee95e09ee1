//! The memory under one shard: slabs, or pages of virtual ranges. Every call to the backend's
//! [`Memory`] is here or in [`roll`](super::roll), and is made under the ledger.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::budget::{Charge, Lack, Ledger};
use super::roll::{Page, Roll};
use super::{DeviceState, SlabPolicy};
use crate::backend::{Memory, Slab, Unfinished};
use crate::pool::LARGEST_ALIGNMENT;
use crate::range::{LARGEST, Moving, Pending, Span, Want};
use crate::sync::shim::Mutex;
use crate::timeline::{Progress, Table, Timeline};
use crate::tuning::{GRANULE, RANGES_IN_BUDGETS, VIRTUAL_RANGE};
use crate::{Error, ErrorKind, Result};

/// Slabs without an address get one from here up, so that an allocator can tell them apart.
const NO_ADDRESS: u64 = 1 << 63;

pub const NO_METADATA: Error =
    Error::fixed(ErrorKind::OutOfMemory, "no host memory for a heap's metadata");

pub type Stuck = Arc<Mutex<Vec<(Slab, u64)>>>;

pub struct Backing {
    pub memory: Arc<dyn Memory>,
    pub device: Arc<DeviceState>,
    /// Its route's place in the ledger.
    pub(super) account: usize,
    /// `multiple` is a multiple of the granule, and `largest` a multiple of that.
    pub(super) policy: SlabPolicy,
    /// The unit of its virtual ranges. `None` if it takes slabs.
    pub page: Option<u64>,
    /// By the address that the allocator knows each one at.
    slabs: Mutex<BTreeMap<u64, Slab>>,
    /// The old places of pages that have moved. Only the ledger's holder changes it.
    pub(super) retired: Mutex<Vec<Moving>>,
    /// The places that the driver would not unmap, in any backing of the member. Each keeps a page
    /// that may by now lie anywhere, so while there is one, no page is given back.
    pub(super) stuck: Stuck,
    pub(super) roll: Mutex<Roll>,
}

/// Why a pool did not grow.
pub enum Denial {
    /// It may do later.
    Lack(Lack),
    Failed(Error),
}

impl Denial {
    /// The driver's answer to a request for `bytes`.
    pub fn of(error: Error, bytes: u64) -> Self {
        match error.kind() {
            ErrorKind::OutOfMemory => Self::Lack(Lack::Driver(bytes)),
            _ => Self::Failed(error),
        }
    }
}

impl From<Lack> for Denial {
    fn from(lack: Lack) -> Self {
        Self::Lack(lack)
    }
}

impl Backing {
    pub(super) fn new(
        (memory, device, stuck): (Arc<dyn Memory>, Arc<DeviceState>, Stuck),
        account: usize,
        policy: SlabPolicy,
        page: Option<u64>,
    ) -> Self {
        Self {
            memory,
            device,
            account,
            policy,
            page,
            slabs: Mutex::default(),
            retired: Mutex::default(),
            stuck,
            roll: Mutex::default(),
        }
    }

    /// The slab that holds an address, and the offset in it.
    pub fn locate(&self, address: u64) -> Option<(Slab, u64)> {
        let slabs = self.slabs.lock();
        let (start, slab) = slabs.range(..=address).next_back()?;
        Some((*slab, address - start))
    }

    /// The bytes that it commits for a range when it has nothing.
    pub(super) fn commit_for(&self, want: Want) -> Result<u64> {
        if let Some(page) = self.page {
            return Ok(want.size.next_multiple_of(page));
        }
        let SlabPolicy { smallest, largest, multiple, .. } = self.policy;
        let padding = want.alignment.saturating_sub(self.memory.alignment());
        let size = (want.size + padding).max(smallest).next_multiple_of(multiple);
        let size = self.memory.conform(size).clamp(size, 2 * LARGEST).next_multiple_of(GRANULE);
        match size <= largest {
            true => Ok(size),
            false => Err(Error::too_large(size, &"the largest slab", largest)),
        }
    }

    /// Counts `bytes` as committed, unless a limit or the device is known to have no room for them.
    pub(super) fn charge<'a>(
        &self,
        ledger: &'a mut Ledger,
        bytes: u64,
    ) -> Result<Charge<'a>, Lack> {
        let (held, headroom) = (ledger.held_by(self.account), ledger.headroom());
        let charge = ledger.charge(self.account, bytes)?;
        match (held + bytes).saturating_sub(self.memory.capacity()) {
            0 if self.memory.admits(bytes, headroom) => Ok(charge),
            0 => Err(Lack::Driver(bytes)),
            excess => Err(Lack::Driver(excess)),
        }
    }

    /// The most that the device could give it besides what it has, if that is known.
    pub(super) fn spare_capacity(&self, ledger: &Ledger) -> Option<u64> {
        let capacity = Some(self.memory.capacity()).filter(|&capacity| capacity != u64::MAX)?;
        Some(capacity.saturating_sub(ledger.held_by(self.account)))
    }

    /// Obtains a slab, and gives it back if `place` cannot put it to use at the address it is given.
    pub(super) fn add_slab<T>(
        &self,
        ledger: &mut Ledger,
        size: u64,
        place: impl FnOnce(u64) -> Option<T>,
    ) -> Result<T, Denial> {
        let mut charge = self.charge(ledger, size)?;
        let slab = self.memory.allocate(size).map_err(|error| Denial::of(error, size))?;
        match self.enrol(charge.ledger, slab, (size, self.memory.alignment()), place) {
            Ok(placed) => {
                charge.confirm(1, size);
                Ok(placed)
            }
            Err(error) => {
                // SAFETY: the slab is new, and was not put to use.
                _ = self.device.give_back(slab, || unsafe { self.memory.release(slab) });
                Err(Denial::of(error, size))
            }
        }
    }

    /// Gives back the slab that holds `address`. After an error it stays.
    ///
    /// # Safety
    ///
    /// Nobody has any of it, and all work on it has completed.
    pub(super) unsafe fn remove_slab(&self, ledger: &mut Ledger, address: u64) -> Result<()> {
        let Some((slab, offset)) = self.locate(address) else { return Ok(()) };
        // SAFETY: it came from this memory, and the caller vouches that nothing touches it.
        self.device.give_back(slab, || unsafe { self.memory.release(slab) })?;
        ledger.refund(self.account, slab.size());
        self.forget(ledger, address - offset);
        Ok(())
    }

    /// Reserves a virtual range with room for `want`, and tells `place` its address and size. Address
    /// space may be short, so it settles for less than it would like.
    pub(super) fn add_range(
        &self,
        ledger: &mut Ledger,
        (want, page): (Want, u64),
        place: impl FnOnce(u64, u64) -> Option<u32>,
    ) -> Result<()> {
        let least = (want.size + want.alignment.saturating_sub(page)).next_multiple_of(page);
        let budget = ledger.committed + ledger.headroom();
        let mut size = budget.saturating_mul(RANGES_IN_BUDGETS).min(VIRTUAL_RANGE);
        let range = loop {
            size = size.next_multiple_of(page).max(least);
            match self.memory.reserve(size) {
                Err(error) if error.kind() == ErrorKind::OutOfMemory && size > least => size /= 8,
                reserved => break reserved?,
            }
        };
        self.keep_range(ledger, range, (size, page), |start| place(start, size)).map(drop)
    }

    /// Takes a range that has just been reserved, and gives it back if `place` cannot put it to use.
    pub(super) fn keep_range<T>(
        &self,
        ledger: &mut Ledger,
        range: Slab,
        (size, page): (u64, u64),
        place: impl FnOnce(u64) -> Option<T>,
    ) -> Result<T> {
        self.enrol(ledger, range, (size, page), place).inspect_err(|_| {
            // SAFETY: the range is new, and was not put to use.
            _ = self.device.give_back(range, || unsafe { self.memory.unreserve(range) });
        })
    }

    /// Gives back the virtual range that starts at `start`, and forgets it whatever the answer.
    ///
    /// # Safety
    ///
    /// None of its pages is committed, and the allocator has forgotten it.
    pub(super) unsafe fn remove_range(&self, ledger: &mut Ledger, start: u64) -> Result<()> {
        let Some((range, _)) = self.locate(start) else { return Ok(()) };
        self.forget(ledger, start);
        // SAFETY: it came from this memory, and the caller vouches that it is empty.
        self.device.give_back(range, || unsafe { self.memory.unreserve(range) })
    }

    /// Commits the pages of `span` in one step. After an error, only those that it says are left count.
    ///
    /// # Safety
    ///
    /// They lie in one of the ranges, and none is committed.
    pub(super) unsafe fn commit(
        &self,
        charge: &mut Charge<'_>,
        span: Span,
    ) -> Result<(), Unfinished> {
        let ((range, offset), page) = self.locate(span.start).zip(self.page).ok_or(NO_METADATA)?;
        // SAFETY: the range came from this memory, and the caller vouches for the pages.
        let result = unsafe { self.memory.commit_run(&range, offset, span.size / page) };
        let pages = span.size / page;
        let (done, left) =
            result.as_ref().map_or_else(|it| (it.done, it.left), |()| (pages, pages));
        charge.confirm(done.max(left), page);
        (left..done).for_each(|_| charge.ledger.refund(self.account, page));
        result.map(|()| self.roll.lock().set(span, page, Page::Awake))
    }

    /// Gives back the page at `address`. After an error it stays.
    ///
    /// # Safety
    ///
    /// It is committed, nobody has any of it, and all work on it has completed.
    pub(super) unsafe fn decommit(&self, ledger: &mut Ledger, address: u64) -> Result<()> {
        let ((range, offset), page) = self.locate(address).zip(self.page).ok_or(NO_METADATA)?;
        if self.roll.lock().remove(address) == Some(Page::Asleep) {
            ledger.write_off(self.account, page);
            return Ok(());
        }
        // SAFETY: the range came from this memory, and the caller vouches for the page.
        unsafe { self.memory.decommit(&range, offset) }?;
        ledger.refund(self.account, page);
        Ok(())
    }

    /// Maps the pages of `from` side by side at `address` too, in one step.
    ///
    /// # Safety
    ///
    /// They are committed, and the places from `address` on lie in one range and are not.
    pub(super) unsafe fn remap(&self, from: &[Moving], address: u64) -> Result<(), Unfinished> {
        let from = from.iter().flat_map(|moving| self.pages(moving.span)).collect::<Vec<_>>();
        // SAFETY: the two calls have one contract.
        unsafe { self.remap_pages(&from, address) }
    }

    /// The same for pages of any backing that has this memory.
    ///
    /// # Safety
    ///
    /// As for [`remap`](Self::remap).
    pub(super) unsafe fn remap_pages(
        &self,
        from: &[(Slab, u64)],
        address: u64,
    ) -> Result<(), Unfinished> {
        let ((range, offset), page) = self.locate(address).zip(self.page).ok_or(NO_METADATA)?;
        // SAFETY: all the ranges came from this memory, and the caller vouches for the pages.
        unsafe { self.memory.remap(from, &range, offset) }.inspect_err(|unfinished| {
            self.stuck.lock().extend((0..unfinished.left).map(|at| (range, offset + at * page)));
        })?;
        let span = Span { node: 0, start: address, size: from.len() as u64 * page };
        self.roll.lock().set(span, page, Page::Awake);
        Ok(())
    }

    /// Removes the old mappings of pages that have moved.
    ///
    /// # Safety
    ///
    /// The span is retired, and all work on it has completed.
    pub(super) unsafe fn unmap(&self, span: Span) -> Result<()> {
        self.roll.lock().remove_all(span);
        // SAFETY: the caller vouches for the pages.
        unsafe { self.unmap_places(self.pages(span)) }
    }

    /// Tries again with the places that are stuck. They stay out of use in any case.
    pub(super) fn unmap_stuck(&self) -> Result<()> {
        let stuck = std::mem::take(&mut *self.stuck.lock());
        // SAFETY: a place is stuck only once nothing touches it.
        unsafe { self.unmap_places(stuck.into_iter()) }
    }

    /// From the first that fails on, they are stuck.
    unsafe fn unmap_places(&self, mut places: impl Iterator<Item = (Slab, u64)>) -> Result<()> {
        while let Some((range, offset)) = places.next() {
            // SAFETY: the range came from this memory, and the caller vouches for the place.
            if let Err(error) = unsafe { self.memory.unmap(&range, offset) } {
                self.stuck.lock().extend([(range, offset)].into_iter().chain(places));
                return Err(error);
            }
        }
        Ok(())
    }

    /// The range of each page in `span`, and its offset there.
    pub(super) fn pages(&self, span: Span) -> impl Iterator<Item = (Slab, u64)> + use<> {
        let located = self.locate(span.start).zip(self.page).into_iter();
        located.flat_map(move |((range, offset), page)| {
            (0..span.size / page).map(move |at| (range, offset + at * page))
        })
    }

    /// What the retired places wait for, on each timeline that is under way.
    pub(super) fn retired_on(&self) -> impl Iterator<Item = Pending> + use<> {
        let mut all = BTreeMap::<Timeline, (u64, u64)>::new();
        for point in self.retired.lock().iter().flat_map(|moving| moving.death.points()) {
            let ((has_failed, completed), epoch) = (Table.state(point.timeline()), point.epoch());
            if !has_failed && completed < epoch {
                let (first, last) = all.entry(point.timeline()).or_insert((epoch, epoch));
                (*first, *last) = (epoch.min(*first), epoch.max(*last));
            }
        }
        all.into_iter().map(|(line, (first, last))| Pending {
            next: line.at(first),
            last,
            bytes: 0,
        })
    }

    /// Checks what the backend gave, and lists it for as long as `place` has a use for it.
    fn enrol<T>(
        &self,
        ledger: &mut Ledger,
        slab: Slab,
        (size, alignment): (u64, u64),
        place: impl FnOnce(u64) -> Option<T>,
    ) -> Result<T> {
        let mut slabs = self.slabs.lock();
        let start = slab.address().unwrap_or_else(|| {
            slabs.range(NO_ADDRESS..).fold(NO_ADDRESS, |free, (&start, slab)| {
                match free + size <= start {
                    true => free,
                    false => (start + slab.size()).next_multiple_of(LARGEST_ALIGNMENT),
                }
            })
        });
        if slab.size() != size
            || start == 0
            || !start.is_multiple_of(alignment)
            || start > u64::MAX - 4 * LARGEST
        {
            let text = format!(
                "asked for {size} bytes aligned to {alignment}, the backend gave {slab:x?}"
            );
            return Err(Error::new(ErrorKind::Failed, text));
        }
        slabs.insert(start, slab);
        drop(slabs);
        self.device.list(&slab);
        ledger.count_slab(self.account, true);
        place(start).ok_or_else(|| {
            self.forget(ledger, start);
            NO_METADATA
        })
    }

    fn forget(&self, ledger: &mut Ledger, start: u64) {
        self.slabs.lock().remove(&start);
        ledger.count_slab(self.account, false);
    }
}
