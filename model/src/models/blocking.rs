//! A blocked request, against each thing that has to end its sleep (promise 4).

use fencepool::internals::shim::futex::stop_clock;
use fencepool::{Deadline, DeviceWait, ErrorKind, Member, Request};

use crate::device::{Rig, UNIT, slabs};
use crate::harness::{Model, both, ideal_locks, model};

const fn sleeper(model: Model) -> Model {
    model.spurious_wakes(0).reaches(&["slept"])
}

pub const MODELS: &[Model] = &[
    sleeper(model!(against_a_release)),
    sleeper(model!(against_the_release_of_a_block)),
    model!(with_a_deadline_against_a_release)
        .preemptions(3)
        .spurious_wakes(0)
        .reaches(&["slept with a deadline"]),
    sleeper(model!(against_a_steady_free).preemptions(3)),
    sleeper(model!(against_progress).preemptions(3)),
    sleeper(model!(against_a_failure).preemptions(3)),
    sleeper(model!(against_its_frontier_growing)),
    sleeper(model!(against_a_raised_budget)),
    sleeper(model!(against_close).preemptions(2)),
    sleeper(model!(close_against_a_release)),
    sleeper(model!(behind_a_request_that_leaves_the_line).preemptions(3)),
];

fn release_of(member: Member) {
    let (rig, pool) = Rig::new(member, 1);
    let held = rig.allocate(&pool, UNIT).unwrap();
    both(|| drop(rig.allocate(&pool, UNIT).unwrap()), || held.release());
    rig.finish(&pool);
}

fn against_a_release() {
    release_of(slabs());
}

fn against_the_release_of_a_block() {
    release_of(Member::fixed(UNIT, UNIT, 1));
}

/// The deadline never comes, so it cannot hide a lost wake-up.
fn with_a_deadline_against_a_release() {
    let (rig, pool) = Rig::new(slabs(), 1);
    let held = rig.allocate(&pool, UNIT).unwrap();
    let request = Request::new(UNIT).deadline(Deadline::at(10));
    stop_clock();
    both(|| drop(rig.allocate(&pool, request).unwrap()), || held.release());
    rig.finish(&pool);
}

/// The steady free signals nobody, so it must stand aside for a request that may sleep.
fn against_a_steady_free() {
    let (rig, pool) = Rig::new(slabs(), 1);
    let queue = pool.queue().unwrap();
    drop(rig.alloc(&queue, UNIT));
    let held = rig.alloc(&queue, UNIT).unwrap();
    let ordered = queue.frontier();
    both(|| drop(pool.allocate(UNIT, &ordered).unwrap()), || held.release());
    rig.finish(&pool);
}

/// Nobody has closed the epoch of the free, so the request has to.
fn against_progress() {
    let (rig, pool) = Rig::new(slabs(), 1);
    let queue = pool.queue().unwrap();
    drop(rig.alloc(&queue, UNIT));
    both(|| drop(rig.allocate(&pool, UNIT).unwrap()), || rig.complete(&queue));
    rig.finish(&pool);
}

fn against_a_failure() {
    let (rig, pool) = Rig::new(slabs(), 1);
    let queue = pool.queue().unwrap();
    drop(rig.alloc(&queue, UNIT));
    let (error, ()) = both(|| rig.allocate(&pool, UNIT).err(), || rig.fail(&queue));
    assert_eq!(error.unwrap().kind(), ErrorKind::Quarantined);
    assert_eq!(pool.close(Deadline::NOW).unwrap_err().kind(), ErrorKind::Quarantined);
    assert_eq!((pool.stats().quarantined_bytes, rig.committed_units()), (UNIT, 1));
}

/// The queue's frontier must grow after its wait is enqueued, and then wake the request.
fn against_its_frontier_growing() {
    let (rig, pool) = Rig::new(slabs(), 1);
    let (producer, consumer) = (pool.queue().unwrap(), pool.queue().unwrap());
    drop(rig.alloc(&producer, UNIT));
    let event = producer.record().unwrap();
    let request = Request::new(UNIT).device_wait(DeviceWait::Never);
    drop(both(|| rig.alloc(&consumer, request).unwrap(), || consumer.wait(&event).unwrap()));
    rig.finish(&pool);
}

fn against_a_raised_budget() {
    let (rig, pool) = Rig::new(slabs(), 1);
    let held = rig.allocate(&pool, UNIT).unwrap();
    let raise = || {
        rig.allow(2);
        pool.set_budget(2 * UNIT).unwrap();
    };
    drop((both(|| rig.allocate(&pool, UNIT).unwrap(), raise), held));
    rig.finish(&pool);
}

fn against_close() {
    ideal_locks();
    let (rig, pool) = Rig::new(slabs(), 1);
    let held = rig.allocate(&pool, UNIT).unwrap();
    let (error, closed) = both(|| rig.allocate(&pool, UNIT).err(), || pool.close(Deadline::NOW));
    assert_eq!(error.unwrap().kind(), ErrorKind::Closed);
    assert_eq!(closed.unwrap_err().kind(), ErrorKind::TimedOut);
    drop(held);
    rig.finish(&pool);
}

fn close_against_a_release() {
    let (rig, pool) = Rig::new(slabs(), 1);
    let held = rig.allocate(&pool, UNIT).unwrap();
    both(|| pool.close(Deadline::NEVER).unwrap(), || held.release());
    assert_eq!(rig.committed_units(), 0);
}

/// In a fair pool a request waits behind another, until that gives up. The other's tries, which
/// change nothing, are left out.
fn behind_a_request_that_leaves_the_line() {
    let (rig, builder) = Rig::builder(Member::fixed(UNIT, UNIT, 2), 2);
    let pool = builder.fair(true).build().unwrap();
    let held = rig.allocate(&pool, UNIT).unwrap();
    let come_and_go = || drop(pool.stand_in_line().unwrap());
    drop((both(|| rig.allocate(&pool, UNIT).unwrap(), come_and_go), held));
    rig.finish(&pool);
}
