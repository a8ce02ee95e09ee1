//! The static profile's pools, which are the same code as the parts of a backed pool, with less
//! around it to explore.

use std::mem::MaybeUninit;

use fencepool::arena::{self, Arena, Fixed, Heap};
use fencepool::internals::{Key, Shelves};
use fencepool::{Deadline, ErrorKind, Frontier, Os, Outcome, Point, Request, Reservation, Result};

use crate::harness::{Cell, Model, both, model, reach};

pub const MODELS: &[Model] = &[
    model!(fixed_steady_acquires_race).reaches(&["lost a race"]),
    model!(fixed_steady_acquire_against_release).reaches(&["served", "exhausted"]),
    model!(fixed_steady_acquire_against_a_later_release).reaches(&["served", "exhausted"]),
    model!(fixed_search_misses_no_free_block),
    model!(fixed_search_is_not_misled_by_new_epochs).preemptions(3),
    model!(fixed_search_is_not_misled_by_a_new_link).preemptions(2),
    model!(fixed_count_misses_no_free_block).preemptions(2),
    model!(fixed_releases_claim_one_shelf),
    model!(fixed_shelf_that_is_found_is_among_all),
    model!(fixed_quarantine_counts_a_block_once).preemptions(2),
    model!(fixed_takes_all_or_none).reaches(&["served", "exhausted"]),
    model!(fixed_digging_wakes_a_sleeper).preemptions(3).spurious_wakes(0).reaches(&["slept"]),
    model!(fixed_release_wakes).spurious_wakes(0).reaches(&["slept"]),
    model!(heap_acquires_race).reaches(&["backed off"]),
    model!(heap_release_against_acquire).reaches(&["served", "exhausted"]),
    model!(heap_release_wakes).reaches(&["slept", "woke spuriously"]),
    model!(heap_completion_wakes).spurious_wakes(0).reaches(&["slept"]),
    model!(heap_failure_wakes).spurious_wakes(0).reaches(&["slept"]),
    model!(heap_recovery_against_a_search).preemptions(3).reaches(&["served", "quarantined"]),
    model!(heap_recovery_wakes).preemptions(3).spurious_wakes(0).reaches(&["slept"]),
    model!(heap_time_out_races_a_release).spurious_wakes(0).reaches(&["served", "timed out"]),
];

const UNIT: u64 = 256;
const ANYONE: &Frontier = &Frontier::new();

fn at(epoch: u64) -> Point {
    arena::timeline(0).unwrap().at(epoch)
}

/// The arena's bytes: 1 while a unit has an owner.
#[derive(Default)]
struct Memory([Cell; 3]);

impl Memory {
    fn cell(&self, reservation: &Reservation<'_>) -> &Cell {
        &self.0[(reservation.address() / UNIT) as usize]
    }

    fn own<'p>(&self, reservation: Reservation<'p>) -> Reservation<'p> {
        assert_eq!(self.cell(&reservation).get(), 0, "a unit has two owners");
        self.cell(&reservation).set(1);
        reservation
    }

    fn take<'p>(&self, outcome: Result<Outcome<Reservation<'p>>>) -> Option<Reservation<'p>> {
        outcome.unwrap().ready().map(|reservation| self.own(reservation))
    }

    fn release(&self, reservation: Reservation<'_>, death: Point) {
        self.cell(&reservation).set(0);
        reservation.release(death);
    }
}

fn note(served: bool) {
    reach(if served { "served" } else { "exhausted" });
}

/// Runs a model on a fixed pool whose blocks were released at these epochs, the last on top.
fn on_fixed(epochs: &[u64], model: impl FnOnce(&Fixed<'_, Os>, &Memory)) {
    let mut metadata = vec![MaybeUninit::uninit(); arena::fixed_metadata_size(epochs.len())];
    let arena = Arena::new(0, epochs.len() as u64 * UNIT, UNIT);
    let pool = Fixed::new(arena, UNIT, &mut metadata).unwrap();
    let all: Vec<_> = epochs.iter().map(|_| pool.acquire(UNIT, ANYONE).unwrap().ready()).collect();
    all.into_iter().zip(epochs).for_each(|(block, &epoch)| block.unwrap().release(at(epoch)));
    model(&pool, &Memory::default());
    assert_eq!(pool.stats().free_bytes, epochs.len() as u64 * UNIT);
}

fn on_heap(units: u64, model: impl FnOnce(&Heap<'_, Os>, &Memory)) {
    let mut metadata = vec![MaybeUninit::uninit(); arena::heap_metadata_size(2)];
    let pool = Heap::new(Arena::new(0, units * UNIT, UNIT), 2, &mut metadata).unwrap();
    model(&pool, &Memory::default());
    let stats = pool.stats();
    assert_eq!(stats.free_bytes + stats.quarantined_bytes, units * UNIT);
}

fn fixed_steady_acquires_race() {
    on_fixed(&[1, 1], |pool, memory| {
        let take = || memory.take(pool.acquire(UNIT, &at(1).into())).unwrap();
        drop(both(take, take));
    });
}

fn fixed_steady_acquire_against_release() {
    on_fixed(&[1], |pool, memory| {
        let take = || memory.take(pool.acquire(UNIT, &at(1).into()));
        let held = take().unwrap();
        note(both(take, || memory.release(held, at(1))).0.is_some());
    });
}

/// The block is back on top with a later epoch, which the first thread is not ordered after.
fn fixed_steady_acquire_against_a_later_release() {
    on_fixed(&[1], |pool, memory| {
        let take = || memory.take(pool.acquire(UNIT, &at(1).into()));
        let (mine, theirs) = both(take, || take().map(|block| memory.release(block, at(2))));
        assert!(mine.is_some() != theirs.is_some(), "one of them gets the block");
        note(mine.is_some());
    });
}

/// One block stays free throughout, under one that is taken and comes back pending.
fn fixed_search_misses_no_free_block() {
    on_fixed(&[0, 0], |pool, memory| {
        let take = || memory.take(pool.acquire(UNIT, ANYONE)).expect("a free block was missed");
        drop(both(take, || memory.release(take(), at(1))));
    });
}

/// The top block moves to another stack, with later epochs, while a search reads it where it lay.
fn misled_by_a_move(top: u64) {
    on_fixed(&[1, top], |pool, memory| {
        let take = |epoch| memory.take(pool.acquire(UNIT, &at(epoch).into()));
        let move_away = || {
            let Some(mut block) = take(top) else { return };
            block.use_until(&arena::timeline(1).unwrap().at(1).into());
            memory.release(block, at(3));
        };
        let (mine, ()) = both(|| take(1), move_away);
        // The other thread may have had the lower block, if this one moved the top out of its way.
        let is_left = mine.is_none() && take(1).is_some();
        assert!(!is_left, "a free block was missed");
    });
}

fn fixed_search_is_not_misled_by_new_epochs() {
    misled_by_a_move(1);
}

fn fixed_search_is_not_misled_by_a_new_link() {
    misled_by_a_move(2);
}

/// A block stays free for each of two, where the search follows the links.
fn fixed_count_misses_no_free_block() {
    on_fixed(&[1, 1, 1], |pool, memory| {
        let mut two = [None, None];
        let take = || memory.take(pool.acquire(UNIT, &at(1).into())).unwrap();
        let count = || pool.acquire_many(&mut two, &at(1).into()).unwrap();
        assert!(both(count, || memory.release(take(), at(0))).0, "a free block was missed");
    });
}

/// A thread finds its own release again, on a shelf that the other has only just claimed.
fn fixed_releases_claim_one_shelf() {
    on_fixed(&[0, 0], |pool, memory| {
        let take = || memory.take(pool.acquire(UNIT, ANYONE));
        let (mine, theirs) = (take().unwrap(), take().unwrap());
        pool.complete(at(1));
        let again = || {
            memory.release(mine, at(1));
            take().expect("a free block was missed")
        };
        drop(both(again, || memory.release(theirs, at(1))));
    });
}

/// The same, with no signal after the claim to order it.
fn fixed_shelf_that_is_found_is_among_all() {
    let (shelves, key) = (Shelves::new(None), Key(0));
    let claim = || {
        let home = shelves.home(key);
        assert!(shelves.all().any(|shelf| std::ptr::eq(shelf, home)), "a search would miss it");
    };
    both(claim, claim);
}

/// One thread digs past the block in quarantine, while the other asks if it can ever be served.
fn fixed_quarantine_counts_a_block_once() {
    on_fixed(&[0, 0], |pool, _| {
        let other = arena::timeline(1).unwrap().at(1);
        let blocks = [1, 2].map(|epoch| (pool.allocate(UNIT, ANYONE).unwrap(), epoch));
        for (mut block, epoch) in blocks {
            block.use_until(&other.into());
            block.release(at(epoch));
        }
        pool.complete(at(1));
        pool.fail(at(1).timeline());
        let hope = || pool.acquire(UNIT, ANYONE).expect("one block is outside quarantine");
        drop(both(hope, || pool.acquire(UNIT, &other.into()).unwrap().ready().unwrap()));
        pool.recover(at(2));
    });
}

fn fixed_takes_all_or_none() {
    on_fixed(&[0, 0], |pool, memory| {
        let mut two = [None, None];
        let (all, one) = both(
            || pool.acquire_many(&mut two, ANYONE).unwrap(),
            || memory.take(pool.acquire(UNIT, ANYONE)),
        );
        assert_eq!(two.map(|block| block.map(|block| memory.own(block)).is_some()), [all; 2]);
        assert!(all != one.is_some());
        note(all);
    });
}

/// To reach the older block, one thread moves the newer, which the other may just then look for.
fn fixed_digging_wakes_a_sleeper() {
    on_fixed(&[1, 2], |pool, memory| {
        let sleep = || memory.own(pool.allocate(UNIT, &at(2).into()).unwrap());
        drop(both(sleep, || memory.take(pool.acquire(UNIT, &at(1).into()))));
    });
}

fn fixed_release_wakes() {
    on_fixed(&[0], |pool, memory| {
        let take = || memory.own(pool.allocate(UNIT, ANYONE).unwrap());
        let held = take();
        drop(both(take, || memory.release(held, at(0))));
    });
}

fn heap_acquires_race() {
    on_heap(2, |pool, memory| {
        let take = || memory.take(pool.acquire(UNIT, ANYONE)).unwrap();
        drop(both(take, take));
    });
}

/// The frontier travels through the inbox with its range.
fn heap_release_against_acquire() {
    on_heap(1, |pool, memory| {
        let take = || memory.take(pool.acquire(UNIT, &at(1).into()));
        let held = take().unwrap();
        let (next, ()) = both(take, || memory.release(held, at(1)));
        assert!(next.iter().all(|next| next.frontier().points() == [at(1)]));
        note(next.is_some());
    });
}

fn heap_release_wakes() {
    on_heap(1, |pool, memory| {
        let take = || memory.own(pool.allocate(UNIT, ANYONE).unwrap());
        let held = take();
        drop(both(take, || memory.release(held, at(0))));
    });
}

fn heap_completion_wakes() {
    on_heap(1, |pool, memory| {
        let take = || memory.own(pool.allocate(UNIT, ANYONE).unwrap());
        take().release(at(1));
        drop(both(take, || {
            memory.0[0].set(0);
            pool.complete(at(1));
        }));
    });
}

fn heap_failure_wakes() {
    on_heap(1, |pool, _| {
        pool.allocate(UNIT, ANYONE).unwrap().release(at(1));
        let (next, ()) = both(|| pool.allocate(UNIT, ANYONE), || pool.fail(at(1).timeline()));
        assert_eq!(next.unwrap_err().kind(), ErrorKind::Quarantined);
    });
}

/// The search is the first to see the failure, and may quarantine the range as it ends.
fn heap_recovery_against_a_search() {
    on_heap(1, |pool, _| {
        pool.allocate(UNIT, ANYONE).unwrap().release(at(1));
        pool.fail(at(1).timeline());
        let (first, ()) = both(|| pool.acquire(UNIT, ANYONE).is_ok(), || pool.recover(at(1)));
        reach(if first { "served" } else { "quarantined" });
        assert!(pool.acquire(UNIT, ANYONE).unwrap().ready().is_some());
    });
}

fn heap_recovery_wakes() {
    on_heap(2, |pool, _| {
        let _held = pool.allocate(UNIT, ANYONE).unwrap();
        pool.allocate(UNIT, ANYONE).unwrap().release(at(1));
        pool.fail(at(1).timeline());
        drop(both(|| pool.allocate(UNIT, ANYONE).unwrap(), || pool.recover(at(1))));
    });
}

fn heap_time_out_races_a_release() {
    on_heap(1, |pool, memory| {
        let request = Request::new(UNIT).deadline(Deadline::at(10));
        let take = || pool.allocate(request, ANYONE).map(|range| memory.own(range));
        let held = take().unwrap();
        match both(take, || memory.release(held, at(0))).0 {
            Ok(_) => reach("served"),
            Err(error) if error.kind() == ErrorKind::TimedOut => reach("timed out"),
            Err(error) => panic!("{error}"),
        }
    });
}
