//! The notification: no lost wake-up, whatever the futex does.

use fencepool::internals::shim::AtomicBool;
use fencepool::internals::shim::Ordering::Relaxed;
use fencepool::internals::shim::futex::{set_clock, stop_clock};
use fencepool::internals::{count, notification_at, wait_until};
use fencepool::{Deadline, Notification, Os, Platform};

use crate::harness::{Model, all_three, both, model, reach};

pub const MODELS: &[Model] = &[
    model!(signal_wakes_a_waiter).spurious_wakes(2).reaches(&["slept", "woke spuriously"]),
    model!(signal_as_the_count_wraps).spurious_wakes(0).reaches(&["slept"]),
    model!(signal_wakes_every_waiter).preemptions(3).spurious_wakes(0).reaches(&["slept"]),
    model!(two_signallers).preemptions(3).spurious_wakes(0).reaches(&["slept"]),
    model!(only_a_signal_ends_a_wait).reaches(&["slept", "woke spuriously"]),
    model!(a_counted_signal_shows_its_change).reaches(&["counted", "not yet"]),
    model!(time_out_races_the_signal).reaches(&["timed out", "in time", "at the last check"]),
    model!(signal_wakes_a_timed_waiter).reaches(&["slept with a deadline", "woke spuriously"]),
    model!(the_clock_ends_a_timed_wait).reaches(&["slept with a deadline", "woke spuriously"]),
];

/// The condition is relaxed throughout, so all order comes from the notification.
fn await_flag(changed: &Notification<Os>, flag: &AtomicBool) {
    wait_until(changed, Deadline::NEVER, || flag.load(Relaxed).then_some(())).unwrap();
}

fn raise(changed: &Notification<Os>, flag: &AtomicBool) {
    flag.store(true, Relaxed);
    changed.signal();
}

fn signal_wakes_a_waiter() {
    let (changed, flag) = Default::default();
    both(|| await_flag(&changed, &flag), || raise(&changed, &flag));
}

fn signal_as_the_count_wraps() {
    let (changed, flag) = (notification_at(u32::MAX), AtomicBool::new(false));
    both(|| await_flag(&changed, &flag), || raise(&changed, &flag));
}

fn signal_wakes_every_waiter() {
    let (changed, flag) = Default::default();
    let wait = || await_flag(&changed, &flag);
    all_three(|| raise(&changed, &flag), wait, wait);
}

fn two_signallers() {
    let (changed, one, other): (_, AtomicBool, AtomicBool) = Default::default();
    let ready = || (one.load(Relaxed) && other.load(Relaxed)).then_some(());
    all_three(
        || wait_until(&changed, Deadline::NEVER, ready),
        || raise(&changed, &one),
        || raise(&changed, &other),
    );
}

/// With no loop around it, a wait that ends early or sees too little fails.
fn only_a_signal_ends_a_wait() {
    let (changed, flag): (Notification<Os>, AtomicBool) = Default::default();
    let token = changed.begin_observe();
    let wait = || {
        assert!(changed.wait_for_token(token, Deadline::NEVER));
        assert!(flag.load(Relaxed), "the wait ended, but the change is not visible");
    };
    both(wait, || raise(&changed, &flag));
}

fn a_counted_signal_shows_its_change() {
    let (changed, flag): (Notification<Os>, AtomicBool) = Default::default();
    let _observer = changed.begin_observe();
    let look = || {
        let is_counted = count(&changed) != 0;
        assert!(!is_counted || flag.load(Relaxed), "the signal is counted ahead of its change");
        reach(if is_counted { "counted" } else { "not yet" });
    };
    both(look, || raise(&changed, &flag));
}

fn time_out_races_the_signal() {
    let (changed, flag): (_, AtomicBool) = Default::default();
    let deadline = Deadline::at(10);
    let wait = || {
        let mut checked_at = 0;
        let found = wait_until(&changed, deadline, || {
            checked_at = Os::now();
            flag.load(Relaxed).then_some(())
        });
        reach(match (found, checked_at >= deadline.ticks()) {
            (Some(()), false) => "in time",
            (Some(()), true) => "at the last check",
            (None, true) => "timed out",
            (None, false) => panic!("it gave up without a check after the deadline"),
        });
    };
    both(wait, || raise(&changed, &flag));
}

/// The deadline never comes, so it cannot hide a lost wake-up.
fn signal_wakes_a_timed_waiter() {
    let (changed, flag): (_, AtomicBool) = Default::default();
    stop_clock();
    let wait = || wait_until(&changed, Deadline::at(10), || flag.load(Relaxed).then_some(()));
    both(wait, || raise(&changed, &flag)).0.expect("the deadline has not come");
}

/// It ends at its deadline, and neither an earlier time nor a spurious wake moves that.
fn the_clock_ends_a_timed_wait() {
    let changed = Notification::<Os>::new();
    stop_clock();
    let wait = || {
        assert!(!changed.wait_for_token(changed.begin_observe(), Deadline::at(10)));
        assert_eq!(Os::now(), 10);
    };
    both(wait, || [9, 10].map(set_clock));
}
