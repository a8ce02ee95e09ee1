//! A pool that gives its pages back, and keeps its addresses.

use std::thread;

use fencepool::backend::sim::{Call, Pace, Sim};
use fencepool::{Buffer, Contents, Deadline, Device, Error, ErrorKind, Member, Pool, Queue};
use fencepool::{Result, Semaphore};

use crate::allocations;
use crate::simulated::*;

fn awaited() -> Sim {
    let sim = Sim::new();
    sim.set_pace(Pace::WhenAwaited);
    sim
}

/// In pages: those that the driver has given the pool, and those that sleep. Promise 8 holds.
#[track_caller]
fn pages(sim: &Sim, pool: &Pool) -> [u64; 2] {
    let stats = pool.stats();
    let parts = stats.reserved_bytes + stats.free_bytes + stats.quarantined_bytes;
    assert_eq!(parts, stats.committed_bytes + stats.sleeping_bytes, "{stats:?}");
    assert_eq!(stats.committed_bytes, sim.committed_bytes());
    let member = pool.member_stats()[0];
    assert_eq!(
        [member.committed_bytes, member.sleeping_bytes],
        [stats.committed_bytes, stats.sleeping_bytes]
    );
    [stats.committed_bytes / PAGE, stats.sleeping_bytes / PAGE]
}

#[track_caller]
fn assert_refused<T: std::fmt::Debug>(result: Result<T>) {
    assert_error(result, ErrorKind::Invalid, "`Pool::wake`");
}

#[test]
fn live_pages_come_back_at_their_addresses_in_runs() -> Result<()> {
    for contents in [Contents::Keep, Contents::Discard] {
        let sim = awaited();
        let pool = pool(&sim, 8 * PAGE);
        let [a] = queues(&pool);
        let (first, freed, last) = (a.alloc(3 * PAGE)?, a.alloc(2 * PAGE)?, a.alloc(KIB)?);
        drop(freed);
        sim.take_log();
        pool.sleep(contents, patience())?;
        assert!(pool.is_asleep() && pages(&sim, &pool) == [0, 4]);
        pool.wake(patience())?;
        assert!(!pool.is_asleep() && pages(&sim, &pool) == [4, 0]);

        let runs = [(first.address(), 3 * PAGE), (last.address(), PAGE)];
        let saves = runs.map(|(address, size)| Call::Save { address, size });
        let restores = runs.map(|(address, size)| Call::Restore { address, size });
        let mut log = sim.take_log();
        log.retain(|call| matches!(call, Call::Save { .. } | Call::Restore { .. }));
        let saves = if contents == Contents::Keep { &saves[..] } else { &[] };
        assert_eq!(log, [saves, &restores].concat());
        drop(a.alloc(at_once(4 * PAGE))?);
    }
    Ok(())
}

#[test]
fn it_waits_for_every_queue_that_may_touch_its_memory() -> Result<()> {
    type Way = fn(&Pool, &Queue, &Queue) -> Result<Buffer>;
    let ways: [Way; 4] = [
        |_, home, other| home.alloc(PAGE).inspect(|it| other.record_use(it)),
        |_, home, other| home.alloc_transient(PAGE).inspect(|it| other.record_use(it)),
        |pool, _, other| other.enqueue().pool(pool).alloc(PAGE),
        |pool, _, other| other.adopt(pool.allocate(PAGE, ANYONE)?),
    ];
    for (way, is_home_busy) in ways.into_iter().flat_map(|way| [(way, true), (way, false)]) {
        let sim = awaited();
        let (ours, theirs) = (pool(&sim, PAGE), pool(&sim, PAGE));
        let ([home], [other, bystander]) = (queues(&ours), queues(&theirs));
        let (buffer, _unrelated) = (way(&ours, &home, &other)?, Kernel::on(&bystander));
        let kernel = Kernel::on(if is_home_busy { &home } else { &other });
        assert_error(ours.sleep(Contents::Keep, Deadline::NOW), ErrorKind::TimedOut, "its queues");
        assert!(!ours.is_asleep() && ours.stats().committed_bytes == PAGE);
        home.use_buffer(&buffer)?;
        drop(kernel);
        ours.sleep(Contents::Keep, patience())?;
        assert_eq!(ours.stats().committed_bytes, 0);
    }
    Ok(())
}

#[test]
fn it_waits_for_the_frontier_of_a_released_reservation() -> Result<()> {
    let sim = awaited();
    let (pool, done) = (pool(&sim, PAGE), Semaphore::new(0)?);
    pool.allocate(PAGE, ANYONE)?.release(done.at(1).point());
    assert_error(pool.sleep(Contents::Keep, Deadline::NOW), ErrorKind::TimedOut, "free memory");
    assert!(!pool.is_asleep());
    thread::scope(|threads| {
        let sleep = threads.spawn(|| pool.sleep(Contents::Keep, patience()));
        until(|| pool.is_asleep());
        assert_error(pool.wake(patience()), ErrorKind::Invalid, "another thread");
        done.signal(1)?;
        sleep.join().unwrap()
    })?;
    assert_eq!(pages(&sim, &pool), [0, 0]);
    Ok(())
}

#[test]
fn a_parked_allocation_is_served_first() -> Result<()> {
    let sim = awaited();
    let pool = pool(&sim, PAGE);
    let [a, b] = queues(&pool);
    let all = b.alloc(PAGE)?;
    let later = a.alloc_transient(PAGE)?;
    thread::scope(|threads| {
        let sleep = threads.spawn(|| pool.sleep(Contents::Keep, patience()));
        until(|| b.use_buffer(&all).is_err());
        drop(all);
        sleep.join().unwrap()
    })?;
    assert!(later.handle()?.memory()?.is_some() && pool.stats().sleeping_bytes == PAGE);
    Ok(())
}

#[test]
fn requests_fail_at_once_and_so_do_those_that_were_blocked() -> Result<()> {
    let sim = awaited();
    let pool = pool(&sim, 2 * PAGE);
    let [a] = queues(&pool);
    let (small, mut cache) = (a.alloc(KIB)?, a.alloc_growable(2 * PAGE)?);
    drop(a.alloc(KIB)?);
    thread::scope(|threads| {
        let blocked = [(); 3].map(|()| Blocked::start(threads, &pool, || a.alloc(2 * PAGE)));
        pool.sleep(Contents::Discard, patience())?;
        blocked.into_iter().for_each(|request| assert_refused(request.woken()));
        Ok::<(), Error>(())
    })?;
    assert_refused(a.alloc(KIB));
    assert_refused(a.alloc_transient(KIB));
    assert_refused(a.alloc_growable(PAGE));
    assert_refused(a.resize(&mut cache, 1));
    assert_refused(a.use_buffer(&small));
    assert_refused(pool.acquire(KIB, ANYONE));
    assert_refused(pool.reserve(PAGE));
    assert_error(pool.set_budget(PAGE - 1), ErrorKind::TooLarge, "cannot get below");
    assert_eq!(pages(&sim, &pool), [0, 1]);
    pool.wake(patience())?;
    a.resize(&mut cache, 1)
}

#[test]
fn what_is_dropped_during_a_sleep_does_not_wake() -> Result<()> {
    let sim = awaited();
    let pool = pool(&sim, 8 * PAGE);
    let [a] = queues(&pool);
    let (kept, dropped, mut cache) = (a.alloc(PAGE)?, a.alloc(PAGE)?, a.alloc_growable(4 * PAGE)?);
    a.resize(&mut cache, 4 * PAGE)?;
    pool.sleep(Contents::Keep, patience())?;
    sim.take_log();
    assert_eq!((allocations::during(|| drop(dropped)), sim.take_log()), (0, vec![]));
    a.resize(&mut cache, PAGE)?;
    a.synchronize(patience())?;
    pool.wake(patience())?;
    assert_eq!(pages(&sim, &pool), [2, 0]);

    pool.sleep(Contents::Keep, patience())?;
    drop((kept, cache, a));
    pool.close(patience())?;
    assert_eq!((pages(&sim, &pool), pool.stats().slabs), ([0, 0], 0));
    assert_error(pool.wake(patience()), ErrorKind::Closed, "closed");
    Ok(())
}

#[test]
fn a_wake_on_a_full_device_takes_idle_memory_and_then_waits_with_nothing() -> Result<()> {
    let sim = awaited();
    sim.set_capacity(4 * PAGE);
    let device = Device::new(sim.clone());
    let (ours, theirs) = (Pool::builder(&device).build()?, Pool::builder(&device).build()?);
    let ([a], [b]) = (queues(&ours), queues(&theirs));
    let _weights = a.alloc(3 * PAGE)?;
    ours.sleep(Contents::Keep, patience())?;
    let rival = b.alloc(at_once(2 * PAGE))?;
    assert_error(ours.wake(Deadline::NOW), ErrorKind::TimedOut, "no room to wake 6291456 bytes");
    assert!(ours.is_asleep() && sim.committed_bytes() == 2 * PAGE);
    sim.take_log();
    thread::scope(|threads| {
        let wake = threads.spawn(|| ours.wake(patience()));
        until(|| sim.take_log().iter().any(|call| matches!(call, Call::Decommit { .. })));
        drop(rival);
        b.synchronize(patience())?;
        wake.join().unwrap()
    })?;
    assert_eq!((pages(&sim, &ours), theirs.stats().committed_bytes), ([3, 0], 0));
    Ok(())
}

#[test]
fn slabs_in_use_stay_and_a_pool_of_slabs_cannot_sleep() -> Result<()> {
    let sim = awaited();
    let mixed = pool(&sim, 8 * PAGE);
    let [a] = queues(&mixed);
    let _live = (a.alloc(PAGE)?, a.alloc(at_once(2 * PAGE).dedicated(true))?);
    drop(a.alloc(at_once(3 * PAGE).dedicated(true))?);
    for _ in 0..2 {
        mixed.sleep(Contents::Discard, patience())?;
        assert_eq!(pages(&sim, &mixed), [2, 1]);
    }
    for _ in 0..2 {
        mixed.wake(patience())?;
        assert_eq!(pages(&sim, &mixed), [3, 0]);
    }
    for pool in [builder(&with_slabs()), builder(&sim).member(Member::direct())] {
        assert_error(
            pool.build()?.sleep(Contents::Keep, patience()),
            ErrorKind::Unsupported,
            "pages",
        );
    }
    Ok(())
}

#[test]
fn failed_work_keeps_a_pool_awake() -> Result<()> {
    for later_queues in [0, 8] {
        let sim = awaited();
        let pool = pool(&sim, PAGE);
        let [a] = queues(&pool);
        let (_live, event) = (a.alloc(PAGE)?, a.record()?);
        sim.fail(a.stream(), unplugged());
        assert!(event.is_complete().is_err());
        let _others = (0..later_queues).map(|_| pool.queue()).collect::<Result<Vec<_>>>()?;
        assert_error(pool.sleep(Contents::Keep, patience()), ErrorKind::Failed, "unplugged");
        assert!(!pool.is_asleep() && pages(&sim, &pool) == [1, 0]);
    }
    let (pool, lost) = (pool(&awaited(), PAGE), Semaphore::new(0)?);
    pool.allocate(PAGE, ANYONE)?.release(lost.at(1).point());
    lost.fail(unplugged());
    assert_error(pool.sleep(Contents::Keep, patience()), ErrorKind::Quarantined, "quarantine");
    Ok(())
}

/// Five live pages in a budget of six, two of which have moved and are still at their old place too.
fn scattered(queue: &Queue) -> Result<[Buffer; 3]> {
    let (first, gap, last) = (queue.alloc(2 * PAGE)?, queue.alloc(3 * PAGE)?, queue.alloc(PAGE)?);
    drop(gap);
    let mut cache = queue.alloc_growable(8 * PAGE)?;
    queue.resize(&mut cache, at_once(2 * PAGE))?;
    Ok([first, last, cache.into()])
}

#[test]
fn a_driver_call_that_fails_anywhere_loses_nothing() -> Result<()> {
    let (mut failures, mut leaks) = (0, 0);
    let kinds = [ErrorKind::Failed, ErrorKind::OutOfMemory];
    // A second failure soon after the first falls in the roll-back.
    let faults = (0..26).flat_map(|at| [0, 1, 2].map(|gap| [at, at + gap]));
    for (failing, kind) in faults.flat_map(|at| kinds.map(|kind| (at, kind))) {
        let sim = awaited();
        let pool = pool(&sim, 6 * PAGE);
        let ([a], mut calls) = (queues(&pool), 0..);
        let buffers = scattered(&a)?;
        sim.set_fault(move |call| {
            let is_memory = format!("{call:?}").contains("address");
            (is_memory && failing.contains(&calls.next()?)).then(|| Error::new(kind, "injected"))
        });
        let slept = pool.sleep(Contents::Keep, patience());
        assert_eq!(a.use_buffer(&buffers[0]).is_err(), pool.is_asleep());
        pages(&sim, &pool);
        let woke = pool.wake(Deadline::NOW);
        assert_eq!(woke.is_err(), pool.is_asleep());
        pages(&sim, &pool);
        assert!(failing[0] < 25 || slept.is_ok() && woke.is_ok(), "the sweep is too short");
        failures += u32::from(slept.is_err() || woke.is_err());

        sim.set_fault(|_| None);
        pool.wake(Deadline::NOW)?;
        let [held, asleep] = pages(&sim, &pool);
        assert!(held >= 5 && asleep == 0 && pool.stats().peak_committed_bytes == 6 * PAGE);
        drop((buffers, a));
        let lost = pool.stats().quarantined_bytes;
        assert_eq!(pool.close(patience()).is_ok(), lost == 0);
        // The driver also keeps a page whose old place it would not unmap.
        assert!(lost <= PAGE && (lost..=2 * PAGE).contains(&sim.committed_bytes()));
        leaks += u32::from(sim.committed_bytes() != 0);
    }
    // Only the first three calls, which unmap two old places and trim a page, can leak.
    assert!(leaks <= 3 * 3 * 2, "{leaks} runs left memory with the driver");
    assert!(failures >= 19 * 3 * 2, "only {failures} runs failed, and there are 19 calls");
    Ok(())
}

#[cfg(unix)]
mod with_real_bytes {
    use super::*;

    fn host_pool() -> Result<(Pool, Queue)> {
        let pool = Pool::builder(&Device::host()).budget(6 * PAGE).build()?;
        pool.queue().map(|queue| (pool, queue))
    }

    fn ends_of_pages(buffer: &Buffer) -> Result<Vec<u8>> {
        let ends = |page: &[u8]| [page[0], page[page.len() - 1]];
        buffer.read_bytes(patience(), |bytes| bytes.chunks(PAGE as usize).flat_map(ends).collect())
    }

    fn number_pages(queue: &Queue, buffer: &Buffer, first: u8) -> Result<()> {
        queue.submit([buffer], move |[bytes]| {
            bytes.chunks_mut(PAGE as usize).zip(first..).for_each(|(page, at)| page.fill(at));
        })
    }

    #[cfg(target_os = "linux")]
    #[test]
    fn contents_are_kept_or_come_back_as_zeros() -> Result<()> {
        let (pool, a) = host_pool()?;
        let kernel = Kernel::on(&a);
        let [first, last, cache] = scattered(&a)?;
        for (buffer, number) in [(&first, 1), (&last, 3), (&cache, 4)] {
            number_pages(&a, buffer, number)?;
        }
        drop(kernel);
        let all = || [&first, &last, &cache].map(|it| ends_of_pages(it).unwrap()).concat();
        for (contents, expected) in [
            (Contents::Keep, [1, 1, 2, 2, 3, 3, 4, 4, 5, 5]),
            (Contents::Keep, [1, 1, 2, 2, 3, 3, 4, 4, 5, 5]),
            (Contents::Discard, [0; 10]),
        ] {
            pool.sleep(contents, patience())?;
            assert_eq!(pool.stats().committed_bytes, 0);
            pool.wake(patience())?;
            assert_eq!(all(), expected);
        }
        Ok(())
    }

    #[test]
    fn the_rest_of_a_run_keeps_its_bytes_when_a_part_is_dropped() -> Result<()> {
        let (pool, a) = host_pool()?;
        let (low, middle, high) = (a.alloc(PAGE)?, a.alloc(PAGE)?, a.alloc(2 * PAGE)?);
        [(&low, 1), (&middle, 2), (&high, 3)]
            .into_iter()
            .try_for_each(|(buffer, number)| number_pages(&a, buffer, number))?;
        pool.sleep(Contents::Keep, patience())?;
        drop(middle);
        a.synchronize(patience())?;
        pool.wake(patience())?;
        assert_eq!([ends_of_pages(&low)?, ends_of_pages(&high)?].concat(), [1, 1, 3, 3, 4, 4]);
        assert_eq!(pool.stats().committed_bytes, 3 * PAGE);
        Ok(())
    }

    #[test]
    fn safe_code_cannot_touch_a_sleeping_buffer() -> Result<()> {
        let ((pool, a), (_, stranger)) = (host_pool()?, host_pool()?);
        let (plain, mut cache) = (a.alloc(KIB)?, a.alloc_growable(PAGE)?);
        a.resize(&mut cache, KIB)?;
        let buffers = [plain.view(1, 1)?, plain, a.alloc_transient(KIB)?, cache.into()];
        pool.sleep(Contents::Discard, patience())?;
        let theirs = stranger.alloc(KIB)?;
        for buffer in &buffers {
            assert_refused(buffer.with_bytes(patience(), |_| ()));
            assert_refused(buffer.read_bytes(patience(), |_| ()));
            assert_refused(a.submit([buffer], |_| ()));
            assert_refused(stranger.submit_reading([buffer], [&theirs], |_, _| ()));
        }
        a.submit([&theirs], |[bytes]| bytes.fill(1))?;
        pool.wake(patience())?;
        buffers.iter().try_for_each(|it| it.with_bytes(patience(), |bytes| bytes.fill(1)))
    }

    #[test]
    fn it_does_not_sleep_under_the_hosts_borrow() -> Result<()> {
        let (pool, a) = host_pool()?;
        a.alloc(KIB)?.with_bytes(patience(), |bytes| {
            let slept = pool.sleep(Contents::Discard, Deadline::NOW);
            assert_error(slept, ErrorKind::TimedOut, "the host has the bytes");
            bytes.fill(1);
        })
    }
}

#[test]
fn a_sleep_and_a_wake_count_their_pages_and_a_wake_reports_the_drivers_error() -> Result<()> {
    let sim = awaited();
    let pool = pool(&sim, 8 * PAGE);
    let [a] = queues(&pool);
    let _live = a.alloc(3 * PAGE)?;
    let counts = || [pool.stats().commits, pool.stats().decommits];
    pool.sleep(Contents::Discard, patience())?;
    assert_eq!(counts(), [3, 3]);
    pool.wake(patience())?;
    assert_eq!(counts(), [6, 3]);

    pool.sleep(Contents::Discard, patience())?;
    sim.set_fault(|_| Some(unplugged()));
    assert_error(pool.wake(Deadline::NOW), ErrorKind::Failed, "unplugged");
    sim.set_fault(|_| None);
    Ok(())
}

#[test]
fn a_wake_that_the_driver_stops_part_way_counts_what_it_gives_back() -> Result<()> {
    let sim = awaited();
    let pool = pool(&sim, 8 * PAGE);
    let [a] = queues(&pool);
    let _live = a.alloc(3 * PAGE)?;
    pool.sleep(Contents::Discard, patience())?;
    sim.set_fault(|call| matches!(call, Call::Restore { .. }).then(unplugged));
    assert_error(pool.wake(patience()), ErrorKind::Failed, "unplugged");
    assert_eq!([pool.stats().commits, pool.stats().decommits], [6, 6]);
    Ok(())
}
