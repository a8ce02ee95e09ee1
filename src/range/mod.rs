//! The single-threaded suballocator. It has no atomics and no unsafe code.
//!
//! Every slab is cut into *nodes*, which one ring links in address order, with an edge node after
//! each slab. A free node is also in exactly one *list*, chosen by its death frontier:
//!
//! ```text
//! ring    | live | idle |  A:7  | A:9 | live | B:2 C:4 |   hole   | edge | ...
//!                    |      |      |              |          |
//! lists            IDLE   tree A  hot A       tree B,C     HOLES
//! ```
//!
//! - A *tree* holds the nodes that wait for the same one or two timelines, by size. Each subtree
//!   knows its earliest epochs, so a search skips all that the requester may not use in one step.
//! - A queue's *hot* list holds its newest epoch's nodes, in bins that take constant time.
//!
//! Two neighbours are merged on release if and only if their frontiers are equal, so merging never
//! hides a range from anyone. A request that no one node can serve takes a *run* of neighbours that
//! it may use, and its birth is their join.
//!
//! One shortcut is stricter. While nobody else has had a use for a queue's frees, its small hot nodes
//! move up to each new epoch, instead of to a tree where they could not merge with later frees, and
//! small idle nodes join them.
#![forbid(unsafe_code)]

mod bins;
mod carve;
mod fit;
mod hot;
mod lists;
mod node;
#[cfg(feature = "std")]
mod pages;
mod runs;
mod search;
mod survey;
#[cfg(all(test, feature = "std", not(loom)))]
mod tests;
mod tree;
mod warmth;

pub use carve::Claim;
pub use hot::Hot;
pub use lists::List;
pub use node::{Node, Store};
#[cfg(feature = "std")]
pub use pages::{Plan, Span};
pub use search::{Cursor, Search, Want, Work};
pub use survey::{Pending, Totals};

use node::{EDGE, NIL, RING, SPARE};

/// Nodes that stand for no range: `NIL` and `RING`.
pub const SENTINELS: usize = 2;
/// Lists that every store starts with.
pub const BUILT_IN_LISTS: usize = node::FIRST_PENDING as usize;
/// No range is larger.
pub const LARGEST: u64 = 1 << 47;

pub struct Ranges<S> {
    store: S,
    /// What every address and size is a multiple of.
    granule: u64,
    /// The chain of nodes that are out of use, through `next`.
    spare: u32,
    /// Where the search for neighbours to merge goes on, when nodes run out.
    thrift: Cursor,
    /// Counts the times that a node was put in a list for some timelines.
    moves: u64,
    /// A range goes at the end of its gap that has the older neighbour, not at the start. Fewer pages
    /// are then partly used, but more addresses are, so this pays only where pages are given back.
    by_age: bool,
    handed_out: u64,
    live: u64,
    live_bytes: u64,
    /// Take the writes to an index that a store does not have, so that no access can panic.
    scratch: (Node, List),
}

impl<S: Store> Ranges<S> {
    /// `store` holds the sentinels and the built-in lists, all blank.
    pub fn new(store: S, granule: u64) -> Self {
        let mut ranges = Self {
            store,
            granule,
            spare: NIL,
            thrift: Cursor::START,
            moves: 0,
            by_age: false,
            handed_out: 0,
            live: 0,
            live_bytes: 0,
            scratch: (Node::BLANK, List::EMPTY),
        };
        *ranges.node_mut(RING) = Node { prev: RING, next: RING, list: EDGE, ..Node::BLANK };
        ranges
    }

    #[cfg(feature = "std")]
    pub fn placing_by_age(self, by_age: bool) -> Self {
        Self { by_age, ..self }
    }

    /// Adds a slab, and returns the one node that covers it. It is all idle, or all a hole.
    pub fn add_slab(&mut self, start: u64, size: u64, committed: bool) -> Option<u32> {
        if !self.stock(2) {
            return None;
        }
        let list = if committed { node::IDLE } else { node::HOLES };
        let whole = self.insert_after(self.node(RING).prev, start, list);
        self.insert_after(whole, start + size, EDGE);
        self.node_mut(whole).fresh = true;
        self.enter(whole);
        Some(whole)
    }

    /// Changes whenever the answer of [`pending`](Self::pending) may have grown.
    pub fn moves(&self) -> u64 {
        self.moves
    }

    pub fn handed_out(&self) -> u64 {
        self.handed_out
    }

    pub fn live(&self) -> u64 {
        self.live
    }

    #[inline]
    fn node(&self, index: u32) -> &Node {
        self.store.nodes().get(index as usize).unwrap_or(&Node::BLANK)
    }

    #[inline]
    fn node_mut(&mut self, index: u32) -> &mut Node {
        self.store.nodes_mut().get_mut(index as usize).unwrap_or(&mut self.scratch.0)
    }

    #[inline]
    fn end(&self, index: u32) -> u64 {
        self.node(self.node(index).next).start
    }

    #[inline]
    fn size(&self, index: u32) -> u64 {
        self.end(index) - self.node(index).start
    }

    /// Makes sure of `count` spare nodes, if the store has that many left.
    fn stock(&mut self, count: u32) -> bool {
        let (mut at, mut have) = (self.spare, 0);
        while have < count && at != NIL {
            (at, have) = (self.node(at).next, have + 1);
        }
        (have..count).all(|_| self.store.add_node().map(|new| self.retire(new)).is_some())
    }

    /// Links a spare node into the ring. The caller has stocked one.
    fn insert_after(&mut self, prev: u32, start: u64, list: u32) -> u32 {
        let (new, next) = (self.spare, self.node(prev).next);
        self.spare = self.node(new).next;
        *self.node_mut(new) = Node { start, prev, next, list, ..Node::BLANK };
        self.node_mut(prev).next = new;
        self.node_mut(next).prev = new;
        new
    }

    /// Takes a node out of the ring, which adds its bytes to the node before it.
    fn unlink(&mut self, index: u32) {
        let Node { prev, next, .. } = *self.node(index);
        self.node_mut(prev).next = next;
        self.node_mut(next).prev = prev;
        self.retire(index);
    }

    fn retire(&mut self, index: u32) {
        *self.node_mut(index) = Node { next: self.spare, list: SPARE, ..Node::BLANK };
        self.spare = index;
    }
}
