//! Runs waiters so that none can harm another.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::panic::{AssertUnwindSafe, catch_unwind};

use crate::Result;
use crate::sync::shim::thread_local;

/// Told once how a wait ended.
pub type Done = Box<dyn FnOnce(Result<()>) + Send>;

/// A waiter may signal, which runs more waiters. Beyond this depth they run after the present one
/// instead of inside it, so that a long chain cannot overflow the stack.
const DEEPEST: u32 = 32;

thread_local! {
    static DEPTH: Cell<u32> = const { Cell::new(0) };
    static DEFERRED: RefCell<VecDeque<(Done, Result<()>)>> = const { RefCell::new(VecDeque::new()) };
}

/// Runs a waiter now. The caller holds no lock.
pub fn call(done: Done, outcome: Result<()>) {
    // The panic hook has reported it, and it is not the signaller's to handle.
    drop(catch_unwind(AssertUnwindSafe(|| done(outcome))));
}

/// Runs a waiter that may signal, now or when the stack has unwound. The caller holds no lock.
pub fn run(done: Done, outcome: Result<()>) {
    let (depth, mut next) = (DEPTH.with(Cell::get), Some((done, outcome)));
    // A thread that is exiting has lost its list, and runs the waiter here.
    if depth >= DEEPEST && DEFERRED.try_with(|list| list.borrow_mut().extend(next.take())).is_ok() {
        return;
    }
    DEPTH.with(|now| now.set(depth + 1));
    while let Some((done, outcome)) = next.take() {
        call(done, outcome);
        if depth + 1 == DEEPEST {
            next = DEFERRED.try_with(|list| list.borrow_mut().pop_front()).ok().flatten();
        }
    }
    DEPTH.with(|now| now.set(depth));
}
