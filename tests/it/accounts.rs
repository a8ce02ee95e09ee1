//! What a pool says about itself, and what its options cost.

use fencepool::backend::sim::{Pace, Sim};
use fencepool::{Device, DeviceWait, ErrorKind, Frontier, Member, Request, Result, arena};

use crate::allocations;
use crate::simulated::*;

#[test]
fn a_request_for_pending_memory_alone_gives_up_only_when_none_is_pending() -> Result<()> {
    let pool = pool(&Sim::new(), PAGE);
    let (queue, request) = (pool.queue()?, at_once(PAGE).pending_only(true));
    let all = queue.alloc(PAGE)?;
    assert_error(pool.allocate(request, ANYONE), ErrorKind::OutOfMemory, "no pending work");
    drop(all);
    assert_error(pool.allocate(request, ANYONE), ErrorKind::TimedOut, "2097152 pending");
    assert_eq!([pool.stats().events, pool.stats().stalls], [1, 1]);
    Ok(())
}

#[test]
fn a_peek_counts_what_has_completed() -> Result<()> {
    let sim = Sim::new();
    let pool = pool(&sim, PAGE);
    let queue = pool.queue()?;
    drop(queue.alloc(KIB)?);
    let stats = pool.stats();
    assert_eq!((stats.pending_bytes, pool.peek_idle_bytes()), (KIB, PAGE - KIB));
    finish(&sim, &queue);
    assert_eq!((pool.peek_counters().committed_bytes, pool.peek_idle_bytes()), (PAGE, PAGE));
    Ok(())
}

#[test]
fn what_is_at_hand_takes_no_growth_and_no_wait() -> Result<()> {
    let pool = pool(&Sim::new(), 2 * PAGE);
    let ([own, other], request) = (queues(&pool), Request::new(PAGE));
    assert!(own.alloc_at_hand(request).is_none());
    let address = own.alloc(request)?.address();
    assert!(other.alloc_at_hand(request).is_none());
    assert_eq!(own.alloc_at_hand(request).map(|buffer| buffer.address()), Some(address));
    assert_eq!(pool.stats().peak_committed_bytes, PAGE);
    Ok(())
}

#[test]
fn each_shard_grows_by_itself_and_keeps_its_small_buffers_apart() -> Result<()> {
    for (shards, budget, ranges) in [(1, u64::MAX, 1), (3, u64::MAX, 3), (3, 64 * PAGE, 6)] {
        let pool =
            builder(&Sim::new()).budget(budget).member(Member::heap().shards(shards)).build()?;
        let queues = queues::<3>(&pool);
        let both = queues.iter().flat_map(|queue| [KIB, 100 * KIB].map(|size| queue.alloc(size)));
        let _live = both.collect::<Result<Vec<_>>>()?;
        assert_eq!([pool.stats().slabs, pool.stats().commits], [ranges; 2]);
    }
    Ok(())
}

#[test]
fn a_direct_pool_gives_a_finished_slab_back_at_the_next_request() -> Result<()> {
    let sim = Sim::new();
    sim.set_pace(Pace::Immediate);
    let queue = builder(&sim).member(Member::direct()).build()?.queue()?;
    drop(queue.alloc(MIB)?);
    let _next = queue.pool().allocate(2 * MIB, ANYONE)?;
    assert_eq!(queue.pool().stats().peak_committed_bytes, 2 * MIB);
    Ok(())
}

#[test]
fn transient_handles_share_one_small_slab_outside_the_budget() -> Result<()> {
    let sim = Sim::new();
    let queue = pool(&sim, PAGE).queue()?;
    let _both = [queue.alloc_transient(KIB)?, queue.alloc_transient(KIB)?];
    assert_eq!(sim.committed_bytes(), PAGE + 64 * KIB);
    Ok(())
}

#[test]
fn debug_output_says_what_a_thing_is() -> Result<()> {
    let pool = pool(&Sim::new(), PAGE);
    let _token = pool.notification().begin_observe();
    let frontier = Frontier::from(arena::timeline(3).unwrap().at(7));
    for (text, words) in [
        (format!("{pool:?}"), "budget: Some(2097152)"),
        (format!("{:?}", Device::host()), "Host"),
        (format!("{:?}", pool.allocate(KIB, ANYONE)?), "size: 1024"),
        (format!("{:?}", pool.notification()), "observers: 1"),
        (format!("{:?}", pool.record_trace(std::io::sink())?), "Recording"),
        (format!("{frontier:?}"), "{3: 7}"),
    ] {
        assert!(text.contains(words), "{text}");
    }
    Ok(())
}

#[test]
fn what_has_just_completed_comes_before_a_wait_that_fits_better() -> Result<()> {
    let sim = Sim::new();
    let pool = pool(&sim, 4 * KIB);
    let [done, busy, asker] = queues(&pool);
    let (large, _wall, small) = (done.alloc(2 * KIB)?, asker.alloc(KIB)?, busy.alloc(KIB)?);
    drop((large, small));
    done.record()?;
    sim.complete(done.stream());
    let _next = asker.alloc(at_once(KIB).device_wait(DeviceWait::BeforeGrowth))?;
    assert_eq!(pool.stats().waits, 0);
    Ok(())
}

#[test]
fn a_range_takes_at_most_96_bytes_of_metadata() -> Result<()> {
    const RANGES: usize = 10_000;
    let (pool, mut live) = (pool(&Sim::new(), 2 * PAGE), Vec::with_capacity(RANGES));
    pool.reserve(2 * PAGE)?;
    let before = allocations::held();
    live.extend((0..RANGES).map(|_| pool.allocate(256, ANYONE).unwrap()));
    assert!(allocations::held() - before <= 96 * RANGES as isize);
    Ok(())
}

#[test]
fn growing_and_trimming_leaves_no_metadata_behind() -> Result<()> {
    for member in [Member::heap(), Member::fixed(KIB, 4 * KIB, 2), Member::direct()] {
        let sim = Sim::new();
        let pool = builder(&sim).member(member).build()?;
        let held_after = |cycles| {
            for _ in 0..cycles {
                drop(pool.allocate(KIB, ANYONE).unwrap());
                pool.trim(0).unwrap();
            }
            drop(sim.take_log());
            allocations::held()
        };
        assert_eq!(held_after(5), held_after(100));
    }
    Ok(())
}

#[test]
fn a_time_out_names_the_first_epochs_that_could_help() -> Result<()> {
    let pool = pool(&Sim::new(), PAGE);
    let [a, b] = queues(&pool);
    let all = a.alloc(PAGE)?;
    (0..3).try_for_each(|_| a.record().and(b.record()).map(drop))?;
    b.record_use(&all);
    let death = Frontier::from_iter([a.now(), b.now()]);
    drop(all);
    let error = assert_error(pool.allocate(at_once(KIB), ANYONE), ErrorKind::TimedOut, "pending");
    assert_eq!(error.shortage().unwrap().pending_on, death);
    Ok(())
}

#[test]
fn memory_that_nobody_has_had_is_counted_as_fresh_on_every_path() -> Result<()> {
    for budget in [u64::MAX, 64 * PAGE] {
        let pool = pool(&Sim::new(), budget);
        let [one, other] = queues(&pool);
        let turns = [&one, &one, &one, &other, &one, &other, &other, &other];
        let mut live = Vec::from_iter(turns.map(|queue| queue.alloc(100 * KIB)));
        assert_eq!([pool.stats().fresh, pool.stats().reused], [8, 0]);
        live.truncate(7);
        live.push(other.alloc(100 * KIB));
        assert_eq!([pool.stats().fresh, pool.stats().reused], [8, 1]);
    }
    Ok(())
}

#[test]
fn only_a_fixed_member_serves_several_blocks_at_once() -> Result<()> {
    let queue = pool(&Sim::new(), 4 * PAGE).queue()?;
    assert_error(queue.alloc_many(at_once(KIB), 2), ErrorKind::Unsupported, "only a fixed pool");
    Ok(())
}

#[test]
fn a_lower_budget_trims_the_pool_to_fit() -> Result<()> {
    let pool = pool(&Sim::new(), 4 * PAGE);
    drop(pool.allocate(4 * PAGE, ANYONE)?);
    pool.set_budget(PAGE)?;
    assert_eq!((pool.stats().committed_bytes, pool.stats().budget), (PAGE, Some(PAGE)));
    Ok(())
}

#[test]
fn a_full_device_takes_just_enough_from_its_other_pools() -> Result<()> {
    let sim = Sim::new();
    sim.set_capacity(4 * PAGE);
    let device = Device::new(sim.clone());
    let [one, two, needy] = [(); 3].map(|()| fencepool::Pool::builder(&device).build().unwrap());
    [&one, &two].into_iter().try_for_each(|pool| pool.reserve(2 * PAGE))?;
    let _taken = needy.allocate(at_once(3 * PAGE), ANYONE)?;
    assert_eq!(one.stats().committed_bytes + two.stats().committed_bytes, PAGE);
    Ok(())
}

#[test]
fn blocks_are_fresh_again_once_their_slab_has_been_to_the_driver() -> Result<()> {
    let pool = builder(&Sim::new()).member(Member::fixed(KIB, 256, 1)).build()?;
    for fresh in [1, 2] {
        drop(pool.allocate(KIB, ANYONE)?);
        pool.trim(0)?;
        assert_eq!([pool.stats().fresh, pool.stats().reused], [fresh, 0]);
    }
    Ok(())
}
