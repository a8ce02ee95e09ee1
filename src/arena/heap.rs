//! A heap over the caller's arena.

use core::fmt;
use core::mem::MaybeUninit;

use super::metadata::{Metadata, room_for};
use super::{Arena, Common, TIMELINES, common_methods};
use crate::pool::{self, Cells, Death, LARGEST_ALIGNMENT, Lookup, Source, Survey, classify};
use crate::range::{Bins, Cursor, Node, Ranges, SENTINELS, Search, Store, Want, Watch};
use crate::sync::shim::AtomicU32;
use crate::timeline::Reach;
use crate::{Capabilities, Error, Frontier, Notification, Outcome, Platform, Point, Properties};
use crate::{Request, Reservation, Result, Resume, Stats, Timeline};

/// Four bins for each doubling of size, which small targets have room for.
type Row = [u32; 4];
/// With no holes and no queues, the holders are the idle one and limbo.
const HOLDERS: usize = 2;

/// Each reservation, a free range on either side of each, the edge, and the head of each timeline's
/// watch list. Four more make sure that when these run out, there are free neighbours to merge away
/// from the range being reserved and from the largest idle one.
const fn nodes_for(reservations: usize) -> usize {
    reservations.saturating_mul(2).saturating_add(SENTINELS + TIMELINES + 6)
}

/// The bytes of metadata that a [`Heap`] of this many reservations needs, at any address.
pub const fn heap_metadata_size(reservations: usize) -> usize {
    let nodes = nodes_for(reservations);
    room_for::<Node>(nodes)
        .saturating_add(room_for::<Death>(nodes))
        .saturating_add(room_for::<AtomicU32>(nodes))
        .saturating_add(room_for::<Bins<Row>>(HOLDERS))
}

#[derive(Clone, Copy)]
struct Slices<'m> {
    deaths: &'m [Death],
    links: &'m [AtomicU32],
}

impl Cells for Slices<'_> {
    fn death(&self, index: u32) -> Option<&Death> {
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

    fn add_watch(&mut self, watch: Watch) {
        self.watches.get_mut(watch.timeline.0 as usize).into_iter().for_each(|it| *it = watch);
    }
}

#[cfg(feature = "std")]
impl Drop for Supplied<'_> {
    /// Frees the frontiers that outgrew their inline space.
    fn drop(&mut self) {
        (0..self.used).for_each(|index| drop(self.replace_death(index, Frontier::new())));
    }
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
        arena.check()?;
        if !(1..=1 << 29).contains(&reservations) {
            return Err(Error::invalid("a heap serves from 1 to 2^29 reservations"));
        }
        let (count, mut metadata) = (nodes_for(reservations), Metadata(metadata));
        let deaths = metadata.array(count, Death::default)?;
        let cells = Slices { deaths, links: metadata.array(count, AtomicU32::default)? };
        let store = Supplied {
            nodes: metadata.array(count, || Node::BLANK)?,
            used: SENTINELS as u32,
            scratch: Node::BLANK,
            bins: metadata.array(HOLDERS, Bins::default)?,
            watches: [Watch::BLANK; TIMELINES],
            cells,
        };
        let mut ranges = Ranges::new(store, arena.alignment, false);
        (0..).map_while(super::timeline).for_each(|timeline| _ = ranges.watch_for(timeline));
        ranges.add_slab(arena.address, arena.size, true);
        let heap = pool::Heap::new(ranges, cells, reservations as u64);
        Ok(Self { heap, common: Common::new(arena) })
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
            return Err(Error::too_large(want.size, &"the arena, at that alignment,", room));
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
