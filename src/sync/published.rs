//! A value that is replaced while readers run, and retired through crossbeam-epoch.
//!
//! Pinning can allocate and run destructors, so no release comes here, and a value holds only host
//! metadata.

use crossbeam_epoch::{Atomic, Owned};
pub use crossbeam_epoch::{Guard, pin};

use super::shim::Ordering::{AcqRel, Acquire, Relaxed};

pub struct Published<T>(Atomic<T>);

impl<T: Send + Sync + 'static> Published<T> {
    /// `None` until the first `set`.
    pub fn get<'a>(&'a self, guard: &'a Guard) -> Option<&'a T> {
        // Acquire: pairs with `set`, for the value's contents.
        let value = self.0.load(Acquire, guard);
        // SAFETY: a value that is replaced is destroyed only once this guard has gone.
        unsafe { value.as_ref() }
    }

    pub fn set(&self, value: T, guard: &Guard) {
        // AcqRel: pairs with `get`, and with the `set` that published the old value.
        let old = self.0.swap(Owned::new(value), AcqRel, guard);
        if !old.is_null() {
            // SAFETY: the swap took the only path to it, and gave it to this thread alone.
            unsafe { guard.defer_destroy(old) };
        }
    }
}

impl<T> Default for Published<T> {
    fn default() -> Self {
        Self(Atomic::null())
    }
}

impl<T> Drop for Published<T> {
    fn drop(&mut self) {
        // SAFETY: readers borrow this, so there is none.
        drop(unsafe { self.0.load(Relaxed, crossbeam_epoch::unprotected()).try_into_owned() });
    }
}
