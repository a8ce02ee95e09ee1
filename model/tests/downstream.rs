//! A user's own models over the kernel: plain loom, and only the public API.

use std::mem::MaybeUninit;
use std::sync::Arc;

use fencepool::arena::{self, Arena, Fixed, Heap};
use fencepool::{Deadline, FreeList, Frontier, Notification, Os};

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

/// Both of loom's threads get stacks that a pool and its calls fit in.
fn on_large_stacks<F: Fn() + Send + Sync + 'static>(make_turn: fn() -> F) {
    let large = || loom::thread::Builder::new().stack_size(1 << 17);
    let mut bounded = loom::model::Builder::new();
    bounded.preemption_bound = Some(2);
    bounded.check(move || {
        let model = move || {
            let turn = Arc::new(make_turn());
            let same = turn.clone();
            let other = large().spawn(move || same()).unwrap();
            turn();
            other.join().unwrap();
        };
        large().spawn(model).unwrap().join().unwrap();
    });
}

#[test]
fn two_threads_take_turns_with_each_static_pool() {
    const ARENA: Arena = Arena::new(0, 64, 64);
    fn metadata(size: usize) -> &'static mut [MaybeUninit<u8>] {
        Box::leak(Box::new_uninit_slice(size))
    }
    on_large_stacks(|| {
        let pool = Fixed::<Os>::new(ARENA, 64, metadata(arena::fixed_metadata_size(1))).unwrap();
        move || assert_eq!(pool.allocate(64, &Frontier::new()).unwrap().address(), 0)
    });
    on_large_stacks(|| {
        let pool = Heap::<Os>::new(ARENA, 1, metadata(arena::heap_metadata_size(1))).unwrap();
        move || assert_eq!(pool.allocate(64, &Frontier::new()).unwrap().address(), 0)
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
