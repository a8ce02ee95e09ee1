//! Several requests that wait at once. Only the first sleeps on the pool's notification, so each of
//! the others depends on being passed the turn (promise 4).

use fencepool::{ErrorKind, Frontier, Request};
use shuttle::future::block_on;

use crate::explore::{Scenario, both, scenario, settle};
use crate::stage::{PAGE, Stage, heap};

pub const SCENARIOS: &[Scenario] = &[
    scenario!(three_take_one_page_in_turn).schedules(600),
    scenario!(a_small_request_behind_one_that_does_not_fit).schedules(600),
    scenario!(a_future_behind_a_thread).schedules(400),
    scenario!(closing_ends_them_all),
];

const ANYONE: &Frontier = &Frontier::new();

/// Whoever is served leaves the line, and the next has to watch in its place.
fn three_take_one_page_in_turn() {
    let stage = Stage::new(heap(1));
    let held = stage.pool.allocate(PAGE, ANYONE).unwrap();
    let ask = || drop(stage.pool.allocate(PAGE, ANYONE).unwrap());
    both(|| both(ask, ask), || both(ask, || drop(held)));
    stage.finish();
}

/// The large one is served only after the small one has been.
fn a_small_request_behind_one_that_does_not_fit() {
    let stage = Stage::new(heap(1));
    let [one, other] = [(); 2].map(|()| stage.pool.allocate(PAGE / 2, ANYONE).unwrap());
    let large = || drop(stage.pool.allocate(PAGE, ANYONE).unwrap());
    let small = || {
        settle();
        let served = both(|| stage.pool.allocate(PAGE / 2, ANYONE).unwrap(), || drop(one));
        drop((served, other));
    };
    both(large, small);
    stage.finish();
}

fn a_future_behind_a_thread() {
    let stage = Stage::new(heap(1));
    let [queue] = stage.queues();
    let [one, other] = [(); 2].map(|()| stage.pool.allocate(PAGE / 2, ANYONE).unwrap());
    let large = || drop(stage.pool.allocate(PAGE, ANYONE).unwrap());
    let small = || {
        let served = both(|| block_on(queue.alloc_async(PAGE / 2)).unwrap(), || drop(one));
        drop((served, other));
    };
    both(large, small);
    stage.finish();
}

fn closing_ends_them_all() {
    let stage = Stage::new(heap(1));
    let held = stage.pool.allocate(PAGE, ANYONE).unwrap();
    let ask = || {
        let refused = stage.pool.allocate(Request::new(PAGE), ANYONE).unwrap_err();
        assert_eq!(refused.kind(), ErrorKind::Closed);
    };
    both(|| both(ask, ask), || drop(stage.pool.close(fencepool::Deadline::NOW)));
    drop(held);
    stage.finish();
}
