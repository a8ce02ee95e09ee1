//! Threads that wait for different values of one counter.

use fencepool::Deadline;
use fencepool::internals::Sleepers;
use fencepool::internals::shim::AtomicU64;
use fencepool::internals::shim::Ordering::Relaxed;
use fencepool::internals::shim::execution::check_drops;

use crate::harness::{Model, all_three, both, model, reach};

pub const MODELS: &[Model] = &[
    model!(a_lower_value_leaves_it_asleep).reaches(&["slept", "woke spuriously"]),
    model!(one_leaves_as_another_is_woken).preemptions(3).spurious_wakes(0).reaches(&["slept"]),
    model!(a_node_outlives_its_waker).spurious_wakes(0).reaches(&["reached", "timed out"]),
];

#[derive(Default)]
struct Counter(AtomicU64, Sleepers);

impl Counter {
    fn raise(&self, value: u64) {
        self.0.store(value, Relaxed);
        self.1.wake(value);
    }

    /// Whether the value came in time. A sleeper checks as it arrives, and once more.
    fn wait(&self, value: u64, deadline: Deadline) -> bool {
        let mut checks = 0;
        let check = || {
            checks += 1;
            (self.0.load(Relaxed) >= value).then_some(())
        };
        let reached = self.1.wait_until(value, deadline, check).is_some();
        assert!(checks <= 2, "it was woken for nothing");
        reached
    }
}

fn a_lower_value_leaves_it_asleep() {
    let counter = Counter::default();
    both(|| counter.wait(2, Deadline::NEVER), || (1..=2).for_each(|value| counter.raise(value)));
}

fn one_leaves_as_another_is_woken() {
    let counter = Counter::default();
    let patient = || counter.wait(1, Deadline::NEVER);
    all_three(patient, || counter.wait(0, Deadline::NEVER), || counter.raise(1));
}

/// The node is on the sleeper's stack, which may unwind as soon as the deadline has passed.
fn a_node_outlives_its_waker() {
    let counter = Counter::default();
    // The sleeper is not the first, which has no notification in its node.
    counter.1.wait_until(2, Deadline::NEVER, || {
        check_drops(true);
        let (reached, ()) = both(|| counter.wait(1, Deadline::at(10)), || counter.raise(1));
        check_drops(false);
        reach(if reached { "reached" } else { "timed out" });
        Some(())
    });
}
