//! Memory that more queues have used than a fixed member files a block under. A heap is the control.

use std::thread;

use fencepool::backend::sim::Sim;
use fencepool::{Deadline, ErrorKind, Member, Pool, Queue, Result};

use crate::simulated::*;

const USERS: usize = 5;

fn members() -> [Member; 2] {
    [Member::heap(), Member::fixed(PAGE, 256, 1)]
}

/// A pool of one page, which is free once each of the queues has finished.
fn shared(member: Member) -> Result<(Sim, Pool, [Queue; USERS])> {
    let sim = Sim::new();
    let pool = builder(&sim).member(member).budget(PAGE).build()?;
    let (users, mut page) = (queues(&pool), pool.allocate(PAGE, ANYONE)?);
    users.iter().for_each(|queue| page.use_until(&queue.now().into()));
    drop(page);
    Ok((sim, pool, users))
}

#[test]
fn it_is_lost_with_any_of_them_and_that_wakes_a_request() -> Result<()> {
    for doomed in 0..USERS {
        for member in members() {
            let (sim, pool, users) = shared(member)?;
            thread::scope(|threads| {
                let ask = || pool.allocate(PAGE, ANYONE).map(drop);
                let blocked = Blocked::start(threads, &pool, ask);
                sim.fail(users[doomed].stream(), unplugged());
                assert_error(blocked.woken(), ErrorKind::Quarantined, "is 0 bytes");
            });
            assert_eq!(pool.stats().quarantined_bytes, PAGE);
        }
    }
    Ok(())
}

#[test]
fn one_try_or_one_trim_finds_that_all_of_them_have_finished() -> Result<()> {
    for trims in [false, true] {
        for member in members() {
            let (sim, pool, users) = shared(member)?;
            users.iter().try_for_each(|queue| queue.record().map(drop))?;
            sim.complete_all();
            match trims {
                true => pool.trim(0).map(|()| assert_eq!(sim.committed_bytes(), 0))?,
                false => assert!(pool.acquire(PAGE, ANYONE)?.ready().is_some()),
            }
        }
    }
    Ok(())
}

#[test]
fn closing_does_not_wait_for_the_rest_once_one_has_failed() -> Result<()> {
    for doomed in 0..USERS {
        for member in members() {
            let (sim, pool, users) = shared(member)?;
            assert_error(pool.close(Deadline::NOW), ErrorKind::TimedOut, "2097152 pending");
            sim.fail(users[doomed].stream(), unplugged());
            assert_error(pool.close(Deadline::NOW), ErrorKind::Quarantined, "failed timelines");
        }
    }
    Ok(())
}
