//! loom's mutex and condition variable, with each taking of the mutex noted as an access.

use std::ops::{Deref, DerefMut};
use std::sync::LockResult;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use super::repeats::{Access, Traffic};

const TAKEN: Access = Access::Write(1);

#[derive(Debug, Default)]
pub struct RawMutex<T> {
    mutex: loom::sync::Mutex<T>,
    is_held: AtomicBool,
    traffic: Traffic,
}

#[derive(Debug)]
pub struct MutexGuard<'a, T> {
    guard: loom::sync::MutexGuard<'a, T>,
    hold: Hold<'a, T>,
}

#[derive(Debug)]
struct Hold<'a, T>(&'a RawMutex<T>);

impl<T> RawMutex<T> {
    pub fn new(value: T) -> Self {
        let mutex = loom::sync::Mutex::new(value);
        Self { mutex, is_held: AtomicBool::new(false), traffic: Traffic::default() }
    }

    pub fn lock(&self) -> LockResult<MutexGuard<'_, T>> {
        if self.is_held.load(Relaxed) {
            return self.after_blocking(self.mutex.lock());
        }
        self.hold(self.traffic.step(|| (self.mutex.lock(), TAKEN)))
    }

    fn after_blocking<'a>(
        &'a self,
        guard: LockResult<loom::sync::MutexGuard<'a, T>>,
    ) -> LockResult<MutexGuard<'a, T>> {
        self.traffic.note(TAKEN);
        self.hold(guard)
    }

    fn hold<'a>(
        &'a self,
        guard: LockResult<loom::sync::MutexGuard<'a, T>>,
    ) -> LockResult<MutexGuard<'a, T>> {
        self.is_held.store(true, Relaxed);
        Ok(MutexGuard { guard: guard.expect("a panic ends the model"), hold: Hold(self) })
    }
}

impl<T> Drop for Hold<'_, T> {
    fn drop(&mut self) {
        self.0.is_held.store(false, Relaxed);
    }
}

impl<T> Deref for MutexGuard<'_, T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.guard
    }
}

impl<T> DerefMut for MutexGuard<'_, T> {
    fn deref_mut(&mut self) -> &mut T {
        &mut self.guard
    }
}

#[derive(Debug, Default)]
pub struct RawCondvar(loom::sync::Condvar);

impl RawCondvar {
    pub fn wait<'a, T>(&self, guard: MutexGuard<'a, T>) -> LockResult<MutexGuard<'a, T>> {
        let MutexGuard { guard, hold } = guard;
        // The mutex counts as held until its next holder lets go, which only prunes less.
        let mutex = std::mem::ManuallyDrop::new(hold).0;
        mutex.after_blocking(self.0.wait(guard))
    }

    pub fn notify_one(&self) {
        self.0.notify_one();
    }

    pub fn notify_all(&self) {
        self.0.notify_all();
    }
}
