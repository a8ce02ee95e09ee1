//! Lending a buffer's bytes, its last handle, and memory from elsewhere.

use fencepool::{Deadline, ErrorKind, Queue, Result};

use crate::explore::{Scenario, both, reach, scenario, settle};
use crate::stage::{Held, PAGE, Stage, heap, resume_last, stall};

pub const SCENARIOS: &[Scenario] = &[
    scenario!(two_borrows_race).schedules(1200).reaches(&["refused", "in turn"]),
    scenario!(a_borrow_against_a_closure).reaches(&["refused", "in turn"]),
    scenario!(closures_on_two_queues),
    scenario!(a_closure_against_closing_its_epoch).schedules(2400),
    scenario!(closures_name_two_buffers_in_either_order),
    scenario!(a_drop_against_closing_the_epoch),
    scenario!(the_last_two_handles_race),
    scenario!(two_frees_of_one_pointer).reaches(&["the first", "the second"]),
    scenario!(external_memory_goes_back_after_its_work).schedules(1600),
];

/// One of two that want the bytes may be refused, because the host has them.
fn note_refusal(results: (Result<()>, Result<()>)) {
    match results {
        (Ok(()), Ok(())) => reach("in turn"),
        (Ok(()), Err(error)) | (Err(error), Ok(())) if error.kind() == ErrorKind::Invalid => {
            reach("refused");
        }
        results => panic!("{results:?}"),
    }
}

/// A buffer that has no work on it.
fn on_a_buffer(scenario: impl FnOnce(&Held, &[Queue; 2])) {
    let stage = Stage::new(heap(1));
    let queues = stage.queues();
    scenario(&stage.hold(queues[0].alloc(PAGE).unwrap()), &queues);
    stage.finish();
}

fn two_borrows_race() {
    on_a_buffer(|held, _| {
        let borrow = || held.on_host(Deadline::NEVER);
        note_refusal(both(borrow, borrow));
    });
}

fn a_borrow_against_a_closure() {
    on_a_buffer(|held, [_, other]| {
        note_refusal(both(|| held.on_host(Deadline::NEVER), || held.closure(other)));
        held.on_host(Deadline::NEVER).unwrap();
    });
}

fn closures_on_two_queues() {
    on_a_buffer(|held, [home, other]| {
        let twice = |queue| (0..2).for_each(|_| held.closure(queue).unwrap());
        both(|| twice(home), || twice(other));
    });
}

/// The next closure waits for the epoch that this one is in, and not the one before.
fn a_closure_against_closing_its_epoch() {
    on_a_buffer(|held, [home, other]| {
        both(|| held.closure(home).unwrap(), || home.record().unwrap());
        held.closure(other).unwrap();
    });
}

fn closures_name_two_buffers_in_either_order() {
    let stage = Stage::new(heap(2));
    let [one, other] = stage.queues();
    let (a, b) = (stage.alloc(&one, PAGE), stage.alloc(&other, PAGE));
    let submit = |queue: &Queue, first: &Held, second: &Held| {
        let buffers = [&first.buffer, &second.buffer];
        let enqueued = first.owner().enqueue(true, |on_first| {
            second.owner().enqueue(true, |on_second| {
                queue.submit(buffers, |[first, second]| {
                    on_first.run_on(first);
                    on_second.run_on(second);
                })
            })
        });
        enqueued.unwrap();
    };
    both(|| submit(&one, &a, &b), || submit(&other, &b, &a));
    drop((a, b));
    stage.finish();
}

/// The kernel is in the epoch of the birth, or in the next.
fn a_drop_against_closing_the_epoch() {
    let stage = Stage::new(heap(1));
    let [home, other] = stage.queues();
    let held = stage.alloc(&home, PAGE);
    let use_and_drop = || {
        let stalled = stall(&home);
        held.kernel(&home);
        drop(held);
        stalled
    };
    let (stalled, _) = both(use_and_drop, || home.record().unwrap());
    drop(stage.alloc(&other, PAGE));
    resume_last(stalled);
    stage.finish();
}

/// Whichever goes last, the free covers the home queue's later kernel.
fn the_last_two_handles_race() {
    let stage = Stage::new(heap(1));
    let [home, other] = stage.queues();
    let held = stage.alloc(&home, PAGE);
    let twin = held.clone();
    home.record().unwrap();
    let stalled = stall(&home);
    held.kernel(&home);
    both(|| drop(held), || other.free(twin.give_up()));
    drop(stage.alloc(&other, PAGE));
    resume_last(stalled);
    stage.finish();
}

fn two_frees_of_one_pointer() {
    let stage = Stage::new(heap(1));
    let [home] = stage.queues();
    let address = stage.alloc(&home, PAGE).give_up().into_raw().unwrap();
    // SAFETY: nothing is allocated meanwhile, so the address cannot be a new owner's.
    let free = || unsafe { home.free_raw(address) }.is_ok();
    let (first, second) = both(free, free);
    assert_ne!(first, second, "exactly one of them frees it");
    reach(if first { "the first" } else { "the second" });
    stage.finish();
}

/// The library's thread may be busy with the first as the second is dropped.
fn external_memory_goes_back_after_its_work() {
    let stage = Stage::new(heap(2));
    let [home, user] = stage.queues();
    let (idle, used) = (stage.wrap(&home), stage.wrap(&home));
    user.use_buffer(&used.buffer).unwrap();
    let stalled = stall(&user);
    used.kernel(&user);
    drop((idle, used));
    resume_last(stalled);
    settle();
    assert_eq!(stage.books.lock().oracle.committed(), 0, "an owner was not told");
}
