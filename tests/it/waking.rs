//! What wakes a blocked request, and what does not (promise 4).

use std::mem::MaybeUninit;
use std::thread;
use std::time::Duration;

use fencepool::backend::sim::Sim;
use fencepool::{
    Buffer, Deadline, DeviceWait, ErrorKind, Member, Os, Queue, Request, Result, arena,
};

use crate::simulated::*;

#[test]
fn completion_alone_wakes_a_request_for_pending_memory() -> Result<()> {
    for member in [Member::heap(), Member::fixed(PAGE, 256, 1), Member::direct()] {
        let sim = Sim::new();
        let pool = builder(&sim).budget(PAGE).member(member).build()?;
        let [a] = queues(&pool);
        drop(a.alloc(PAGE)?);
        thread::scope(|threads| {
            let blocked = Blocked::start(threads, &pool, || pool.allocate(PAGE, ANYONE).map(drop));
            sim.complete(a.stream());
            blocked.woken()
        })?;
    }
    Ok(())
}

/// Blocks a queue's request for a page, in a pool whose one page `hold` takes, and wakes it by `act`.
fn woken_by<T>(
    hold: impl Fn(&Queue) -> Result<T>,
    act: impl Fn(&Sim, [&Queue; 2]) -> Result<()>,
) -> Result<()> {
    let sim = Sim::new();
    let pool = pool(&sim, PAGE);
    let [holder, asker] = queues(&pool);
    let (_held, request) = (hold(&holder)?, Request::new(PAGE).device_wait(DeviceWait::Never));
    thread::scope(|threads| {
        let blocked = Blocked::start(threads, &pool, || asker.alloc(request).map(drop));
        act(&sim, [&holder, &asker]).unwrap();
        blocked.woken()
    })
}

fn live(queue: &Queue) -> Result<Buffer> {
    queue.alloc(PAGE)
}

fn pending(queue: &Queue) -> Result<()> {
    queue.alloc(PAGE).map(drop)
}

#[test]
fn a_free_on_the_steady_path_wakes_a_request_on_the_same_queue() -> Result<()> {
    for member in [Member::heap(), Member::fixed(PAGE, 256, 1)] {
        let pool = builder(&Sim::new()).budget(PAGE).member(member).build()?;
        let [queue] = queues(&pool);
        pending(&queue)?;
        let held = live(&queue)?;
        thread::scope(|threads| {
            let blocked = Blocked::start(threads, &pool, || pending(&queue));
            drop(held);
            blocked.woken()
        })?;
    }
    Ok(())
}

#[test]
fn a_raised_budget_wakes_a_request() -> Result<()> {
    woken_by(live, |_, [holder, _]| holder.pool().set_budget(2 * PAGE))
}

#[test]
fn a_wait_that_orders_its_queue_after_the_free_wakes_a_request() -> Result<()> {
    woken_by(pending, |_, [holder, asker]| asker.wait(&holder.record()?))
}

#[test]
fn the_failure_of_the_work_that_it_waits_for_wakes_a_request() {
    let woken = woken_by(pending, |sim, [holder, _]| {
        sim.fail(holder.stream(), unplugged());
        Ok(())
    });
    assert_error(woken, ErrorKind::Quarantined, "is 0 bytes");
}

#[test]
fn the_failure_of_its_own_queue_wakes_a_request() {
    let woken = woken_by(live, |sim, [_, asker]| {
        sim.fail(asker.stream(), unplugged());
        assert!(asker.synchronize(patience()).is_err());
        Ok(())
    });
    assert_error(woken, ErrorKind::Failed, "unplugged");
}

#[test]
fn two_requests_that_cannot_use_the_free_block_do_not_wake_each_other() -> Result<()> {
    for member in [Member::heap(), Member::fixed(PAGE, 256, 1), Member::direct()] {
        let sim = Sim::new();
        let pool = builder(&sim).budget(PAGE).member(member).build()?;
        let [a] = queues(&pool);
        drop(a.alloc(PAGE)?);
        let request = Request::new(PAGE).deadline(Deadline::after(Duration::from_millis(40)));
        let ask = || assert_error(pool.allocate(request, ANYONE), ErrorKind::TimedOut, "pending");
        thread::scope(|threads| drop([threads.spawn(ask), threads.spawn(ask)]));
        // Each tries at once, as an observer, and at the deadline.
        assert!(refusals(&pool) <= 6, "{:?}", pool.stats());
    }
    Ok(())
}

#[test]
fn a_block_that_waits_for_a_third_timeline_is_still_worth_waiting_for() -> Result<()> {
    let mut metadata = [MaybeUninit::uninit(); arena::fixed_metadata_size(1)];
    let pool = arena::Fixed::<Os>::new(arena::Arena::new(0, 256, 256), 256, &mut metadata)?;
    let points = [0, 1, 2].map(|number| arena::timeline(number).unwrap().at(1));
    pool.allocate(256, ANYONE)?.use_until(&points.into_iter().collect());
    points[..2].iter().for_each(|&point| pool.complete(point));
    assert_eq!(pool.stats().pending_bytes, 256);
    let request = at_once(256).pending_only(true);
    assert_error(pool.allocate(request, ANYONE), ErrorKind::TimedOut, "on timeline 2");
    pool.complete(points[2]);
    drop(pool.allocate(request, ANYONE)?);
    assert_eq!(pool.stats().pending_bytes, 0);
    Ok(())
}

#[cfg(target_os = "linux")]
#[test]
fn signals_neither_cut_nor_stretch_a_wait() -> Result<()> {
    use std::time::Instant;

    use fencepool_testkit::signals::interrupted;

    const WAIT: Duration = Duration::from_millis(50);
    let pool = pool(&Sim::new(), PAGE);
    let _held = pool.allocate(PAGE, ANYONE)?;
    // The signals go on until the wait ends, so one that started afresh after each would never end.
    let (result, waited) = interrupted(|| {
        let start = Instant::now();
        let request = Request::new(PAGE).deadline(Deadline::after(WAIT));
        (pool.allocate(request, ANYONE).map(drop), start.elapsed())
    });
    assert_error(result, ErrorKind::TimedOut, "timed out");
    assert!(waited >= WAIT && waited < Duration::from_secs(30), "{waited:?}");
    assert!(refusals(&pool) <= 3, "a signal was taken for a wake-up");
    Ok(())
}
