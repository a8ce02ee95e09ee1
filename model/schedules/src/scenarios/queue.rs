//! Frees and uses on other queues, reservations, gates, and the end of a queue.

use fencepool::{Deadline, DeviceWait, Frontier, Outcome, Request, Semaphore};

use crate::explore::{Scenario, both, reach, scenario};
use crate::stage::{Held, PAGE, Stage, heap, resume_last, stall};

pub const SCENARIOS: &[Scenario] = &[
    scenario!(a_free_elsewhere_against_the_wait_for_its_birth).schedules(1000),
    scenario!(a_use_elsewhere_against_closing_the_birth),
    scenario!(a_use_covers_work_until_the_free).schedules(600),
    scenario!(a_wait_list_holds_a_free_back),
    scenario!(two_queues_wait_for_one_free).reaches(&["the first", "the second"]),
    scenario!(adopting_against_closing_the_epoch),
    scenario!(a_borrow_against_closing_the_epoch),
    scenario!(a_gate_against_a_wait_for_the_free_ahead_of_it),
    scenario!(a_gate_opens_on_a_busy_queue),
    scenario!(a_queue_ends_as_another_begins),
];

/// The home queue's kernel on the last owner's bytes is still to run. Whether or not the free
/// finds its queue ordered after that, a queue that waits only for the earlier event is not.
fn a_free_elsewhere_against_the_wait_for_its_birth() {
    let stage = Stage::new(heap(1));
    let [home, other, third] = stage.queues();
    let stalled = stall(&home);
    drop(stage.alloc(&home, PAGE));
    let held = stage.hold(home.alloc(PAGE).unwrap());
    let born = home.record().unwrap();
    let close_and_wait = || {
        let early = other.record().unwrap();
        other.wait(&born).unwrap();
        early
    };
    third.wait(&both(|| other.free(held.give_up()), close_and_wait).1).unwrap();
    drop(stage.alloc(&third, PAGE));
    resume_last(stalled);
    stage.finish();
}

fn a_use_elsewhere_against_closing_the_birth() {
    let stage = Stage::new(heap(1));
    let [home, other] = stage.queues();
    let stalled = stall(&home);
    drop(stage.alloc(&home, PAGE));
    let held = stage.hold(home.alloc(PAGE).unwrap());
    both(|| other.use_buffer(&held.buffer).unwrap(), || home.record().unwrap());
    held.kernel(&other);
    drop(held);
    resume_last(stalled);
    stage.finish();
}

/// The kernel is in the epoch of the use, or in the next.
fn a_use_covers_work_until_the_free() {
    let stage = Stage::new(heap(1));
    let [home, user] = stage.queues();
    let held = stage.alloc(&home, PAGE);
    let use_and_free = || {
        user.use_buffer(&held.buffer).unwrap();
        let stalled = stall(&user);
        held.kernel(&user);
        drop(held);
        stalled
    };
    let (stalled, _) = both(use_and_free, || user.record().unwrap());
    drop(stage.alloc(&home, PAGE));
    resume_last(stalled);
    stage.finish();
}

/// Only the list tells the pool of the other queue's kernel.
fn a_wait_list_holds_a_free_back() {
    let stage = Stage::new(heap(1));
    let [home, other] = stage.queues();
    let held = stage.alloc(&home, PAGE);
    other.wait(&home.record().unwrap()).unwrap();
    let stalled = stall(&other);
    held.kernel(&other);
    let list = [other.record().unwrap()];
    let free = || home.enqueue().after(&list).free(held.give_up()).unwrap();
    both(|| drop(stage.alloc(&home, PAGE)), free);
    resume_last(stalled);
    stage.finish();
}

/// Each gets the page in turn, behind a wait on the device.
fn two_queues_wait_for_one_free() {
    let stage = Stage::new(heap(1));
    let [home, first, second] = stage.queues();
    let stalled = stall(&home);
    drop(stage.alloc(&home, PAGE));
    let winner = std::sync::OnceLock::<&str>::new();
    let take = |queue, name: &'static str| {
        let held = stage.alloc(queue, PAGE);
        reach(winner.get_or_init(|| name));
        drop(held);
    };
    both(|| take(&first, "the first"), || take(&second, "the second"));
    resume_last(stalled);
    stage.finish();
}

fn adopting_against_closing_the_epoch() {
    let stage = Stage::new(heap(1));
    let [home, other] = stage.queues();
    let stalled = stall(&home);
    drop(stage.alloc(&home, PAGE));
    let request = Request::new(PAGE).device_wait(DeviceWait::AfterGrowth);
    let adopt = || {
        let outcome = stage.pool.acquire(request, &Frontier::new());
        let Ok(Outcome::NeedsWait(reservation)) = outcome else { panic!("{outcome:?}") };
        Held::new(stage.title(&reservation), other.adopt(reservation).unwrap()).kernel(&other);
    };
    both(adopt, || home.record().unwrap());
    resume_last(stalled);
    stage.finish();
}

/// The reservation comes back with the epoch of its kernel, whichever that is.
fn a_borrow_against_closing_the_epoch() {
    let stage = Stage::new(heap(1));
    let [queue, other] = stage.queues();
    let mut reservation = stage.pool.allocate(PAGE, &Frontier::new()).unwrap();
    let title = stage.title(&reservation);
    let work = |_: &_| {
        let stalled = stall(&queue);
        title.0.kernel(&queue).map(|()| stalled).unwrap()
    };
    let (stalled, _) = both(|| queue.borrow(&mut reservation, work), || queue.record().unwrap());
    drop((title, reservation));
    drop(stage.alloc(&other, PAGE));
    resume_last(stalled.unwrap());
    stage.finish();
}

/// The signal comes only after the consumer's work, which needs the memory.
fn a_gate_against_a_wait_for_the_free_ahead_of_it() {
    let (stage, gate) = (Stage::new(heap(1)), Semaphore::new(0).unwrap());
    let [producer, consumer] = stage.queues();
    drop(stage.alloc(&producer, PAGE));
    both(|| producer.wait_for(&gate.at(1)).unwrap(), || drop(stage.alloc(&consumer, PAGE)));
    consumer.synchronize(Deadline::NEVER).unwrap();
    gate.signal(1).unwrap();
    stage.finish();
}

/// Once the gate is open, a wait on the device can serve the request, long before the work ends.
fn a_gate_opens_on_a_busy_queue() {
    let (stage, gate) = (Stage::new(heap(1)), Semaphore::new(0).unwrap());
    let [producer, consumer] = stage.queues();
    producer.wait_for(&gate.at(1)).unwrap();
    let stalled = stall(&producer);
    drop(stage.alloc(&producer, PAGE));
    both(|| drop(stage.alloc(&consumer, PAGE)), || gate.signal(1).unwrap());
    resume_last(stalled);
    stage.finish();
}

/// The new queue may get the old one's timeline, but inherits none of its order.
fn a_queue_ends_as_another_begins() {
    let stage = Stage::new(heap(1));
    let [old] = stage.queues();
    let stalled = stall(&old);
    let held = stage.alloc(&old, PAGE);
    let ((), [new]) = both(|| both(|| drop(old), || drop(held)).0, || stage.queues());
    drop(stage.alloc(&new, PAGE));
    resume_last(stalled);
    stage.finish();
}
