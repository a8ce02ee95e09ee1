//! The scenarios, one module for each subject.
//!
//! `random` runs the operations of the property tests on several threads. The others each stage one
//! race, which random operations would seldom meet. To add one:
//!
//! 1. Write a `fn()` on a `Stage`. Its kernels, closures and host accesses check the bytes.
//! 2. Wait with `Deadline::NEVER`: a lost wake-up is then a deadlock, which shuttle reports.
//! 3. Stall the queue whose work has to come first, and end with `resume_last`.
//! 4. List it in its module's `SCENARIOS`, and put the bug that it guards against in
//!    `model/seeded.txt`.

use crate::explore::Scenario;

mod admission;
mod buffer;
mod conflicts;
mod dispatcher;
mod future;
mod growable;
mod host;
mod line;
mod moves;
mod queue;
mod random;
mod sleep;
mod transient;

/// Every scenario, under the name `shuttle::subject::function`.
pub fn all() -> impl Iterator<Item = (String, &'static Scenario)> {
    let subjects = [
        ("random", random::SCENARIOS),
        ("queue", queue::SCENARIOS),
        ("buffer", buffer::SCENARIOS),
        ("conflicts", conflicts::SCENARIOS),
        ("future", future::SCENARIOS),
        ("line", line::SCENARIOS),
        ("admission", admission::SCENARIOS),
        ("moves", moves::SCENARIOS),
        ("growable", growable::SCENARIOS),
        ("sleep", sleep::SCENARIOS),
        ("transient", transient::SCENARIOS),
        ("dispatcher", dispatcher::SCENARIOS),
        ("host", host::SCENARIOS),
    ];
    subjects.into_iter().flat_map(|(subject, scenarios)| {
        scenarios.iter().map(move |it| (format!("shuttle::{subject}::{}", it.name), it))
    })
}
