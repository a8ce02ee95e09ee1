//! The kernel, with the input choosing which thread takes each step.
//!
//! The library's own files are compiled here against a [`shim`] whose atomics hand control to a
//! scheduler. Every schedule is sequentially consistent: weak memory is left to the loom models.

#[path = "../../../src/sync/free_list.rs"]
#[allow(dead_code)]
mod free_list;
#[path = "../../../src/sync/inbox.rs"]
#[allow(dead_code)]
mod inbox;
#[path = "../../../src/sync/notification.rs"]
#[allow(dead_code)]
mod notification;
#[path = "../../../src/sync/platform.rs"]
#[allow(dead_code)]
mod platform;
mod schedule;
mod shim;

use std::cell::RefCell;

use free_list::TaggedStack;
use inbox::Inbox;
use notification::Notification;
use platform::{Deadline, Platform};
use schedule::Scheduled;
use shim::AtomicU32;
use shim::Ordering::Relaxed;

const THREADS: usize = 4;
/// The bytes of each thread's program. The rest of the input is the schedule.
const PROGRAM: usize = 8;

/// Runs `thread` on each program of the input, under the input's schedule.
fn run(input: &[u8], thread: impl Fn(&[u8])) {
    let (programs, schedule) = input.split_at(input.len().min(THREADS * PROGRAM));
    schedule::run(programs.chunks(PROGRAM).map(|program| || thread(program)), schedule);
}

/// Two free lists and an inbox that share their links, against plain stacks. An operation takes
/// effect at its last step, so the plain stack does the same straight afterwards.
pub fn free_list(input: &[u8]) {
    const INDICES: u32 = 5;
    let links: [AtomicU32; INDICES as usize] = Default::default();
    let link = |index: u32| &links[index as usize];
    // One tag is about to wrap.
    let (lists, inbox) =
        ([TaggedStack::default(), TaggedStack::with_tag((1 << 40) - 3)], Inbox::default());
    let plain: [RefCell<Vec<u32>>; 3] = Default::default();
    let push = |list: usize, index| {
        match lists.get(list) {
            Some(list) => list.push(index, link(index), |_| {}),
            None => inbox.push(index, link(index)),
        }
        plain[list].borrow_mut().push(index);
    };
    let pop = |list: usize| {
        let popped = loop {
            let top = lists[list].top();
            if top.index().is_none_or(|index| lists[list].try_pop(top, link(index))) {
                break top.index();
            }
        };
        assert_eq!(popped, plain[list].borrow_mut().pop());
        popped
    };
    let take = || {
        let (head, expected) = (inbox.take(), plain[2].take());
        let below = |&index: &u32| Some(link(index).load(Relaxed));
        let chain = std::iter::successors(Some(head), below).take_while(|&index| index != 0);
        assert!(chain.take(INDICES as usize).eq(expected.iter().rev().copied()));
        expected
    };
    (1..INDICES).for_each(|index| push(1, index));
    run(input, |program| {
        let mut held = Vec::new();
        for &code in program {
            match (code % 8, usize::from(code / 8)) {
                (0..=3, list) => held.extend(pop(list % 2)),
                (4, _) => held.extend(take()),
                (_, list) if !held.is_empty() => push(list % 3, held.remove(list / 3 % held.len())),
                _ => {}
            }
        }
        held.into_iter().for_each(|index| push(1, index));
    });
    let mut all: Vec<_> = (0..2).flat_map(|list| std::iter::from_fn(move || pop(list))).collect();
    all.extend(take());
    all.sort_unstable();
    assert!(all.into_iter().eq(1..INDICES), "an index was lost or doubled");
}

/// Threads that raise a count and signal, and then wait for counts that are sure to come. A lost
/// wake-up leaves one asleep, which the scheduler reports.
pub fn notification(input: &[u8]) {
    let raises = |program: &[u8]| program.iter().filter(|&&code| code % 4 == 0).count() as u32;
    let total = raises(&input[..input.len().min(THREADS * PROGRAM)]);
    // The count of signals is about to wrap.
    let (count, changed) =
        (AtomicU32::new(0), Notification::<Scheduled>::starting_at(u32::MAX - 1));
    run(input, |program| {
        for _ in 0..raises(program) {
            count.fetch_add(1, Relaxed);
            changed.signal();
        }
        for &code in program {
            let (number, now) = (u32::from(code / 4), Scheduled::now());
            let (wanted, deadline) = match code % 4 {
                1 => (number % (total + 1), Deadline::NEVER),
                2 => (number % (total + 2), Deadline::at(now + u64::from(number % 5))),
                _ => continue,
            };
            let before = count.load(Relaxed);
            let check = || (count.load(Relaxed) >= wanted).then_some(());
            if changed.wait_until(deadline, check).is_none() {
                assert!(
                    before < wanted && Scheduled::now() >= deadline.ticks(),
                    "it gave up early"
                );
            }
        }
    });
    assert!(!changed.is_observed(), "an observation never ended");
}
