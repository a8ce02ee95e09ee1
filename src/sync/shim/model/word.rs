//! One of loom's atomics, which threads can also sleep on.
//!
//! loom compares a write with only the last access to its word. When that is the writer's own load,
//! as in every compare-and-swap loop, it never tries the write ahead of another thread's earlier
//! load. So here a load also touches a *witness* of its thread's, and a write touches the witnesses
//! of all others. That orders nothing, and makes loom try both.

use std::sync::{Mutex, MutexGuard};

use loom::MAX_THREADS;
use loom::sync::Condvar;
use loom::sync::atomic::{AtomicU64, Ordering};
use loom::thread::{self, Thread};

use super::execution;
use super::repeats::{Access, Traffic};

/// No word holds this, so a compare-and-swap that expects it only reads.
const NEVER: u64 = 0xdead_10cc_dead_10cc;

#[derive(Debug)]
pub struct Word {
    value: AtomicU64,
    /// Never held where loom switches threads.
    others: Mutex<Others>,
    traffic: Traffic,
}

#[derive(Debug, Default)]
struct Others {
    /// For each thread that has loaded the word since it was written. Notifying a condition variable
    /// with no waiter is an access, and nothing else.
    witnesses: [Option<Condvar>; MAX_THREADS],
    spinners: Vec<Thread>,
    sleepers: Vec<Thread>,
}

/// Part of the step before it: no thread runs in between.
fn touch(witness: &Condvar) {
    loom::stop_exploring();
    witness.notify_one();
    loom::explore();
}

impl Word {
    #[track_caller]
    pub fn new(value: u64) -> Self {
        execution::begin_unless_run();
        Self { value: AtomicU64::new(value), others: Mutex::default(), traffic: Traffic::default() }
    }

    fn others(&self) -> MutexGuard<'_, Others> {
        self.others.lock().expect("nothing panics under it")
    }

    fn address(&self) -> usize {
        std::ptr::from_ref(self).addr()
    }

    #[track_caller]
    fn newest(&self, order: Ordering, access: fn(u64) -> Access) -> u64 {
        self.traffic.step(|| {
            let result = self.value.compare_exchange(NEVER, NEVER, order, order);
            let value = result.expect_err("a word held NEVER");
            (value, access(value))
        })
    }

    #[track_caller]
    pub fn load(&self, order: Ordering) -> u64 {
        let spun = execution::with_thread(|me| {
            std::mem::take(&mut me.backing_off).then_some(me.last_read)
        });
        let value = match spun {
            Some((address, old)) if address == self.address() => self.changed_from(old, order),
            _ => {
                spun.inspect(|_| super::thread::yield_now());
                self.traffic.step(|| {
                    let value = self.value.load(order);
                    (value, Access::Load(value))
                })
            }
        };
        if !execution::is_alone() {
            let witness = Condvar::new();
            touch(&witness);
            let me = execution::thread_number();
            self.others().witnesses[me] = Some(witness);
        }
        self.read(value)
    }

    fn read(&self, value: u64) -> u64 {
        execution::with_thread(|me| me.last_read = (self.address(), value));
        value
    }

    #[track_caller]
    fn changed_from(&self, old: u64, order: Ordering) -> u64 {
        loop {
            let value = self.newest(order, Access::Newest);
            if value != old {
                return value;
            }
            self.others().spinners.push(thread::current());
            thread::park();
        }
    }

    /// `write` also gives the value that it wrote.
    pub fn write<R>(&self, write: impl FnOnce(&AtomicU64) -> (R, u64)) -> R {
        let result = self.traffic.step(|| {
            let (result, value) = write(&self.value);
            (result, Access::Write(value))
        });
        self.written();
        result
    }

    #[track_caller]
    pub fn compare_exchange(
        &self,
        (old, new): (u64, u64),
        success: Ordering,
        failure: Ordering,
    ) -> Result<u64, u64> {
        let result = self.traffic.step(|| {
            let result = self.value.compare_exchange(old, new, success, failure);
            (result, result.map_or_else(Access::Newest, |_| Access::Write(new)))
        });
        self.written();
        result.map_err(|now| {
            execution::reach("lost a race");
            self.read(now)
        })
    }

    /// Changes it from 0 to 1, and sleeps until it can.
    pub fn take_lock(&self) {
        loop {
            let is_taken = self.traffic.step(|| {
                let result =
                    self.value.compare_exchange(0, 1, Ordering::Acquire, Ordering::Relaxed);
                (result.is_ok(), result.map_or(Access::Blocked, |_| Access::Write(1)))
            });
            if is_taken {
                return self.written();
            }
            execution::begin_wait();
            self.others().spinners.push(thread::current());
            thread::park();
        }
    }

    fn written(&self) {
        let mut witnesses = std::mem::take(&mut self.others().witnesses);
        witnesses[execution::thread_number()] = None;
        witnesses.iter().flatten().for_each(touch);
        self.others().spinners.drain(..).for_each(|spinner| spinner.unpark());
    }

    /// Compares as a kernel does: with the newest value, and in one step with what the caller does
    /// next.
    pub fn holds(&self, expected: u64) -> bool {
        let value = self.newest(Ordering::Relaxed, Access::Futex);
        self.written();
        value == expected
    }

    pub fn sleep(&self) {
        self.others().sleepers.push(thread::current());
        thread::park();
    }

    pub fn wake_all(&self) {
        self.holds(NEVER);
        self.rouse();
    }

    /// Wakes the sleepers, as part of the step before it.
    pub fn rouse(&self) {
        let sleepers = std::mem::take(&mut self.others().sleepers);
        sleepers.iter().for_each(Thread::unpark);
    }
}

impl Drop for Word {
    fn drop(&mut self) {
        if execution::with(|all| all.checks_drops) {
            self.value.with_mut(|_| {});
        }
    }
}
