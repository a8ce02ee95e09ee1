//! Equal blocks of the caller's arena.

use core::fmt;
use core::mem::MaybeUninit;

use super::metadata::{Metadata, room_for};
use super::{Arena, Common, common_methods};
use crate::pool::{self, Block, Epochs, Source, Survey, Taken, check_block, check_count, classify};
use crate::range::Claim;
use crate::sync::shim::const_fn;
use crate::timeline::{Progress, Reach};
use crate::{Capabilities, Error, Frontier, Notification, Outcome, Platform, Point, Properties};
use crate::{Request, Reservation, Result, Resume, Stats, Timeline};

/// The bytes of metadata that a [`Fixed`] pool of this many blocks needs, at any address.
pub const fn fixed_metadata_size(blocks: usize) -> usize {
    room_for::<Block<Epochs>>(blocks)
}

pub(super) const fn count_blocks(arena: Arena, block_size: u64) -> Result<usize, &'static str> {
    if let Err(cause) = arena.check() {
        return Err(cause);
    }
    let count = if let Some(count) = arena.size.checked_div(block_size) { count } else { 0 };
    if count * block_size != arena.size || block_size & (arena.alignment - 1) != 0 {
        return Err("the arena is not a whole number of aligned blocks");
    }
    match check_count(count) {
        Ok(()) => Ok(count as usize),
        Err(cause) => Err(cause),
    }
}

/// Equal blocks. Acquiring and releasing are both lock-free.
pub struct Fixed<'m, P: Platform> {
    blocks: pool::Fixed<&'m [Block<Epochs>]>,
    block_size: u64,
    common: Common<P>,
}

impl<'m, P: Platform> Fixed<'m, P> {
    /// Cuts the arena into blocks of `block_size`.
    ///
    /// # Errors
    ///
    /// [`Invalid`](crate::ErrorKind::Invalid) if the arena breaks its rules, if it is not a whole
    /// number of aligned blocks, if those are 2²⁴ − 1 or more, or if `metadata` is shorter than
    /// [`fixed_metadata_size`].
    pub fn new(arena: Arena, block_size: u64, metadata: &'m mut [MaybeUninit<u8>]) -> Result<Self> {
        let count = count_blocks(arena, block_size).map_err(Error::invalid)?;
        let on_the_next = |at| Block::on((at + 1 < count).then_some(at as u32 + 1), Epochs::new());
        Ok(Self::over(arena, block_size, Metadata(metadata).array(count, on_the_next)?))
    }

    const_fn! {
        /// Each of `blocks` lies on the next.
        pub(super) fn over(arena: Arena, block_size: u64, blocks: &'m [Block<Epochs>]) -> Self {
            Self { blocks: pool::Fixed::stocked(blocks), block_size, common: Common::new(arena) }
        }
    }

    /// Tries once for one block, for a requester that is ordered after `requester`.
    ///
    /// # Errors
    ///
    /// The request can never succeed: [`Invalid`](crate::ErrorKind::Invalid) for its alignment,
    /// [`TooLarge`](crate::ErrorKind::TooLarge), or [`Quarantined`](crate::ErrorKind::Quarantined).
    /// A request whose work is capped is not checked against quarantine.
    #[inline]
    pub fn acquire(
        &self,
        request: impl Into<Request>,
        requester: &Frontier,
    ) -> Result<Outcome<Reservation<'_>>> {
        let request = request.into();
        check_block(&request, self.block_size, self.common.arena.alignment)?;
        if request.size == 0 {
            return Ok(Outcome::Fresh(Reservation::empty()));
        }
        match self.blocks.take_known(requester, &self.common.timelines) {
            Some((index, birth)) => {
                let address = self.address(index.into());
                // SAFETY: the block has just been handed out.
                Ok(Outcome::Reused(unsafe {
                    Reservation::born_at(self, index, address, self.block_size, birth)
                }))
            }
            None if request.work.is_capped() => Ok(self.search_capped(&request, requester)),
            None => self.search(request.allows_wait(), requester),
        }
    }

    fn search_capped(&self, request: &Request, requester: &Frontier) -> Outcome<Reservation<'_>> {
        let Common { timelines: progress, notification, outcomes, .. } = &self.common;
        let take = |reach: &dyn Fn(Timeline) -> u64, thorough| {
            self.blocks.take_capped(&reach, thorough, request.work, notification)
        };
        let safe = |timeline| progress.reach(timeline, requester.epoch(timeline));
        let taken = match request.allows_wait() {
            false => take(&safe, Some(request.resume)),
            // There is one cursor, so only the wider search is thorough.
            true => match take(&safe, None) {
                Ok(None) => take(&|line| progress.reach(line, u64::MAX), Some(request.resume)),
                other => other.map_err(|_| request.resume),
            },
        };
        match taken.map(|taken| self.next(&mut taken?, requester)) {
            Ok(next) => next.unwrap_or_else(|| outcomes.count(Outcome::Exhausted)),
            Err(cursor) => Outcome::CallAgain(Resume(cursor)),
        }
    }

    fn search(&self, may_wait: bool, requester: &Frontier) -> Result<Outcome<Reservation<'_>>> {
        let progress = &self.common.timelines;
        let mut taken =
            self.take(1, &|timeline| progress.reach(timeline, requester.epoch(timeline)))?;
        if taken.is_none() && may_wait {
            taken = self.take(1, &|timeline| progress.reach(timeline, u64::MAX))?;
        }
        let next = taken.and_then(|mut taken| self.next(&mut taken, requester));
        Ok(next.unwrap_or_else(|| self.common.outcomes.count(Outcome::Exhausted)))
    }

    /// Fills every place in `blocks`, or none and returns `false`. No block needs a wait. A
    /// reservation that was in a place is released when that is filled.
    ///
    /// # Errors
    ///
    /// [`TooLarge`](crate::ErrorKind::TooLarge) or [`Quarantined`](crate::ErrorKind::Quarantined) if
    /// there can never be that many.
    pub fn acquire_many<'p>(
        &'p self,
        blocks: &mut [Option<Reservation<'p>>],
        requester: &Frontier,
    ) -> Result<bool> {
        let progress = &self.common.timelines;
        let safe = |timeline| progress.reach(timeline, requester.epoch(timeline));
        let Some(mut taken) = self.take(blocks.len() as u64, &safe)? else {
            drop(self.common.outcomes.count(Outcome::<()>::Exhausted));
            return Ok(false);
        };
        for place in blocks {
            *place = self.next(&mut taken, requester).and_then(Outcome::granted);
        }
        Ok(true)
    }

    fn take(&self, count: u64, reach: &dyn Fn(Timeline) -> u64) -> Result<Option<Taken>> {
        let (size, all) = (count.saturating_mul(self.block_size), self.common.arena.size);
        if size > all {
            return Err(Error::too_large(size, &"the arena", all));
        }
        let taken = self.blocks.take(count as u32, &reach, &self.common.notification);
        if taken.is_none() {
            let lost = u64::from(self.blocks.quarantined(&self.common.timelines)) * self.block_size;
            if size + lost > all {
                return Err(Error::quarantined(size, all.saturating_sub(lost)));
            }
        }
        Ok(taken)
    }

    fn next(&self, taken: &mut Taken, requester: &Frontier) -> Option<Outcome<Reservation<'_>>> {
        let progress = &self.common.timelines;
        let safe = Reach::new(requester, progress);
        let claim = self.blocks.hand_out(taken, progress)?;
        let claim = Claim { address: self.address(claim.address), ..claim };
        // SAFETY: the block has just been handed out.
        let wrap = |claim| unsafe { Reservation::new(self, claim, self.block_size) };
        Some(self.common.outcomes.count(classify(claim, &safe, wrap)))
    }

    #[inline]
    fn address(&self, block: u64) -> u64 {
        self.common.arena.address + block * self.block_size
    }

    /// The requests that it can serve.
    pub fn capabilities(&self) -> Capabilities {
        let alignment = self.common.arena.alignment;
        Capabilities {
            properties: Properties::ANY,
            smallest: 0,
            largest: self.block_size,
            alignment,
            largest_alignment: alignment,
        }
    }

    fn survey(&self) -> Survey {
        let mut survey = Survey::default();
        self.blocks.survey(self.block_size, true, &self.common.timelines, &mut survey);
        survey
    }

    /// Free blocks keep their frontiers, so there is nothing to do when a timeline recovers.
    fn refile(&self) {}

    common_methods!();
}

impl<P: Platform> Source for Fixed<'_, P> {
    #[inline]
    unsafe fn release(&self, index: u32, death: Frontier) {
        // A timeline that is not the caller's has failed, so the other points no longer matter.
        let stranger = death.points().last().filter(|last| last.timeline().0 >= Timeline::OWN);
        // SAFETY: the caller holds this block's reservation, and gives it up.
        unsafe {
            match stranger {
                Some(&point) => self.blocks.release_at(index, point),
                None => self.blocks.release(index, death),
            }
        }
        self.common.notification.signal();
    }

    #[inline]
    unsafe fn release_at(&self, index: u32, timeline: Timeline, epoch: u64) {
        // SAFETY: the caller holds this block's reservation, and gives it up.
        unsafe { self.blocks.release_at(index, timeline.at(epoch)) };
        self.common.notification.signal();
    }
}

impl<P: Platform> fmt::Debug for Fixed<'_, P> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Fixed")
            .field("arena", &self.common.arena)
            .field("block_size", &self.block_size)
            .finish_non_exhaustive()
    }
}
