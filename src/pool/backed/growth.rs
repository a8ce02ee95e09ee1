//! Committing memory. Everything here runs under the ledger.

use std::ops::Range;

use super::group::Route;
use super::ledger::{Lack, Ledger};
use super::part::{Blocks, Heap, Shape};
use super::{Core, Part};
use crate::backend::Slab;
use crate::pool::LARGEST_ALIGNMENT;
use crate::range::{Claim, LARGEST, Plan, Span, Want};
use crate::sync::shim::Ordering::Relaxed;
use crate::timeline::{Table, Timeline};
use crate::{Error, ErrorKind, Result};

/// The size of a virtual range, unless the budget is small or the request larger.
const VIRTUAL_RANGE: u64 = 64 << 30;
/// Slabs without an address get one from here up, so that the heap can tell them apart.
const NO_ADDRESS: u64 = 1 << 63;

const NO_METADATA: Error =
    Error::fixed(ErrorKind::OutOfMemory, "no host memory for a heap's metadata");

pub enum Growth {
    /// The pool grew, and this is the request's part of it, unless it has to search again.
    Grew(Option<Claim>),
    /// It did not, and nothing in this range of addresses should be given back to make room.
    Blocked(Lack, Range<u64>),
    /// A fixed pool has all its blocks.
    Full,
}

impl Core {
    pub(super) fn grow(
        &self,
        ledger: &mut Ledger,
        route: Route<'_>,
        reach: &impl Fn(Timeline) -> u64,
    ) -> Result<Growth> {
        let Route { part, want, .. } = route;
        let take =
            |ranges: &mut _, node| crate::range::Ranges::take_around(ranges, node, want, reach);
        let (heap, page) = match (&part.shape, part.page) {
            _ if part.is_full() => {
                return Ok(Growth::Full);
            }
            (Shape::Blocks(blocks), _) => {
                return self.within_limits(ledger, route, route.commit, 0..0, |ledger| {
                    stock(ledger, route, blocks).map(|()| None)
                });
            }
            (Shape::Heap(heap), None) => {
                return self.within_limits(ledger, route, route.commit, 0..0, |ledger| {
                    add_slab(ledger, part, heap, route.commit, take)
                });
            }
            (Shape::Heap(heap), Some(page)) => (heap, page),
        };
        let plan = |thorough| {
            heap.with(&Table, |ranges| {
                let plan = ranges.plan(want, page, reach, thorough)?;
                // A quick search can overlook a run beside a hole, and would do so again.
                Some(((plan.bytes == 0).then(|| ranges.take_planned(&plan)), plan))
            })
        };
        let Plan { pages, bytes, window, .. } = match plan(false).or_else(|| plan(true)) {
            Some((None, plan)) => plan,
            Some((Some(claim), _)) => return Ok(Growth::Grew(Some(claim.ok_or(NO_METADATA)?))),
            None => {
                return self.add_range(ledger, part, heap, want, page).map(|()| Growth::Grew(None));
            }
        };
        self.within_limits(ledger, route, bytes, window, |ledger| {
            add_pages(ledger, part, heap, &pages, page, take)
        })
    }

    fn within_limits(
        &self,
        ledger: &mut Ledger,
        route: Route<'_>,
        bytes: u64,
        window: Range<u64>,
        commit: impl FnOnce(&mut Ledger) -> Result<Option<Claim>>,
    ) -> Result<Growth> {
        let budget = self.budget.load(Relaxed);
        if let Some(lack) = ledger.lack(route.part, &route.group.policy, bytes, budget) {
            return Ok(Growth::Blocked(lack, window));
        }
        if !route.part.memory.admits(bytes, budget - ledger.committed) {
            return Ok(Growth::Blocked(Lack::Driver(bytes), window));
        }
        // A growth that rolls back needs no signal: whoever it could have held up is still waiting
        // for the ledger, and so has its own try to come.
        match commit(ledger) {
            Ok(claim) => {
                self.notification.signal();
                Ok(Growth::Grew(claim))
            }
            Err(error) if error.kind() == ErrorKind::OutOfMemory => {
                Ok(Growth::Blocked(Lack::Driver(bytes), window))
            }
            Err(error) => Err(error),
        }
    }

    /// Reserves a virtual range with room for `want`. Address space may be short, so it settles for
    /// less than it would like.
    fn add_range(
        &self,
        ledger: &mut Ledger,
        part: &Part,
        heap: &Heap,
        want: Want,
        page: u64,
    ) -> Result<()> {
        let least = (want.size + want.alignment.saturating_sub(page)).next_multiple_of(page);
        let mut size = self.budget.load(Relaxed).saturating_mul(8).min(VIRTUAL_RANGE);
        let range = loop {
            size = size.next_multiple_of(page).max(least);
            match part.memory.reserve(size) {
                Err(error) if error.kind() == ErrorKind::OutOfMemory && size > least => size /= 8,
                reserved => break reserved?,
            }
        };
        let added = enrol(ledger, part, range, size, page).and_then(|start| {
            let node = heap.with(&Table, |ranges| ranges.add_slab(start, size, false));
            node.map(drop).ok_or_else(|| disenrol(ledger, part, start, NO_METADATA))
        });
        // SAFETY: the range is new, and was not added.
        added.inspect_err(|_| drop(unsafe { part.unreserve(range) }))
    }

    /// Commits to the first member until the pool holds `bytes`.
    pub(super) fn reserve(&self, bytes: u64) -> Result<()> {
        let (mut ledger, group) = (self.ledger.0.lock(), &self.groups[0]);
        let (part, budget) = (&group.parts[0], self.budget.load(Relaxed).min(LARGEST));
        self.check_open()?;
        if bytes > budget {
            return Err(Error::too_large(bytes, &"the budget", budget));
        }
        if part.dedicated {
            return Err(Error::fixed(
                ErrorKind::Unsupported,
                "a direct pool cannot commit ahead of need",
            ));
        }
        // Small requests are to find this memory too.
        group.apart.store(0, Relaxed);
        while let Some(size) = bytes.checked_sub(ledger.committed).filter(|&size| size > 0) {
            let alignment = group.capabilities.alignment;
            let want = Want { size: size.min(group.policy.largest), alignment };
            let route = Route { group, part, want, commit: group.commit(part, want)? };
            let keep = |_: &mut _, _| None;
            let growth = match (&part.shape, part.page) {
                (Shape::Blocks(_), _) => self.grow(&mut ledger, route, &|_| 0)?,
                (Shape::Heap(heap), None) => {
                    self.within_limits(&mut ledger, route, route.commit, 0..0, |ledger| {
                        add_slab(ledger, part, heap, route.commit, keep)
                    })?
                }
                (Shape::Heap(heap), Some(page)) => {
                    match heap.with(&Table, |ranges| ranges.hole(route.commit)) {
                        Some(span) => {
                            self.within_limits(&mut ledger, route, span.size, 0..0, |ledger| {
                                add_pages(ledger, part, heap, &[span], page, keep)
                            })?
                        }
                        None => self
                            .add_range(&mut ledger, part, heap, want, page)
                            .map(|()| Growth::Grew(None))?,
                    }
                }
            };
            match growth {
                Growth::Grew(_) => {}
                Growth::Blocked(Lack::Driver(_), _) => {
                    return Err(Error::fixed(ErrorKind::OutOfMemory, "the driver has no room"));
                }
                _ => {
                    return Err(Error::too_large(
                        bytes,
                        &"what the pool's limits allow",
                        ledger.committed,
                    ));
                }
            }
        }
        Ok(())
    }
}

type Ranges = crate::range::Ranges<super::store::Growing>;

/// Checks what the backend gave, and lists it. Returns the address that the heap knows it at.
fn enrol(ledger: &mut Ledger, part: &Part, slab: Slab, size: u64, alignment: u64) -> Result<u64> {
    let mut slabs = part.slabs.lock();
    let start = slab.address().unwrap_or_else(|| {
        slabs.range(NO_ADDRESS..).fold(NO_ADDRESS, |free, (&start, slab)| {
            match free + size <= start {
                true => free,
                false => (start + slab.size()).next_multiple_of(LARGEST_ALIGNMENT),
            }
        })
    });
    if slab.size() != size
        || start == 0
        || !start.is_multiple_of(alignment)
        || start > u64::MAX - 4 * LARGEST
    {
        let text =
            format!("asked for {size} bytes aligned to {alignment}, the backend gave {slab:x?}");
        return Err(Error::new(ErrorKind::Failed, text));
    }
    slabs.insert(start, slab);
    drop(slabs);
    part.site.list(&slab);
    ledger.add_slab(part);
    Ok(start)
}

/// Takes a slab off the list, and passes `result` on.
pub(super) fn disenrol<T>(ledger: &mut Ledger, part: &Part, start: u64, result: T) -> T {
    part.slabs.lock().remove(&start);
    ledger.remove_slab(part);
    result
}

/// Obtains a slab, and gives it back if `place` cannot put it to use.
fn obtain<T>(
    ledger: &mut Ledger,
    part: &Part,
    size: u64,
    place: impl FnOnce(u64) -> Option<T>,
) -> Result<T> {
    let slab = part.memory.allocate(size)?;
    let placed = enrol(ledger, part, slab, size, part.memory.alignment())
        .and_then(|start| place(start).ok_or_else(|| disenrol(ledger, part, start, NO_METADATA)));
    // SAFETY: the slab is new, and was not put to use.
    let placed = placed.inspect_err(|_| drop(unsafe { part.release_slab(slab) }))?;
    ledger.commit(part, size);
    Ok(placed)
}

fn stock(ledger: &mut Ledger, route: Route<'_>, blocks: &Blocks) -> Result<()> {
    obtain(ledger, route.part, route.commit, |start| {
        blocks.base.store(start.next_multiple_of(route.want.alignment), Relaxed);
        blocks.slack.store(route.commit - blocks.bytes(), Relaxed);
        // SAFETY: with no slab, the ledger's holder owns every block.
        unsafe { blocks.fixed.stock() };
        blocks.end_stocking();
        Some(())
    })
}

/// `take` runs under the same lock as the addition, so no other request gets there first.
fn add_slab(
    ledger: &mut Ledger,
    part: &Part,
    heap: &Heap,
    size: u64,
    take: impl FnOnce(&mut Ranges, u32) -> Option<Claim>,
) -> Result<Option<Claim>> {
    obtain(ledger, part, size, |start| {
        heap.with(&Table, |ranges| {
            ranges.add_slab(start, size, true).map(|node| take(ranges, node))
        })
    })
}

/// Commits all the pages or none.
fn add_pages(
    ledger: &mut Ledger,
    part: &Part,
    heap: &Heap,
    spans: &[Span],
    page: u64,
    take: impl FnOnce(&mut Ranges, u32) -> Option<Claim>,
) -> Result<Option<Claim>> {
    let Some((range, offset)) = spans.first().and_then(|span| part.locate(span.start)) else {
        return Ok(None);
    };
    let base = spans[0].start - offset;
    let pages = spans.iter().flat_map(|&span| {
        (0..span.size / page).map(move |at| Span {
            start: span.start + at * page,
            size: page,
            ..span
        })
    });
    let mut done = Vec::new();
    for next in pages {
        // SAFETY: a hole is uncommitted, and only the ledger's holder changes that.
        if let Err(error) = unsafe { part.memory.commit(&range, next.start - base) } {
            // From the top down, so that each hole keeps its node for the pages still to come.
            for &span in done.iter().rev() {
                roll_back(ledger, part, heap, (&range, base), span);
            }
            return Err(error);
        }
        ledger.commit(part, page);
        done.push(next);
    }
    heap.with(&Table, |ranges| {
        let last = spans.iter().try_fold(0, |_, &span| ranges.fill(span));
        last.map(|node| take(ranges, node))
    })
    .ok_or(NO_METADATA)
}

fn roll_back(
    ledger: &mut Ledger,
    part: &Part,
    heap: &Heap,
    (range, base): (&Slab, u64),
    page: Span,
) {
    // SAFETY: the page has just been committed, and nobody has seen it.
    match unsafe { part.memory.decommit(range, page.start - base) } {
        Ok(()) => ledger.decommit(part, page.size),
        Err(_) => heap.with(&Table, |ranges| {
            ranges.withdraw(page).into_iter().for_each(|node| ranges.condemn(node));
        }),
    }
}
