//! Fair mode: blocked requests are served in the order that they came.

use std::thread;
use std::time::Duration;

use fencepool::backend::sim::Sim;
use fencepool::{Deadline, ErrorKind, Member, Outcome, Pool, Request, Result};

use crate::simulated::*;

fn fair(member: Member, pages: u64) -> Pool {
    builder(&Sim::new()).budget(pages * PAGE).fair(true).member(member).build().unwrap()
}

#[test]
fn small_requests_overtake_a_large_one_only_in_a_pool_that_is_not_fair() -> Result<()> {
    for is_fair in [false, true] {
        let pool = builder(&Sim::new()).budget(2 * PAGE).fair(is_fair).build()?;
        let [queue] = queues(&pool);
        let (held, freed) = (queue.alloc(PAGE)?, queue.alloc(PAGE)?);
        drop(freed);
        thread::scope(|threads| {
            let large = Blocked::start(threads, &pool, || queue.alloc(2 * PAGE).map(drop));
            assert_eq!(queue.alloc(at_once(256)).is_err(), is_fair);
            assert_eq!(pool.acquire(256, &queue.frontier())?.ready().is_none(), is_fair);
            drop(held);
            large.woken()
        })?;
        queue.alloc(at_once(256))?;
    }
    Ok(())
}

#[test]
fn single_blocks_do_not_starve_a_request_for_all_of_them() -> Result<()> {
    let pool = fair(Member::fixed(PAGE, 256, 2), 2);
    let [queue] = queues(&pool);
    let mut held = queue.alloc_many(PAGE, 2)?;
    thread::scope(|threads| {
        let all = Blocked::start(threads, &pool, || queue.alloc_many(PAGE, 2));
        held.pop();
        assert!(matches!(pool.acquire(PAGE, &queue.frontier())?, Outcome::Exhausted));
        assert_error(queue.alloc(at_once(PAGE)), ErrorKind::TimedOut, "in line behind");
        held.pop();
        all.woken().map(drop)
    })
}

#[test]
fn blocked_requests_are_served_in_the_order_that_they_came() -> Result<()> {
    let (pool, served) = (fair(Member::heap(), 1), std::sync::Mutex::new(Vec::new()));
    let held = pool.allocate(PAGE, ANYONE)?;
    let ask = |number| pool.allocate(PAGE, ANYONE).map(|_held| served.lock().unwrap().push(number));
    thread::scope(|threads| {
        let line: Vec<_> =
            (0..5).map(|at| Blocked::start(threads, &pool, move || ask(at))).collect();
        drop(held);
        line.into_iter().try_for_each(Blocked::woken)
    })?;
    assert_eq!(*served.lock().unwrap(), [0, 1, 2, 3, 4]);
    Ok(())
}

#[test]
fn a_request_that_gives_up_lets_the_next_one_through() -> Result<()> {
    let pool = fair(Member::heap(), 2);
    let _held = pool.allocate(PAGE, ANYONE)?;
    let large = Request::new(2 * PAGE).deadline(Deadline::after(Duration::from_millis(30)));
    thread::scope(|threads| {
        let large = threads.spawn(|| pool.allocate(large, ANYONE).map(drop));
        while refusals(&pool) < 2 {
            thread::yield_now();
        }
        let deadline = patience();
        drop(pool.allocate(PAGE, ANYONE)?);
        assert!(Deadline::after(Duration::ZERO) < deadline, "it was never woken");
        assert_error(large.join().unwrap(), ErrorKind::TimedOut, "over budget");
        Ok(())
    })
}

#[test]
fn closing_fails_the_whole_line_and_an_impossible_request_does_not_join_it() -> Result<()> {
    let pool = fair(Member::heap(), 1);
    let _held = pool.allocate(PAGE, ANYONE)?;
    thread::scope(|threads| {
        let ask = || pool.allocate(PAGE, ANYONE).map(drop);
        let line = [(); 2].map(|()| Blocked::start(threads, &pool, ask));
        assert_error(pool.allocate(2 * PAGE, ANYONE), ErrorKind::TooLarge, "the budget");
        assert_eq!(pool.allocate(0, ANYONE)?.size(), 0);
        assert_error(pool.close(Deadline::NOW), ErrorKind::TimedOut, "2097152 live");
        for blocked in line {
            assert_error(blocked.woken(), ErrorKind::Closed, "closed");
        }
        Ok(())
    })
}
