//! Timeline semaphores.

mod callbacks;
#[cfg(target_os = "linux")]
mod cost;
#[cfg(target_os = "linux")]
mod descriptors;
mod flags;
#[cfg(target_os = "linux")]
mod helpers;
mod host;
mod lists;
mod memory;
mod queues;
#[cfg(target_os = "linux")]
mod resources;
mod waits;

use std::fmt::Debug;
use std::sync::Arc;
use std::sync::mpsc::{Receiver, channel};
use std::time::Duration;

use fencepool::backend::Marker;
use fencepool::backend::sim::{Call, Sim};
use fencepool::{Deadline, Device, Error, ErrorKind, Pool, Queue, Result, Semaphore, Timepoint};

use crate::errors::{assert_error, assert_invalid};

/// Only a hang takes this long.
const PATIENCE: Duration = Duration::from_secs(30);
/// Long enough for what should not happen to show itself.
const MOMENT: Duration = Duration::from_millis(5);
/// One of `sim`'s pages.
const PAGE: u64 = 2 << 20;

fn patience() -> Deadline {
    Deadline::after(PATIENCE)
}

fn a_moment() -> Deadline {
    Deadline::after(MOMENT)
}

fn has_passed(deadline: Deadline) -> bool {
    Deadline::after(Duration::ZERO) >= deadline
}

/// A wait checks once more at its deadline, which would hide a lost wake-up.
#[track_caller]
fn woken<T>(wait: impl FnOnce(Deadline) -> T) -> T {
    let deadline = patience();
    let result = wait(deadline);
    assert!(!has_passed(deadline), "it was never woken");
    result
}

/// Blocks in `wait`, while another thread calls `act` a moment later.
#[track_caller]
fn woken_by<T>(act: impl FnOnce() + Send, wait: impl FnOnce(Deadline) -> T) -> T {
    std::thread::scope(|threads| {
        threads.spawn(|| {
            std::thread::sleep(MOMENT);
            act();
        });
        woken(wait)
    })
}

fn semaphores<const N: usize>() -> [Semaphore; N] {
    std::array::from_fn(|_| Semaphore::new(0).unwrap())
}

fn fault(cause: &str) -> Error {
    Error::new(ErrorKind::Failed, cause)
}

#[track_caller]
fn assert_failed<T: Debug>(result: Result<T>, cause: &str) {
    assert_error(result, ErrorKind::Failed, cause);
}

#[track_caller]
fn assert_timed_out<T: Debug>(result: Result<T>) {
    assert_error(result, ErrorKind::TimedOut, "");
}

/// Gets what a callback on `timepoint` is told.
fn listen(timepoint: &Timepoint, deadline: Deadline) -> Receiver<Result<()>> {
    let (tell, told) = channel();
    timepoint.on_reached(deadline, move |outcome| drop(tell.send(outcome))).unwrap();
    told
}

/// Queues on a pool of one page, on a device that does nothing until it is told to.
fn simulated<const N: usize>() -> (Sim, Pool, [Queue; N]) {
    let sim = Sim::new();
    let pool = Pool::builder(&Device::new(sim.clone())).budget(PAGE).build().unwrap();
    let queues = std::array::from_fn(|_| pool.queue().unwrap());
    (sim, pool, queues)
}

/// How many device waits and holds have been enqueued since the log was last taken.
fn waits_and_holds(sim: &Sim) -> (usize, usize) {
    let log = sim.take_log();
    let count = |is: fn(&&Call) -> bool| log.iter().filter(is).count();
    (count(|it| matches!(it, Call::Wait { .. })), count(|it| matches!(it, Call::Hold { .. })))
}

/// Whether the queue's work so far completes when the device does all that it can for it.
fn can_finish(sim: &Sim, queue: &Queue) -> Result<bool> {
    let event = queue.record()?;
    sim.complete(queue.stream());
    event.is_complete()
}

/// A marker that the library knows nothing of, behind the queue's work so far.
fn recorded(queue: &Queue) -> Result<Arc<dyn Marker>> {
    let marker = queue.stream().marker()?;
    queue.stream().record(&*marker).map(|()| marker)
}
