//! The ways of cutting a backing into reservations, behind one interface. The fast path alone
//! tells them apart.

mod direct;
mod fixed;
mod growable;
mod heap;
mod moves;

use std::ops::Range;

pub use direct::Direct;
pub use fixed::Fixed;
pub use growable::Growables;
pub use heap::Heap;

use super::backing::{Backing, Denial};
use super::budget::Ledger;
use crate::pool::request::Place;
use crate::pool::{Lookup, Survey};
use crate::range::{Claim, Pending, Search, Want};
use crate::timeline::{Frontier, Reach, Table};
use crate::tuning::RUN;
use crate::{Error, ErrorKind, Result};

/// What an allocator is asked to grow for.
pub struct Demand<'a> {
    pub want: Want,
    /// What the backing commits for it when it has nothing.
    pub commit: u64,
    /// The memory that the new may be joined to. `None` to commit ahead of need, and hand out nothing.
    pub reach: Option<Reach<'a, Table>>,
    pub effort: Effort,
    pub place: Option<Place>,
}

/// How hard to look for the place that needs the fewest pages.
#[derive(Clone, Copy)]
pub enum Effort {
    Capped,
    Usual,
    Thorough,
}

impl Effort {
    /// The holes that a plan weighs, and the fragments beside each.
    fn bounds(self) -> (usize, usize) {
        match self {
            Self::Capped => (RUN, RUN),
            Self::Usual => (RUN, usize::MAX),
            Self::Thorough => (usize::MAX, usize::MAX),
        }
    }
}

pub enum Growth {
    /// It grew, and this is the request's part of that, unless it has to search again.
    Grew(Option<Claim>),
    /// It did not, and nothing in this range of addresses should be given back to make room.
    Denied(Denial, Range<u64>),
    /// More memory would not help: it has all that it will ever have, or the place is not free yet.
    Full,
}

impl From<Result<Option<Claim>, Denial>> for Growth {
    fn from(result: Result<Option<Claim>, Denial>) -> Self {
        result.map_or_else(|denial| Self::Denied(denial, 0..0), Self::Grew)
    }
}

/// The memory that quarantine keeps from ever going back to the driver.
#[derive(Clone, Copy, Debug, Default)]
pub struct Pinned {
    pub bytes: u64,
    pub slabs: u64,
}

pub trait Allocator {
    /// What a request for `want` is given, and what the backing has to hold for that.
    fn round(&self, want: Want) -> (Want, Want) {
        (want, want)
    }

    /// Whether it could ever serve `count` requests at once, all or none.
    fn check_count(&self, _count: u64) -> Result<()> {
        Err(Error::fixed(ErrorKind::Unsupported, "only a fixed pool serves several blocks at once"))
    }

    /// Searches for `count` ranges, and puts all but the first in `more`.
    fn take(&self, lookup: Lookup<'_, Table>, count: u32, more: &mut Vec<Claim>) -> Search;

    /// The caller then signals the notification.
    ///
    /// # Safety
    ///
    /// The caller holds the reservation, and gives it up.
    unsafe fn release(&self, index: u32, death: Frontier);

    /// If it has all the memory that it will ever have, a number that changes before a trim takes any.
    /// While that stands, a request has nothing to ask of the ledger.
    fn stocking(&self) -> Option<u32> {
        None
    }

    fn grow(&self, backing: &Backing, ledger: &mut Ledger, demand: &Demand<'_>) -> Growth;

    /// Moves free pages so that a growth of `headroom` bytes would serve, and returns whether it did.
    fn make_way(
        &self,
        _backing: &Backing,
        _demand: &Demand<'_>,
        _headroom: u64,
    ) -> Result<bool, Denial> {
        Ok(false)
    }

    /// The bytes outside `keep` that it could give back, counted up to `enough`.
    fn spare(&self, backing: &Backing, keep: &Range<u64>, enough: u64) -> u64;

    /// Gives back idle memory outside `keep`, until the pool holds `goal` bytes at most.
    fn shrink(
        &self,
        backing: &Backing,
        ledger: &mut Ledger,
        goal: u64,
        keep: &Range<u64>,
    ) -> Result<()>;

    /// Gives back the address space that it has no memory in.
    fn unreserve(&self, _backing: &Backing, _ledger: &mut Ledger) -> Result<()> {
        Ok(())
    }

    /// Reports what its free memory waits for. With `files`, it first files what has been released, has
    /// completed or has failed, and then reports every point that this did not see.
    fn pending(&self, pending: &mut Vec<Pending>, files: bool);

    /// What free memory waits for besides, which [`pending`](Self::pending) has no time to find.
    fn unreported(&self) -> Frontier {
        Frontier::new()
    }

    fn survey(&self, survey: &mut Survey);

    /// At least the bytes that are free, whether idle or pending, and the bytes in quarantine.
    fn free_and_quarantined(&self) -> (u64, u64);

    /// The free bytes within `reach`, other than a fixed pool's. It files nothing.
    fn within(&self, _reach: &Reach<'_, Table>) -> u64 {
        0
    }

    /// Whether some reservation has not yet published its release.
    fn has_live(&self) -> bool;

    fn pinned(&self, backing: &Backing) -> Pinned;

    /// The most that it could ever give a request, if its backing can commit `growth` bytes besides
    /// those that are pinned.
    fn room(&self, backing: &Backing, demand: &Demand<'_>, growth: u64) -> u64;
}
