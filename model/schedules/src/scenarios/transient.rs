//! Allocations that park their queue.

use fencepool::internals::shim::futex::set_clock;
use fencepool::{Deadline, ErrorKind, Request};
use fencepool_testkit::op::Setup;

use crate::explore::{Scenario, both, scenario, settle};
use crate::stage::{PAGE, Stage, heap, resume_last, stall};

pub const SCENARIOS: &[Scenario] = &[
    scenario!(parking_against_the_free_that_makes_room).schedules(600),
    scenario!(its_free_against_its_allocation),
    scenario!(two_threads_park_one_queue),
    scenario!(its_memory_and_handle_outlast_its_work),
    scenario!(a_fair_line_lets_the_free_behind_one_through),
    scenario!(a_time_out_fails_the_queue),
];

fn parking_against_the_free_that_makes_room() {
    let stage = Stage::new(heap(1));
    let [queue, other] = stage.queues();
    let held = stage.alloc(&other, PAGE);
    let (later, ()) = both(|| stage.transient(&queue, PAGE), || drop(held));
    later.on_host(Deadline::NEVER).unwrap();
    drop(later);
    stage.finish();
}

/// Whichever is later releases the memory, behind the buffer's work.
fn its_free_against_its_allocation() {
    let stage = Stage::new(heap(1));
    let [queue, other] = stage.queues();
    let held = stage.alloc(&other, PAGE);
    let later = stage.transient(&queue, PAGE);
    both(|| drop(later), || drop(held));
    drop(stage.alloc(&other, PAGE));
    stage.finish();
}

fn two_threads_park_one_queue() {
    let stage = Stage::new(heap(2));
    let [queue, other] = stage.queues();
    let held = stage.alloc(&other, 2 * PAGE);
    let park = || stage.transient(&queue, PAGE);
    let parked = both(park, park);
    drop(held);
    queue.synchronize(Deadline::NEVER).unwrap();
    drop(parked);
    stage.finish();
}

/// The next transient buffer, of another queue, gets neither while that work is held up.
fn its_memory_and_handle_outlast_its_work() {
    let stage = Stage::new(heap(1));
    let [queue, other] = stage.queues();
    let first = stage.transient(&queue, PAGE);
    settle();
    let stalled = stall(&queue);
    first.kernel(&queue);
    let (second, ()) = both(|| stage.transient(&other, PAGE), || drop(first));
    resume_last(stalled);
    drop(second);
    stage.finish();
}

/// The first in line needs memory whose free is behind the second.
fn a_fair_line_lets_the_free_behind_one_through() {
    let stage = Stage::new(Setup { fair: true, ..heap(2) });
    let [one, other] = stage.queues();
    let held = stage.alloc(&other, PAGE);
    let large = stage.transient(&one, 2 * PAGE);
    settle();
    drop((stage.transient(&other, PAGE / 2), held));
    [one, other].iter().for_each(|queue| queue.synchronize(Deadline::NEVER).unwrap());
    drop(large);
    stage.finish();
}

/// The kernel behind it, which would find no memory, never runs.
fn a_time_out_fails_the_queue() {
    let stage = Stage::new(heap(1));
    let [queue, other] = stage.queues();
    let held = stage.alloc(&other, PAGE);
    let later = stage.transient(&queue, Request::new(PAGE).deadline(Deadline::at(10)));
    let (ended, ()) = both(|| queue.synchronize(Deadline::NEVER), || set_clock(10));
    assert_eq!(ended.unwrap_err().kind(), ErrorKind::TimedOut);
    drop((later, held));
    stage.audit(false);
}
