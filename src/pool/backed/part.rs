//! One heap or one fixed pool, with the slabs under it.

use std::collections::BTreeMap;
use std::sync::{Arc, OnceLock};

use super::store::{Growing, SharedCells};
use super::trace::Notes;
use super::{GRANULE, Site};
use crate::backend::{Memory, Slab};
use crate::pool::{self, Block, Lookup, Source, Survey};
use crate::range::{Claim, Pending, Ranges, Search, Work};
use crate::sync::shim::Ordering::{Acquire, Relaxed, Release};
use crate::sync::shim::{AtomicBool, AtomicU32, AtomicU64, Mutex, fence};
use crate::sync::{Notification, Os, Pins, Platform};
use crate::timeline::{Frontier, Table, Timeline};

pub type Heap = pool::Heap<Growing, SharedCells, <Os as Platform>::Lock>;

pub struct Blocks {
    pub fixed: pool::Fixed<Box<[Block]>>,
    pub stride: u64,
    /// The address of block 0, or 0 while there is no slab. It changes only while the ledger's
    /// holder owns every block, so the stacks carry it to whoever pops one.
    pub base: AtomicU64,
    /// The bytes of the slab that are in no block. They count as free.
    pub slack: AtomicU64,
    /// The driver would not take the slab back.
    pub condemned: AtomicBool,
    /// Counts the times that the ledger's holder has put the blocks on the stacks or set about taking
    /// them off. So it is odd while they are there for requests.
    stockings: AtomicU32,
}

#[allow(clippy::large_enum_variant, reason = "a box would be one more load on the steady path")]
pub enum Shape {
    Heap(Heap),
    Blocks(Arc<Blocks>),
}

#[repr(align(128))]
pub struct Part {
    pub(super) shape: Shape,
    pub(super) notification: Arc<Notification<Os>>,
    pub(super) pins: Arc<Pins>,
    pub(super) group: usize,
    /// The unit of a virtual range; `None` for slabs.
    pub(super) page: Option<u64>,
    /// Each request has a slab to itself.
    pub(super) dedicated: bool,
    pub memory: Arc<dyn Memory>,
    pub site: Arc<Site>,
    /// By the address that the heap knows each one at. Changed only under the ledger.
    pub(super) slabs: Mutex<BTreeMap<u64, Slab>>,
    /// Made when the pool first records a trace.
    pub(super) notes: OnceLock<Box<Notes>>,
}

impl Shape {
    pub fn heap(dedicated: bool, by_age: bool) -> Self {
        let cells = SharedCells::default();
        let ranges = Ranges::new(Growing::new(cells.clone(), !dedicated), GRANULE);
        Self::Heap(Heap::new(ranges.placing_by_age(by_age), cells, u64::MAX))
    }

    pub fn blocks(blocks: Box<[Block]>, stride: u64) -> Self {
        let (fixed, (base, slack, condemned, stockings)) =
            (pool::Fixed::new(blocks), Default::default());
        Self::Blocks(Arc::new(Blocks { fixed, stride, base, slack, condemned, stockings }))
    }
}

impl Blocks {
    #[inline]
    pub fn address(&self, index: u32) -> u64 {
        self.base.load(Relaxed) + u64::from(index) * self.stride
    }

    pub fn bytes(&self) -> u64 {
        u64::from(self.fixed.capacity()) * self.stride
    }

    /// The ledger's holder has put the blocks on the stacks, or has left them there.
    pub fn end_stocking(&self) {
        // Release: pairs with `Part::stocking`, so the search that follows finds them.
        self.stockings.fetch_add(1, Release);
    }

    /// The ledger's holder is about to take every block.
    pub fn begin_unstocking(&self) {
        self.stockings.fetch_add(1, Relaxed);
        // Release: pairs with `FreeList::top`, so a search that misses a block sees this count.
        fence(Release);
    }
}

impl Part {
    /// The slab that holds an address, and the offset in it.
    pub fn locate(&self, address: u64) -> Option<(Slab, u64)> {
        let slabs = self.slabs.lock();
        let (start, slab) = slabs.range(..=address).next_back()?;
        Some((*slab, address - start))
    }

    /// The size of the reservation that was made for `len` bytes.
    pub fn reserved_for(&self, len: u64) -> u64 {
        match &self.shape {
            Shape::Heap(_) => len.next_multiple_of(GRANULE),
            Shape::Blocks(blocks) => blocks.stride,
        }
    }

    /// For a fixed pool whose blocks are on its stacks, a number that changes before the ledger's
    /// holder takes any. While it stands, a request has nothing to ask of the ledger.
    pub(super) fn stocking(&self) -> Option<u32> {
        let Shape::Blocks(blocks) = &self.shape else { return None };
        // Acquire: pairs with `end_stocking`.
        Some(blocks.stockings.load(Acquire)).filter(|count| count % 2 == 1)
    }

    /// Whether this is a fixed pool that has its slab. For the ledger's holder.
    pub(super) fn is_full(&self) -> bool {
        matches!(&self.shape, Shape::Blocks(blocks) if blocks.base.load(Relaxed) != 0)
    }

    /// Searches for one range. A fixed pool takes `count` blocks, and puts all but one in `more`.
    pub(super) fn take(
        &self,
        lookup: Lookup<'_, impl Fn(Timeline) -> u64>,
        (count, more): (u32, &mut Vec<Claim>),
        pending: Option<&mut dyn FnMut(Pending)>,
    ) -> Search {
        let blocks = match &self.shape {
            Shape::Heap(heap) => return heap.take(lookup, &Table, pending),
            Shape::Blocks(blocks) => blocks,
        };
        if let Some(pending) = pending {
            blocks.fixed.pending(&Table, pending);
        }
        let Some(mut taken) = blocks.fixed.take(count, lookup.reach, &self.notification) else {
            return Search::Missed;
        };
        let mut claims = std::iter::from_fn(|| blocks.fixed.hand_out(&mut taken, &Table))
            .map(|claim| Claim { address: blocks.address(claim.index), ..claim });
        let first = claims.next();
        more.extend(claims);
        first.map_or(Search::Missed, Search::Found)
    }

    /// Reports what is pending, as far as that is known with no deferred work.
    pub(super) fn pending(&self, pending: &mut Vec<Pending>) {
        match &self.shape {
            Shape::Blocks(blocks) => blocks.fixed.pending(&Table, |each| pending.push(each)),
            Shape::Heap(heap) if self.dedicated => {
                heap.with(&Table, |ranges| ranges.pending(&Table, |each| pending.push(each)));
            }
            Shape::Heap(heap) => heap.pending(&Table, |each| pending.push(each)),
        }
    }

    /// Sets aside as idle what has completed, and reports every point that this did not see.
    pub(super) fn settle(&self, pending: &mut Vec<Pending>) {
        match &self.shape {
            Shape::Blocks(_) => self.pending(pending),
            Shape::Heap(heap) => heap.with(&Table, |ranges| {
                let known = pending.len();
                loop {
                    ranges.pending(&Table, |each| pending.push(each));
                    if !ranges.harvest(&Table, &mut { Work::UNLIMITED }) {
                        break;
                    }
                    pending.truncate(known);
                }
            }),
        }
    }

    pub(super) fn survey(&self, survey: &mut Survey) {
        match &self.shape {
            Shape::Heap(heap) => heap.survey(&Table, survey),
            Shape::Blocks(blocks) => {
                let condemned = blocks.condemned.load(Relaxed);
                let usable = blocks.base.load(Relaxed) != 0 && !condemned;
                blocks.fixed.survey(blocks.stride, usable, &Table, survey);
                let slack = blocks.slack.load(Relaxed);
                survey.totals.idle += if usable { slack } else { 0 };
                survey.totals.quarantined += if condemned { blocks.bytes() + slack } else { 0 };
            }
        }
    }

    pub(super) fn completed(&self) -> u64 {
        match &self.shape {
            Shape::Heap(heap) => heap.completed(&Table),
            Shape::Blocks(_) => 0,
        }
    }

    /// Whether some reservation has not yet published its release.
    pub(super) fn has_live(&self) -> bool {
        match &self.shape {
            Shape::Heap(heap) => heap.with(&Table, |ranges| ranges.live() != 0),
            Shape::Blocks(blocks) => {
                let all = blocks.fixed.capacity();
                let stocked = blocks.base.load(Relaxed) != 0 && !blocks.condemned.load(Relaxed);
                stocked && blocks.fixed.count(&|_| u64::MAX, all) < all
            }
        }
    }

    /// Out of line, so that the release of a block needs no stack frame.
    ///
    /// # Safety
    ///
    /// As for [`Source::release`].
    #[inline(never)]
    unsafe fn release_to_inbox(&self, index: u32, timeline: Timeline, epoch: u64) {
        // SAFETY: the caller's.
        unsafe { self.release(index, timeline.at(epoch).into()) };
    }

    pub(super) fn quarantined(&self) -> u64 {
        match &self.shape {
            Shape::Heap(heap) => heap.with(&Table, |ranges| ranges.quarantined()),
            Shape::Blocks(blocks) if blocks.condemned.load(Relaxed) => blocks.bytes(),
            Shape::Blocks(blocks) => u64::from(blocks.fixed.quarantined(&Table)) * blocks.stride,
        }
    }
}

impl Source for Part {
    #[inline]
    unsafe fn release(&self, index: u32, death: Frontier) {
        match &self.shape {
            // SAFETY: the caller's.
            Shape::Heap(heap) => unsafe { heap.release(index, death) },
            // SAFETY: the caller's.
            Shape::Blocks(blocks) => unsafe { blocks.fixed.release(index, death) },
        }
        self.notification.signal();
    }

    #[inline]
    unsafe fn release_at(&self, index: u32, timeline: Timeline, epoch: u64) {
        // SAFETY: the caller's.
        unsafe {
            let Shape::Blocks(blocks) = &self.shape else {
                return self.release_to_inbox(index, timeline, epoch);
            };
            blocks.fixed.release_at(index, timeline.at(epoch));
        }
        self.notification.signal();
    }

    fn part(&self) -> Option<&Part> {
        Some(self)
    }
}
