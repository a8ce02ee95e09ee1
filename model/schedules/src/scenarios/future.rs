//! Allocations and events as futures, against each thing that has to wake them (promise 4).

use std::cell::Cell;
use std::future::poll_fn;
use std::mem::ManuallyDrop;
use std::pin::pin;
use std::task::{Context, RawWaker, RawWakerVTable, Waker};

use fencepool::internals::shim::futex::set_clock;
use fencepool::{Deadline, DeviceWait, Error, ErrorKind, Request};
use fencepool_testkit::op::Setup;
use shuttle::future::block_on;

use crate::explore::{Scenario, both, random, reach, scenario, settle};
use crate::stage::{PAGE, Stage, heap, stall};

pub const SCENARIOS: &[Scenario] = &[
    scenario!(against_a_release).schedules(400),
    scenario!(against_two_releases).schedules(400),
    scenario!(against_a_release_as_its_waker_is_taken),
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

/// Calls `poll` with a waker that stands for `waker`, and calls `hook` whenever it is cloned.
fn hooked<R>(waker: &Waker, hook: &dyn Fn(), poll: impl FnOnce(&mut Context<'_>) -> R) -> R {
    type Parts<'a> = (&'a Waker, &'a dyn Fn());
    unsafe fn clone(parts: *const ()) -> RawWaker {
        // SAFETY: the parts outlive the one waker that points to them, and no clone does.
        let (waker, hook) = unsafe { *parts.cast::<Parts<'_>>() };
        hook();
        let clone = ManuallyDrop::new(waker.clone());
        RawWaker::new(clone.data(), clone.vtable())
    }
    unsafe fn wake(parts: *const ()) {
        // SAFETY: the parts outlive the one waker that points to them, and no clone does.
        unsafe { *parts.cast::<Parts<'_>>() }.0.wake_by_ref();
    }
    const TABLE: RawWakerVTable = RawWakerVTable::new(clone, wake, wake, |_| {});
    let parts: Parts<'_> = (waker, hook);
    // SAFETY: the table's functions keep a waker's contract, and only this thread has this one.
    poll(&mut Context::from_waker(&unsafe { Waker::new((&raw const parts).cast(), &TABLE) }))
}

/// The release, and all that follows from it, comes just before the future has its waker in place.
fn against_a_release_as_its_waker_is_taken() {
    let stage = Stage::new(heap(1));
    let [queue] = stage.queues();
    let held = Cell::new(Some(stage.alloc(&queue, PAGE)));
    let release = || {
        drop(held.take());
        settle();
    };
    let mut future = Box::pin(queue.alloc_async(PAGE));
    let poll = |it: &mut Context<'_>| hooked(it.waker(), &release, |it| future.as_mut().poll(it));
    drop(stage.hold(block_on(poll_fn(poll)).unwrap()));
    drop(future);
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
