//! A heap of one idle slab, with a watch for each of the caller's timelines. It is laid out by
//! `const` functions, so that it can live in a `static`.

use super::node::{BY_SIZE, BY_TIME, Holder, Links, NIL, Node, RING, State};
use super::{Bins, Cursor, Ranges, SENTINELS, Watch, resident, survey};
use crate::timeline::Timeline;

const WATCHES: usize = Timeline::OWN as usize;
const SLAB: u32 = (SENTINELS + WATCHES) as u32;
const EDGE: u32 = SLAB + 1;

/// The first nodes of a store.
pub const PRESET: usize = EDGE as usize + 1;

/// Those nodes, for `size` bytes at `start`.
pub const fn preset_nodes(start: u64, size: u64) -> [Node; PRESET] {
    let mut nodes = [Node::BLANK; PRESET];
    let mut at = SENTINELS;
    while at < SENTINELS + WATCHES {
        nodes[at].start = u64::MAX;
        nodes[at].links[BY_TIME] = Links { before: at as u32, after: at as u32 };
        at += 1;
    }
    let edge = Node { state: State::Edge, ..Node::BLANK };
    nodes[RING as usize] = Node { prev: EDGE, next: SLAB, ..edge };
    nodes[EDGE as usize] = Node { start: start + size, prev: SLAB, next: RING, ..edge };
    let slab = &mut nodes[SLAB as usize];
    (slab.start, slab.prev, slab.next, slab.other_end) = (start, RING, EDGE, SLAB);
    (slab.state, slab.holder) = (State::Fresh, Holder::IDLE);
    slab.bins[BY_SIZE] = Bins::<Row>::bin_of(size) as u16;
    nodes
}

/// Four bins for each doubling of size, which small targets have room for.
pub type Row = [u32; 4];

pub const fn preset_bins(holder: Holder, size: u64) -> Bins<Row> {
    if holder.0 == Holder::IDLE.0 { Bins::holding(SLAB, size) } else { Bins::EMPTY }
}

/// By timeline.
pub const fn preset_watches() -> [Watch; WATCHES] {
    let (mut watches, mut at) = ([Watch::BLANK; WATCHES], 0);
    while at < WATCHES {
        watches[at].timeline = Timeline(at as u32);
        watches[at].sentinel = (SENTINELS + at) as u32;
        at += 1;
    }
    watches
}

impl<S> Ranges<S> {
    /// `store` holds those nodes, bins and watches.
    pub const fn preset(store: S, granule: u64, size: u64) -> Self {
        Self {
            store,
            granule,
            spare: NIL,
            sole: Holder::NOBODY,
            by_age: false,
            resident: resident::Resident::NOBODY,
            counts: survey::Counts::all_idle(size),
            merge_from: Cursor::START,
        }
    }
}
