//! A buffer that grows and shrinks in place.

use std::thread;

use fencepool::backend::sim::{Call, Pace, Sim};
use fencepool::{Buffer, Device, DeviceWait, Error, ErrorKind, Growable, Member, Pool, Queue};
use fencepool::{Request, Result, Semaphore};

use crate::allocations;
use crate::simulated::*;

fn grown(queue: &Queue, pages: u64) -> Result<Growable> {
    let mut buffer = queue.alloc_growable(64 * PAGE)?;
    queue.resize(&mut buffer, at_once(pages * PAGE)).map(|()| buffer)
}

#[track_caller]
fn assert_closes<const N: usize>(sim: &Sim, queues: [Queue; N]) {
    let pool = queues[0].pool().clone();
    assert_balanced(sim, &pool);
    drop(queues);
    sim.complete_all();
    pool.close(patience()).unwrap();
    assert_eq!((sim.committed_bytes(), pool.stats().slabs), (0, 0));
}

#[test]
fn it_takes_a_page_only_when_it_needs_one() -> Result<()> {
    let sim = Sim::new();
    let [a] = queues(&pool(&sim, 4 * PAGE));
    let mut cache = a.alloc_growable(1 << 40)?;
    let address = cache.address();
    assert_eq!((cache.len(), cache.capacity(), sim.committed_bytes()), (0, 1 << 40, 0));
    for (len, commits) in [(1, 1), (PAGE, 0), (PAGE + 1, 1), (7, 0), (4 * PAGE, 2), (0, 0)] {
        a.resize(&mut cache, at_once(len))?;
        assert_eq!(
            (cache.address(), cache.len(), page_calls(&sim)),
            (address, len, [commits, 0, 0, 0])
        );
        assert_eq!(a.pool().stats().reserved_bytes, len.next_multiple_of(PAGE));
        assert_balanced(&sim, a.pool());
    }
    drop(cache);
    assert_closes(&sim, [a]);
    Ok(())
}

#[test]
fn one_sequence_after_another_calls_no_driver_for_memory() -> Result<()> {
    let sim = Sim::new();
    let [a] = queues(&builder(&sim).build()?);
    drop(grown(&a, 3)?);
    let before = sim.driver_time();
    (0..10).try_for_each(|round| grown(&a, 1 + round % 3).map(drop))?;
    assert_eq!((sim.driver_time(), a.pool().stats().slabs), (before, 1));
    Ok(())
}

#[test]
fn without_a_budget_the_pages_of_dropped_buffers_do_not_pile_up() -> Result<()> {
    let sim = Sim::new();
    let [a] = queues(&builder(&sim).build()?);
    for capacity in 4..20 {
        a.resize(&mut a.alloc_growable(capacity * PAGE)?, 4 * PAGE)?;
        finish(&sim, &a);
    }
    let stats = a.pool().stats();
    assert_eq!((stats.peak_committed_bytes, stats.slabs), (4 * PAGE, 2));
    Ok(())
}

#[test]
fn a_drop_allocates_nothing_and_calls_no_driver() -> Result<()> {
    let sim = Sim::new();
    let [a, b] = queues(&pool(&sim, 4 * PAGE));
    let cache = grown(&a, 4)?;
    b.use_buffer(&cache)?;
    sim.take_log();
    assert_eq!((allocations::during(|| drop(cache)), sim.take_log()), (0, vec![]));
    Ok(())
}

#[test]
fn growth_waits_for_a_free_a_shrink_or_a_drop() -> Result<()> {
    for way in 0..3 {
        let sim = Sim::new();
        let pool = pool(&sim, 3 * PAGE);
        let [a, b] = queues(&pool);
        let (mut cache, mut other, plain) = (grown(&a, 1)?, grown(&b, 1)?, b.alloc(PAGE)?);
        let error = assert_error(a.resize(&mut cache, at_once(2 * PAGE)), ErrorKind::TimedOut, "");
        assert_eq!((error.shortage().unwrap().size, cache.len()), (PAGE, PAGE));
        thread::scope(|threads| {
            let blocked = Blocked::start(threads, &pool, || a.resize(&mut cache, 2 * PAGE));
            match way {
                0 => drop(plain),
                1 => b.resize(&mut other, 0)?,
                _ => drop(other),
            }
            blocked.woken()
        })?;
        assert_balanced(&sim, &pool);
    }
    Ok(())
}

#[test]
fn a_future_waits_for_room_too() -> Result<()> {
    use std::task::{Context, Poll, Waker};
    let sim = Sim::new();
    let [a] = queues(&pool(&sim, 2 * PAGE));
    let (mut cache, plain) = (grown(&a, 1)?, a.alloc(PAGE)?);
    let mut future = Box::pin(a.resize_async(&mut cache, 2 * PAGE));
    let mut poll = || future.as_mut().poll(&mut Context::from_waker(Waker::noop()));
    assert!(poll().is_pending());
    drop(plain);
    assert!(matches!(poll(), Poll::Ready(Ok(()))));
    drop(future);
    assert_eq!(cache.len(), 2 * PAGE);
    Ok(())
}

#[test]
fn with_the_budget_or_the_device_full_it_takes_pending_pages_from_anywhere() -> Result<()> {
    for is_device in [false, true] {
        let sim = Sim::new();
        sim.set_capacity(if is_device { 6 * PAGE } else { u64::MAX });
        let [a, b] = queues(&pool(&sim, if is_device { u64::MAX } else { 6 * PAGE }));
        let (mut cache, kernel) = (b.alloc_growable(64 * PAGE)?, Kernel::on(&a));
        let (mut shrunk, dropped, plain) = (grown(&a, 3)?, grown(&a, 1)?, a.alloc(2 * PAGE)?);
        a.resize(&mut shrunk, PAGE)?;
        drop((dropped, plain));
        let unordered = at_once(5 * PAGE).device_wait(DeviceWait::Never);
        assert_error(b.resize(&mut cache, unordered), ErrorKind::TimedOut, "pending");
        sim.take_log();
        b.resize(&mut cache, at_once(5 * PAGE))?;
        assert_eq!(page_calls(&sim), [0, 5, 0, 0]);
        assert!(is_behind_a_kernel(&sim, &b));
        drop((kernel, cache, shrunk));
        assert_closes(&sim, [a, b]);
    }
    Ok(())
}

#[test]
fn it_joins_the_budgets_room_with_idle_and_pending_pages() -> Result<()> {
    let sim = Sim::new();
    let [a, b] = queues(&pool(&sim, 3 * PAGE));
    let (idle, pending) = (a.alloc(PAGE)?, b.alloc(PAGE)?);
    drop(idle);
    finish(&sim, &a);
    let _kernel = Kernel::on(&b);
    drop(pending);
    let _cache = grown(&a, 3)?;
    assert_balanced(&sim, a.pool());
    Ok(())
}

#[test]
fn a_refused_growth_moves_nothing() -> Result<()> {
    let sim = Sim::new();
    let [a] = queues(&pool(&sim, 3 * PAGE));
    let (_kept, freed) = (a.alloc(PAGE)?, a.alloc(2 * PAGE)?);
    drop(freed);
    sim.take_log();
    assert_error(grown(&a, 3), ErrorKind::TimedOut, "over budget");
    assert_eq!(page_calls(&sim), [0; 4]);
    Ok(())
}

#[test]
fn what_it_frees_serves_other_requests_once_every_user_has_finished() -> Result<()> {
    for shrinks in [true, false] {
        let sim = Sim::new();
        let [a, b] = queues(&pool(&sim, 2 * PAGE));
        let mut cache = grown(&a, 2)?;
        b.use_buffer(&cache)?;
        let _kept = match shrinks {
            true => a.resize(&mut cache, 0).map(|()| Some(cache))?,
            false => (None, drop(cache)).0,
        };
        finish(&sim, &a);
        assert_error(a.alloc(at_once(2 * PAGE)), ErrorKind::TimedOut, "over budget");
        finish(&sim, &b);
        drop(a.alloc(at_once(2 * PAGE))?);
    }
    Ok(())
}

#[test]
fn growing_back_waits_on_the_device_for_the_other_users() -> Result<()> {
    let sim = Sim::new();
    let [a, b] = queues(&pool(&sim, 8 * PAGE));
    let mut cache = grown(&a, 2)?;
    b.use_buffer(&cache)?;
    let _kernel = Kernel::on(&b);
    a.resize(&mut cache, PAGE)?;
    assert!(!is_behind_a_kernel(&sim, &a));
    a.resize(&mut cache, at_once(3 * PAGE))?;
    assert!(is_behind_a_kernel(&sim, &a));
    Ok(())
}

#[test]
fn growing_back_to_a_page_that_has_moved_waits_for_its_old_work() -> Result<()> {
    let sim = Sim::new();
    let pool = pool(&sim, 2 * PAGE);
    let [a, b] = queues(&pool);
    let mut cache = grown(&a, 2)?;
    a.resize(&mut cache, PAGE)?;
    let _thief = grown(&b, 1)?;
    pool.set_budget(3 * PAGE)?;
    sim.take_log();
    thread::scope(|threads| {
        let blocked = Blocked::start(threads, &pool, || a.resize(&mut cache, 2 * PAGE));
        assert_eq!(page_calls(&sim), [0; 4]);
        sim.complete(a.stream());
        blocked.woken()
    })?;
    assert_eq!(page_calls(&sim), [1, 0, 1, 0]);
    Ok(())
}

#[test]
fn a_page_from_a_heap_goes_back_to_the_driver_with_both_its_mappings() -> Result<()> {
    let sim = Sim::new();
    let [a] = queues(&pool(&sim, PAGE));
    drop(a.alloc(PAGE)?);
    drop(grown(&a, 1)?);
    finish(&sim, &a);
    sim.take_log();
    let _other = a.alloc(at_once(PAGE).dedicated(true))?;
    assert_eq!(page_calls(&sim), [0, 0, 1, 1]);
    assert_balanced(&sim, a.pool());
    Ok(())
}

#[test]
fn a_new_buffer_does_not_inherit_pages_behind_a_gate() -> Result<()> {
    let sim = Sim::new();
    let [a, b] = queues(&pool(&sim, 4 * PAGE));
    let (old, gate) = (grown(&a, 1)?, Semaphore::new(0)?);
    a.wait_for(&gate.at(1))?;
    drop(old);
    grown(&b, 1).map(drop)
}

#[test]
fn a_backend_that_cannot_move_pages_waits_for_them() -> Result<()> {
    let sim = Sim::new();
    sim.set_moves_pages(false);
    let [a] = queues(&pool(&sim, 2 * PAGE));
    drop(a.alloc(2 * PAGE)?);
    assert_error(grown(&a, 2), ErrorKind::TimedOut, "over budget");
    finish(&sim, &a);
    grown(&a, 2).map(drop)
}

#[test]
fn an_empty_one_keeps_its_pool_open() -> Result<()> {
    let sim = Sim::new();
    let pool = pool(&sim, PAGE);
    let empty = pool.queue()?.alloc_growable(PAGE)?;
    assert_error(pool.close(fencepool::Deadline::NOW), ErrorKind::TimedOut, "");
    assert_error(pool.queue()?.alloc_growable(PAGE), ErrorKind::Closed, "closed");
    drop((pool, empty));
    until(|| sim.take_log().iter().any(|call| matches!(call, Call::Unreserve { .. })));
    Ok(())
}

#[test]
fn misuse_is_an_error_that_changes_nothing() -> Result<()> {
    let sim = Sim::new();
    let ([a], [stranger]) = (queues(&pool(&sim, 4 * PAGE)), queues(&pool(&sim, 4 * PAGE)));
    let mut cache = grown(&a, 2)?;
    assert_error(a.resize(&mut cache, u64::MAX), ErrorKind::TooLarge, "capacity");
    assert_error(a.resize(&mut cache, 5 * PAGE), ErrorKind::TooLarge, "the budget");
    assert_error(stranger.resize(&mut cache, 0), ErrorKind::Invalid, "its own pool");
    assert_error(a.resize(&mut cache, at_once(3 * PAGE).growth(false)), ErrorKind::Invalid, "grow");
    let view = cache.view(PAGE, 1)?;
    assert_error(a.resize(&mut cache, 0), ErrorKind::Invalid, "a view");
    assert_eq!(cache.len(), 2 * PAGE);
    a.resize(&mut cache, 3 * PAGE)?;
    drop(view);
    a.resize(&mut cache, 0)?;

    assert_error(a.alloc_growable(0), ErrorKind::Invalid, "capacity");
    assert_error(a.alloc_growable(u64::MAX), ErrorKind::TooLarge, "");
    assert_error(a.alloc_growable(at_once(1).alignment(2 * PAGE)), ErrorKind::Invalid, "a page");
    for pool in [builder(&with_slabs()), builder(&sim).member(Member::direct())] {
        assert_error(pool.build()?.queue()?.alloc_growable(1), ErrorKind::Unsupported, "by pages");
    }
    Ok(())
}

#[test]
fn pages_of_failed_work_are_quarantined_and_end_growth_there() -> Result<()> {
    for has_moved in [false, true] {
        let sim = Sim::new();
        let pool = pool(&sim, 2 * PAGE);
        let [a, b, c] = queues(&pool);
        let mut cache = grown(&a, 2)?;
        b.use_buffer(&cache)?;
        a.resize(&mut cache, PAGE)?;
        drop(has_moved.then(|| grown(&c, 1)).transpose()?);
        pool.set_budget(8 * PAGE)?;
        let events = [b.record()?, c.record()?];
        sim.fail(b.stream(), unplugged());
        sim.complete_all();
        assert!(events[0].is_complete().is_err() && events[1].is_complete().is_err() == has_moved);
        assert_error(a.resize(&mut cache, 2 * PAGE), ErrorKind::Quarantined, "spoilt");
        assert_eq!(pool.stats().quarantined_bytes, PAGE);
        assert_balanced(&sim, &pool);
    }
    Ok(())
}

/// Commits, moves from a heap and from another buffer, unmaps and gives back.
fn every_kind_of_call(queue: &Queue, kept: &mut Vec<Buffer>) -> Result<()> {
    let (mut first, plain) = (grown(queue, 3)?, queue.alloc(at_once(2 * PAGE))?);
    queue.resize(&mut first, PAGE)?;
    drop(plain);
    let mut second = grown(queue, 5)?;
    queue.resize(&mut second, 2 * PAGE)?;
    queue.synchronize(patience())?;
    queue.resize(&mut first, at_once(3 * PAGE))?;
    kept.extend([first.into(), second.into()]);
    queue.pool().trim(0)
}

#[test]
fn a_driver_call_that_fails_anywhere_loses_nothing() -> Result<()> {
    let mut failures = 0;
    for (failing, kind) in
        (0..40).flat_map(|at| [(at, ErrorKind::Failed), (at, ErrorKind::OutOfMemory)])
    {
        let sim = Sim::new();
        sim.set_pace(Pace::WhenAwaited);
        let pool = pool(&sim, 6 * PAGE);
        let ([a], mut calls, mut kept) = (queues(&pool), 0.., Vec::new());
        sim.set_fault(move |call| {
            let is_memory = format!("{call:?}").contains("address");
            (is_memory && calls.next() == Some(failing)).then(|| Error::new(kind, "injected"))
        });
        let result = every_kind_of_call(&a, &mut kept);
        assert!(failing < 39 || result.is_ok(), "the sweep is too short");
        failures += u32::from(result.is_err());
        sim.set_fault(|_| None);
        assert_balanced(&sim, &pool);
        drop(kept);
        a.synchronize(patience())?;
        let lost = pool.stats().quarantined_bytes / PAGE;
        assert!(lost <= 1);
        a.resize(&mut a.alloc_growable(7 * PAGE)?, Request::new((6 - lost) * PAGE))?;
    }
    assert!(failures >= 25, "only {failures} calls failed");
    Ok(())
}

#[test]
fn a_trace_shows_a_resize_as_a_free_and_an_allocation() -> Result<()> {
    let path = std::env::temp_dir().join(format!("fencepool-growable-{}", std::process::id()));
    let [a] = queues(&pool(&Sim::new(), 4 * PAGE));
    let recording = a.pool().record_trace(std::fs::File::create(&path).unwrap())?;
    let mut cache = grown(&a, 1)?;
    [3, 2].into_iter().try_for_each(|pages| a.resize(&mut cache, pages * PAGE))?;
    drop(cache);
    recording.finish()?;
    let text = std::fs::read_to_string(&path).unwrap();
    std::fs::remove_file(path).unwrap();
    let rows = text.lines().skip(1).map(|row| row.split(',').collect::<Vec<_>>());
    let rows: Vec<_> = rows.map(|row| format!("{} {}", row[0], row[2])).collect();
    assert_eq!(
        rows,
        ["alloc 2097152", "free ", "alloc 6291456", "free ", "alloc 4194304", "free "]
    );
    Ok(())
}

#[cfg(target_os = "linux")]
#[test]
fn real_bytes_stay_and_new_pages_come_after_their_old_work() -> Result<()> {
    let [a, b, c] = queues(&Pool::builder(&Device::host()).budget(3 * PAGE).build()?);
    let (mut cache, plain, kernel) = (grown(&b, 1)?, a.alloc(2 * PAGE)?, Kernel::on(&a));
    b.submit([&cache], |[bytes]| bytes.fill(5))?;
    a.submit([&plain], |[bytes]| bytes.fill(1))?;
    drop(plain);
    b.resize(&mut cache, at_once(3 * PAGE))?;
    c.submit([&cache], |[bytes]| bytes.iter_mut().step_by(PAGE as usize).for_each(|it| *it += 1))?;
    drop(kernel);
    let firsts = |bytes: &[u8]| Vec::from_iter(bytes.iter().step_by(PAGE as usize).copied());
    assert_eq!(cache.read_bytes(patience(), firsts)?, [6, 2, 2]);
    Ok(())
}

#[test]
fn a_growth_is_fresh_only_if_all_its_pages_are_new() -> Result<()> {
    let [a] = queues(&pool(&Sim::new(), 4 * PAGE));
    let mut cache = a.alloc_growable(64 * PAGE)?;
    for (len, counts) in [(2, (1, 0)), (1, (1, 0)), (3, (1, 1)), (4, (2, 1))] {
        a.resize(&mut cache, len * PAGE)?;
        let stats = a.pool().stats();
        assert_eq!((stats.fresh, stats.reused), counts, "at {len} pages");
    }
    Ok(())
}

#[test]
fn a_growth_gives_back_no_more_orphaned_pages_than_it_commits() -> Result<()> {
    let sim = Sim::new();
    let [a] = queues(&builder(&sim).build()?);
    let mut cache = a.alloc_growable(8 * PAGE)?;
    drop(grown(&a, 4)?);
    finish(&sim, &a);
    sim.take_log();
    a.resize(&mut cache, PAGE)?;
    assert_eq!(page_calls(&sim), [1, 0, 0, 1]);
    Ok(())
}

#[test]
fn it_moves_only_the_pages_that_it_lacks_into_each_of_its_holes() -> Result<()> {
    for (from_buffer, from_heap) in [(6, 0), (1, 5), (0, 6)] {
        let sim = Sim::new();
        let [a] = queues(&pool(&sim, 7 * PAGE));
        let mut cache = a.alloc_growable(8 * PAGE)?;
        drop((grown(&a, from_buffer)?, a.alloc(from_heap * PAGE)?));
        sim.take_log();
        a.resize(&mut cache, at_once(4 * PAGE))?;
        assert_eq!(page_calls(&sim), [1, 3, 0, 0], "{from_buffer} from a buffer");
        assert_balanced(&sim, a.pool());
    }
    Ok(())
}

#[test]
fn a_moved_page_goes_back_to_the_driver_only_after_its_old_place_is_unmapped() -> Result<()> {
    let sim = Sim::new();
    let pool = pool(&sim, PAGE);
    let [a] = queues(&pool);
    let mut cache = a.alloc_growable(8 * PAGE)?;
    drop(a.alloc(PAGE)?);
    drop(grown(&a, 1)?);
    finish(&sim, &a);
    pool.set_budget(2 * PAGE)?;
    sim.take_log();
    a.resize(&mut cache, PAGE)?;
    assert_eq!(page_calls(&sim), [1, 0, 1, 1]);
    assert_balanced(&sim, &pool);
    Ok(())
}

#[test]
fn pages_that_a_failed_commit_cannot_undo_are_quarantined_in_a_buffer_or_a_heap() -> Result<()> {
    for is_growable in [false, true] {
        let sim = Sim::new();
        let [a] = queues(&pool(&sim, 8 * PAGE));
        let mut commits = 0..;
        sim.set_fault(move |call| match call {
            Call::Commit { .. } => (commits.next() == Some(3)).then(unplugged),
            Call::Decommit { .. } => Some(unplugged()),
            _ => None,
        });
        let taken = if is_growable { grown(&a, 5).map(drop) } else { a.alloc(5 * PAGE).map(drop) };
        assert_error(taken, ErrorKind::Failed, "unplugged");
        assert_eq!(a.pool().stats().quarantined_bytes, 3 * PAGE);
        assert_balanced(&sim, a.pool());
    }
    Ok(())
}

#[test]
fn a_shortage_names_the_queue_that_freed_pages_wait_for() -> Result<()> {
    let pool = pool(&Sim::new(), PAGE);
    let [a] = queues(&pool);
    drop(grown(&a, 1)?);
    let freed = a.now();
    let error = assert_error(pool.allocate(at_once(PAGE), ANYONE), ErrorKind::TimedOut, "pending");
    assert_eq!(error.shortage().unwrap().pending_on, freed.into());
    Ok(())
}
