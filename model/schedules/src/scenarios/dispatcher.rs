//! The dispatcher, with more jobs and threads than its loom models have.

use fencepool::internals::shim::futex::set_clock;
use fencepool::internals::{Job, dispatcher};
use fencepool::{Deadline, Semaphore};

use crate::explore::{Scenario, scenario, settle};

pub const SCENARIOS: &[Scenario] = &[scenario!(a_deadline_passes_while_a_job_blocks)];

/// The idle thread may have gone to sleep while the short job led, and the one that blocks was due.
fn a_deadline_passes_while_a_job_blocks() {
    let fired = Semaphore::new(0).unwrap();
    let theirs = fired.clone();
    let timer = Job::new(move |_| theirs.signal(1).map(|()| None).unwrap()).unwrap();
    timer.post_at(Deadline::at(5));
    Job::new(|_| None).unwrap().post();
    dispatcher::spawn(move || fired.at(1).wait(Deadline::NEVER).unwrap()).unwrap();
    settle();
    set_clock(5);
}
