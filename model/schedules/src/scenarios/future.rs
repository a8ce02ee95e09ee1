//! Allocations and events as futures, against each thing that has to wake them (promise 4).

use std::pin::pin;
use std::task::{Context, Waker};

use fencepool::internals::shim::futex::set_clock;
use fencepool::{Deadline, DeviceWait, Error, ErrorKind, Request};
use fencepool_testkit::op::Setup;
use shuttle::future::block_on;

use crate::explore::{Scenario, both, random, reach, scenario, settle};
use crate::stage::{PAGE, Stage, heap, stall};

pub const SCENARIOS: &[Scenario] = &[
    scenario!(against_a_release).schedules(400),
    scenario!(against_two_releases).schedules(4000),
    scenario!(against_progress),
    scenario!(against_close),
    scenario!(its_deadline_races_a_release).reaches(&["served", "timed out"]),
    scenario!(its_deadline_alone_wakes_it),
    scenario!(behind_one_that_is_dropped),
    scenario!(an_event_changes_its_waker).schedules(2000).reaches(&["completed", "failed"]),
    scenario!(an_event_is_dropped_as_it_completes),
];

fn against_a_release() {
    let stage = Stage::new(heap(1));
    let [queue] = stage.queues();
    let held = stage.alloc(&queue, PAGE);
    both(|| stage.hold(block_on(queue.alloc_async(PAGE)).unwrap()).kernel(&queue), || drop(held));
    stage.finish();
}

/// The first wakes it in vain, and the second may come during that poll.
fn against_two_releases() {
    let stage = Stage::new(heap(1));
    let [queue] = stage.queues();
    let halves = [(); 2].map(|()| stage.hold(queue.alloc(PAGE / 2).unwrap()));
    let release = || {
        settle();
        drop(halves);
    };
    both(release, || drop(stage.hold(block_on(queue.alloc_async(PAGE)).unwrap())));
    stage.finish();
}

fn against_progress() {
    let stage = Stage::new(heap(1));
    let [producer, consumer] = stage.queues();
    let stalled = stall(&producer);
    drop(stage.alloc(&producer, PAGE));
    let future = consumer.alloc_async(Request::new(PAGE).device_wait(DeviceWait::Never));
    both(|| stage.hold(block_on(future).unwrap()).kernel(&consumer), || stalled(Ok(())));
    stage.finish();
}

fn against_close() {
    let stage = Stage::new(heap(1));
    let [queue] = stage.queues();
    let held = stage.alloc(&queue, PAGE);
    let (ended, _) = both(|| block_on(queue.alloc_async(PAGE)), || stage.pool.close(Deadline::NOW));
    assert_eq!(ended.unwrap_err().kind(), ErrorKind::Closed);
    drop(held);
    stage.finish();
}

fn its_deadline_races_a_release() {
    let stage = Stage::new(heap(1));
    let [queue] = stage.queues();
    let held = stage.alloc(&queue, PAGE);
    let future = queue.alloc_async(Request::new(PAGE).deadline(Deadline::at(10)));
    let tick = || {
        crate::explore::step();
        set_clock(10);
    };
    match both(|| block_on(future), || both(tick, || drop(held))).0 {
        Ok(_) => reach("served"),
        Err(error) if error.kind() == ErrorKind::TimedOut => reach("timed out"),
        Err(error) => panic!("{error}"),
    }
    stage.finish();
}

fn its_deadline_alone_wakes_it() {
    let stage = Stage::new(heap(1));
    let [queue] = stage.queues();
    let held = stage.alloc(&queue, PAGE);
    let future = queue.alloc_async(Request::new(PAGE).deadline(Deadline::at(10)));
    let tick = || {
        set_clock(9);
        settle();
        set_clock(10);
    };
    let ((), (ended, at)) =
        both(tick, || (block_on(future), <fencepool::Os as fencepool::Platform>::now()));
    assert_eq!((ended.unwrap_err().kind(), at), (ErrorKind::TimedOut, 10));
    drop(held);
    stage.finish();
}

/// In a fair pool, a request that fits waits for the large one to leave the line.
fn behind_one_that_is_dropped() {
    let stage = Stage::new(Setup { fair: true, ..heap(2) });
    let [queue] = stage.queues();
    let held = stage.alloc(&queue, PAGE);
    let give_up = || {
        let large = pin!(queue.alloc_async(2 * PAGE));
        assert!(large.poll(&mut Context::from_waker(Waker::noop())).is_pending());
    };
    both(|| drop(stage.hold(block_on(queue.alloc_async(PAGE)).unwrap())), give_up);
    drop(held);
    stage.finish();
}

/// Its alarm rings once, for whichever waker it has then.
fn an_event_changes_its_waker() {
    let stage = Stage::new(heap(1));
    let [queue] = stage.queues();
    let stalled = stall(&queue);
    let mut event = pin!(queue.record().unwrap());
    assert!(event.as_mut().poll(&mut Context::from_waker(Waker::noop())).is_pending());
    settle();
    let fails = random().bool();
    let outcome = if fails { Err(Error::new(ErrorKind::Failed, "a fault")) } else { Ok(()) };
    let (ended, ()) = both(|| block_on(event), || stalled(outcome));
    assert_eq!(ended.is_err(), fails);
    reach(if fails { "failed" } else { "completed" });
}

fn an_event_is_dropped_as_it_completes() {
    let stage = Stage::new(heap(1));
    let [queue] = stage.queues();
    let stalled = stall(&queue);
    let event = queue.record().unwrap();
    let give_up = || drop(pin!(event.clone()).poll(&mut Context::from_waker(Waker::noop())));
    both(|| both(|| block_on(event.clone()).unwrap(), give_up), || stalled(Ok(())));
    stage.finish();
}
