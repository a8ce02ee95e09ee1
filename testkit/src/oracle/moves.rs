//! Pages that change their address. What was pending on them still is.

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;

use super::{Chunk, Clock, Oracle, Touched, overlap};

#[derive(Debug, Default)]
pub(super) struct Moves {
    /// Retired pages that have no new place yet, oldest first, with what was released on them.
    under_way: VecDeque<(Chunk, Vec<Touched>)>,
    /// The work that may touch each old place.
    retired: BTreeMap<u64, Clock>,
}

impl Oracle {
    /// The page at `start` is going to move.
    pub fn retire(&mut self, start: u64) {
        let chunk = self.chunks.remove(&start).expect("the page was committed");
        let page = &chunk.range;
        let held = self.live.values().find(|live| overlap(&live.range, page));
        assert!(held.is_none(), "promise 1: {held:x?} was moved");
        let clip = |gone: &Touched| Touched {
            range: gone.range.start.max(page.start)..gone.range.end.min(page.end),
            ..gone.clone()
        };
        let pieces = self.released.iter().filter(|it| overlap(&it.range, page)).map(clip).collect();
        let work = self.exhume(page).unwrap_or_default().work;
        self.moves.retired.insert(start, work);
        self.moves.under_way.push_back((chunk, pieces));
    }

    /// The oldest retired page is now at `start`, in the virtual range `slab`.
    pub fn remap(&mut self, start: u64, slab: u64) {
        assert!(!self.moves.retired.contains_key(&start), "{start:x} is still mapped");
        let (chunk, pieces) = self.moves.under_way.pop_front().expect("a page was retired");
        let old = chunk.range.start;
        let shift = |range: Range<u64>| range.start - old + start..range.end - old + start;
        self.released.extend(pieces.into_iter().map(|it| Touched { range: shift(it.range), ..it }));
        self.chunks.insert(start, Chunk { range: shift(chunk.range), slab, ..chunk });
    }

    /// The old mapping at `start` has gone.
    pub fn unmap(&mut self, start: u64) {
        let work = self.moves.retired.remove(&start).expect("the place was retired");
        assert!(self.is_safe(&work, None), "promise 2: {start:x} was unmapped ahead of {work:?}");
    }
}
