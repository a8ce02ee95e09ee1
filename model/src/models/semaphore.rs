//! Semaphores: signal, fail, wait and cancel, each against the others.

use std::pin::Pin;
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll, Wake, Waker};

use fencepool::backend::sim::{Call, Sim};
use fencepool::internals::shim::AtomicBool;
use fencepool::internals::shim::Ordering::Relaxed;
use fencepool::internals::{Progress, Table, wait_until};
use fencepool::{
    Deadline, Device, Error, ErrorKind, Notification, Os, Platform, Queue, Result, Semaphore,
    Timepoints,
};

use crate::harness::{Cell, Model, all_three, both, model, reach};

pub const MODELS: &[Model] = &[
    model!(signal_wakes_a_waiter).reaches(&["slept", "woke spuriously"]),
    model!(a_query_sees_what_came_before).reaches(&["reached", "not yet"]),
    model!(failure_wakes_a_waiter).reaches(&["slept"]),
    model!(failure_races_the_signal).reaches(&["reached", "failed"]),
    model!(one_of_two_equal_signals_wins).reaches(&["first", "second"]),
    model!(a_drop_on_another_thread_carries_the_last_signal)
        .preemptions(3)
        .reaches(&["reached", "not yet"]),
    model!(a_last_signal_is_not_read_as_failure).reaches(&["reached", "not yet"]),
    model!(the_last_handle_wakes_a_waiter).spurious_wakes(0).reaches(&["slept"]),
    model!(time_out_races_the_signal).spurious_wakes(0).reaches(&["reached", "timed out"]),
    model!(a_callback_races_the_signal).reaches(&["cancelled", "reached"]),
    model!(the_timer_races_the_signal).preemptions(3).spurious_wakes(0).reaches(&[
        "reached",
        "timed out",
        "started a helper thread",
    ]),
    model!(a_future_is_woken).spurious_wakes(0).reaches(&["pending", "slept"]),
    model!(a_blocked_wait_ends_one_way).spurious_wakes(0).reaches(&[
        "reached",
        "timed out",
        "slept",
    ]),
    model!(cancel_races_the_signal).preemptions(3).spurious_wakes(0).reaches(&[
        "cancelled",
        "reached",
        "slept",
    ]),
    model!(list_waits_for_any).spurious_wakes(0).reaches(&["slept"]),
    model!(list_waits_for_all).preemptions(3).spurious_wakes(0).reaches(&["slept"]),
    model!(list_hears_of_a_late_failure).spurious_wakes(0).reaches(&["slept"]),
    model!(a_point_hears_of_the_signal).spurious_wakes(0).reaches(&["slept"]),
    model!(a_point_hears_of_the_failure).reaches(&["lost at once", "lost later"]),
    model!(a_point_is_given_out_as_its_semaphore_goes).reaches(&["given out", "left out"]),
    model!(a_queue_waits_as_the_host_signals).preemptions(3).reaches(&["held", "not held"]),
    model!(a_queue_waits_as_another_signals).preemptions(3).reaches(&["held", "not held"]),
];

fn semaphore() -> Semaphore {
    Semaphore::new(0).unwrap()
}

fn fail(semaphore: &Semaphore) {
    semaphore.fail(Error::new(ErrorKind::Failed, "lost"));
}

/// Says how a wait ended, and notes that as reached.
fn ending<T>(outcome: Result<T>) -> &'static str {
    let ending = match outcome.map_err(|error| error.kind()) {
        Ok(_) => "reached",
        Err(ErrorKind::TimedOut) => "timed out",
        Err(ErrorKind::Cancelled) => "cancelled",
        Err(ErrorKind::Failed) => "failed",
        Err(other) => panic!("a wait ended with {other:?}"),
    };
    reach(ending);
    ending
}

/// A semaphore, and memory that is written ahead of its signal.
struct Guarded(Semaphore, Cell);

impl Guarded {
    fn new() -> Self {
        Self(semaphore(), Cell::default())
    }

    fn signal(&self) {
        self.1.set(7);
        self.0.signal(1).unwrap();
    }

    fn read(&self) {
        assert_eq!(self.1.get(), 7);
    }

    fn read_after(&self, outcome: Result<()>) -> &'static str {
        ending(outcome.inspect(|()| self.read()))
    }
}

/// How each call of a callback ended.
#[derive(Clone, Default)]
struct Calls(Arc<Mutex<Vec<&'static str>>>);

impl Calls {
    fn callback(&self) -> impl FnOnce(Result<()>) + use<> {
        let calls = self.clone();
        move |outcome| calls.0.lock().unwrap().push(ending(outcome))
    }

    fn all(&self) -> Vec<&'static str> {
        self.0.lock().unwrap().clone()
    }
}

/// A thread that sleeps until it is woken, as an executor's does.
#[derive(Default)]
struct Task(AtomicBool, Notification<Os>);

impl Wake for Task {
    fn wake(self: Arc<Self>) {
        self.0.store(true, Relaxed);
        self.1.signal();
    }
}

impl Task {
    fn sleep(&self) {
        wait_until(&self.1, Deadline::NEVER, || self.0.load(Relaxed).then_some(()));
    }
}

fn signal_wakes_a_waiter() {
    let it = Guarded::new();
    let wait = || assert_eq!(it.read_after(it.0.at(1).wait(Deadline::NEVER)), "reached");
    both(wait, || it.signal());
}

fn a_query_sees_what_came_before() {
    let it = Guarded::new();
    let point = it.0.at(1).point();
    let query = || match it.0.query().unwrap() {
        0 => reach("not yet"),
        _ => {
            it.read_after(Ok(()));
            assert!(Table.is_complete(point), "the value is ahead of its point");
        }
    };
    both(query, || it.signal());
}

fn failure_wakes_a_waiter() {
    let semaphore = semaphore();
    let (outcome, ()) = both(|| semaphore.at(1).wait(Deadline::NEVER), || fail(&semaphore));
    assert_eq!(outcome.unwrap_err().to_string(), "lost");
}

fn failure_races_the_signal() {
    let (semaphore, [low, high]) = (semaphore(), <[Calls; 2]>::default());
    semaphore.at(1).on_reached(Deadline::NEVER, low.callback()).unwrap();
    semaphore.at(2).on_reached(Deadline::NEVER, high.callback()).unwrap();
    let (signalled, ()) = both(|| semaphore.signal(1), || fail(&semaphore));
    assert_eq!((low.all(), high.all()), (vec![ending(signalled)], vec!["failed"]));
    assert!(semaphore.query().is_err());
}

fn one_of_two_equal_signals_wins() {
    let (semaphore, calls) = (semaphore(), Calls::default());
    semaphore.at(1).on_reached(Deadline::NEVER, calls.callback()).unwrap();
    let signal = || semaphore.signal(1).is_ok();
    let (first, second) = both(signal, signal);
    reach(if first { "first" } else { "second" });
    assert!(first != second && calls.all() == ["reached"]);
}

/// Whoever sees that the semaphore was dropped must also see its last value.
fn a_last_signal_is_not_read_as_failure() {
    let semaphore = semaphore();
    let timepoint = semaphore.at(1);
    let query = || reach(if timepoint.is_reached().unwrap() { "reached" } else { "not yet" });
    both(query, move || semaphore.signal(1).unwrap());
}

fn a_drop_on_another_thread_carries_the_last_signal() {
    let semaphore = semaphore();
    let timepoint = semaphore.at(1);
    let query = || reach(if timepoint.is_reached().unwrap() { "reached" } else { "not yet" });
    both(query, move || both(|| (), || semaphore.signal(1).unwrap()));
}

fn the_last_handle_wakes_a_waiter() {
    let one = semaphore();
    let (other, timepoint) = (one.clone(), one.at(1));
    let wait = || {
        drop(one);
        assert_eq!(ending(timepoint.wait(Deadline::NEVER)), "failed");
    };
    both(wait, || drop(other));
}

fn time_out_races_the_signal() {
    let (it, deadline) = (Guarded::new(), Deadline::at(10));
    let wait = || match it.read_after(it.0.at(1).wait(deadline)) {
        "timed out" => assert!(Os::now() >= deadline.ticks()),
        ending => assert_eq!(ending, "reached"),
    };
    both(wait, || it.signal());
}

/// It is set and cancelled while the signal comes: it runs once, or was cancelled.
fn a_callback_races_the_signal() {
    let (it, calls) = (Arc::new(Guarded::new()), Calls::default());
    let (same, note) = (it.clone(), calls.callback());
    let callback = move |outcome: Result<()>| note(outcome.inspect(|()| same.read()));
    let set_and_cancel = || it.0.at(1).on_reached(Deadline::NEVER, callback).unwrap().cancel();
    let (cancelled, ()) = both(set_and_cancel, || it.signal());
    if cancelled {
        reach("cancelled");
    }
    assert_eq!(calls.all(), ["reached"][usize::from(cancelled)..]);
}

/// The execution ends only when the timer's thread has.
fn the_timer_races_the_signal() {
    let (semaphore, calls, task) = (semaphore(), Calls::default(), Arc::<Task>::default());
    let (note, waker) = (calls.callback(), task.clone());
    let callback = move |outcome| {
        note(outcome);
        waker.wake();
    };
    semaphore.at(1).on_reached(Deadline::at(10), callback).unwrap();
    semaphore.signal(1).unwrap();
    task.sleep();
    assert!(matches!(calls.all()[..], ["reached" | "timed out"]));
}

fn a_future_is_woken() {
    let (it, task) = (Guarded::new(), Arc::<Task>::default());
    let run = || {
        let (mut wait, waker) = (it.0.at(1).into_future(), Waker::from(task.clone()));
        let mut poll = || Pin::new(&mut wait).poll(&mut Context::from_waker(&waker));
        let mut state = poll();
        if state.is_pending() {
            reach("pending");
            task.sleep();
            state = poll();
        }
        let Poll::Ready(outcome) = state else { panic!("it was woken, and is not ready") };
        assert_eq!(it.read_after(outcome), "reached");
    };
    both(run, || it.signal());
}

/// Its deadline has passed, so it sleeps only while the signaller has its waiter.
fn a_blocked_wait_ends_one_way() {
    let it = Guarded::new();
    let wait = it.0.at(1).begin_wait(Deadline::NOW);
    let (first, ()) = both(|| it.read_after(wait.block()), || it.signal());
    assert_eq!(first, ending(wait.block()));
}

fn cancel_races_the_signal() {
    let it = Guarded::new();
    let wait = it.0.at(1).begin_wait(Deadline::NEVER);
    let (ended, cancelled, ()) =
        all_three(|| it.read_after(wait.block()), || wait.cancel(), || it.signal());
    assert_eq!(ended, if cancelled { "cancelled" } else { "reached" });
}

fn list_waits_for_any() {
    let (idle, it) = (semaphore(), Guarded::new());
    let list = Timepoints::from([idle.at(1), it.0.at(1)]);
    let wait = || {
        assert_eq!(list.wait_any(Deadline::NEVER).unwrap(), 1);
        it.read();
    };
    both(wait, || it.signal());
}

fn list_waits_for_all() {
    let (one, other) = (Guarded::new(), Guarded::new());
    let list = Timepoints::from([one.0.at(1), other.0.at(1)]);
    let wait = || {
        list.wait_all(Deadline::NEVER).unwrap();
        [&one, &other].map(Guarded::read)
    };
    all_three(wait, || one.signal(), || other.signal());
}

fn list_hears_of_a_late_failure() {
    let (reached, idle) = (semaphore(), semaphore());
    let list = Timepoints::from([reached.at(0), idle.at(1)]);
    both(|| assert_eq!(ending(list.wait_all(Deadline::NEVER)), "failed"), || fail(&reached));
}

/// It waits as a pool does: on the slot, which hears only of the values that points name.
fn a_point_hears_of_the_signal() {
    let it = Guarded::new();
    let wait = || it.read_after(Table::wait(it.0.at(1).point(), Deadline::NEVER));
    assert_eq!(both(wait, || it.signal()).0, "reached");
}

fn a_point_hears_of_the_failure() {
    let semaphore = semaphore();
    let name = || {
        let point = semaphore.at(1).point();
        reach(if Table.is_lost(point) { "lost at once" } else { "lost later" });
        point
    };
    assert!(Table.is_lost(both(name, || fail(&semaphore)).0));
}

/// The slot is handed on unless the point gets out, and a point that gets out never completes.
fn a_point_is_given_out_as_its_semaphore_goes() {
    let failing = semaphore();
    let queue = Device::new(Sim::new()).queue().unwrap();
    queue.wait_for(&failing.at(1)).unwrap();
    let replace = move || {
        fail(&failing);
        drop(failing);
        semaphore()
    };
    let (frontier, _next) = both(|| queue.frontier(), replace);
    let point = frontier.points().iter().find(|point| point.timeline() != queue.now().timeline());
    reach(if point.is_some() { "given out" } else { "left out" });
    assert!(point.is_none_or(|&point| Table.is_lost(point)));
}

/// Has a queue wait for 1 while `signal` runs. It must inherit all that was ahead of the signal on
/// another queue, and be able to finish.
fn wait_on_a_queue(signal: impl FnOnce(&Semaphore, &Queue) + Send) {
    let (sim, semaphore) = (Sim::new(), semaphore());
    let device = Device::new(sim.clone());
    let [waiter, other] = [(); 2].map(|()| device.queue().unwrap());
    let ahead = other.record().unwrap().point();
    both(|| waiter.wait_for(&semaphore.at(1)).unwrap(), || signal(&semaphore, &other));
    assert!(waiter.frontier().dominates(&ahead.into()), "the queue inherited nothing");
    let is_hold = |call: &_| matches!(call, &Call::Hold { .. });
    reach(if sim.take_log().iter().any(is_hold) { "held" } else { "not held" });
    let end = waiter.record().unwrap();
    sim.complete_all();
    sim.complete_all();
    assert!(end.is_complete().unwrap(), "the queue is still held");
}

fn a_queue_waits_as_the_host_signals() {
    wait_on_a_queue(|semaphore, queue| {
        let done = queue.record().unwrap().point().into();
        // SAFETY: `sim` has no work to race with.
        unsafe { semaphore.signal_with(1, &done) }.unwrap();
    });
}

fn a_queue_waits_as_another_signals() {
    wait_on_a_queue(|semaphore, queue| queue.signal(&semaphore.at(1)).unwrap());
}
