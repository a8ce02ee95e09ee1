//! Priorities, headroom and the pressure callback.

use std::sync::{Arc, Mutex, OnceLock};
use std::thread;

use fencepool::backend::sim::{Pace, Sim};
use fencepool::{Buffer, Deadline, ErrorKind, Member, Outcome, Pool, PoolBuilder, Request, Result};

use crate::simulated::*;

type Cache = Arc<Mutex<Vec<Buffer>>>;

fn pages(count: u64) -> PoolBuilder {
    builder(&Sim::new()).budget(count * PAGE)
}

/// A pool that evicts one entry of the cache at each call.
fn evicting(builder: PoolBuilder) -> (Pool, Cache) {
    let cache = Cache::default();
    let theirs = cache.clone();
    (builder.on_pressure(move |_| drop(theirs.lock().unwrap().pop())).build().unwrap(), cache)
}

#[test]
fn a_running_request_passes_a_new_one_that_waits_for_its_memory() -> Result<()> {
    let pool = pages(2).fair(true).build()?;
    let [queue] = queues(&pool);
    let running = queue.alloc(PAGE)?;
    thread::scope(|threads| {
        let new = Blocked::start(threads, &pool, || queue.alloc(2 * PAGE).map(drop));
        assert_error(queue.alloc(at_once(PAGE)), ErrorKind::TimedOut, "in line behind");
        drop((queue.alloc(at_once(PAGE).priority(1))?, running));
        new.woken()
    })
}

#[test]
fn blocked_requests_are_served_by_priority_and_then_in_order() -> Result<()> {
    let (pool, served) = (pages(1).fair(true).build()?, Mutex::new(Vec::new()));
    let held = pool.allocate(PAGE, ANYONE)?;
    let ask = |at, priority| {
        let reservation = pool.allocate(Request::new(PAGE).priority(priority), ANYONE);
        reservation.map(|_held| served.lock().unwrap().push(at))
    };
    thread::scope(|threads| {
        let line = [(0, 0), (1, 1), (2, 255), (3, 0), (4, 1)].map(|(at, priority)| {
            let blocked = Blocked::start(threads, &pool, move || ask(at, priority));
            until(|| pool.stats().blocked_now == at + 1);
            blocked
        });
        drop(held);
        line.into_iter().try_for_each(Blocked::woken)
    })?;
    assert_eq!(*served.lock().unwrap(), [2, 1, 4, 0, 3]);
    Ok(())
}

#[test]
fn a_blocked_request_keeps_back_only_lower_priorities_if_the_pool_is_not_fair() -> Result<()> {
    let pool = pages(2).build()?;
    let [queue] = queues(&pool);
    let (held, _) = (queue.alloc(PAGE)?, queue.alloc(PAGE)?);
    thread::scope(|threads| {
        let large = Request::new(2 * PAGE).priority(5);
        let large = Blocked::start(threads, &pool, move || queue.alloc(large).map(drop));
        let [queue] = queues(&pool);
        let served = [4, 5, 6].map(|priority| queue.alloc(at_once(256).priority(priority)).is_ok());
        assert_eq!(served, [false, true, true]);
        drop(held);
        large.woken()?;
        queue.alloc(at_once(256)).map(drop)
    })
}

#[test]
fn each_priority_leaves_the_headroom_of_those_above_it() -> Result<()> {
    for member in [Member::heap(), Member::fixed(PAGE, 256, 4), Member::direct()] {
        let sim = Sim::new();
        let pool = builder(&sim).budget(4 * PAGE).member(member);
        let pool = pool.headroom(PAGE, 1).headroom(PAGE, 7).build()?;
        let [queue] = queues(&pool);
        // Cached memory is no way round it.
        drop([(); 4].map(|()| queue.alloc(at_once(PAGE).priority(7)).unwrap()));
        finish(&sim, &queue);
        let mut held = Vec::new();
        for (priority, live) in [(0, 2), (6, 3), (7, 4)] {
            let request = at_once(PAGE).priority(priority);
            held.extend(std::iter::from_fn(|| queue.alloc(request).ok()));
            assert_eq!(held.len(), live);
        }
    }
    Ok(())
}

#[test]
fn a_request_that_headroom_stops_says_so_and_is_woken_by_a_release_or_a_budget() -> Result<()> {
    let pool = pages(2).headroom(PAGE, 1).build()?;
    let ask = || pool.allocate(PAGE, ANYONE);
    let held = ask()?;
    assert!(matches!(pool.acquire(256, ANYONE)?, Outcome::OverBudget));
    let words = "of which 2097152 is headroom for higher priorities";
    let error = assert_error(pool.allocate(at_once(256), ANYONE), ErrorKind::TimedOut, words);
    assert_eq!(error.shortage().unwrap().headroom, PAGE);
    let hopeless = Request::new(256).pending_only(true);
    assert_error(pool.allocate(hopeless, ANYONE), ErrorKind::OutOfMemory, words);
    assert_error(pool.allocate(PAGE + 1, ANYONE), ErrorKind::TooLarge, "less the headroom");
    thread::scope(|threads| {
        let [first, second] = [(); 2].map(|()| Blocked::start(threads, &pool, ask));
        drop(held);
        until(|| pool.stats().blocked_now == 1);
        pool.set_budget(3 * PAGE)?;
        drop((first.woken()?, second.woken()?));
        Ok(())
    })
}

#[test]
fn a_request_fails_once_quarantine_and_headroom_leave_it_no_room() -> Result<()> {
    let sim = Sim::new();
    let pool = builder(&sim).budget(3 * PAGE).headroom(PAGE, 1).build()?;
    let [queue] = queues(&pool);
    let _held = pool.allocate(PAGE, ANYONE)?;
    drop(queue.alloc(PAGE)?);
    thread::scope(|threads| {
        let blocked = Blocked::start(threads, &pool, || pool.allocate(2 * PAGE, ANYONE));
        sim.fail(queue.stream(), unplugged());
        assert_error(blocked.woken(), ErrorKind::Quarantined, "beside quarantined memory");
        Ok(())
    })
}

#[test]
fn a_growth_leaves_headroom_and_asks_for_room_like_any_request() -> Result<()> {
    let (pool, cache) = evicting(pages(3).headroom(PAGE, 1));
    let [queue] = queues(&pool);
    let entry = queue.alloc(PAGE)?;
    cache.lock().unwrap().push(entry);
    let mut buffer = queue.alloc_growable(8 * PAGE)?;
    queue.resize(&mut buffer, 2 * PAGE)?;
    assert!(cache.lock().unwrap().is_empty());
    assert_error(queue.resize(&mut buffer, 3 * PAGE), ErrorKind::TooLarge, "less the headroom");
    queue.resize(&mut buffer, Request::new(3 * PAGE).priority(1))
}

#[test]
fn a_growth_counts_what_its_buffer_has_against_its_share() -> Result<()> {
    let sim = Sim::new();
    let pool = builder(&sim).budget(4 * PAGE).headroom(PAGE, 1).build()?;
    let [queue, doomed] = queues(&pool);
    drop(doomed.alloc(PAGE)?);
    sim.fail(doomed.stream(), unplugged());
    assert!(doomed.record().and_then(|event| event.is_complete()).is_err());
    let mut buffer = queue.alloc_growable(8 * PAGE)?;
    [PAGE, 2 * PAGE].into_iter().try_for_each(|len| queue.resize(&mut buffer, len))?;
    let words = format!("{} bytes", 3 * PAGE);
    assert_error(queue.resize(&mut buffer, 3 * PAGE), ErrorKind::Quarantined, &words);
    Ok(())
}

#[test]
fn a_request_beyond_its_share_or_the_budget_is_told_its_whole_size() -> Result<()> {
    let bytes = |pages| format!("{} bytes", pages * PAGE);
    let blocks = pages(4).member(Member::fixed(PAGE, 256, 4)).headroom(PAGE, 1).build()?;
    assert_error(blocks.queue()?.alloc_many(at_once(PAGE), 4), ErrorKind::TooLarge, &bytes(4));

    let queue = pages(2).build()?.queue()?;
    let mut buffer = queue.alloc_growable(8 * PAGE)?;
    queue.resize(&mut buffer, PAGE)?;
    assert_error(queue.resize(&mut buffer, 3 * PAGE), ErrorKind::TooLarge, &bytes(3));
    Ok(())
}

#[test]
fn a_request_beyond_its_share_does_not_wait_for_its_turn_to_hear_so() -> Result<()> {
    let pool = pages(3).member(Member::fixed(PAGE, 256, 3)).headroom(PAGE, 1).build()?;
    let [queue] = queues(&pool);
    let held = pool.allocate(Request::new(PAGE).priority(1), ANYONE)?;
    thread::scope(|threads| {
        let all = || queue.alloc_many(Request::new(PAGE).priority(1), 3).map(drop);
        let ahead = Blocked::start(threads, &pool, all);
        assert_error(queue.alloc_many(at_once(PAGE), 3), ErrorKind::TooLarge, "less the headroom");
        drop(held);
        ahead.woken()
    })
}

#[test]
fn the_callback_is_not_asked_for_room_by_a_request_that_only_waits_its_turn() -> Result<()> {
    let calls = Arc::new(Mutex::new(Vec::new()));
    let sizes = calls.clone();
    let note = move |shortage: &fencepool::Shortage| sizes.lock().unwrap().push(shortage.size);
    let pool = pages(2).fair(true).on_pressure(note).build()?;
    let held = pool.allocate(PAGE, ANYONE)?;
    thread::scope(|threads| {
        let ahead = Blocked::start(threads, &pool, || pool.allocate(2 * PAGE, ANYONE).map(drop));
        assert_error(pool.allocate(at_once(PAGE), ANYONE), ErrorKind::TimedOut, "in line behind");
        assert!(!calls.lock().unwrap().contains(&PAGE));
        drop(held);
        ahead.woken()
    })
}

#[test]
fn headroom_that_cannot_work_is_refused() {
    let unbounded = builder(&Sim::new()).headroom(PAGE, 1);
    assert_error(unbounded.build(), ErrorKind::Invalid, "give the pool a budget");
    assert_error(pages(1).headroom(1, 0).build(), ErrorKind::Invalid, "name a higher one");
    let above = pages(1).headroom(PAGE, 1).headroom(u64::MAX, 2);
    assert_error(above.build(), ErrorKind::Invalid, "above the budget");
}

#[test]
fn the_callback_evicts_as_much_as_a_request_needs_whatever_its_deadline() -> Result<()> {
    let request = Request::new(2 * PAGE);
    for request in [request, request.deadline(Deadline::NOW), request.pending_only(true)] {
        let (pool, cache) = evicting(pages(4));
        let [queue] = queues(&pool);
        let entries = [(); 4].map(|()| queue.alloc(PAGE).unwrap());
        cache.lock().unwrap().extend(entries);
        assert!(matches!(pool.acquire(request, &queue.frontier())?, Outcome::OverBudget));
        assert_eq!(cache.lock().unwrap().len(), 4, "`acquire` does not call it");
        let deadline = patience();
        queue.alloc(request)?;
        assert!(Deadline::after(Default::default()) < deadline, "it was never woken");
        assert_eq!(cache.lock().unwrap().len(), 2);
    }
    Ok(())
}

#[test]
fn a_signal_has_sleepers_ask_again_and_a_parked_queue_asks_too() -> Result<()> {
    let (pool, cache) = evicting(pages(1));
    let [queue] = queues(&pool);
    let finished = queue.alloc(PAGE)?;
    assert_error(queue.alloc(at_once(PAGE)), ErrorKind::TimedOut, "2097152 live");
    thread::scope(|threads| {
        let blocked = Blocked::start(threads, &pool, || queue.alloc(PAGE).map(drop));
        cache.lock().unwrap().push(finished);
        pool.notification().signal();
        blocked.woken()
    })?;

    let (pool, cache) = evicting(Pool::builder(&fencepool::Device::host()).budget(PAGE));
    let [queue, other] = queues(&pool);
    let entry = other.alloc(PAGE)?;
    cache.lock().unwrap().push(entry);
    let later = queue.alloc_transient(PAGE)?;
    queue.submit([&later], |[bytes]| bytes.fill(7))?;
    assert_eq!(later.read_bytes(patience(), |bytes| bytes[0])?, 7);
    Ok(())
}

#[test]
fn a_callback_that_would_wait_gets_an_error_and_one_that_panics_leaves_the_line() -> Result<()> {
    let own = Arc::<OnceLock<Pool>>::default();
    let theirs = own.clone();
    let pool = pages(1).fair(true).on_pressure(move |shortage| {
        let pool = theirs.get().unwrap();
        assert_error(pool.allocate(256, ANYONE), ErrorKind::Invalid, "callback cannot wait");
        if shortage.size == 1 {
            std::panic::resume_unwind(Box::new(()));
        }
    });
    let pool = own.get_or_init(|| pool.build().unwrap());
    let held = pool.allocate(PAGE, ANYONE)?;
    let ask = std::panic::AssertUnwindSafe(|| drop(pool.allocate(1, ANYONE)));
    assert!(std::panic::catch_unwind(ask).unwrap_err().is::<()>());
    assert_error(pool.allocate(at_once(256), ANYONE), ErrorKind::TimedOut, "over budget");
    drop(held);
    pool.close(patience())
}

#[test]
fn a_cache_that_only_the_callback_owns_goes_with_the_pool() -> Result<()> {
    let sim = Sim::new();
    sim.set_pace(Pace::Immediate);
    let (pool, cache) = evicting(builder(&sim));
    let [queue] = queues(&pool);
    cache.lock().unwrap().push(queue.alloc(PAGE)?);
    drop((cache, queue, pool));
    until(|| sim.committed_bytes() == 0);
    Ok(())
}

#[test]
fn a_panic_in_the_callback_is_what_a_parked_queue_fails_with() -> Result<()> {
    let builder = Pool::builder(&fencepool::Device::host()).budget(2 << 20);
    let queue = builder.on_pressure(|_| panic!("on purpose")).build()?.queue()?;
    let _all = queue.alloc(2 << 20)?;
    let _parked = queue.alloc_transient(1 << 20)?;
    assert_error(queue.synchronize(Deadline::NEVER), ErrorKind::Failed, "pressure callback");
    Ok(())
}

#[test]
fn a_close_that_times_out_says_that_it_is_a_close() -> Result<()> {
    let pool = pages(1).build()?;
    let _held = pool.allocate(PAGE, ANYONE)?;
    assert_error(pool.close(Deadline::NOW), ErrorKind::TimedOut, "cannot close before");
    Ok(())
}
