//! A futex that does the worst that its contract allows, and its clock.
//!
//! A wake reaches only its own word. A wait may return for no reason. The clock stands still until a
//! timed wait would sleep, and then jumps to its deadline, so the time-out races whatever the other
//! threads have still to do. A lost wake-up shows as a deadlock, but only in a wait with no deadline.

use super::AtomicU32;
use super::Ordering::Relaxed;
use super::execution::{self, choose, reach};

fn advance_to(time: u64) -> u64 {
    execution::with(|all| all.clock.clone()).map_or(0, |clock| clock.fetch_max(time, Relaxed))
}

pub fn now() -> u64 {
    advance_to(0)
}

fn would_sleep(word: &AtomicU32, expected: u32) -> bool {
    execution::begin_wait();
    let spurious = execution::with(|all| all.spurious_wakes > 0) && choose();
    if spurious {
        execution::with(|all| all.spurious_wakes = all.spurious_wakes.saturating_sub(1));
        reach("woke spuriously");
    }
    !spurious && word.0.holds(AtomicU32::pack(expected))
}

pub fn wait(word: &AtomicU32, expected: u32) {
    if would_sleep(word, expected) {
        reach("slept");
        word.0.sleep();
    }
}

pub fn wait_until(word: &AtomicU32, expected: u32, deadline: u64) {
    if would_sleep(word, expected) {
        reach("slept until the deadline");
        advance_to(deadline);
    }
}

pub fn wake_all(word: &AtomicU32) {
    word.0.wake_all();
}
