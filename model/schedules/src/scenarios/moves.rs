//! A request that moves pages, against whatever else wants them.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;

use fencepool::backend::sim::{Call, Sim};
use fencepool::{Buffer, Deadline, Device, Pool, Queue};

use crate::explore::{Scenario, both, scenario};

pub const SCENARIOS: &[Scenario] =
    &[scenario!(against_completion_and_a_trim), scenario!(against_a_request_for_one_of_the_pages)];

const PAGE: u64 = 2 << 20;

/// A pool of four pages, of which two are pending on the first queue, with a live one above each.
fn with_gaps() -> (Sim, Pool, [Queue; 2], Vec<Buffer>) {
    let sim = Sim::new();
    let pool = Pool::builder(&Device::new(sim.clone())).budget(4 * PAGE).build().unwrap();
    let queues = [(); 2].map(|()| pool.queue().unwrap());
    let pages: Vec<_> = (0..4).map(|_| queues[0].alloc(PAGE).unwrap()).collect();
    (sim, pool, queues, pages.into_iter().skip(1).step_by(2).collect())
}

fn finish(sim: &Sim, pool: &Pool, queues: [Queue; 2]) {
    assert_eq!(pool.stats().committed_bytes, sim.committed_bytes());
    drop(queues);
    sim.complete_all();
    pool.close(Deadline::NEVER).unwrap();
    assert_eq!(sim.committed_bytes(), 0);
}

fn against_completion_and_a_trim() {
    let (sim, pool, queues, kept) = with_gaps();
    let (event, is_complete) = (queues[0].record().unwrap(), AtomicBool::new(false));
    let complete = || {
        pool.trim(0).unwrap();
        assert!(!sim.take_log().iter().any(|call| matches!(call, Call::Unmap { .. })));
        is_complete.store(true, SeqCst);
        sim.complete(queues[0].stream());
        assert!(event.is_complete().unwrap());
        pool.trim(0).unwrap();
    };
    let ask = || {
        let whole = queues[1].alloc(2 * PAGE).unwrap();
        assert!(pool.stats().waits != 0 || is_complete.load(SeqCst), "it did not wait");
        whole
    };
    drop((both(ask, complete), kept));
    finish(&sim, &pool, queues);
}

/// The pages are hidden while they move, so the small request has to be woken for them.
fn against_a_request_for_one_of_the_pages() {
    let (sim, pool, queues, kept) = with_gaps();
    let ask = |queue: &Queue, size| drop(queue.alloc(size).unwrap());
    both(|| ask(&queues[1], 2 * PAGE), || ask(&queues[0], PAGE));
    drop(kept);
    finish(&sim, &pool, queues);
}
