//! A heap over the caller's arena.

use core::fmt;
use core::mem::MaybeUninit;

use super::metadata::{Metadata, room_for};
use super::{Arena, Common, TIMELINES, common_methods};
use crate::pool::{self, Cells, Death, Flat, LARGEST_ALIGNMENT, Lookup, Source, Survey, classify};
use crate::range::{
    Bins, Cursor, Holder, Node, PRESET, Ranges, Row, SENTINELS, Search, Store, Want, Watch,
};
use crate::range::{preset_bins, preset_nodes, preset_watches};
use crate::sync::shim::{AtomicU32, const_fn};
use crate::timeline::Reach;
use crate::{Capabilities, Error, Frontier, Notification, Outcome, Platform, Point, Properties};
use crate::{Request, Reservation, Result, Resume, Stats, Timeline};

/// With no holes and no queues, the holders are the idle one and limbo.
const HOLDERS: usize = 2;

/// Each reservation, a free range on either side of each, the edge, and the head of each timeline's
/// watch list. Four more make sure that when these run out, there are free neighbours to merge away
/// from the range being reserved and from the largest idle one.
const fn nodes_for(reservations: usize) -> usize {
    reservations.saturating_mul(2).saturating_add(SENTINELS + TIMELINES + 6)
}

pub(super) const fn count_nodes(arena: Arena, reservations: usize) -> Result<usize, &'static str> {
    match arena.check() {
        Ok(()) if reservations != 0 && reservations <= 1 << 29 => Ok(nodes_for(reservations)),
        Ok(()) => Err("a heap serves from 1 to 2^29 reservations"),
        Err(cause) => Err(cause),
    }
}

/// The bytes of metadata that a [`Heap`] of this many reservations needs, at any address.
pub const fn heap_metadata_size(reservations: usize) -> usize {
    let nodes = nodes_for(reservations);
    room_for::<Node>(nodes)
        .saturating_add(room_for::<Death<Flat>>(nodes))
        .saturating_add(room_for::<AtomicU32>(nodes))
        .saturating_add(room_for::<Bins<Row>>(HOLDERS))
}

#[derive(Clone, Copy)]
pub(super) struct Slices<'m> {
    pub deaths: &'m [Death<Flat>],
    pub links: &'m [AtomicU32],
}

impl Cells for Slices<'_> {
    type Stored = Flat;

    fn death(&self, index: u32) -> Option<&Death<Flat>> {
        self.deaths.get(index as usize)
    }

    fn link(&self, index: u32) -> Option<&AtomicU32> {
        self.links.get(index as usize)
    }
}

struct Supplied<'m> {
    nodes: &'m mut [Node],
    used: u32,
    /// Takes the writes to an index that is out of range, so that no access can panic.
    scratch: Node,
    bins: &'m mut [Bins<Row>],
    /// By timeline.
    watches: [Watch; TIMELINES],
    cells: Slices<'m>,
}

impl Store for Supplied<'_> {
    type Row = Row;
    const RECOVERS: bool = true;

    fn node(&self, index: u32) -> &Node {
        self.nodes.get(index as usize).unwrap_or(&Node::BLANK)
    }

    fn node_mut(&mut self, index: u32) -> &mut Node {
        self.nodes.get_mut(index as usize).unwrap_or(&mut self.scratch)
    }

    fn node_count(&self) -> u32 {
        self.used
    }

    fn add_node(&mut self) -> Option<u32> {
        let index = Some(self.used).filter(|&used| (used as usize) < self.nodes.len())?;
        self.used += 1;
        Some(index)
    }

    fn death<R>(&self, index: u32, read: impl FnOnce(&Frontier) -> R) -> R {
        // SAFETY: the store is behind the lock, and the range allocator names only free nodes.
        unsafe { self.cells.read(index, read) }
    }

    fn replace_death(&mut self, index: u32, death: Frontier) -> Frontier {
        // SAFETY: as in `death`.
        unsafe { self.cells.replace(index, death) }
    }

    fn bins(&self) -> &[Bins<Row>] {
        self.bins
    }

    fn bins_mut(&mut self) -> &mut [Bins<Row>] {
        self.bins
    }

    fn watches(&self) -> &[Watch] {
        &self.watches
    }

    fn watches_mut(&mut self) -> &mut [Watch] {
        &mut self.watches
    }

    fn watch_of(&self, timeline: Timeline) -> Option<usize> {
        let at = timeline.0 as usize;
        (self.watches.get(at)?.timeline == timeline).then_some(at)
    }

    /// Each of the caller's timelines has one from the start, and the others have failed.
    fn add_watch(&mut self, _watch: Watch) {}
}

/// Ranges of any size, each in the best of the few places that are nearest to it in size.
///
/// Acquiring takes the platform's lock for a short time. Releasing is lock-free, and leaves the
/// filing to the next `acquire`.
pub struct Heap<'m, P: Platform> {
    heap: pool::Heap<Supplied<'m>, Slices<'m>, P::Lock>,
    common: Common<P>,
}

impl<'m, P: Platform> Heap<'m, P> {
    /// A heap that serves exactly `reservations` at a time, in any pattern of holes.
    ///
    /// # Errors
    ///
    /// [`Invalid`](crate::ErrorKind::Invalid) if the arena breaks its rules, if `reservations` is
    /// not from 1 to 2²⁹, or if `metadata` is shorter than [`heap_metadata_size`].
    pub fn new(
        arena: Arena,
        reservations: usize,
        metadata: &'m mut [MaybeUninit<u8>],
    ) -> Result<Self> {
        let count = count_nodes(arena, reservations).map_err(Error::invalid)?;
        let mut metadata = Metadata(metadata);
        let deaths = metadata.array(count, |_| Death::new())?;
        let cells = Slices { deaths, links: metadata.array(count, |_| AtomicU32::new(0))? };
        let first = preset_nodes(arena.address, arena.size);
        let nodes = metadata.array(count, |at| first.get(at).copied().unwrap_or(Node::BLANK))?;
        let bins = metadata.array(HOLDERS, |at| preset_bins(Holder(at as u16), arena.size))?;
        Ok(Self::over(arena, reservations, (nodes, bins, cells), P::Lock::default()))
    }

    const_fn! {
        /// The nodes and bins have been preset for the arena.
        pub(super) fn over(
            arena: Arena,
            reservations: usize,
            (nodes, bins, cells): (&'m mut [Node], &'m mut [Bins<Row>], Slices<'m>),
            lock: P::Lock,
        ) -> Self {
            let (used, scratch, watches) = (PRESET as u32, Node::BLANK, preset_watches());
            let store = Supplied { nodes, used, scratch, bins, watches, cells };
            let ranges = Ranges::preset(store, arena.alignment, arena.size);
            let heap = pool::Heap::new(ranges, cells, reservations as u64, lock);
            Self { heap, common: Common::new(arena) }
        }
    }

    /// Tries once, for a requester that is ordered after `requester`. It never waits for memory.
    ///
    /// # Errors
    ///
    /// The request can never succeed: [`Invalid`](crate::ErrorKind::Invalid) for its alignment,
    /// [`TooLarge`](crate::ErrorKind::TooLarge), or [`Quarantined`](crate::ErrorKind::Quarantined).
    /// A request whose work is capped is not checked against quarantine.
    pub fn acquire(
        &self,
        request: impl Into<Request>,
        requester: &Frontier,
    ) -> Result<Outcome<Reservation<'_>>> {
        let (request, arena, progress) =
            (request.into(), self.common.arena, &self.common.timelines);
        let want = request.want(arena.alignment)?;
        if want.size == 0 {
            return Ok(Outcome::Fresh(Reservation::empty()));
        }
        if want.within(arena.address, arena.address + arena.size).is_none() {
            let padding = arena.address.wrapping_neg() & (want.alignment - 1);
            let room = arena.size.saturating_sub(padding);
            return Err(Error::too_large(request.size, &"the arena, at that alignment,", room));
        }
        let safe = Reach::new(requester, progress);
        let outcome = match self.search(want, &request, safe) {
            Search::Found(claim) => {
                // SAFETY: the heap has just handed it out.
                classify(claim, &safe, |claim| unsafe { Reservation::new(self, claim, want.size) })
            }
            Search::Paused(cursor) => Outcome::CallAgain(Resume(cursor)),
            Search::Starved => Outcome::Exhausted,
            Search::Missed if request.work.is_capped() => Outcome::Exhausted,
            Search::Missed => {
                let room = self.heap.with(progress, |ranges| {
                    (ranges.quarantined() != 0)
                        .then(|| ranges.room_beside_quarantine(want, None, 0))
                });
                match room {
                    Some(room) if room < want.size => {
                        return Err(Error::quarantined(want.size, room));
                    }
                    _ => Outcome::Exhausted,
                }
            }
        };
        Ok(self.common.outcomes.count(outcome))
    }

    fn search(&self, want: Want, request: &Request, safe: Reach<'_, super::Timelines>) -> Search {
        let take = |reach, sweep: Option<Cursor>| {
            self.heap.take(Lookup { want, reach, sweep, work: request.work })
        };
        if !request.allows_wait() {
            return take(safe, Some(request.resume));
        }
        // There is one cursor, so under a cap only the wider search sweeps.
        match take(safe, None) {
            Search::Missed => take(safe.waiting(), Some(request.resume)),
            Search::Paused(_) => Search::Paused(request.resume),
            found => found,
        }
    }

    /// The requests that it can serve.
    pub fn capabilities(&self) -> Capabilities {
        Capabilities {
            properties: Properties::ANY,
            smallest: 0,
            largest: self.common.arena.size,
            alignment: self.common.arena.alignment,
            largest_alignment: LARGEST_ALIGNMENT,
        }
    }

    fn survey(&self) -> Survey {
        let mut survey = Survey::default();
        self.heap.survey(&self.common.timelines, &mut survey);
        survey
    }

    fn refile(&self) {
        let progress = &self.common.timelines;
        self.heap.with(progress, |ranges| ranges.recover(progress));
    }

    common_methods!();
}

impl<P: Platform> Source for Heap<'_, P> {
    unsafe fn release(&self, index: u32, death: Frontier) {
        // SAFETY: the caller holds this node's reservation, and gives it up.
        unsafe { self.heap.release(index, death) };
        self.common.notification.signal();
    }
}

impl<P: Platform> fmt::Debug for Heap<'_, P> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Heap").field("arena", &self.common.arena).finish_non_exhaustive()
    }
}
