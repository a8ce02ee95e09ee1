//! A user's own models over the kernel: plain loom, and only the public API.

use std::sync::Arc;

use fencepool::{Deadline, FreeList, Notification, Os};

/// Two threads take turns with one slot, and write to its memory.
fn take_turns(gives_back: fn(&FreeList<1>, &Notification<Os>)) {
    let mut bounded = loom::model::Builder::new();
    bounded.preemption_bound = Some(3);
    bounded.check(move || {
        let memory = loom::cell::UnsafeCell::new(0);
        #[expect(clippy::arc_with_non_send_sync, reason = "loom's threads need not be `Send`")]
        let shared = Arc::new((FreeList::<1>::new(), Notification::<Os>::new(), memory));
        let turn = move || {
            let (free, returned, memory) = &*shared;
            loop {
                let token = returned.begin_observe();
                if free.pop().is_some() {
                    break;
                }
                returned.wait_for_token(token, Deadline::NEVER);
            }
            // SAFETY: this thread has the slot.
            memory.with_mut(|count| unsafe { *count += 1 });
            gives_back(free, returned);
        };
        let other = loom::thread::spawn(turn.clone());
        turn();
        other.join().unwrap();
    });
}

#[test]
fn a_blocking_pool_has_one_owner_and_loses_no_wake_up() {
    take_turns(|free, returned| {
        free.push(0).unwrap();
        returned.signal();
    });
}

/// A deadlock may abort the process, so the model runs in a child.
#[test]
fn a_signal_ahead_of_the_push_is_found() {
    if std::env::var_os("IS_THE_MODEL").is_some() {
        return take_turns(|free, returned| {
            returned.signal();
            free.push(0).unwrap();
        });
    }
    let child = std::process::Command::new(std::env::current_exe().unwrap())
        .args(["a_signal_ahead", "--nocapture"])
        .env("IS_THE_MODEL", "")
        .output()
        .unwrap();
    assert!(String::from_utf8_lossy(&child.stderr).contains("deadlock"), "{child:?}");
}
