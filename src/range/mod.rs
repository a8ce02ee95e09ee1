//! The single-threaded suballocator. It has no atomics and no unsafe code.
//!
//! Every slab is cut into *nodes*, which one ring links in address order, with an edge after each
//! slab. A free node is a *fragment*, and has its own death frontier. Two fragments merge only if
//! their frontiers are equal, so idle memory never turns pending, and a failure quarantines only
//! what was touched.
//!
//! ```text
//! ring      | live | idle | A:7 | B:3 | A:9 | live | A:9 C:4 | live | idle |  hole  | edge |
//! extents          |<------ queue A ------->|      |< limbo >|      |<idle>|<holes> |
//! watches              A: 7, 9     B: 3     C: 4
//! ```
//!
//! Two indexes lead to a fragment.
//!
//! - By size. An *extent* is a run of fragments that one *holder* may use, with boundary tags at its
//!   ends. Each holder keeps its extents in size bins. A queue holds what it has freed or been
//!   ordered after, and the idle fragments beside that. *Limbo* holds every other pending fragment.
//! - By time. Each pending fragment is on the *watch list* of one timeline that it waits for, oldest
//!   first. Completion, and a search that must overlook nothing, read only the front of each list.
//!
//! A holder is a hint. Whoever takes memory checks the frontier of each fragment that it gets.
//!
//! | file | job |
//! |---|---|
//! | `steady`, `cache` | A queue takes and frees its own memory, in constant time |
//! | `resident` | The busiest queue adopts what a wait brings within its reach |
//! | `search` | Any other request: a glance at the bins, and then the exact search |
//! | `sweep` | The same in instalments, and merging when nodes run out |
//! | `carve`, `release` | Cutting a reservation out of fragments, and filing one that comes back |
//! | `extent`, `bins`, `watch` | The two indexes |
//! | `pages`, `moves` | What to commit, to give back and to map elsewhere |
//! | `quarantine` | What failed timelines may still touch |
//! | `preset` | The first state of the static profile's heap |
//! | `survey` | The accounts |
#![forbid(unsafe_code)]

mod bins;
mod cache;
mod carve;
mod extent;
#[cfg(feature = "std")]
mod moves;
mod node;
#[cfg(feature = "std")]
mod pages;
mod preset;
mod quarantine;
mod release;
mod resident;
mod search;
mod steady;
mod store;
mod survey;
mod sweep;
#[cfg(all(test, feature = "std", not(any(loom, shuttle))))]
mod tests;
mod watch;

pub use bins::Bins;
pub use carve::Claim;
#[cfg(feature = "std")]
pub use moves::Moving;
pub use node::{Holder, Node};
#[cfg(feature = "std")]
pub use pages::{Plan, Span};
pub use preset::{PRESET, Row, preset_bins, preset_nodes, preset_watches};
pub use search::{Search, Want};
pub use store::Store;
pub use survey::Totals;
pub use sweep::{Cursor, Work};
pub use watch::{Pending, Watch};

use node::{NIL, RING, State};

/// Nodes that stand for no range: `NIL` and `RING`.
pub const SENTINELS: usize = 2;
/// No range is larger.
pub const LARGEST: u64 = 1 << 47;

pub struct Ranges<S> {
    store: S,
    /// What every address and size is a multiple of.
    granule: u64,
    /// The chain of nodes that are out of use, through `next`.
    spare: u32,
    /// The queue that holds every pending fragment, all of them on its own timeline alone, if one is
    /// known to. Its extents and the idle ones are then the runs that it may use.
    sole: Holder,
    /// A range goes at the end of its run that has the older neighbour, not at the start. Fewer pages
    /// are then partly used, but more addresses are, so this pays only where pages are given back.
    by_age: bool,
    resident: resident::Resident,
    counts: survey::Counts,
    /// Where the search for neighbours to merge goes on, when nodes run out.
    merge_from: Cursor,
}

impl<S: Store> Ranges<S> {
    /// `store` holds the sentinels, both blank.
    pub fn new(store: S, granule: u64, by_age: bool) -> Self {
        let mut ranges = Self {
            store,
            granule,
            spare: NIL,
            sole: Holder::NOBODY,
            by_age,
            resident: resident::Resident::NOBODY,
            counts: survey::Counts::default(),
            merge_from: Cursor::START,
        };
        *ranges.node_mut(RING) = Node { prev: RING, next: RING, state: State::Edge, ..Node::BLANK };
        ranges
    }

    /// Adds a slab, and returns the one node that covers it. It is all idle, or all a hole.
    pub fn add_slab(&mut self, start: u64, size: u64, committed: bool) -> Option<u32> {
        self.store.add_bins();
        if !self.stock(2) {
            return None;
        }
        let whole = self.link_after(self.node(RING).prev, start, State::Withdrawn);
        self.link_after(whole, start + size, State::Edge);
        Some(if committed { self.add_fresh(whole) } else { self.settle(whole, State::Hole) })
    }

    #[inline(always)]
    fn node(&self, index: u32) -> &Node {
        self.store.node(index)
    }

    #[inline(always)]
    fn node_mut(&mut self, index: u32) -> &mut Node {
        self.store.node_mut(index)
    }

    #[inline(always)]
    fn start(&self, index: u32) -> u64 {
        self.node(index).start
    }

    #[inline(always)]
    fn end(&self, index: u32) -> u64 {
        self.start(self.node(index).next)
    }

    #[inline(always)]
    fn size(&self, index: u32) -> u64 {
        self.end(index) - self.start(index)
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
    #[inline(always)]
    fn link_after(&mut self, prev: u32, start: u64, state: State) -> u32 {
        let (new, next) = (self.spare, self.node(prev).next);
        debug_assert_ne!(new, NIL);
        self.spare = self.node(new).next;
        let node = self.node_mut(new);
        (node.start, node.prev, node.next, node.state) = (start, prev, next, state);
        self.node_mut(prev).next = new;
        self.node_mut(next).prev = new;
        new
    }

    /// Takes a node out of the ring, which adds its bytes to the node before it.
    #[inline(always)]
    fn unlink(&mut self, index: u32) {
        let Node { prev, next, .. } = *self.node(index);
        self.node_mut(prev).next = next;
        self.node_mut(next).prev = prev;
        self.retire(index);
    }

    #[inline(always)]
    fn retire(&mut self, index: u32) {
        let next = core::mem::replace(&mut self.spare, index);
        let node = self.node_mut(index);
        (node.next, node.state, node.holder) = (next, State::Spare, Holder::NOBODY);
    }
}
