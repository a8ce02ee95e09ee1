//! shuttle's primitives, with a futex and a clock built from them. `model/schedules` drives it.

pub mod futex;

pub use shuttle::sync::atomic::{AtomicBool, AtomicU32, AtomicU64, Ordering, fence};
pub use shuttle::sync::{Condvar as RawCondvar, Mutex as RawMutex, MutexGuard};
pub use shuttle::{thread, thread_local};

pub const FULL_SIZE: bool = true;

/// Lets another thread run at the start of each access, and fails if that thread makes one too.
#[derive(Debug, Default)]
pub struct UnsafeCell<T> {
    value: core::cell::UnsafeCell<T>,
    is_in_use: core::sync::atomic::AtomicBool,
}

impl<T> UnsafeCell<T> {
    pub const fn new(value: T) -> Self {
        let is_in_use = core::sync::atomic::AtomicBool::new(false);
        Self { value: core::cell::UnsafeCell::new(value), is_in_use }
    }

    pub fn with_mut<R>(&self, access: impl FnOnce(*mut T) -> R) -> R {
        assert!(!self.is_in_use.swap(true, Ordering::Relaxed), "two threads race on a cell");
        thread::sleep(core::time::Duration::ZERO);
        let result = access(self.value.get());
        self.is_in_use.store(false, Ordering::Relaxed);
        result
    }
}

macro_rules! global {
    ($name:ident: $kind:ty = $value:expr) => {
        shuttle::lazy_static! { static ref $name: $kind = $value; }
    };
}
pub(crate) use global;

pub fn back_off(_round: u32) {
    thread::yield_now();
}
