//! A futex that does the worst that its contract allows, and its clock.
//!
//! A wake reaches only its own word. A wait may return for no reason. The clock stands still until a
//! timed wait would sleep, and then jumps to its deadline, so the time-out races whatever the other
//! threads have still to do. A lost wake-up shows as a deadlock, but only in a wait with no deadline.
//!
//! After [`stop_clock`], a timed wait sleeps like any other, until a wake or [`set_clock`] ends it.

use super::AtomicU32;
use super::Ordering::Relaxed;
use super::execution::{self, choose, reach};
use super::repeats::Access;

fn advance_to(time: u64) -> u64 {
    let clock = execution::with(|all| all.clock.clone());
    let Some((clock, traffic)) = clock.as_deref() else { return 0 };
    traffic.step(|| {
        let before = clock.fetch_max(time, Relaxed);
        (before, if time > before { Access::Write(time) } else { Access::Newest(before) })
    })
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
    if !would_sleep(word, expected) {
        return;
    }
    match execution::with(|all| all.stopped_at) {
        None => {
            reach("slept until the deadline");
            advance_to(deadline);
        }
        Some(time) if time < deadline => {
            reach("slept with a deadline");
            let alarm = (deadline, &raw const word.0);
            execution::with(|all| all.alarms.push(alarm));
            word.0.sleep();
            execution::with(|all| {
                let mine = all.alarms.iter().position(|&other| other == alarm);
                all.alarms.swap_remove(mine.expect("only its sleeper takes an alarm away"));
            });
        }
        Some(_) => {}
    }
}

/// From now on, only [`set_clock`] moves the clock.
pub fn stop_clock() {
    let time = now();
    execution::with(|all| all.stopped_at = Some(time));
}

/// Moves a stopped clock on, and wakes those whose deadline has come.
pub fn set_clock(time: u64) {
    // It bears on any sleep, and not through an access that pruning would see.
    execution::with(|all| all.prunes = false);
    advance_to(time);
    execution::with(|all| all.stopped_at = Some(time));
    for (deadline, word) in execution::with(|all| all.alarms.clone()) {
        if deadline <= time {
            // SAFETY: the alarm's sleeper borrows the word, and no thread runs during this loop.
            unsafe { &*word }.rouse();
        }
    }
}

pub fn wake_all(word: &AtomicU32) {
    word.0.wake_all();
}
