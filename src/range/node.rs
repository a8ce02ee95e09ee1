//! One range of a slab, and what it can be.

use crate::timeline::{Point, Timeline};

/// No node. It exists and may be written to, which saves the lists their branches.
pub const NIL: u32 = 0;
/// The edge at which the ring starts and ends.
pub const RING: u32 = 1;

/// A node's links in the bins of its holder, if it is the first of an extent.
pub const BY_SIZE: usize = 0;
/// Its links on a watch list, if it is pending. An idle fragment has no use for those, and is in the
/// bins of [`Holder::ABSORBED`] by them while a queue holds it.
pub const BY_TIME: usize = 1;

/// From `Fresh` up, a node is a fragment.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum State {
    /// Not in the ring.
    Spare,
    /// Ends a slab: only its start means anything.
    Edge,
    Live,
    /// Neither reserved nor in an extent: cached, or out of use for the driver's sake.
    Withdrawn,
    Quarantined,
    /// Whole pages that are not committed.
    Hole,
    /// Idle, and no byte of it has had a user since it was committed.
    Fresh,
    Idle,
    /// Waits for its point.
    Pending,
    /// Waits for several timelines. The store has its frontier, and its point is one of those.
    Wide,
}

/// Whose bins an extent is in.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Holder(pub u16);

impl Holder {
    /// Idle fragments with no queue's extent beside them, one to an extent.
    pub const IDLE: Self = Self(0);
    /// Pending fragments that no queue holds, one to an extent.
    pub const LIMBO: Self = Self(1);
    pub const HOLES: Self = Self(2);
    /// Not a holder of extents: its bins show everybody the idle fragments in queues' extents.
    pub const ABSORBED: Self = Self(3);
    pub const FIRST_QUEUE: Self = Self(4);
    pub const NOBODY: Self = Self(u16::MAX);

    #[inline(always)]
    pub fn is_queue(self) -> bool {
        (Self::FIRST_QUEUE.0..Self::NOBODY.0).contains(&self.0)
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Links {
    pub before: u32,
    pub after: u32,
}

/// A range that ends where the next node starts.
#[derive(Clone, Copy, Debug)]
pub struct Node {
    pub(super) start: u64,
    /// With `timeline`, the point that a pending fragment is watched at. While the node is live, the
    /// count of hand-outs at its birth.
    pub(super) epoch: u64,
    pub(super) timeline: Timeline,
    pub(super) prev: u32,
    pub(super) next: u32,
    /// The boundary tag: at either end of an extent, the node at the other.
    pub(super) other_end: u32,
    pub(super) links: [Links; 2],
    /// The bin that each pair of links is in.
    pub(super) bins: [u16; 2],
    /// `NOBODY` if and only if it is in no extent.
    pub(super) holder: Holder,
    pub(super) state: State,
    /// It came out of order, and so was put at the front of its watch list.
    pub(super) is_unsorted: bool,
}

impl Node {
    pub const BLANK: Self = Self {
        start: 0,
        epoch: 0,
        timeline: Timeline::NONE,
        prev: NIL,
        next: NIL,
        other_end: NIL,
        links: [Links { before: NIL, after: NIL }; 2],
        bins: [0; 2],
        holder: Holder::NOBODY,
        state: State::Spare,
        is_unsorted: false,
    };

    #[inline(always)]
    pub(super) fn point(&self) -> Point {
        self.timeline.at(self.epoch)
    }

    #[inline(always)]
    pub(super) fn is_fragment(&self) -> bool {
        self.state >= State::Fresh
    }

    #[inline(always)]
    pub(super) fn is_idle(&self) -> bool {
        matches!(self.state, State::Fresh | State::Idle)
    }

    #[inline(always)]
    pub(super) fn is_pending(&self) -> bool {
        self.state >= State::Pending
    }

    /// Whether this is live, and likely to stay in the way for longer than `other`.
    #[inline(always)]
    pub(super) fn is_older(&self, other: &Self) -> bool {
        self.state == State::Live
            && match other.state {
                State::Live => self.epoch < other.epoch,
                State::Edge => false,
                _ => true,
            }
    }
}
