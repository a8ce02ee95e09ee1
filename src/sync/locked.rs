//! A value behind the platform's lock.

use core::marker::PhantomData;
use core::ptr::NonNull;

use super::Lock;
use super::shim::{UnsafeCell, const_fn};

pub struct Locked<T, L> {
    lock: L,
    value: UnsafeCell<T>,
}

// SAFETY: the value is reached only through a guard, and the lock admits one guard at a time.
unsafe impl<T: Send, L: Lock> Sync for Locked<T, L> {}

impl<T, L: Lock> Locked<T, L> {
    const_fn! {
        pub fn new(lock: L, value: T) -> Self {
            Self { lock, value: UnsafeCell::new(value) }
        }
    }

    #[inline]
    pub fn lock(&self) -> Guard<'_, T, L> {
        self.lock.lock();
        Guard(self.into(), PhantomData)
    }

    #[inline]
    pub fn try_lock(&self) -> Option<Guard<'_, T, L>> {
        self.lock.try_lock().then(|| Guard(self.into(), PhantomData))
    }
}

/// Holds the lock. It stays on its thread, as locks that inherit priority require.
///
/// It keeps no reference, because the unlock may be what lets another thread free the whole.
pub struct Guard<'a, T, L: Lock>(NonNull<Locked<T, L>>, PhantomData<&'a Locked<T, L>>);

impl<T, L: Lock> Guard<'_, T, L> {
    #[inline]
    pub fn with<R>(&mut self, access: impl FnOnce(&mut T) -> R) -> R {
        // SAFETY: the lock is held, so the whole is alive. This is the only guard, and it is
        // borrowed exclusively.
        unsafe { self.0.as_ref().value.with_mut(|value| access(&mut *value)) }
    }
}

impl<T, L: Lock> Drop for Guard<'_, T, L> {
    #[inline]
    fn drop(&mut self) {
        // SAFETY: a guard exists only while its thread holds the lock.
        unsafe { (*self.0.as_ptr()).lock.unlock() };
    }
}
