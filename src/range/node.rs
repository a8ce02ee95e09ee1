//! A node, and the storage that holds the nodes.

use super::{Hot, List};
use crate::timeline::{Frontier, Timeline};

/// No node. It exists and may be written to, which saves the hot path its branches.
pub const NIL: u32 = 0;
/// The edge at which the ring starts and ends.
pub const RING: u32 = 1;

// What a node is. From `HOLES` up, the value also indexes the lists.
pub const SPARE: u32 = 0;
/// Ends a slab: only its start means anything.
pub const EDGE: u32 = 1;
/// Reserved, or on its way back to the driver.
pub const LIVE: u32 = 2;
/// Whole pages that are not committed.
pub const HOLES: u32 = 3;
pub const QUARANTINE: u32 = 4;
pub const IDLE: u32 = 5;
pub const FIRST_PENDING: u32 = 6;
/// Set for a hot list, whose index is in the other bits.
pub const HOT: u32 = 1 << 31;

/// A range that ends where the next node starts.
#[derive(Clone, Copy, Debug)]
pub struct Node {
    pub(super) start: u64,
    pub(super) prev: u32,
    pub(super) next: u32,
    /// Children in a tree; neighbours in a hot bin. While it is live, `left` says since when.
    pub(super) left: u32,
    pub(super) right: u32,
    pub(super) list: u32,
    /// Height in a tree; the bin in a hot list.
    pub(super) rank: u16,
    /// No byte of it has had a user since it was committed.
    pub(super) fresh: bool,
}

impl Node {
    pub const BLANK: Self = Self {
        start: 0,
        prev: NIL,
        next: NIL,
        left: NIL,
        right: NIL,
        list: SPARE,
        rank: 0,
        fresh: false,
    };

    /// `now` counts hand-outs. Ages wrap, which at worst makes a poor choice of place.
    #[inline(always)]
    pub(super) fn set_born(&mut self, now: u64) {
        self.left = now as u32;
    }

    /// Whether this is live, and likely to stay in the way for longer than `other`.
    #[inline(always)]
    pub(super) fn is_older(&self, other: &Self, now: u64) -> bool {
        let age = |node: &Self| match node.list {
            LIVE => (now as u32).wrapping_sub(node.left),
            EDGE => u32::MAX,
            _ => 0,
        };
        self.list == LIVE && age(self) > age(other)
    }
}

/// The metadata's home: vectors that grow, or memory that the caller supplied.
pub trait Store {
    fn nodes(&self) -> &[Node];
    fn nodes_mut(&mut self) -> &mut [Node];
    /// The index of a node that has never been used.
    fn add_node(&mut self) -> Option<u32>;

    /// For each node in a pending tree, the earliest epochs in its subtree.
    fn floors(&self) -> &[[u64; 2]];
    fn floors_mut(&mut self) -> &mut [[u64; 2]];

    /// The death frontier of a node in a pending tree. It is empty for any other free node, and
    /// not this layer's to touch for a live one.
    fn death<R>(&self, index: u32, read: impl FnOnce(&Frontier) -> R) -> R;
    fn replace_death(&mut self, index: u32, death: Frontier) -> Frontier;

    fn lists(&self) -> &[List];
    fn lists_mut(&mut self) -> &mut [List];
    /// Appends an empty list. A store that cannot has one for each set of one or two timelines.
    fn add_list(&mut self) {}

    fn hot(&self) -> &[Hot] {
        &[]
    }

    fn hot_mut(&mut self) -> (&mut [Node], &mut [Hot]) {
        (&mut [], &mut [])
    }

    /// The hot list of a timeline.
    fn hot_of(&self, _timeline: Timeline) -> Option<u32> {
        None
    }

    /// The same, made on first use if the timeline is to have one.
    fn add_hot(&mut self, _timeline: Timeline) -> Option<u32> {
        None
    }
}
