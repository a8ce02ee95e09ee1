//! A sleep, against whatever touches the pool's memory or asks for more.
//!
//! The stage zeroes a page that is given back, so a write that a sleep has not waited for is lost.

use fencepool::backend::sim::{Pace, Sim};
use fencepool::{Buffer, Contents, Deadline, Device, ErrorKind, Pool, Result};

use crate::explore::{Scenario, both, scenario, step};
use crate::stage::{PAGE, Stage, UNIT, heap};

pub const SCENARIOS: &[Scenario] = &[
    scenario!(against_the_hosts_access),
    scenario!(against_a_closure_on_another_pools_queue),
    scenario!(against_a_growth_and_a_drop),
    scenario!(against_two_blocked_requests),
];

fn stamp(bytes: &mut [u8]) {
    bytes[0] = 1;
    step();
    bytes[1] = 1;
}

/// `write` is refused, or else all that it wrote comes back with the wake.
fn against(write: impl FnOnce(&Buffer) -> Result<()> + Send) {
    let stage = Stage::new(heap(1));
    let [queue] = stage.queues();
    let buffer = queue.alloc(UNIT).unwrap();
    buffer.with_bytes(Deadline::NEVER, |bytes| bytes.fill(0)).unwrap();
    let sleep = || stage.pool.sleep(Contents::Keep, Deadline::NEVER).unwrap();
    let ((), written) = both(sleep, || write(&buffer));
    stage.pool.wake(Deadline::NEVER).unwrap();
    let found = buffer.read_bytes(Deadline::NEVER, |bytes| [bytes[0], bytes[1]]).unwrap();
    assert_eq!(found, [u8::from(written.is_ok()); 2], "it was written while it slept");
    drop((buffer, queue));
    stage.finish();
}

fn against_the_hosts_access() {
    against(|buffer| buffer.with_bytes(Deadline::NEVER, stamp));
}

fn against_a_closure_on_another_pools_queue() {
    against(|buffer| {
        let stranger = Device::host().queue()?;
        stranger.submit([buffer], |[bytes]| stamp(bytes))?;
        stranger.synchronize(Deadline::NEVER)
    });
}

/// The device refuses to give back a page twice, or to commit one that it has.
fn simulated(pages: u64) -> (Sim, Pool) {
    let sim = Sim::new();
    sim.set_pace(Pace::WhenAwaited);
    sim.set_page_size(Some(PAGE));
    (sim.clone(), Pool::builder(&Device::new(sim)).budget(pages * PAGE).build().unwrap())
}

fn against_a_growth_and_a_drop() {
    let (sim, pool) = simulated(3);
    let queue = pool.queue().unwrap();
    let (dropped, kept) = (queue.alloc(PAGE).unwrap(), queue.alloc(PAGE).unwrap());
    let sleep = || pool.sleep(Contents::Discard, Deadline::NEVER).unwrap();
    let ((), grown) = both(sleep, || {
        drop(dropped);
        queue.alloc(2 * PAGE)
    });
    assert_eq!(sim.committed_bytes(), 0, "it grew in its sleep");
    queue.synchronize(Deadline::NEVER).unwrap();
    pool.wake(Deadline::NEVER).unwrap();
    assert_eq!(sim.committed_bytes(), if grown.is_ok() { 3 * PAGE } else { PAGE });
    drop((kept, grown, queue));
    pool.close(Deadline::NEVER).unwrap();
    assert_eq!(sim.committed_bytes(), 0);
}

fn against_two_blocked_requests() {
    let (_, pool) = simulated(1);
    let queue = pool.queue().unwrap();
    let _all = queue.alloc(PAGE).unwrap();
    let sleep = || pool.sleep(Contents::Discard, Deadline::NEVER).unwrap();
    let ask = || assert_eq!(queue.alloc(PAGE).unwrap_err().kind(), ErrorKind::Invalid);
    both(sleep, || both(ask, ask));
}
