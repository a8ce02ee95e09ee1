//! What wakes a blocked request, and what does not (promise 4).

use std::mem::MaybeUninit;
use std::thread;
use std::time::Duration;

use fencepool::backend::sim::Sim;
use fencepool::{Deadline, ErrorKind, Member, Os, Request, Result, arena};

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
