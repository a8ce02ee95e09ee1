//! A heap over the caller's arena.

use core::fmt;
use core::mem::MaybeUninit;

use super::metadata::{Metadata, room_for};
use super::{Arena, Common, TIMELINES, common_methods};
use crate::pool::{self, Cells, Death, LARGEST_ALIGNMENT, Lookup, Source, Survey, classify};
use crate::range::{BUILT_IN_LISTS, Cursor, List, Node, Ranges, SENTINELS, Search, Store, Want};
use crate::sync::shim::AtomicU32;
use crate::timeline::Progress;
use crate::{Capabilities, Error, Frontier, Notification, Outcome, Platform, Point, Properties};
use crate::{Request, Reservation, Result, Resume, Stats, Timeline};

/// One for each timeline and each pair.
const LISTS: usize = BUILT_IN_LISTS + TIMELINES * (TIMELINES + 1) / 2;

/// Each reservation, a free range on either side of each, and the edge. Four more make sure that
/// when these run out, there are free neighbours to merge away from the range being reserved and
/// from the largest idle one.
const fn nodes_for(reservations: usize) -> usize {
    reservations.saturating_mul(2).saturating_add(SENTINELS + 6)
}

/// The bytes of metadata that a [`Heap`] of this many reservations needs, at any address.
pub const fn heap_metadata_size(reservations: usize) -> usize {
    let nodes = nodes_for(reservations);
    room_for::<Node>(nodes)
        .saturating_add(room_for::<[u64; 2]>(nodes))
        .saturating_add(room_for::<Death>(nodes))
        .saturating_add(room_for::<AtomicU32>(nodes))
        .saturating_add(room_for::<List>(LISTS))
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
    floors: &'m mut [[u64; 2]],
    lists: &'m mut [List],
    cells: Slices<'m>,
}

impl Store for Supplied<'_> {
    fn nodes(&self) -> &[Node] {
        self.nodes
    }

    fn nodes_mut(&mut self) -> &mut [Node] {
        self.nodes
    }

    fn add_node(&mut self) -> Option<u32> {
        let index = Some(self.used).filter(|&used| (used as usize) < self.nodes.len())?;
        self.used += 1;
        Some(index)
    }

    fn floors(&self) -> &[[u64; 2]] {
        self.floors
    }

    fn floors_mut(&mut self) -> &mut [[u64; 2]] {
        self.floors
    }

    fn death<R>(&self, index: u32, read: impl FnOnce(&Frontier) -> R) -> R {
        // SAFETY: the store is behind the lock, and the range allocator names only free nodes.
        unsafe { self.cells.read(index, read) }
    }

    fn replace_death(&mut self, index: u32, death: Frontier) -> Frontier {
        // SAFETY: as in `death`.
        unsafe { self.cells.replace(index, death) }
    }

    fn lists(&self) -> &[List] {
        self.lists
    }

    fn lists_mut(&mut self) -> &mut [List] {
        self.lists
    }
}

#[cfg(feature = "std")]
impl Drop for Supplied<'_> {
    /// Frees the frontiers that outgrew their inline space.
    fn drop(&mut self) {
        (0..self.used).for_each(|index| drop(self.replace_death(index, Frontier::new())));
    }
}

/// Ranges of any size, by best fit.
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
            floors: metadata.array(count, || [0; 2])?,
            lists: metadata.array(LISTS, || List::EMPTY)?,
            cells,
        };
        let mut ranges = Ranges::new(store, arena.alignment);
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
        let safe = |timeline| progress.reach(timeline, requester.epoch(timeline));
        let outcome = match self.search(want, &request, &safe) {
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
                        .then(|| ranges.room_beside_quarantine(None, true, |_, _| 0))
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

    fn search(&self, want: Want, request: &Request, safe: &dyn Fn(Timeline) -> u64) -> Search {
        let progress = &self.common.timelines;
        let take = |reach: &dyn Fn(Timeline) -> u64, thorough: Option<Cursor>| {
            self.heap.take(
                Lookup { want, reach: &reach, thorough, work: request.work },
                progress,
                None,
            )
        };
        if !request.allows_wait() {
            return take(safe, Some(request.resume));
        }
        // There is one cursor, so under a cap only the wider search is thorough.
        match take(safe, Some(Cursor::START).filter(|_| !request.work.is_capped())) {
            Search::Missed => {
                take(&|timeline| progress.reach(timeline, u64::MAX), Some(request.resume))
            }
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
        // SAFETY: the caller's.
        unsafe { self.heap.release(index, death) };
        self.common.notification.signal();
    }
}

impl<P: Platform> fmt::Debug for Heap<'_, P> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Heap").field("arena", &self.common.arena).finish_non_exhaustive()
    }
}
