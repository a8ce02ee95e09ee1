//! A futex whose waits really sleep, and a clock that moves only when it is told to.
//!
//! So a lost wake-up leaves its thread asleep, with a deadline or without. shuttle runs all its
//! threads on one thread of the system, and switches at none of the steps here but the load.

use std::cell::{Cell, RefCell};
use std::task::{Poll, Waker};

use super::{AtomicU32, Ordering};

struct Sleeper {
    word: *const AtomicU32,
    deadline: u64,
    waker: Waker,
}

std::thread_local! {
    static NOW: Cell<u64> = const { Cell::new(0) };
    static SLEEPERS: RefCell<Vec<Sleeper>> = const { RefCell::new(Vec::new()) };
}

pub fn now() -> u64 {
    NOW.get()
}

/// Sets the clock, and wakes those whose deadline has come.
pub fn set_clock(time: u64) {
    NOW.set(time);
    wake(|sleeper| sleeper.deadline <= time);
}

pub fn wait(word: &AtomicU32, expected: u32) {
    wait_until(word, expected, u64::MAX);
}

pub fn wait_until(word: &AtomicU32, expected: u32, deadline: u64) {
    let mut sleeps = word.load(Ordering::SeqCst) == expected && now() < deadline;
    shuttle::future::block_on(std::future::poll_fn(|context| {
        if !std::mem::take(&mut sleeps) {
            return Poll::Ready(());
        }
        let waker = context.waker().clone();
        SLEEPERS.with_borrow_mut(|all| all.push(Sleeper { word, deadline, waker }));
        Poll::Pending
    }));
}

pub fn wake_all(word: &AtomicU32) {
    word.load(Ordering::SeqCst);
    wake(|sleeper| std::ptr::eq(sleeper.word, word));
}

fn wake(is_due: impl Fn(&Sleeper) -> bool) {
    let due: Vec<_> = SLEEPERS.with_borrow_mut(|all| all.extract_if(.., |it| is_due(it)).collect());
    due.into_iter().for_each(|sleeper| sleeper.waker.wake());
}
