//! A buffer that grows, against whatever gives up the pages that it needs.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;

use fencepool::backend::sim::{Call, Sim};
use fencepool::{Deadline, Device, Growable, Pool, Queue};

use crate::explore::{Scenario, both, scenario};

pub const SCENARIOS: &[Scenario] = &[
    scenario!(against_a_shrink),
    scenario!(against_a_drop_and_a_trim),
    scenario!(growing_back_against_another_buffer),
];

const PAGE: u64 = 2 << 20;

/// A pool of two pages, which a buffer of the first queue has.
fn full() -> (Sim, Pool, [Queue; 2], [Growable; 2]) {
    let sim = Sim::new();
    let pool = Pool::builder(&Device::new(sim.clone())).budget(2 * PAGE).build().unwrap();
    let queues = [(); 2].map(|()| pool.queue().unwrap());
    let mut buffers = [0, 1].map(|at| queues[at].alloc_growable(2 * PAGE).unwrap());
    queues[0].resize(&mut buffers[0], 2 * PAGE).unwrap();
    (sim, pool, queues, buffers)
}

fn finish(sim: &Sim, pool: &Pool, queues: [Queue; 2]) {
    assert_eq!(pool.stats().committed_bytes, sim.committed_bytes());
    drop(queues);
    sim.complete_all();
    pool.close(Deadline::NEVER).unwrap();
    assert_eq!((sim.committed_bytes(), pool.stats().slabs), (0, 0));
}

/// No work completes, so only the shrink can wake the growth.
fn against_a_shrink() {
    let (sim, pool, queues, [mut old, mut new]) = full();
    both(
        || queues[1].resize(&mut new, PAGE).unwrap(),
        || queues[0].resize(&mut old, PAGE).unwrap(),
    );
    assert_eq!(pool.stats().waits, 1, "it did not wait");
    drop((old, new));
    finish(&sim, &pool, queues);
}

fn against_a_drop_and_a_trim() {
    let (sim, pool, queues, [old, mut new]) = full();
    let is_complete = AtomicBool::new(false);
    let complete = || {
        drop(old);
        pool.trim(0).unwrap();
        let is_early = |call: &Call| matches!(call, Call::Unmap { .. } | Call::Decommit { .. });
        assert!(!sim.take_log().iter().any(is_early));
        is_complete.store(true, SeqCst);
        sim.complete(queues[0].stream());
        pool.trim(0).unwrap();
    };
    let grow = || {
        queues[1].resize(&mut new, 2 * PAGE).unwrap();
        assert!(pool.stats().waits != 0 || is_complete.load(SeqCst), "it did not wait");
    };
    both(grow, complete);
    drop(new);
    finish(&sim, &pool, queues);
}

/// If the other takes the page first, its old place has to be unmapped before it can be filled again.
fn growing_back_against_another_buffer() {
    let (sim, pool, queues, [mut old, mut new]) = full();
    queues[0].resize(&mut old, PAGE).unwrap();
    let regrow = || {
        queues[0].resize(&mut old, 2 * PAGE).unwrap();
        queues[0].resize(&mut old, PAGE).unwrap();
    };
    let borrow = || {
        queues[1].resize(&mut new, PAGE).unwrap();
        queues[1].resize(&mut new, 0).unwrap();
        sim.complete(queues[0].stream());
    };
    both(regrow, borrow);
    drop((old, new));
    finish(&sim, &pool, queues);
}
