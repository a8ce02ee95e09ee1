//! Allocation as a future.

use std::pin::{Pin, pin};
use std::sync::{Arc, mpsc};
use std::task::{Context, Poll, Wake, Waker};
use std::time::Duration;

use fencepool::backend::sim::Sim;
use fencepool::{Deadline, ErrorKind, Member, Request, Result};

use crate::simulated::*;

struct Hook<F>(F);

impl<F: Fn() + Send + Sync + 'static> Wake for Hook<F> {
    fn wake(self: Arc<Self>) {
        self.0();
    }
}

/// An executor that polls only when it is woken.
struct Task(Waker, mpsc::Receiver<()>);

impl Task {
    fn new() -> Self {
        let (wake, woken) = mpsc::channel();
        Self(Arc::new(Hook(move || _ = wake.send(()))).into(), woken)
    }

    fn poll<F: Future>(&self, future: Pin<&mut F>) -> Poll<F::Output> {
        future.poll(&mut Context::from_waker(&self.0))
    }

    fn sleep(&self) {
        self.1.recv_timeout(Duration::from_secs(20)).expect("the task was never woken");
    }

    fn start<F: Future>(future: Pin<&mut F>) -> Self {
        let task = Self::new();
        assert!(task.poll(future).is_pending());
        task
    }

    fn finish<F: Future>(&self, mut future: Pin<&mut F>) -> F::Output {
        loop {
            self.sleep();
            if let Poll::Ready(output) = self.poll(future.as_mut()) {
                return output;
            }
        }
    }
}

#[test]
fn with_room_the_first_poll_is_ready_and_the_future_can_change_threads() -> Result<()> {
    fn sendable<T: Send>(future: T) -> T {
        future
    }
    let queue = pool(&Sim::new(), PAGE).queue()?;
    let ready = Task::new().poll(pin!(sendable(queue.alloc_async(MIB))))?;
    assert_eq!(ready.map(|buffer| buffer.len()), Poll::Ready(MIB));
    let Poll::Ready(never) = Task::new().poll(pin!(queue.alloc_async(2 * PAGE))) else { panic!() };
    assert_error(never, ErrorKind::TooLarge, "budget");
    Ok(())
}

#[test]
fn a_release_a_raised_budget_and_closing_each_wake_the_task() -> Result<()> {
    for cause in ["release", "budget", "close"] {
        let pool = pool(&Sim::new(), PAGE);
        let queue = pool.queue()?;
        let all = queue.alloc(PAGE)?;
        let mut future = pin!(queue.alloc_async(MIB));
        let task = Task::start(future.as_mut());
        match cause {
            "release" => drop(all),
            "budget" => pool.set_budget(2 * PAGE)?,
            _ => _ = pool.close(Deadline::NOW),
        }
        let ended = task.finish(future).map(|buffer| buffer.len()).map_err(|error| error.kind());
        assert_eq!(ended, if cause == "close" { Err(ErrorKind::Closed) } else { Ok(MIB) });
    }
    Ok(())
}

#[test]
fn several_blocks_come_together_when_their_work_completes() -> Result<()> {
    let sim = Sim::new();
    let pool = builder(&sim).member(Member::fixed(KIB, 256, 4)).build()?;
    let [ours, theirs] = queues(&pool);
    drop(theirs.alloc_many(KIB, 2)?);
    let mut future = pin!(ours.alloc_many_async(KIB, 3));
    let task = Task::start(future.as_mut());
    assert_eq!(pool.stats().reservations, 0, "it holds none while it waits");
    sim.complete(theirs.stream());
    assert_eq!(task.finish(future)?.len(), 3);
    Ok(())
}

#[test]
fn the_deadline_wakes_the_task_with_the_shortage() -> Result<()> {
    let queue = pool(&Sim::new(), PAGE).queue()?;
    let _all = queue.alloc(PAGE)?;
    let request = Request::new(MIB).deadline(Deadline::after(Duration::from_millis(20)));
    let (task, mut future) = (Task::new(), pin!(queue.alloc_async(request)));
    let ended = match task.poll(future.as_mut()) {
        Poll::Ready(ended) => ended,
        Poll::Pending => task.finish(future),
    };
    let error = assert_error(ended, ErrorKind::TimedOut, "over budget");
    assert_eq!(error.shortage().unwrap().live_bytes, PAGE);
    Ok(())
}

#[test]
fn a_future_dropped_after_its_wake_up_loses_neither_memory_nor_its_successor() -> Result<()> {
    let pool = builder(&Sim::new()).budget(PAGE).fair(true).build()?;
    let queue = pool.queue()?;
    let all = queue.alloc(PAGE)?;
    let (mut first, mut second) =
        (Box::pin(queue.alloc_async(PAGE)), pin!(queue.alloc_async(PAGE)));
    let (woken, behind) = (Task::start(first.as_mut()), Task::start(second.as_mut()));
    drop(all);
    woken.sleep();
    assert!(behind.poll(second.as_mut()).is_pending(), "it is not its turn");
    drop(first);
    assert_eq!(pool.stats().reservations, 0);
    assert_eq!(behind.finish(second)?.len(), PAGE);
    Ok(())
}

#[test]
fn a_waker_that_panics_or_calls_the_pool_harms_no_other_task() -> Result<()> {
    let pool = pool(&Sim::new(), PAGE);
    let (queue, theirs) = (pool.queue()?, pool.clone());
    let all = queue.alloc(PAGE)?;
    let wakers: [Waker; 2] = [
        Arc::new(Hook(|| panic!("a broken executor"))).into(),
        Arc::new(Hook(move || theirs.trim(u64::MAX).unwrap())).into(),
    ];
    let mut others = [Box::pin(queue.alloc_async(KIB)), Box::pin(queue.alloc_async(KIB))];
    for (other, waker) in others.iter_mut().zip(&wakers) {
        assert!(other.as_mut().poll(&mut Context::from_waker(waker)).is_pending());
    }
    let mut future = pin!(queue.alloc_async(MIB));
    let task = Task::start(future.as_mut());
    drop(all);
    assert_eq!(task.finish(future)?.len(), MIB);
    Ok(())
}

#[test]
fn the_pools_thread_ends_with_the_last_future() -> Result<()> {
    let pool = pool(&Sim::new(), PAGE);
    let queue = pool.queue()?;
    let _all = queue.alloc(PAGE)?;
    let is_observed = || !format!("{:?}", pool.notification()).contains("observers: 0");
    let mut future = Box::pin(queue.alloc_async(Request::new(PAGE).deadline(Deadline::NEVER)));
    let _task = Task::start(future.as_mut());
    until(is_observed);
    drop(future);
    until(|| !is_observed());
    Ok(())
}
