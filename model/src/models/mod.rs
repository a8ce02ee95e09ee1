//! The models, one module for each subject.
//!
//! To add one:
//!
//! 1. Write a `fn()` that sets up on one thread, races with `both` or `all_three`, and asserts.
//!    Let each owner of memory write a `Cell`, so that a missing happens-before edge fails.
//! 2. List it in its module's `MODELS` with `model!`, and a new module in `subjects!` below.
//!    Name the outcomes that it exists to reach, with `reach` and `.reaches(..)`.
//! 3. Leave it unbounded if the search ends, and otherwise allow `.preemptions(3)` or more. A model of
//!    two threads also gets a pruned search with no bound, so its first may stop at 2. If the pruned
//!    one is large, call `ideal_locks`, or split the model.
//! 4. Run `model/run NAME`. Aim for under 20,000 executions: each access to a word that the other
//!    thread writes multiplies them, and so does a spurious wake (`.spurious_wakes(0)`).
//! 5. Wait with `Deadline::NEVER`: a lost wake-up is then a deadlock, which loom reports. So it is
//!    with a deadline, after `stop_clock`.
//! 6. Put the bug that it guards against in `model/seeded.txt`.
//!
//! Four threads can run, the library's own helpers among them. What is not public is in
//! `fencepool::internals`.

use crate::harness::Model;

macro_rules! subjects {
    ($($subject:ident)*) => {
        /// Every model, under the name `subject::function`.
        pub fn all() -> impl Iterator<Item = (String, &'static Model)> {
            let subjects = [$((stringify!($subject), $subject::MODELS)),*];
            subjects.into_iter().flat_map(|(subject, models)| {
                models.iter().map(move |model| (format!("{subject}::{}", model.name), model))
            })
        }
    };
}

mod arena;
mod blocking;
mod budget;
mod buffer;
mod checker;
mod dispatcher;
mod door;
mod free_list;
mod kernel;
mod lookup;
mod notification;
mod progress;
mod queue;
mod semaphore;
mod sleepers;
mod withheld;

subjects! {
    checker
    free_list
    notification
    kernel
    sleepers
    dispatcher
    progress
    arena
    queue
    buffer
    budget
    blocking
    door
    lookup
    semaphore
    withheld
}
