//! Priorities, headroom and the pressure callback (promises 4 and 5), and the counts beside them.

use std::sync::{Arc, Mutex, OnceLock};

use fencepool::{Buffer, Frontier, Pool, Request};
use shuttle::future::block_on;

use crate::explore::{Scenario, both, scenario, settle};
use crate::stage::{PAGE, Stage, heap};

pub const SCENARIOS: &[Scenario] = &[
    scenario!(a_running_request_passes_a_new_one),
    scenario!(a_lower_priority_goes_on_once_the_higher_has_left),
    scenario!(the_higher_of_two_sleepers_is_served_first),
    scenario!(two_race_for_the_last_of_their_share),
    scenario!(a_release_wakes_one_that_headroom_stopped),
    scenario!(evictions_add_up_for_a_request_that_does_not_watch),
    scenario!(the_peak_against_its_reset),
];

const ANYONE: &Frontier = &Frontier::new();
const HALF: u64 = PAGE / 2;
const QUARTER: u64 = PAGE / 4;

fn urgent(size: u64) -> Request {
    Request::new(size).priority(1)
}

/// In a fair pool, the new one waits for what the running one frees only once it has had more.
fn a_running_request_passes_a_new_one() {
    let stage = Stage::with(heap(1), |pool| pool.fair(true));
    let [held, other] = [(); 2].map(|()| stage.pool.allocate(HALF, ANYONE).unwrap());
    let new = || drop(stage.pool.allocate(PAGE, ANYONE).unwrap());
    let running = || drop((stage.pool.allocate(urgent(HALF), ANYONE).unwrap(), held));
    both(new, || both(running, || drop(other)));
    stage.finish();
}

/// One release makes room for both, and nothing is released until both have been served.
fn a_lower_priority_goes_on_once_the_higher_has_left() {
    let stage = Stage::new(heap(1));
    let held = stage.pool.allocate(PAGE, ANYONE).unwrap();
    let ask = |request| stage.pool.allocate(request, ANYONE).unwrap();
    let low = || ask(Request::new(QUARTER));
    drop(both(|| both(low, low), || both(|| ask(urgent(HALF)), || drop(held))));
    stage.finish();
}

/// Whichever came first, and though the lower is the one that the release wakes.
fn the_higher_of_two_sleepers_is_served_first() {
    let stage = Stage::new(heap(1));
    let ([queue], served) = (stage.queues(), Mutex::new(Vec::new()));
    let held = stage.pool.allocate(PAGE, ANYONE).unwrap();
    let note = |priority| served.lock().unwrap().push(priority);
    let low = || stage.pool.allocate(PAGE, ANYONE).map(|_held| note(0)).unwrap();
    let high = || block_on(queue.alloc_async(urgent(PAGE))).map(|_held| note(1)).unwrap();
    let release = || {
        settle();
        drop(held);
    };
    both(release, || both(low, high));
    assert_eq!(*served.lock().unwrap(), [1, 0]);
    stage.finish();
}

fn two_race_for_the_last_of_their_share() {
    let stage = Stage::with(heap(1), |pool| pool.headroom(HALF, 1));
    let ask = || stage.pool.acquire(HALF, ANYONE).unwrap().ready();
    let (one, other) = both(ask, ask);
    assert!(one.is_some() != other.is_some(), "the share holds exactly one");
    drop((stage.pool.allocate(urgent(HALF), ANYONE).unwrap(), one, other));
    stage.finish();
}

/// The free is a queue's, which signals only if it sees an observer.
fn a_release_wakes_one_that_headroom_stopped() {
    let stage = Stage::with(heap(1), |pool| pool.headroom(HALF, 1));
    let [queue] = stage.queues();
    drop(queue.alloc(HALF).unwrap());
    let held = queue.alloc(urgent(HALF)).unwrap();
    let ask = || drop(stage.pool.allocate(HALF, ANYONE).unwrap());
    both(|| both(ask, ask), || drop(held));
    stage.finish();
}

/// The watcher has a lower priority and may not try, so only the other's own calls can evict. One
/// eviction is too little for it. The callback calls the pool, so it must run under none of its locks.
fn evictions_add_up_for_a_request_that_does_not_watch() {
    let cache = Arc::<Mutex<Vec<Buffer>>>::default();
    let own = Arc::<OnceLock<Pool>>::default();
    let (theirs, their_pool) = (cache.clone(), own.clone());
    let stage = Stage::with(heap(1), |pool| {
        pool.on_pressure(move |shortage| {
            assert!(their_pool.get().unwrap().stats().blocked_now > 0);
            let evicted = theirs.lock().unwrap().pop_if(|_| shortage.size == PAGE);
            drop(evicted);
        })
    });
    own.set(stage.pool.clone()).unwrap();
    let [queue] = stage.queues();
    let entries = [(); 4].map(|()| queue.alloc(QUARTER).unwrap());
    cache.lock().unwrap().extend(entries);
    let high = || {
        settle();
        drop(queue.alloc(urgent(PAGE)).unwrap());
    };
    both(high, || drop(stage.pool.allocate(HALF, ANYONE).unwrap()));
    stage.finish();
}

/// The allocation counts in the peak that ends or in the next, and the tag ends at 0.
fn the_peak_against_its_reset() {
    let stage = Stage::with(heap(1), |pool| pool.track_peak(true));
    let ask = || drop(stage.pool.allocate(Request::new(PAGE).tag("page"), ANYONE).unwrap());
    let (_, ended) = both(|| both(ask, ask), || stage.pool.reset_peak().unwrap());
    assert_eq!(ended.max(stage.pool.reset_peak().unwrap()), PAGE);
    assert_eq!(stage.pool.live_by_tag(), [("page", 0)]);
    stage.finish();
}
