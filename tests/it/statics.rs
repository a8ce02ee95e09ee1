//! The kernel and the static pools as firmware holds them: in a `static`, and across a device's reset.
#![forbid(unsafe_code)]

use std::mem::{MaybeUninit, needs_drop};

use fencepool::arena::{self, Arena, Fixed, Heap};
use fencepool::{Deadline, ErrorKind, FreeList, Frontier, Os, Outcome, Platform, Point, Request};

const UNIT: u64 = 64;
const ARENA: Arena = Arena::new(0x1000, 32 * UNIT, UNIT);
const ANYONE: &Frontier = &Frontier::new();

fn at(timeline: u64, epoch: u64) -> Point {
    arena::timeline(timeline as usize).unwrap().at(epoch)
}

fn metadata(size: usize) -> &'static mut [MaybeUninit<u8>] {
    Box::leak(Box::new_uninit_slice(size))
}

fn heap(reservations: usize) -> Heap<'static, Os> {
    Heap::new(ARENA, reservations, metadata(arena::heap_metadata_size(reservations))).unwrap()
}

fn fixed() -> Fixed<'static, Os> {
    Fixed::new(ARENA, UNIT, metadata(arena::fixed_metadata_size(32))).unwrap()
}

/// Random requests, releases, failures and resets, checked against each unit's last frontier. It
/// gives the addresses that the pool chose.
macro_rules! churn {
    ($pool:expr, $most_units:expr, $seed:expr) => {{
        let (pool, mut random) = (&$pool, fastrand::Rng::with_seed($seed));
        let (mut held, mut addresses, mut done, mut failed) = (vec![], vec![], [0; 4], [false; 4]);
        let mut deaths = vec![Some(Frontier::new()); 32];
        let units = |address: u64, size: u64| {
            ((address - 0x1000) / UNIT) as usize..((address - 0x1000 + size) / UNIT) as usize
        };
        for _ in 0..2000 {
            let line = random.usize(..4);
            let next = at(line as u64, done[line] + random.u64(1..3));
            match random.u32(..16) {
                0 => (pool.fail(next.timeline()), failed[line] = true).0,
                1 | 2 => {
                    pool.recover(next);
                    (failed[line], done[line]) = (false, next.epoch());
                }
                3 => {
                    pool.complete(next);
                    done[line] = if failed[line] { done[line] } else { next.epoch() };
                }
                4..10 => {
                    let outcome = pool.acquire(random.u64(1..=$most_units) * UNIT, ANYONE);
                    let Some(range) = outcome.ok().and_then(Outcome::ready) else { continue };
                    let completed: Frontier = (0..).zip(done).map(|(it, to)| at(it, to)).collect();
                    for death in &mut deaths[units(range.address(), range.size())] {
                        assert!(completed.dominates(&death.take().expect("it has an owner")));
                    }
                    addresses.push(range.address());
                    held.push(range);
                }
                _ if held.is_empty() => {}
                _ => {
                    let mut range = held.swap_remove(random.usize(..held.len()));
                    let some = (0..4).filter(|_| random.u32(..3) == 0);
                    let death: Frontier = some.map(|it| at(it, done[it as usize] + 2)).collect();
                    range.use_until(&death);
                    deaths[units(range.address(), range.size())].fill(Some(death));
                }
            }
        }
        drop(held);
        (0..4).for_each(|line| pool.recover(at(line, u64::MAX)));
        assert_eq!(pool.stats().free_bytes, 32 * UNIT);
        assert!(addresses.len() > 200, "{}", addresses.len());
        addresses
    }};
}

#[test]
fn a_static_pool_does_what_one_made_at_run_time_does() {
    fencepool::static_pool! {
        static BLOCKS: Fixed<Os> = Fixed::new(ARENA, UNIT);
    }
    fencepool::static_pool! {
        static RANGES: Heap<Os> = Heap::new(ARENA, 6, <Os as Platform>::Lock::new());
    }
    assert_eq!(churn!(BLOCKS, 1, 1), churn!(fixed(), 1, 1));
    assert_eq!(churn!(RANGES, 4, 1), churn!(heap(6), 4, 1));
}

#[test]
fn resets_give_all_memory_back_and_none_early() {
    for seed in 0..40 {
        churn!(fixed(), 1, seed);
        let pool = heap(2 + seed as usize % 12);
        churn!(pool, 4, seed);
        assert!(pool.acquire(32 * UNIT, ANYONE).unwrap().ready().is_some());
    }
}

#[test]
fn a_reset_frees_only_what_its_timeline_held_up_to_its_point() {
    macro_rules! check {
        ($pool:expr) => {
            let (pool, deaths) = ($pool, [at(0, 5), at(1, 5), at(0, 9)]);
            let ranges = deaths.map(|_| pool.allocate(UNIT, ANYONE).unwrap());
            ranges.into_iter().zip(deaths).for_each(|(range, death)| range.release(death));
            let units =
                || [pool.stats().quarantined_bytes, pool.stats().pending_bytes].map(|it| it / UNIT);
            deaths.iter().for_each(|death| pool.fail(death.timeline()));
            pool.complete(at(0, 9));
            assert_eq!(units(), [3, 0]);
            pool.recover(at(0, 5));
            assert_eq!(units(), [1, 1]);
            pool.complete(at(0, 9));
            pool.complete(at(0, 1));
            assert_eq!(units(), [1, 0]);
        };
    }
    check!(heap(8));
    check!(fixed());
}

#[test]
fn quarantine_on_many_timelines_takes_no_metadata_from_what_is_free() {
    let (pool, now) = (heap(1), Request::new(UNIT).deadline(Deadline::NOW));
    (0..2).for_each(|line| pool.fail(at(line, 1).timeline()));
    (0..32).for_each(|unit| pool.allocate(now, ANYONE).unwrap().release(at(unit % 2, 1)));
    assert_eq!(pool.allocate(now, ANYONE).unwrap_err().kind(), ErrorKind::Quarantined);
}

/// Code that compiles without `std` has to compile when another crate turns it on.
#[test]
fn std_gives_a_static_pool_no_drop() {
    assert!(!needs_drop::<Fixed<'_, Os>>() && !needs_drop::<Heap<'_, Os>>());
    let mut metadata = [MaybeUninit::uninit(); arena::heap_metadata_size(32)];
    let _heap = Heap::<Os>::new(ARENA, 32, &mut metadata).unwrap();
    let _fixed = Fixed::<Os>::new(ARENA, UNIT, &mut metadata).unwrap();
    metadata.fill(MaybeUninit::new(0));
}

#[test]
#[cfg(target_pointer_width = "64")]
fn metadata_follows_the_formulas_of_the_manual() {
    for count in [1, 1000] {
        assert_eq!(arena::fixed_metadata_size(count), 128 * count + 7);
        assert_eq!(arena::heap_metadata_size(count), 320 * count + 5156);
    }
}

#[test]
fn a_free_list_refuses_an_index_that_is_not_out() {
    static NONE: FreeList<0> = FreeList::new();
    static THREE: FreeList<3> = FreeList::new();
    assert_eq!((NONE.pop(), THREE.pop()), (None, Some(0)));
    for index in [1, 2, 3, 1 << 24, usize::MAX] {
        assert_eq!(THREE.push(index).unwrap_err().kind(), ErrorKind::Invalid);
    }
    assert_eq!([THREE.push(0).is_ok(), THREE.push(0).is_ok()], [true, false]);
    assert_eq!([(); 4].map(|()| THREE.pop()), [Some(0), Some(1), Some(2), None]);
}

#[test]
fn a_free_list_made_at_run_time_has_each_of_its_indices() {
    let (none, two) = (FreeList::<0>::default(), FreeList::<2>::default());
    assert_eq!([none.pop(), two.pop(), two.pop(), two.pop()], [None, Some(0), Some(1), None]);
    assert_eq!(format!("{none:?}"), "FreeList { top: None, .. }");
}

#[test]
fn the_macro_counts_what_a_pool_that_is_built_at_run_time_has_room_for() {
    use fencepool::arena::__private::{FixedMetadata, HeapMetadata};

    let pool = fixed();
    let blocks: Vec<_> = std::iter::from_fn(|| pool.acquire(UNIT, ANYONE).ok()?.ready()).collect();
    assert_eq!(FixedMetadata::<0>::blocks((ARENA, UNIT)), blocks.len());
    let [few, more] = [4, 5].map(|reservations| HeapMetadata::<0>::nodes((ARENA, reservations)));
    assert!(few > 4 && more > few, "{few} and {more}");
}

#[test]
fn a_heap_loses_a_range_with_a_timeline_that_it_is_not_filed_under() {
    for doomed in 0..3 {
        let pool = heap(4);
        let death = Frontier::from_iter((0..3).map(|timeline| at(timeline, 1)));
        pool.allocate(UNIT, ANYONE).unwrap().use_until(&death);
        assert_eq!(pool.stats().pending_bytes, UNIT);
        pool.fail(at(doomed, 1).timeline());
        assert_eq!(pool.stats().quarantined_bytes, UNIT);
    }
}

#[test]
fn neighbours_that_one_timeline_has_lost_come_back_together() {
    let pool = heap(4);
    pool.fail(at(0, 1).timeline());
    for epoch in [1, 2] {
        pool.allocate(UNIT, ANYONE).unwrap().use_until(&at(0, epoch).into());
        assert_eq!(pool.stats().quarantined_bytes, epoch * UNIT);
    }
    pool.recover(at(0, 1));
    assert_eq!(pool.stats().pending_bytes, 2 * UNIT);
}

#[test]
fn a_blocking_request_is_never_handed_memory_that_it_would_have_to_wait_for() {
    let pool = heap(4);
    pool.allocate(32 * UNIT, ANYONE).unwrap().use_until(&at(0, 1).into());
    let request = Request::new(UNIT).device_wait(fencepool::DeviceWait::AfterGrowth);
    let error = pool.allocate(request.deadline(Deadline::NOW), ANYONE).unwrap_err();
    assert_eq!((error.kind(), pool.stats().needs_wait), (ErrorKind::TimedOut, 0));
}
