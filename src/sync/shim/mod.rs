//! The one place that chooses between the real primitives and loom's.
#![allow(clippy::disallowed_types)]

#[cfg(loom)]
mod model;
#[cfg(not(loom))]
mod real;

#[cfg(loom)]
pub use model::*;
#[cfg(not(loom))]
pub use real::*;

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
