//! Futures, and blocking waits that can be cancelled.

use std::pin::Pin;
use std::sync::mpsc::Sender;
use std::task::{Context, Poll, Wake, Waker};

use fencepool::Wait;

use super::*;

struct Task(Sender<()>);

impl Wake for Task {
    fn wake(self: Arc<Self>) {
        self.0.send(()).unwrap();
    }
}

/// Polls with a new waker. The receiver hears of its wakes, and hangs up when it is dropped.
fn poll(wait: &mut Wait) -> (Poll<Result<()>>, Receiver<()>) {
    let (wake, wakes) = channel();
    let waker = Waker::from(Arc::new(Task(wake)));
    (Pin::new(wait).poll(&mut Context::from_waker(&waker)), wakes)
}

#[track_caller]
fn pending(wait: &mut Wait) -> Receiver<()> {
    let (state, wakes) = poll(wait);
    assert!(state.is_pending(), "{state:?}");
    wakes
}

#[track_caller]
fn ready(wait: &mut Wait) -> Result<()> {
    let Poll::Ready(outcome) = poll(wait).0 else { panic!("the wait is pending") };
    outcome
}

#[test]
fn a_future_wakes_its_latest_task_when_its_value_is_reached() -> Result<()> {
    let [semaphore] = semaphores();
    let mut wait = semaphore.at(2).into_future();
    let (first, latest) = (pending(&mut wait), pending(&mut wait));
    semaphore.signal(1)?;
    assert!(latest.try_recv().is_err());
    semaphore.signal(2)?;
    assert_eq!((first.iter().count(), latest.iter().count()), (0, 1));
    ready(&mut wait)
}

#[test]
fn a_future_for_a_value_that_was_reached_is_ready_whatever_its_deadline() -> Result<()> {
    let semaphore = Semaphore::new(1)?;
    let mut overtaken = semaphore.at(2).begin_wait(Deadline::NOW);
    ready(&mut semaphore.at(1).begin_wait(Deadline::NOW))?;
    semaphore.signal(2)?;
    ready(&mut overtaken)
}

#[test]
fn a_future_gets_the_failure() {
    let [semaphore] = semaphores();
    let mut wait = semaphore.at(1).into_future();
    let wakes = pending(&mut wait);
    semaphore.fail(fault("lost"));
    wakes.try_recv().unwrap();
    assert_failed(ready(&mut wait), "lost");
}

#[test]
fn a_future_times_out_at_its_deadline() {
    let ([semaphore], deadline) = (semaphores(), Deadline::after(4 * MOMENT));
    let mut wait = semaphore.at(1).begin_wait(deadline);
    if let (Poll::Pending, wakes) = poll(&mut wait) {
        wakes.recv_timeout(PATIENCE).unwrap();
    }
    assert!(has_passed(deadline));
    assert_timed_out(ready(&mut wait));
    assert_timed_out(ready(&mut semaphore.at(1).begin_wait(Deadline::NOW)));
}

#[test]
fn a_dropped_future_lets_go_of_its_task() {
    let [semaphore] = semaphores();
    let mut wait = semaphore.at(1).begin_wait(patience());
    let wakes = pending(&mut wait);
    drop(wait);
    assert_eq!(wakes.try_recv(), Err(std::sync::mpsc::TryRecvError::Disconnected));
}

#[test]
fn a_waker_that_panics_loses_no_other_waiter() -> Result<()> {
    let [semaphore] = semaphores();
    let [mut careless, mut other] = [1, 1].map(|value| semaphore.at(value).into_future());
    drop(pending(&mut careless));
    let wakes = pending(&mut other);
    semaphore.signal(1)?;
    wakes.try_recv().unwrap();
    ready(&mut careless).and(ready(&mut other))
}

#[test]
fn cancelling_ends_one_wait_and_nothing_else() -> Result<()> {
    let [semaphore] = semaphores();
    let [mut cancelled, mut other] = [1, 1].map(|value| semaphore.at(value).into_future());
    let wakes = pending(&mut cancelled);
    assert!(cancelled.cancel() && !cancelled.cancel());
    wakes.try_recv().unwrap();
    semaphore.signal(1)?;
    assert_error(ready(&mut cancelled), ErrorKind::Cancelled, "cancelled");
    assert!(!other.cancel() && !semaphore.at(1).into_future().cancel());
    ready(&mut other)
}

#[test]
fn another_thread_can_cancel_a_blocked_wait() {
    let [semaphore] = semaphores();
    let wait = semaphore.at(1).begin_wait(Deadline::after(2 * PATIENCE));
    let outcome = woken_by(|| assert!(wait.cancel()), |_| wait.block());
    assert_error(outcome, ErrorKind::Cancelled, "cancelled");
}

#[test]
fn a_blocked_wait_ends_with_the_signal() -> Result<()> {
    let [semaphore] = semaphores();
    let wait = semaphore.at(1).begin_wait(Deadline::after(2 * PATIENCE));
    woken_by(|| semaphore.signal(1).unwrap(), |_| wait.block())
}

#[test]
fn a_wait_that_has_timed_out_is_over() -> Result<()> {
    let ([semaphore], deadline) = (semaphores(), a_moment());
    let wait = semaphore.at(1).begin_wait(deadline);
    assert_timed_out(wait.block());
    assert!(has_passed(deadline) && !wait.cancel());
    semaphore.signal(1)?;
    assert_timed_out(wait.block());
    Ok(())
}
