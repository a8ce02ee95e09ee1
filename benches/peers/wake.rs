//! Two threads that wake each other in turn.

use std::sync::{Condvar, Mutex};
use std::thread;

use fencepool::{Deadline, Semaphore};

use crate::harness::{Figures, batch, race};

const ROUND_TRIPS: usize = 2_000;

/// A value that one thread raises and another waits for.
trait Counter: Sync {
    fn new() -> Self;
    fn raise(&self, value: u64);
    fn await_value(&self, value: u64);
}

impl Counter for Semaphore {
    fn new() -> Self {
        Self::new(0).unwrap()
    }

    fn raise(&self, value: u64) {
        self.signal(value).unwrap();
    }

    fn await_value(&self, value: u64) {
        self.at(value).wait(Deadline::NEVER).unwrap();
    }
}

/// On cache lines of its own, as a semaphore is.
#[derive(Default)]
#[repr(align(128))]
struct Plain(Mutex<u64>, Condvar);

impl Counter for Plain {
    fn new() -> Self {
        Self::default()
    }

    /// The cheapest way: one waiter is woken, after the lock has been given up.
    fn raise(&self, value: u64) {
        *self.0.lock().unwrap() = value;
        self.1.notify_one();
    }

    fn await_value(&self, value: u64) {
        drop(self.1.wait_while(self.0.lock().unwrap(), |now| *now < value).unwrap());
    }
}

/// The nanoseconds of a round trip, between threads on the `nth` cores that the process may use.
fn ping_pong<C: Counter>(nth: [usize; 2]) -> f64 {
    let (ping, pong) = (C::new(), C::new());
    thread::scope(|threads| {
        threads.spawn(|| {
            pin(nth[1]);
            for value in 1..=ROUND_TRIPS as u64 + 1 {
                ping.await_value(value);
                pong.raise(value);
            }
        });
        let server = threads.spawn(|| {
            pin(nth[0]);
            let mut value = 0;
            let mut round_trip = || {
                value += 1;
                ping.raise(value);
                pong.await_value(value);
            };
            // The first includes the other thread's start.
            round_trip();
            batch(ROUND_TRIPS, round_trip)
        });
        server.join().unwrap()
    })
}

#[cfg(target_os = "linux")]
fn pin(nth: usize) {
    use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};
    let (allowed, mut one) = (sched_getaffinity(None).unwrap(), CpuSet::new());
    one.set((0..CpuSet::MAX_CPU).filter(|&core| allowed.is_set(core)).cycle().nth(nth).unwrap());
    sched_setaffinity(None, &one).unwrap();
}

#[cfg(not(target_os = "linux"))]
fn pin(_nth: usize) {}

/// A wake on the same core and one across cores differ severalfold, so the scheduler's choice would
/// decide the result. Both are measured, and the worse ratio counts.
pub fn ping_pongs(figures: &mut Figures) {
    let [near_theirs, near_ours, far_theirs, far_ours] = race([
        ("mutex and condvar, one core", &mut || ping_pong::<Plain>([0, 0])),
        ("semaphore, one core", &mut || ping_pong::<Semaphore>([0, 0])),
        ("mutex and condvar, two cores", &mut || ping_pong::<Plain>([0, 1])),
        ("semaphore, two cores", &mut || ping_pong::<Semaphore>([0, 1])),
    ]);
    figures.add("wake_vs_condvar", (near_ours / near_theirs).max(far_ours / far_theirs));
}
