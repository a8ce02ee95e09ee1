//! One allocator with the memory under it: what a reservation goes back to.

use std::ops::Range;
use std::sync::{Arc, OnceLock};

use super::allocator::{Allocator, Demand, Direct, Fixed, Growables, Growth, Heap};
use super::backing::Backing;
use super::budget::Ledger;
use super::door::Door;
use super::events::event;
use super::trace::Notes;
use crate::Result;
use crate::pool::Source;
use crate::range::{Pending, Want};
use crate::sync::{Notification, Os, Pins};
use crate::timeline::{Frontier, Timeline};
use crate::tuning::GRANULE;

#[allow(clippy::large_enum_variant, reason = "a box would be one more load on the fast path")]
pub enum Kind {
    Heap(Heap),
    Direct(Direct),
    Fixed(Arc<Fixed>),
    Growable(Box<Growables>),
}

#[repr(align(128))]
pub struct Shard {
    pub(super) kind: Kind,
    pub(super) notification: Arc<Notification<Os>>,
    pub(super) pins: Arc<Pins>,
    pub door: Arc<Door>,
    pub backing: Backing,
    /// Made when the pool first records a trace, or counts one of its reservations.
    pub(super) notes: OnceLock<Box<Notes>>,
}

impl Shard {
    pub(super) fn allocator(&self) -> &dyn Allocator {
        match &self.kind {
            Kind::Heap(heap) => heap,
            Kind::Direct(direct) => direct,
            Kind::Fixed(fixed) => &**fixed,
            Kind::Growable(growables) => &**growables,
        }
    }

    /// The size of the reservation that was made for `len` bytes.
    pub fn reserved_for(&self, len: u64) -> u64 {
        let want = Want { size: len.next_multiple_of(GRANULE), alignment: GRANULE };
        self.allocator().round(want).0.size
    }

    /// A growth that rolls back needs no signal: whoever it could have held up is still waiting for
    /// the ledger, and so has its own try to come.
    pub(super) fn grow(&self, ledger: &mut Ledger, demand: &Demand<'_>) -> Growth {
        let before = (ledger.committed, ledger.commits);
        let growth = self.allocator().grow(&self.backing, ledger, demand);
        let has_grown = matches!(growth, Growth::Grew(_)) && ledger.commits != before.1;
        if has_grown || ledger.committed != before.0 {
            self.notification.signal();
        }
        self.report(before.0, ledger);
        growth
    }

    /// Reports what its free memory waits for, as [`Allocator::pending`] does, and its retired places.
    pub(super) fn pending(&self, pending: &mut Vec<Pending>, files: bool) {
        self.allocator().pending(pending, files);
        if files {
            pending.extend(self.backing.retired_on());
        }
    }

    /// Gives back idle memory outside `keep`, until the pool holds `goal` bytes at most.
    pub(super) fn shrink(&self, ledger: &mut Ledger, goal: u64, keep: &Range<u64>) -> Result<()> {
        let before = ledger.committed;
        self.backing.unmap_stuck()?;
        let result = self.allocator().shrink(&self.backing, ledger, goal, keep);
        if ledger.committed != before || result.is_err() {
            self.notification.signal();
        }
        self.report(before, ledger);
        result
    }

    fn report(&self, before: u64, ledger: &Ledger) {
        let (member, after) = (self.backing.account, ledger.committed);
        if after != before {
            event!(DEBUG, member = member, from = before, to = after, "committed bytes changed");
        }
    }

    /// Out of line, so that the release of a block needs no stack frame.
    ///
    /// # Safety
    ///
    /// As for [`Source::release`].
    #[inline(never)]
    unsafe fn release_to_inbox(&self, index: u32, timeline: Timeline, epoch: u64) {
        // SAFETY: the two calls have one contract.
        unsafe { self.release(index, timeline.at(epoch).into()) };
    }
}

impl Source for Shard {
    #[inline]
    unsafe fn release(&self, index: u32, death: Frontier) {
        // SAFETY: a shard hands out only what its allocator has, and the caller gives that up.
        unsafe { self.allocator().release(index, death) };
        self.notification.signal();
    }

    #[inline]
    unsafe fn release_at(&self, index: u32, timeline: Timeline, epoch: u64) {
        // SAFETY: as in `release`.
        unsafe {
            let Kind::Fixed(fixed) = &self.kind else {
                return self.release_to_inbox(index, timeline, epoch);
            };
            fixed.blocks.release_at(index, timeline.at(epoch));
        }
        self.notification.signal();
    }

    fn shard(&self) -> Option<&Shard> {
        Some(self)
    }
}
