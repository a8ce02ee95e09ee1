//! The one place that chooses between the real primitives, loom's and shuttle's.
#![allow(clippy::disallowed_types)]

#[cfg(feature = "std")]
mod counted;
#[cfg(loom)]
mod model;
#[cfg(not(any(loom, shuttle)))]
mod real;
#[cfg(shuttle)]
mod scheduled;

#[cfg(feature = "std")]
pub use counted::Counted;
#[cfg(loom)]
pub use model::*;
#[cfg(not(any(loom, shuttle)))]
pub use real::*;
#[cfg(shuttle)]
pub use scheduled::*;

/// Declares a function that is `const`, except under loom, whose atomics belong to one execution.
macro_rules! const_fn {
    ($(#[$attribute:meta])* $visibility:vis fn $($rest:tt)*) => {
        #[cfg(not(loom))]
        $(#[$attribute])* $visibility const fn $($rest)*
        #[cfg(loom)]
        $(#[$attribute])* $visibility fn $($rest)*
    };
}
pub(crate) use const_fn;

/// An array of what such a function gives.
macro_rules! repeat {
    ($value:expr) => {{
        #[cfg(not(loom))]
        let array = [const { $value }; _];
        #[cfg(loom)]
        let array = core::array::from_fn(|_| $value);
        array
    }};
}
pub(crate) use repeat;

/// Keeps a value off its neighbours' cache lines. Small targets have no cache worth the space.
#[derive(Debug, Default)]
#[cfg_attr(feature = "std", repr(align(128)))]
pub struct Padded<T>(pub T);

/// A mutex without poisoning: no code of the user's runs while one of ours is held, except where
/// the state is valid at every step.
#[cfg(feature = "std")]
#[derive(Debug, Default)]
pub struct Mutex<T>(RawMutex<T>);

#[cfg(feature = "std")]
impl<T> Mutex<T> {
    pub fn new(value: T) -> Self {
        Self(RawMutex::new(value))
    }

    pub fn lock(&self) -> MutexGuard<'_, T> {
        self.0.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
    }
}

/// A condition variable for that mutex.
#[cfg(feature = "std")]
#[derive(Debug, Default)]
pub struct Condvar(RawCondvar);

#[cfg(feature = "std")]
impl Condvar {
    pub fn wait_while<'a, T>(
        &self,
        mut guard: MutexGuard<'a, T>,
        mut condition: impl FnMut(&mut T) -> bool,
    ) -> MutexGuard<'a, T> {
        while condition(&mut guard) {
            guard = self.0.wait(guard).unwrap_or_else(std::sync::PoisonError::into_inner);
        }
        guard
    }

    pub fn notify_one(&self) {
        self.0.notify_one();
    }

    pub fn notify_all(&self) {
        self.0.notify_all();
    }
}
