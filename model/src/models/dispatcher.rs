//! The dispatcher. An execution ends only when its threads have, so a job that is never run, and a
//! thread that stays with no job left, are both deadlocks.

use std::sync::Arc;

use fencepool::internals::shim::AtomicBool;
use fencepool::internals::shim::Ordering::Relaxed;
use fencepool::internals::shim::execution::without_waiting;
use fencepool::internals::{Job, Kind, Table, dispatcher, wait_until};
use fencepool::{Deadline, Notification, Os, Platform};

use crate::harness::{Cell, Model, both, model, reach};

pub const MODELS: &[Model] = &[
    model!(a_post_wakes_the_idle_thread).reaches(&["slept"]),
    model!(a_second_post_is_not_lost)
        .preemptions(3)
        .spurious_wakes(0)
        .reaches(&["ran early", "slept"]),
    model!(another_thread_takes_a_post_during_a_run).preemptions(3).spurious_wakes(0),
    model!(a_deadline_wakes_the_idle_thread).spurious_wakes(0).reaches(&["slept"]),
    model!(cancel_races_a_run).preemptions(4).spurious_wakes(0).reaches(&["ran", "slept"]),
    model!(a_late_post_misses_the_next_job).preemptions(3).spurious_wakes(0),
    model!(a_job_arrives_as_the_last_thread_ends).preemptions(3).spurious_wakes(0),
    model!(a_blocked_job_holds_up_no_other)
        .preemptions(3)
        .spurious_wakes(0)
        .reaches(&["slept until the deadline"]),
    model!(a_job_hears_of_an_epoch).preemptions(3).spurious_wakes(0).reaches(&["slept"]),
];

fn once(work: impl FnOnce() + Send + 'static) -> Job {
    let mut work = Some(work);
    let run = move |_| {
        work.take().unwrap()();
        None
    };
    Job::new(run).unwrap()
}

#[derive(Default)]
struct Flag(AtomicBool, Notification<Os>);

impl Flag {
    fn set(&self) {
        self.0.store(true, Relaxed);
        self.1.signal();
    }

    fn wait(&self) {
        wait_until(&self.1, Deadline::NEVER, || self.0.load(Relaxed).then_some(()));
    }
}

fn a_post_wakes_the_idle_thread() {
    let memory = Arc::<Cell>::default();
    let same = memory.clone();
    let job = once(move || assert_eq!(same.get(), 7));
    memory.set(7);
    without_waiting(|| job.post());
}

/// It comes while the first is in the inbox, or while the job runs, or after.
fn a_second_post_is_not_lost() {
    let ready = Arc::<AtomicBool>::default();
    let same = ready.clone();
    let until_ready = move |_| {
        let is_early = !same.load(Relaxed);
        is_early.then(|| reach("ran early")).map(|()| Deadline::NEVER)
    };
    let job = Job::new(until_ready).unwrap();
    job.post();
    ready.store(true, Relaxed);
    job.post();
}

/// The second job is there so that a thread watches while the first one runs.
fn another_thread_takes_a_post_during_a_run() {
    let (other, runs) = (once(|| ()), Cell::default());
    let twice = move |job: Job| {
        runs.set(runs.get() + 1);
        if runs.get() == 2 {
            other.cancel();
            return None;
        }
        job.post();
        Some(Deadline::NEVER)
    };
    Job::new(twice).unwrap().post();
}

fn a_deadline_wakes_the_idle_thread() {
    once(|| assert!(Os::now() >= 10)).post_at(Deadline::at(10));
}

/// The job never finishes by itself, so its thread ends only if the cancellation takes.
fn cancel_races_a_run() {
    let for_ever = |_| {
        reach("ran");
        Some(Deadline::NEVER)
    };
    let job = Job::new(for_ever).unwrap();
    job.post();
    job.cancel();
}

/// The next job may get the same cell of the mailbox.
fn a_late_post_misses_the_next_job() {
    let (keeps_the_thread, old) = (once(|| ()), once(|| ()));
    let replace = || {
        old.cancel();
        once(|| panic!("nobody has posted this job"))
    };
    let (new, ()) = both(replace, || old.post());
    [new, keeps_the_thread].into_iter().for_each(Job::cancel);
}

fn a_job_arrives_as_the_last_thread_ends() {
    let ran = Arc::<Flag>::default();
    let same = ran.clone();
    dispatcher::spawn(|| ()).unwrap();
    dispatcher::spawn(move || same.set()).unwrap();
    ran.wait();
}

fn a_blocked_job_holds_up_no_other() {
    let flag = Arc::<Flag>::default();
    let same = flag.clone();
    [once(move || flag.wait()), once(move || same.set())].into_iter().for_each(Job::post);
}

fn a_job_hears_of_an_epoch() {
    let (_, slot) = Table::claim(Kind::Queue).unwrap();
    let job = once(move || assert!(slot.reached(2).unwrap()));
    slot.advance(1);
    both(|| slot.post_when(2, job), || slot.advance(2));
}
