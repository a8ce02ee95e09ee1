//! The host backend's streams.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use fencepool::{Deadline, Device, Error, ErrorKind, Queue};

use crate::explore::{Scenario, both, scenario, settle, step};
use crate::stage::{resume_last, stall};

pub const SCENARIOS: &[Scenario] = &[
    scenario!(a_wait_on_the_host_against_the_work).schedules(1600),
    scenario!(two_queues_wait_for_one_event),
    scenario!(a_wait_against_a_failure),
    scenario!(a_dropped_queue_finishes_its_work),
];

fn queues<const N: usize>() -> [Queue; N] {
    let device = Device::host();
    std::array::from_fn(|_| device.queue().unwrap())
}

/// Enqueues work, and returns whether it has finished.
fn work(queue: &Queue) -> impl Fn() -> bool + Clone + Send + use<> {
    let finished = Arc::new(AtomicBool::new(false));
    let theirs = finished.clone();
    let run = move |[]: [&mut [u8]; 0]| {
        step();
        theirs.store(true, Relaxed);
    };
    queue.submit([], run).unwrap();
    move || finished.load(Relaxed)
}

fn a_wait_on_the_host_against_the_work() {
    let [queue] = queues();
    for _ in 0..2 {
        let has_finished = work(&queue);
        queue.synchronize(Deadline::NEVER).unwrap();
        assert!(has_finished(), "a marker completed ahead of its work");
    }
}

fn two_queues_wait_for_one_event() {
    let [first, one, other] = queues();
    let stalled = stall(&first);
    let (has_finished, event) = (work(&first), first.record().unwrap());
    for queue in [&one, &other] {
        let has_finished = has_finished.clone();
        queue.wait(&event).unwrap();
        queue.submit([], move |[]| assert!(has_finished())).unwrap();
    }
    resume_last(stalled);
    [one, other].iter().for_each(|queue| queue.synchronize(Deadline::NEVER).unwrap());
}

/// Promise 7: the waiter gets the error, at the wait or after it, and runs nothing behind it.
fn a_wait_against_a_failure() {
    let [failing, waiter] = queues();
    let (stalled, event) = (stall(&failing), failing.record().unwrap());
    let follow = || {
        waiter.wait(&event)?;
        waiter.submit([], |[]| panic!("work ran behind a failure"))?;
        waiter.synchronize(Deadline::NEVER)
    };
    let (ended, ()) = both(follow, || stalled(Err(Error::new(ErrorKind::Failed, "lost"))));
    assert_eq!(ended.unwrap_err().kind(), ErrorKind::Failed);
}

/// Its thread then ends, or shuttle reports a deadlock.
fn a_dropped_queue_finishes_its_work() {
    let [queue] = queues();
    let all = [work(&queue), work(&queue)];
    drop(queue);
    settle();
    assert!(all.iter().all(|has_finished| has_finished()), "work was thrown away");
}
