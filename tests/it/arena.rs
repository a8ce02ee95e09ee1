//! The static profile's pools when work is capped, metadata runs out or an argument is wrong.

use std::mem::MaybeUninit;

use fencepool::arena::{self, Arena, Fixed, Heap};
use fencepool::{Deadline, Result, Semaphore, Timeline};
use fencepool::{Device, DeviceWait, ErrorKind, Frontier, Os, Outcome, Request, Reservation};

use crate::errors::assert_invalid;

const UNIT: u64 = 64;

fn line(number: u64) -> Timeline {
    arena::timeline(number as usize).unwrap()
}

fn metadata(size: usize) -> &'static mut [MaybeUninit<u8>] {
    Box::leak(Box::new_uninit_slice(size))
}

fn heap(units: u64, most: usize) -> Heap<'static, Os> {
    Heap::new(Arena::new(0, units * UNIT, UNIT), most, metadata(arena::heap_metadata_size(most)))
        .unwrap()
}

/// Its blocks are released in order, each at the frontier for its number.
fn fixed(blocks: u64, death: impl Fn(u64) -> Frontier) -> Fixed<'static, Os> {
    let metadata = metadata(arena::fixed_metadata_size(blocks as usize));
    let pool = Fixed::new(Arena::new(0, blocks * UNIT, UNIT), UNIT, metadata).unwrap();
    let all: Vec<_> = (0..blocks).map(|_| pool.allocate(UNIT, &Frontier::new()).unwrap()).collect();
    (0..).zip(all).for_each(|(at, mut block)| block.use_until(&death(at)));
    pool
}

/// The answer to a request that takes one step at a time, and the calls that it took.
fn stepwise<'p>(
    request: Request,
    acquire: impl Fn(Request) -> Result<Outcome<Reservation<'p>>>,
) -> (Outcome<Reservation<'p>>, u32) {
    let mut request = request.work(1);
    for calls in 1..10_000 {
        match acquire(request).unwrap() {
            Outcome::CallAgain(from) => request = request.resume(from),
            outcome => return (outcome, calls),
        }
    }
    panic!("no progress");
}

#[test]
fn a_capped_request_digs_out_a_buried_block_in_instalments() {
    let pool = fixed(50, |at| line(0).at(at + 1).into());
    pool.complete(line(0).at(1));
    let (outcome, calls) = stepwise(UNIT.into(), |it| pool.acquire(it, &Frontier::new()));
    assert!(matches!(outcome, Outcome::Reused(block) if block.address() == 0));
    assert_eq!(calls, 50);
}

#[test]
fn a_capped_request_ends_when_no_block_is_usable_but_every_stack_seems_to_have_one() {
    let crossed = |at| [line(0).at(1 + at % 2), line(1).at(2 - at % 2)].into_iter().collect();
    let (pool, first) = (fixed(50, crossed), [line(0).at(1), line(1).at(1)].into_iter().collect());
    assert!(matches!(stepwise(UNIT.into(), |it| pool.acquire(it, &first)).0, Outcome::Exhausted));
    let patient = Request::new(UNIT).device_wait(DeviceWait::AfterGrowth);
    assert!(matches!(stepwise(patient, |it| pool.acquire(it, &first)).0, Outcome::NeedsWait(_)));
    assert_eq!(pool.stats().pending_bytes, 50 * UNIT);
}

#[test]
fn a_run_that_holds_every_node_can_be_taken() {
    for (units, capped) in (2..12).flat_map(|units| [(units, false), (units, true)]) {
        let (pool, after_all) = (heap(units, 1), line(0).at(u64::MAX).into());
        for epoch in 1..units {
            if let Some(held) = pool.acquire(UNIT, &Frontier::new()).unwrap().ready() {
                held.release(line(0).at(epoch));
            }
        }
        let outcome = match capped {
            true => stepwise((units * UNIT).into(), |it| pool.acquire(it, &after_all)).0,
            false => pool.acquire(units * UNIT, &after_all).unwrap(),
        };
        assert!(outcome.ready().is_some(), "{units} units, capped: {capped}");
    }
}

/// The oracle is one state for each unit. A pool that ran out of nodes may have merged frontiers,
/// so only a requester that is ordered after everything is sure to be served.
#[test]
fn a_heap_short_of_nodes_serves_whatever_fits_and_never_reuses_early() {
    const UNITS: usize = 48;
    let after_all: Frontier = (0..3).map(|number| line(number).at(u64::MAX)).collect();
    for seed in 0..100u64 {
        let mut state = seed;
        let mut below = |limit: u64| {
            state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
            (state >> 33) % limit
        };
        let most = 1 + below(4) as usize;
        let pool = heap(UNITS as u64, most);
        let (mut held, mut deaths) =
            (Vec::<Reservation>::new(), vec![Some(Frontier::new()); UNITS]);
        let units = |of: &Reservation| {
            (of.address() / UNIT) as usize..((of.address() + of.size()) / UNIT) as usize
        };
        for epoch in 1..200 {
            if held.len() == most || (!held.is_empty() && below(2) == 0) {
                let mut gone = held.swap_remove(below(held.len() as u64) as usize);
                gone.use_until(&line(below(3)).at(epoch).into());
                deaths[units(&gone)].fill(Some(gone.frontier().clone()));
                continue;
            }
            let sure = below(8) == 0;
            let size = 1 + below(if sure { UNITS as u64 } else { 2 });
            let requester = if sure { &after_all } else { &Frontier::new() };
            let request = Request::new(size * UNIT);
            let outcome = match below(3) {
                0 => pool.acquire(request, requester).unwrap(),
                1 => stepwise(request, |it| pool.acquire(it, requester)).0,
                // Abandoned half-way, which must not spoil a later request.
                _ => pool.acquire(request.work(2), requester).unwrap(),
            };
            if matches!(outcome, Outcome::Exhausted) && sure {
                let fits = deaths.windows(size as usize).any(|run| run.iter().all(Option::is_some));
                assert!(!fits, "seed {seed}, epoch {epoch}: {size} units were free");
            } else if let Some(granted) = outcome.ready() {
                for death in &mut deaths[units(&granted)] {
                    let death = death.take().expect("the unit is live");
                    assert!(requester.dominates(&death) && granted.frontier().dominates(&death));
                }
                held.push(granted);
            }
        }
    }
}

#[test]
fn a_capped_request_ends_when_quarantine_has_taken_the_nodes() -> Result<()> {
    let (pool, anyone) = (heap(64, 2), Frontier::new());
    // Lost ranges with free ones between them: no two neighbours can merge.
    pool.fail(line(0));
    let mut lost = 0;
    while let Some(range) = pool.acquire(Request::new(UNIT).alignment(2 * UNIT), &anyone)?.ready() {
        range.release(line(0).at(1));
        lost += 1;
    }
    assert!(lost < 8, "the nodes run out first");
    for (when, steps) in [DeviceWait::Never, DeviceWait::BeforeGrowth].into_iter().zip([1, 2]) {
        let request = Request::new(UNIT).device_wait(when);
        let (outcome, _) = stepwise(request, |it| pool.acquire(it.work(steps), &anyone));
        assert!(matches!(outcome, Outcome::Exhausted), "{outcome:?}");
    }
    Ok(())
}

#[test]
fn an_arena_is_refused_just_past_its_limits() {
    let build = |address, size| {
        let metadata = metadata(arena::heap_metadata_size(1));
        Heap::<Os>::new(Arena::new(address, size, UNIT), 1, metadata).is_ok()
    };
    let last_address = u64::MAX - (4 << 47) - (UNIT - 1);
    assert!(build(0, 1 << 47) && build(last_address, UNIT));
    let bytes = |address| Fixed::<Os>::new(Arena::new(address, 1, 1), 1, metadata(200)).is_ok();
    assert!(bytes(u64::MAX - (4 << 47)) && !bytes(u64::MAX - (4 << 47) + 1));
    assert!(!build(0, (1 << 47) + UNIT) && !build(last_address + UNIT, UNIT));
}

#[test]
fn both_pools_name_the_rule_that_an_arena_breaks() {
    for (arena, cause) in [
        (Arena::new(0, UNIT, 0), "not a power of two"),
        (Arena::new(0, 96, 48), "not a power of two"),
        (Arena::new(0, 1 << 31, 1 << 31), "from 1 to 2^30"),
        (Arena::new(1, UNIT, UNIT), "not a multiple"),
        (Arena::new(0, UNIT + 1, UNIT), "not a multiple"),
        (Arena::new(1, UNIT + 1, UNIT), "not a multiple"),
        (Arena::new(0, 0, UNIT), "size is not from 1 to 2^47"),
        (Arena::new(0, 1 << 48, UNIT), "size is not from 1 to 2^47"),
        (Arena::new(UNIT.wrapping_neg(), UNIT, UNIT), "address is not below"),
    ] {
        assert_invalid(Heap::<Os>::new(arena, 1, &mut []), cause);
        assert_invalid(Fixed::<Os>::new(arena, UNIT, &mut []), cause);
    }
    let most_aligned = Arena::new(0, 1 << 30, 1 << 30);
    assert!(Heap::<Os>::new(most_aligned, 1, metadata(arena::heap_metadata_size(1))).is_ok());
}

#[test]
fn a_fixed_pool_is_refused_unless_its_blocks_are_whole_aligned_and_few_enough() {
    let build = |units, size| Fixed::<Os>::new(Arena::new(0, units * UNIT, UNIT), size, &mut []);
    for size in [0, UNIT / 2, 3 * UNIT, 8 * UNIT] {
        assert_invalid(build(4, size), "not a whole number of aligned blocks");
    }
    assert_invalid(build((1 << 24) - 1, UNIT), "from 1 to 16,777,214 blocks");
    assert_invalid(build((1 << 24) - 2, UNIT), "the metadata is smaller");
}

#[test]
fn a_heap_is_refused_for_no_reservations_too_many_or_a_byte_too_little_metadata() {
    let build = |most, bytes| Heap::<Os>::new(Arena::new(0, UNIT, UNIT), most, metadata(bytes));
    assert_invalid(build(0, 0), "from 1 to 2^29 reservations");
    assert_invalid(build((1 << 29) + 1, 0), "from 1 to 2^29 reservations");
    assert_invalid(build(1 << 29, 0), "the metadata is smaller");
    assert_invalid(build(1, arena::heap_metadata_size(1) - 1), "the metadata is smaller");
}

#[test]
fn a_request_for_more_blocks_than_the_arena_has_is_too_large() {
    let (pool, mut places) = (fixed(2, |_| Frontier::new()), [None, None, None]);
    let error = pool.acquire_many(&mut places, &Frontier::new()).unwrap_err();
    assert_eq!((error.kind(), pool.stats().free_bytes), (ErrorKind::TooLarge, 2 * UNIT));
    assert!(pool.acquire_many(&mut places[..2], &Frontier::new()).unwrap());
}

#[test]
fn news_of_a_timeline_that_is_not_the_callers_changes_nothing() -> Result<()> {
    let (pool, foreign) = (heap(2, 2), Semaphore::new(0)?.at(1).point());
    pool.allocate(UNIT, &Frontier::new())?.release(line(0).at(1));
    pool.allocate(UNIT, &Frontier::new())?.release(foreign);
    let (before, token) = (pool.stats(), pool.notification().begin_observe());
    assert_eq!((before.pending_bytes, before.quarantined_bytes), (UNIT, UNIT));
    pool.complete(foreign);
    assert_eq!(pool.stats(), before);
    pool.fail(foreign.timeline());
    assert_eq!(pool.stats(), before);
    pool.recover(foreign);
    assert_eq!(pool.stats(), before);
    assert!(!pool.notification().wait_for_token(token, Deadline::NOW));
    Ok(())
}

#[test]
fn a_request_that_waits_only_for_pending_work_fails_when_there_is_none() {
    let (pool, request) = (heap(1, 1), Request::new(UNIT).deadline(Deadline::NOW));
    let refusal = || pool.allocate(request.pending_only(true), &Frontier::new()).unwrap_err();
    let held = pool.allocate(UNIT, &Frontier::new()).unwrap();
    assert_eq!(refusal().kind(), ErrorKind::OutOfMemory);
    held.release(line(0).at(1));
    assert_eq!(refusal().kind(), ErrorKind::TimedOut);
}

#[test]
fn a_request_too_large_at_its_alignment_is_told_what_room_there_is() {
    let metadata = metadata(arena::heap_metadata_size(1));
    let pool = Heap::<Os>::new(Arena::new(UNIT, 8 * UNIT, UNIT), 1, metadata).unwrap();
    let request = Request::new(5 * UNIT + 1).alignment(4 * UNIT);
    let error = pool.acquire(request, &Frontier::new()).unwrap_err().to_string();
    assert!(error.contains(&format!("{} bytes", 5 * UNIT + 1)), "{error}");
    assert!(error.ends_with(&format!("is {} bytes", 5 * UNIT)), "{error}");
}

#[test]
fn what_cannot_fit_beside_quarantine_fails_at_once() {
    let (heap, anyone) = (heap(3, 3), Frontier::new());
    heap.allocate(UNIT, &anyone).unwrap().release(line(0).at(1));
    heap.fail(line(0));
    let error = heap.acquire(3 * UNIT, &anyone).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Quarantined);
    let capped = stepwise((3 * UNIT).into(), |request| heap.acquire(request, &anyone));
    assert!(matches!(capped.0, Outcome::Exhausted));
    let _rest = heap.allocate(2 * UNIT, &anyone).unwrap();
    assert!(matches!(heap.acquire(2 * UNIT, &anyone), Ok(Outcome::Exhausted)));

    let blocks = fixed(3, |block| line(block).at(1).into());
    blocks.fail(line(0));
    assert!(!blocks.acquire_many(&mut [None, None], &anyone).unwrap());
    let error = blocks.acquire_many(&mut [None, None, None], &anyone).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Quarantined);
}

#[test]
fn the_accounts_follow_each_timeline_of_a_block_that_waits_for_all() {
    let all = || (0..arena::TIMELINES as u64).map(|number| line(number).at(1));
    for last in all() {
        let pool = fixed(1, |_| all().collect());
        let accounts = || (pool.stats().pending_bytes, pool.stats().quarantined_bytes);
        pool.fail(last.timeline());
        assert_eq!(accounts(), (0, UNIT));
        let error = pool.acquire(UNIT, &Frontier::new()).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Quarantined);

        pool.recover(last.timeline().at(0));
        all().filter(|&point| point != last).for_each(|point| pool.complete(point));
        assert_eq!(accounts(), (UNIT, 0));
        pool.complete(last);
        assert_eq!(accounts(), (0, 0));
    }
}

#[test]
fn a_block_that_also_waits_for_a_stranger_is_never_handed_out() -> Result<()> {
    let queue = fencepool::Pool::builder(&Device::host()).build()?.queue()?;
    let death = Frontier::from_iter([line(0).at(1), line(1).at(1), queue.record()?.point()]);
    let pool = fixed(1, |_| death.clone());
    (0..2).for_each(|number| pool.complete(line(number).at(1)));
    assert_eq!(pool.acquire(UNIT, &death).unwrap_err().kind(), ErrorKind::Quarantined);
    Ok(())
}

#[test]
fn a_reservation_from_an_arena_cannot_become_a_buffer() -> Result<()> {
    let (pool, queue) = (heap(1, 1), Device::host().queue()?);
    let error = queue.adopt(pool.allocate(UNIT, &Frontier::new())?).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Unsupported);
    assert_eq!(pool.stats().free_bytes, UNIT);
    Ok(())
}

#[test]
fn a_blocking_request_takes_nothing_that_needs_a_wait() {
    let pool = fixed(1, |_| line(0).at(1).into());
    let request = Request::new(UNIT).device_wait(DeviceWait::AfterGrowth).deadline(Deadline::NOW);
    assert!(matches!(pool.acquire(request, &Frontier::new()), Ok(Outcome::NeedsWait(_))));
    assert_eq!(pool.allocate(request, &Frontier::new()).unwrap_err().kind(), ErrorKind::TimedOut);
}

#[test]
fn a_pool_describes_its_one_arena() {
    let (heap, blocks) = (heap(3, 1), fixed(2, |_| Frontier::new()));
    assert_eq!([heap.stats().slabs, blocks.stats().slabs], [1, 1]);
    assert!(
        format!("{heap:?}").contains("size: 192") && format!("{blocks:?}").contains("size: 128")
    );
    assert_eq!(arena::timeline(arena::TIMELINES), None);
}
