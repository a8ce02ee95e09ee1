//! A pool on a device whose memory runs out, and that others use too.

use std::thread;

use fencepool::backend::sim::{Call, Sim};
use fencepool::{Device, ErrorKind, Pool, Properties, Result};

use crate::simulated::*;

fn card(pages: u64) -> Sim {
    let sim = Sim::new();
    sim.set_capacity(pages * PAGE);
    sim
}

fn commits(sim: &Sim) -> usize {
    sim.take_log().iter().filter(|call| matches!(call, Call::Commit { .. })).count()
}

#[test]
fn a_request_larger_than_the_card_fails_at_once_with_nothing_mapped() -> Result<()> {
    let sim = card(80);
    let queue = Pool::builder(&Device::new(sim.clone())).build()?.queue()?;
    assert_error(queue.alloc(80 * PAGE + 1), ErrorKind::TooLarge, "the device's memory");
    assert_eq!(commits(&sim), 0);
    queue.alloc(80 * PAGE).map(drop)
}

#[test]
fn a_request_that_needs_idle_pages_back_maps_each_page_once() -> Result<()> {
    let sim = card(80);
    let pool = builder(&sim).build()?;
    let (idle, _wall) = (pool.allocate(40 * PAGE, ANYONE)?, pool.allocate(PAGE, ANYONE)?);
    drop(idle);
    sim.take_log();
    let _large = pool.allocate(70 * PAGE, ANYONE)?;
    assert!(commits(&sim) <= 70);
    Ok(())
}

#[test]
fn a_request_notices_memory_that_another_library_frees() -> Result<()> {
    let device = Device::new(card(2));
    let (memory, pool) = (device.memory(Properties::DEVICE)?, Pool::builder(&device).build()?);
    let theirs = memory.allocate(2 * PAGE)?;
    thread::scope(|threads| {
        let blocked = Blocked::start(threads, &pool, || pool.allocate(PAGE, ANYONE).map(drop));
        // SAFETY: nothing has touched it.
        unsafe { memory.release(theirs) }?;
        blocked.woken()
    })
}

#[test]
fn a_request_gets_the_idle_pages_of_another_pool_on_the_device() -> Result<()> {
    let device = Device::new(card(4));
    let [one, other] = [(); 2].map(|()| Pool::builder(&device).build().unwrap());
    drop(one.allocate(4 * PAGE, ANYONE)?);
    let _served = other.allocate(at_once(3 * PAGE), ANYONE)?;
    assert_eq!(one.stats().committed_bytes, PAGE);
    Ok(())
}
