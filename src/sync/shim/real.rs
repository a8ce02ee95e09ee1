//! The primitives that ship.

pub use core::sync::atomic::{Ordering, fence};
#[cfg(feature = "std")]
pub use std::sync::{Condvar as RawCondvar, Mutex as RawMutex, MutexGuard};
#[cfg(feature = "std")]
pub use std::{thread, thread_local};

// Aliases, since clippy forbids the types themselves outside this module.
pub type AtomicBool = core::sync::atomic::AtomicBool;
pub type AtomicU32 = core::sync::atomic::AtomicU32;
#[cfg(target_has_atomic = "64")]
pub type AtomicU64 = core::sync::atomic::AtomicU64;
#[cfg(not(target_has_atomic = "64"))]
pub type AtomicU64 = portable_atomic::AtomicU64;

/// ThreadSanitizer does not instrument `fetch_max`. This shows it the release that one is about to make.
#[cfg(tsan)]
pub fn show_release(word: &AtomicU64) {
    word.fetch_add(0, Ordering::Release);
}

/// Whether tables have their real size. Models shrink those whose size does not matter.
pub const FULL_SIZE: bool = true;

/// A cell with loom's interface, which makes the extent of each access visible.
#[derive(Debug, Default)]
pub struct UnsafeCell<T>(core::cell::UnsafeCell<T>);

impl<T> UnsafeCell<T> {
    pub const fn new(value: T) -> Self {
        Self(core::cell::UnsafeCell::new(value))
    }

    #[inline]
    pub fn with_mut<R>(&self, access: impl FnOnce(*mut T) -> R) -> R {
        access(self.0.get())
    }
}

/// Declares a static that is built on first use, and afresh in each execution of a model.
#[cfg(feature = "std")]
macro_rules! global {
    ($name:ident: $kind:ty = $value:expr) => {
        static $name: std::sync::LazyLock<$kind> = std::sync::LazyLock::new(|| $value);
    };
}
#[cfg(feature = "std")]
pub(crate) use global;

/// Waits a little for another thread, for longer as `round` grows. Sleeping in the end lets a
/// preempted thread of lower priority finish.
#[cfg(feature = "std")]
pub fn back_off(round: u32) {
    match round {
        0..8 => (0..1 << round).for_each(|_| core::hint::spin_loop()),
        8..24 => thread::yield_now(),
        _ => thread::sleep(core::time::Duration::from_micros(50)),
    }
}

#[cfg(feature = "std")]
#[path = "futex.rs"]
pub mod futex;
