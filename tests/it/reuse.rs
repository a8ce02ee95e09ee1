//! Who gets freed memory, and after what (promise 2).

use fencepool::backend::sim::{Call, Pace, Sim};
use fencepool::{Deadline, Device, DeviceWait, ErrorKind, Member, Outcome, Pool, Result};

use crate::allocations;
use crate::simulated::*;

#[test]
fn memory_used_on_a_stalled_queue_is_not_reused_ahead_of_it() -> Result<()> {
    for (sim, room) in [1, 2].into_iter().flat_map(|room| both_kinds().map(|sim| (sim, room))) {
        let [a, b] = queues(&pool(&sim, room * PAGE));
        let buffer = a.alloc(PAGE)?;
        let address = buffer.address();
        b.use_buffer(&buffer)?;
        let _kernel = Kernel::on(&b);
        a.free(buffer);
        let next = a.alloc(at_once(PAGE))?;
        assert_eq!(overlap(&next, address, PAGE), room == 1);
        assert_eq!(is_behind_a_kernel(&sim, &a), room == 1);
    }
    Ok(())
}

#[test]
fn a_failed_request_leaves_pending_memory_its_frontier() -> Result<()> {
    for sim in both_kinds() {
        let [a, b, c] = queues(&pool(&sim, 2 * PAGE));
        let (freed, _kept) = (a.alloc(PAGE)?, a.alloc(PAGE)?);
        let _kernel = Kernel::on(&a);
        drop(freed);
        assert_error(b.alloc(at_once(2 * PAGE)), ErrorKind::TimedOut, "over budget");
        assert_error(b.alloc(3 * PAGE), ErrorKind::TooLarge, "the budget");
        let _next = c.alloc(at_once(PAGE))?;
        assert!(is_behind_a_kernel(&sim, &c) && !is_behind_a_kernel(&sim, &b));
    }
    Ok(())
}

#[test]
fn memory_of_eight_dropped_queues_serves_a_ninth_after_each_of_them() -> Result<()> {
    for slowest in 0..8 {
        let sim = Sim::new();
        let pool = pool(&sim, 8 * MIB);
        let eight = queues::<8>(&pool);
        let buffers = eight.iter().map(|queue| queue.alloc(MIB)).collect::<Result<Vec<_>>>()?;
        let kernel = Kernel::on(&eight[slowest]);
        drop((buffers, eight));
        let ninth = pool.queue()?;
        let _all = ninth.alloc(at_once(8 * MIB))?;
        assert!(is_behind_a_kernel(&sim, &ninth));
        drop(kernel);
        assert!(!is_behind_a_kernel(&sim, &ninth));
    }
    Ok(())
}

#[test]
fn slabs_of_eight_dropped_queues_serve_a_ninth_once_they_complete() -> Result<()> {
    let sim = with_slabs();
    let pool = pool(&sim, 8 * MIB);
    let eight = queues::<8>(&pool);
    let buffers = eight.iter().map(|queue| queue.alloc(MIB)).collect::<Result<Vec<_>>>()?;
    drop((buffers, eight));
    let ninth = pool.queue()?;
    assert_error(ninth.alloc(at_once(8 * MIB)), ErrorKind::TimedOut, "8388608 pending");
    sim.complete_all();
    ninth.alloc(at_once(8 * MIB)).map(drop)
}

#[test]
fn a_slow_consumer_keeps_a_producer_within_the_budget() -> Result<()> {
    for sim in both_kinds() {
        let pool = pool(&sim, 4 * MIB);
        let [a, b] = queues(&pool);
        let _kernel = Kernel::on(&b);
        for round in 0..100 {
            let buffer = a.alloc(at_once(MIB))?;
            assert_eq!(is_behind_a_kernel(&sim, &a), round >= 4, "in round {round}");
            b.use_buffer(&buffer)?;
            a.free(buffer);
        }
        assert_eq!(pool.stats().peak_committed_bytes, 4 * MIB);
    }
    Ok(())
}

fn hand_over(pace: Pace, rounds: usize) -> Result<()> {
    let sim = Sim::new();
    sim.set_pace(pace);
    let pair = queues::<2>(&pool(&sim, PAGE));
    let (mut markers, mut settled) = (0, 0);
    for round in 0..rounds {
        drop(pair[round % 2].alloc(at_once(PAGE))?);
        let log = sim.take_log();
        markers += log.iter().filter(|call| matches!(call, Call::CreateMarker { .. })).count();
        settled = if round == 500 { allocations::held() } else { settled };
    }
    assert!(markers < 200, "{markers} markers");
    let growth = allocations::held() - settled;
    assert!(growth < 16 << 10, "the metadata grew by {growth} bytes");
    Ok(())
}

#[test]
fn events_are_recycled_whether_or_not_the_device_keeps_up() -> Result<()> {
    hand_over(Pace::Immediate, 2000).and(hand_over(Pace::Manual, 2000))
}

#[test]
fn events_and_metadata_stay_bounded_over_100_000_hand_overs() -> Result<()> {
    hand_over(Pace::Manual, 100_000)
}

#[test]
fn a_release_neither_allocates_nor_calls_the_driver() -> Result<()> {
    for member in [Member::heap(), Member::fixed(KIB, 256, 2), Member::direct()] {
        for users in 0..9 {
            let sim = Sim::new();
            let pool = builder(&sim).member(member.clone()).build()?;
            let [home, last, others @ ..] = queues::<10>(&pool);
            let (buffer, mut range) = (home.alloc(KIB)?, pool.allocate(KIB, ANYONE)?);
            for user in &others[..users] {
                user.record_use(&buffer);
                range.use_until(&user.now().into());
            }
            sim.take_log();
            assert_eq!(allocations::during(|| drop(buffer)), 0);
            assert_eq!(allocations::during(|| range.release(last.now())), 0);
            assert_eq!(sim.take_log(), []);
        }
    }
    Ok(())
}

#[test]
fn a_buffer_used_on_forty_queues_is_reused_after_the_last_of_them() -> Result<()> {
    for member in [Member::heap(), Member::fixed(PAGE, 256, 1), Member::direct()] {
        for stride in [1, 39, 17] {
            let sim = Sim::new();
            let pool = builder(&sim).budget(PAGE).member(member.clone()).build()?;
            let users = queues::<40>(&pool);
            let buffer = users[0].alloc(PAGE)?;
            users.iter().for_each(|user| user.record_use(&buffer));
            drop(buffer);
            for step in 0..40 {
                assert!(pool.acquire(PAGE, ANYONE)?.ready().is_none(), "after {step} of them");
                assert_eq!(pool.stats().pending_bytes, PAGE);
                finish(&sim, &users[step * stride % 40]);
            }
            assert!(pool.acquire(PAGE, ANYONE)?.ready().is_some());
        }
    }
    Ok(())
}

#[test]
fn neither_half_of_a_pending_range_reaches_another_queue_unordered() -> Result<()> {
    for (takes_half_back, shared) in [(false, false), (true, false), (false, true), (true, true)] {
        let sim = Sim::new();
        let [a, b, reader] = queues(&pool(&sim, 8 * KIB));
        let whole = a.alloc(8 * KIB)?;
        if shared {
            // With two timelines, the range carries its frontier itself.
            reader.record_use(&whole);
        }
        let _kernel = Kernel::on(&a);
        drop(whole);
        let _half = takes_half_back.then(|| a.alloc(at_once(4 * KIB))).transpose()?;
        for size in [8 * KIB, 4 * KIB] {
            let unordered = b.alloc(at_once(size).device_wait(DeviceWait::Never));
            assert_error(unordered, ErrorKind::TimedOut, "pending on");
        }
        let _first = b.alloc(at_once(4 * KIB))?;
        assert!(is_behind_a_kernel(&sim, &b));
        if !takes_half_back {
            let [c] = queues(a.pool());
            let _second = c.alloc(at_once(4 * KIB))?;
            assert!(is_behind_a_kernel(&sim, &c));
        }
    }
    Ok(())
}

#[test]
fn a_range_given_back_unused_keeps_the_frontier_that_it_had_to_wait_for() -> Result<()> {
    for member in [Member::heap(), Member::fixed(PAGE, 256, 1)] {
        let sim = Sim::new();
        let pool = builder(&sim).budget(PAGE).member(member).build()?;
        let [a] = queues(&pool);
        drop(a.alloc(PAGE)?);
        let (freed, request) = (a.now(), at_once(PAGE).device_wait(DeviceWait::AfterGrowth));
        for _ in 0..2 {
            let Outcome::NeedsWait(range) = pool.acquire(request, ANYONE)? else { panic!() };
            assert_eq!(range.frontier().points(), [freed]);
        }
    }
    Ok(())
}

#[test]
fn a_reused_buffer_carries_the_pending_kernel_to_another_queue() -> Result<()> {
    let sim = Sim::new();
    let [a, b] = queues(&pool(&sim, PAGE));
    let first = a.alloc(PAGE)?;
    let _kernel = Kernel::on(&a);
    drop(first);
    let second = a.alloc(at_once(PAGE))?;
    b.use_buffer(&second)?;
    assert!(is_behind_a_kernel(&sim, &b));
    Ok(())
}

#[test]
fn a_reused_buffer_freed_elsewhere_still_waits_for_the_pending_kernel() -> Result<()> {
    let sim = Sim::new();
    let [a, b] = queues(&pool(&sim, PAGE));
    let first = a.alloc(PAGE)?;
    let _kernel = Kernel::on(&a);
    drop(first);
    b.free(a.alloc(at_once(PAGE))?);
    let _third = b.alloc(at_once(PAGE))?;
    assert!(is_behind_a_kernel(&sim, &b));
    Ok(())
}

#[test]
fn the_host_writes_a_reused_buffer_only_after_the_pending_kernel() -> Result<()> {
    let [a] = queues(&Pool::builder(&Device::host()).budget(8 * KIB).build()?);
    let (first, kernel) = (a.alloc(8 * KIB)?, Kernel::on(&a));
    a.submit([&first], |[bytes]| bytes.fill(1))?;
    drop(first);
    let second = a.alloc(at_once(8 * KIB))?;
    assert_error(second.with_bytes(Deadline::NOW, |_| ()), ErrorKind::TimedOut, "deadline");
    drop(kernel);
    second.with_bytes(patience(), |bytes| bytes.fill(2))?;
    a.synchronize(patience())?;
    assert!(second.with_bytes(patience(), |bytes| bytes.iter().all(|&byte| byte == 2))?);
    Ok(())
}
