//! A value behind the platform's lock.

use core::marker::PhantomData;

use super::Lock;
use super::shim::UnsafeCell;

pub struct Locked<T, L> {
    lock: L,
    value: UnsafeCell<T>,
}

// SAFETY: the value is reached only through a guard, and the lock admits one guard at a time.
unsafe impl<T: Send, L: Lock> Sync for Locked<T, L> {}

impl<T, L: Lock> Locked<T, L> {
    pub fn new(value: T) -> Self {
        Self { lock: L::default(), value: UnsafeCell::new(value) }
    }

    #[inline]
    pub fn lock(&self) -> Guard<'_, T, L> {
        self.lock.lock();
        Guard(self, PhantomData)
    }

    #[inline]
    pub fn try_lock(&self) -> Option<Guard<'_, T, L>> {
        self.lock.try_lock().then(|| Guard(self, PhantomData))
    }
}

/// Holds the lock. It stays on its thread, as locks that inherit priority require.
pub struct Guard<'a, T, L: Lock>(&'a Locked<T, L>, PhantomData<*mut T>);

impl<T, L: Lock> Guard<'_, T, L> {
    #[inline]
    pub fn with<R>(&mut self, access: impl FnOnce(&mut T) -> R) -> R {
        // SAFETY: this is the only guard, and it is borrowed exclusively.
        self.0.value.with_mut(|value| access(unsafe { &mut *value }))
    }
}

impl<T, L: Lock> Drop for Guard<'_, T, L> {
    #[inline]
    fn drop(&mut self) {
        // SAFETY: a guard exists only while its thread holds the lock.
        unsafe { self.0.lock.unlock() };
    }
}
