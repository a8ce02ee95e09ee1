//! Every call that a handler may make, made by the timer's while the thread is in the same calls.

use core::cell::Cell;
use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use core::sync::atomic::{AtomicBool, AtomicU32};

use fencepool::arena::{self, Arena};
use fencepool::{FreeList, Frontier, Notification, Outcome, Reservation};

use crate::board::{Board, Flag, set_period, with_interrupt};
use crate::{Step, check};

const BLOCK: u64 = 64;
const ROUNDS: u32 = 1500;

fencepool::static_pool! {
    static BLOCKS: Fixed<Board> = Fixed::new(Arena::new(0, 4 * BLOCK, BLOCK), BLOCK);
}
fencepool::static_pool! {
    static RANGES: Heap<Board> = Heap::new(Arena::new(4 * BLOCK, 4 * BLOCK, BLOCK), 4, Flag::new());
}
static SLOTS: FreeList<2> = FreeList::new();
static RETURNED: Notification<Board> = Notification::new();

/// A flag for each block of the two arenas, and then for each slot.
static IS_OWNED: [AtomicBool; 10] = [const { AtomicBool::new(false) }; 10];
static WENT_WRONG: AtomicBool = AtomicBool::new(false);
static INTERRUPTS: AtomicU32 = AtomicU32::new(0);

/// A range that the thread hands to the handler.
struct Handoff {
    is_full: AtomicBool,
    range: Cell<Option<Reservation<'static>>>,
}

// SAFETY: the thread touches `range` only while `is_full` is false, and the handler while it is true.
unsafe impl Sync for Handoff {}

fn expect(holds: bool) {
    WENT_WRONG.fetch_or(!holds, Relaxed);
}

fn mark(unit: u64, is_owned: bool) {
    expect(IS_OWNED.get(unit as usize).is_some_and(|it| it.swap(is_owned, Relaxed) != is_owned));
}

/// What both sides do. Each holds one block and one slot at most, so neither may be refused.
fn take_and_give_back(timeline: usize, epoch: u64) -> Option<()> {
    let point = arena::timeline(timeline)?.at(epoch);
    let (slot, block) = (SLOTS.pop()?, BLOCKS.acquire(BLOCK, &Frontier::new()).ok()?.ready()?);
    let units = [8 + slot as u64, block.address() / BLOCK];
    [true, false].into_iter().for_each(|owns| units.into_iter().for_each(|it| mark(it, owns)));
    block.release(point);
    BLOCKS.complete(point);
    RETURNED.signal();
    SLOTS.push(slot).ok()
}

pub fn race() -> Step {
    let handoff = &Handoff { is_full: AtomicBool::new(false), range: Cell::new(None) };
    let (dma, spare) = arena::timeline(1).zip(arena::timeline(2)).ok_or(c"timelines")?;
    let handler = || {
        // Borrows the whole, which is `Sync`, and not its fields.
        let handoff: &Handoff = handoff;
        let count = INTERRUPTS.fetch_add(1, Relaxed) + 1;
        expect(take_and_give_back(1, count.into()).is_some());
        if handoff.is_full.load(Acquire) {
            if let Some(range) = handoff.range.take() {
                mark(range.address() / BLOCK, false);
                range.release(dma.at(count.into()));
            }
            handoff.is_full.store(false, Release);
        }
        RANGES.complete(dma.at(count.into()));
        RANGES.fail(spare);
        expect(matches!(BLOCKS.acquire_many(&mut [None, None], &Frontier::new()), Ok(true)));
        expect(BLOCKS.stats().quarantined_bytes == 0);
        BLOCKS.fail(spare);
        BLOCKS.recover(spare.at(count.into()));
        // A period that drifts brings the interrupt to every part of the thread's round.
        set_period(200 + count % 1021);
    };
    with_interrupt(&handler, || {
        for round in 1..=ROUNDS {
            let token = RETURNED.begin_observe();
            expect(take_and_give_back(0, round.into()).is_some());
            expect(RETURNED.wait_for_token(token, fencepool::Deadline::NOW));
            let Some(range) = RANGES.acquire(BLOCK, &Frontier::new()).ok().and_then(Outcome::ready)
            else {
                return expect(false);
            };
            mark(range.address() / BLOCK, true);
            if handoff.is_full.load(Acquire) {
                mark(range.address() / BLOCK, false);
            } else {
                handoff.range.set(Some(range));
                handoff.is_full.store(true, Release);
            }
        }
    });
    set_period(25_000);
    drop(handoff.range.take());
    check(INTERRUPTS.load(Relaxed) > ROUNDS, c"too few interrupts came")?;
    check(!WENT_WRONG.load(Relaxed), c"memory had two owners, or was refused")?;
    check(BLOCKS.stats().free_bytes + RANGES.stats().free_bytes == 8 * BLOCK, c"memory was lost")
}
