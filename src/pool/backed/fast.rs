//! The fast path: an allocation that the shard has the memory for, and a free. Neither makes a system
//! call or a driver call. Whatever this declines goes to [`stages`](super::stages).

#[cfg(all(test, not(any(loom, shuttle))))]
mod tests;

use std::num::NonZeroU32;
use std::ptr::NonNull;
use std::sync::Arc;

use super::allocator::{Fixed, Heap};
use super::shard::Kind;
use super::store::Growing;
use super::{Allocation, Core, Lane, Shard};
use crate::pool::Source;
use crate::pool::heap::State;
use crate::sync::shim::AtomicU32;
use crate::sync::shim::Ordering::Relaxed;
use crate::timeline::{Frontier, Known, Reach, Table, Timeline};
use crate::tuning::{COLLISION_WINDOW, COLLISIONS, GRANULE};
use crate::{Request, Reservation};

/// A queue, as its pools see it.
pub struct Client {
    pub timeline: Timeline,
    pub known: Arc<Known>,
    number: u32,
    moves: AtomicU32,
}

impl Client {
    #[inline(always)]
    pub fn lane(&self) -> Lane {
        Lane { number: self.number, moves: self.moves.load(Relaxed) }
    }
}

/// How often queues have lately met at one heap's lock.
pub struct Contention {
    collisions: u32,
    /// The heap's count of hand-outs at the first of them.
    since: u64,
}

impl Contention {
    pub const NONE: Self = Self { collisions: 0, since: 0 };
}

/// An index and its address. The index is one higher, which lets the two fit in registers.
type Taken = Option<(NonZeroU32, u64)>;

impl Core {
    pub fn client(&self, timeline: Timeline, known: Arc<Known>) -> Client {
        Client { timeline, known, number: self.routes.next_queue(), moves: AtomicU32::new(0) }
    }

    /// Takes memory that the queue is ordered after, if the request is a plain one. Returns the
    /// address too. The caller has checked that the queue has not failed.
    #[inline(always)]
    pub fn take_fast(&self, request: &Request, client: &Client) -> Option<(Allocation, u64)> {
        let route = self.routes.find(request)?;
        if !route.finds_plain(request) || self.bars_fast_path(request) {
            return None;
        }
        let shard = route.shard(client.lane(), request.size);
        let (index, address) = self.take_from(shard, request.size, client)?;
        // SAFETY: the shard has just handed it out.
        Some((unsafe { Allocation::new(shard, index.get() - 1) }, address))
    }

    fn take_from(&self, shard: &Shard, size: u64, client: &Client) -> Taken {
        let size = (size + (GRANULE - 1)) & !(GRANULE - 1);
        let (index, address) = match &shard.kind {
            Kind::Heap(heap) => match heap.state.try_lock() {
                Some(mut state) => state.with(|state| take(heap, state, size, client))?,
                None => self.contend(shard, heap, size, client)?,
            },
            Kind::Fixed(fixed) => {
                let (index, _) = fixed.blocks.take_own(client.timeline.at(u64::MAX))?;
                (index, fixed.address(index))
            }
            Kind::Direct(_) | Kind::Growable(_) => return None,
        };
        Some((NonZeroU32::MIN.saturating_add(index), address))
    }

    /// Waits for the heap's lock. A queue that keeps meeting others there moves to the next shard, if
    /// the budget has room for that to hold as much again.
    #[cold]
    fn contend(
        &self,
        shard: &Shard,
        heap: &Heap,
        size: u64,
        client: &Client,
    ) -> Option<(u32, u64)> {
        let (taken, is_crowded) = heap.state.lock().with(|state| {
            let (now, contention) = (state.ranges.handed_out(), &mut state.contention);
            if now - contention.since > COLLISION_WINDOW || contention.collisions == COLLISIONS {
                (contention.collisions, contention.since) = (0, now);
            }
            contention.collisions += u32::from(state.ranges.latest_queue() != client.timeline);
            let is_crowded = contention.collisions == COLLISIONS;
            (take(heap, state, size, client), is_crowded)
        });
        let spreads = || self.routes.iter().nth(shard.backing.account).map(|it| &it.spreads);
        if is_crowded && spreads().is_some_and(|spreads| spreads.load(Relaxed)) {
            let ledger = self.budget.ledger();
            client.moves.fetch_add(u32::from(ledger.committed <= ledger.headroom()), Relaxed);
        }
        taken
    }

    /// The fast path of `acquire`, if the first member is the fixed pool `fixed`.
    #[inline(always)]
    pub(super) fn acquire_block(
        &self,
        fixed: &Fixed,
        request: &Request,
        known: &Frontier,
    ) -> Option<Reservation<'_>> {
        let route = self.routes.first();
        if !route.takes(request) || !route.finds_plain(request) || self.bars_fast_path(request) {
            return None;
        }
        let (shard, (index, birth)) =
            (route.shards.first()?, fixed.blocks.take_known(known, &Table)?);
        // SAFETY: the shard has just handed out the block.
        Some(unsafe {
            Reservation::born_at(shard, index, fixed.address(index), fixed.block.size, birth)
        })
    }
}

#[inline(always)]
fn take(heap: &Heap, state: &mut State<Growing>, size: u64, client: &Client) -> Option<(u32, u64)> {
    heap.catch_up(state, &Table);
    state
        .ranges
        .take_own(client.timeline, client.known.waits(), size)
        .or_else(|| take_ordered(state, size, client))
}

/// Looks among the other queues' frees too.
#[inline(never)]
fn take_ordered(state: &mut State<Growing>, size: u64, client: &Client) -> Option<(u32, u64)> {
    client.known.read(|known| {
        state.ranges.take_ordered(
            size,
            client.known.waits(),
            &Reach::new(known, &Table).of_queue(client.timeline),
        )
    })
}

/// Files a free at once if the heap's lock is free and nobody waits. That needs no signal: observers
/// are counted under the lock, so one that this misses has its search still to come. Its arguments
/// are scalars, so that they arrive in registers.
///
/// # Safety
///
/// The caller holds the reservation, and gives it up.
pub unsafe fn release_at(shard: NonNull<Shard>, index: u32, timeline: Timeline, epoch: u64) {
    // SAFETY: the reservation keeps the shard alive until the unlock, which is the last touch.
    let Shard { kind, notification, .. } = unsafe { shard.as_ref() };
    if let Kind::Heap(heap) = kind
        && let Some(mut state) = heap.state.try_lock()
        && !notification.is_observed()
        && state.with(|state| state.ranges.release_own(index, timeline.at(epoch)))
    {
        return;
    }
    // SAFETY: nothing has been released yet.
    unsafe { release_pinned(shard, index, timeline, epoch) };
}

#[inline(never)]
unsafe fn release_pinned(shard: NonNull<Shard>, index: u32, timeline: Timeline, epoch: u64) {
    // SAFETY: the reservation keeps the shard alive until its release, and the pin from then on.
    let shard = unsafe { shard.as_ref() };
    let _pin = shard.pins.pin(stripe(timeline));
    // SAFETY: the caller gives up the reservation.
    unsafe { shard.release_at(index, timeline, epoch) };
}

/// The same at any frontier.
///
/// # Safety
///
/// As for [`release_at`].
pub unsafe fn release(shard: NonNull<Shard>, index: u32, mut death: Frontier) {
    if let Some(point) = death.only() {
        // SAFETY: the two calls have one contract.
        return unsafe { release_at(shard, index, point.timeline(), point.epoch()) };
    }
    // SAFETY: as in `release_at` and `release_pinned`.
    let shard = unsafe { shard.as_ref() };
    if let Kind::Heap(heap) = &shard.kind
        && let Some(mut state) = heap.state.try_lock()
        && !shard.notification.is_observed()
        && state.with(|state| state.ranges.try_release(index, &mut death, &Table))
    {
        return;
    }
    let _pin = shard.pins.pin(death.points().first().map_or(0, |at| stripe(at.timeline())));
    // SAFETY: the caller gives up the reservation, and nothing has been released yet.
    unsafe { shard.release(index, death) };
}

/// Queues have even ids.
fn stripe(timeline: Timeline) -> u32 {
    timeline.0 / 2
}
