//! Drivers that fail, and timelines that do (promise 7).

use std::thread;

use fencepool::backend::sim::{Call, Sim};
use fencepool::{Deadline, DeviceWait, Error, ErrorKind, Member, Request, Result};

use crate::simulated::*;

fn fail_records(sim: &Sim) {
    sim.set_fault(|call| matches!(call, Call::Record { .. }).then(unplugged));
}

#[test]
fn memory_behind_an_event_that_cannot_be_recorded_is_quarantined() -> Result<()> {
    for member in [Member::heap(), Member::fixed(PAGE, 256, 1), Member::direct()] {
        for the_pool_records in [false, true] {
            let sim = Sim::new();
            let pool = builder(&sim).budget(PAGE).member(member.clone()).build()?;
            let [a, b] = queues(&pool);
            drop(a.alloc(PAGE)?);
            fail_records(&sim);
            if !the_pool_records {
                assert_error(a.record(), ErrorKind::Failed, "unplugged");
            }
            assert_error(b.alloc(PAGE), ErrorKind::Quarantined, "quarantined");
            assert_error(a.alloc(256), ErrorKind::Failed, "unplugged");
            assert_eq!(pool.stats().quarantined_bytes, PAGE);
            assert_error(pool.close(patience()), ErrorKind::Quarantined, "failed timelines");
            assert_balanced(&sim, &pool);
        }
    }
    Ok(())
}

#[test]
fn a_failed_third_page_rolls_back_the_first_two() -> Result<()> {
    for kind in [ErrorKind::Failed, ErrorKind::OutOfMemory] {
        let sim = Sim::new();
        let pool = pool(&sim, 4 * PAGE);
        let mut commits = 0;
        sim.set_fault(move |call| {
            commits += u32::from(matches!(call, Call::Commit { .. }));
            let third = matches!(call, Call::Commit { .. }) && commits % 3 == 0;
            third.then(|| Error::new(kind, "no mapping"))
        });
        match pool.acquire(4 * PAGE, ANYONE) {
            Ok(fencepool::Outcome::Exhausted) if kind == ErrorKind::OutOfMemory => {}
            other => drop(assert_error(other, ErrorKind::Failed, "no mapping")),
        }
        assert_eq!(sim.committed_bytes(), 0);
        assert_balanced(&sim, &pool);
        sim.set_fault(|_| None);
        drop(pool.allocate(at_once(4 * PAGE), ANYONE)?);
        pool.close(Deadline::NOW)?;
    }
    Ok(())
}

#[test]
fn with_the_driver_full_a_queue_waits_on_the_device_for_pending_memory() -> Result<()> {
    for sim in both_kinds() {
        sim.set_capacity(2 * PAGE);
        let [a, b] = queues(&builder(&sim).build()?);
        let freed = b.alloc(2 * PAGE)?;
        let _kernel = Kernel::on(&b);
        drop(freed);
        let _next = a.alloc(at_once(2 * PAGE))?;
        assert!(is_behind_a_kernel(&sim, &a));
    }
    Ok(())
}

#[test]
fn with_the_driver_full_the_host_waits_for_pending_memory() -> Result<()> {
    for sim in both_kinds() {
        sim.set_capacity(2 * PAGE);
        let pool = builder(&sim).build()?;
        let [a, b] = queues(&pool);
        drop([b.alloc(PAGE)?, b.alloc(PAGE)?]);
        let request = Request::new(2 * PAGE).device_wait(DeviceWait::Never);
        thread::scope(|threads| {
            let blocked = Blocked::start(threads, &pool, || a.alloc(request));
            sim.complete(b.stream());
            blocked.woken()
        })?;
    }
    Ok(())
}
