//! What the kernel needs from an operating system: a clock, a futex and a lock.

use super::shim::AtomicU32;

/// An absolute time on the [`Platform`]'s monotonic clock, so that a wait which is interrupted and
/// resumed ends when it would have ended anyway.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Deadline(u64);

impl Deadline {
    /// Already passed: try once, and do not sleep.
    pub const NOW: Self = Self(0);
    /// Never passes.
    pub const NEVER: Self = Self(u64::MAX);

    /// The time at which [`Platform::now`] returns `ticks`.
    pub const fn at(ticks: u64) -> Self {
        Self(ticks)
    }

    /// The value of [`Platform::now`] at which this passes.
    pub const fn ticks(self) -> u64 {
        self.0
    }

    pub(crate) fn has_passed<P: Platform>(self) -> bool {
        self == Self::NOW || (self != Self::NEVER && P::now() >= self.0)
    }
}

/// The clock, the futex and the lock of the system that a pool runs on.
pub trait Platform: 'static {
    /// The lock around a heap's metadata.
    type Lock: Lock;

    /// A monotonic clock, in any unit.
    fn now() -> u64;

    /// Sleeps if `word` is `expected`, until [`wake_all`](Self::wake_all) or `deadline`. The
    /// comparison and falling asleep are one step with respect to `wake_all`. It may return early
    /// for any reason.
    fn wait(word: &AtomicU32, expected: u32, deadline: Deadline);

    /// Wakes every thread that sleeps on `word`. Releases call it, so it must not wait.
    fn wake_all(word: &AtomicU32);
}

/// A lock that is held for a short time, and never across a driver call.
///
/// # Safety
///
/// It has one holder at a time, and each unlock happens before the next lock.
pub unsafe trait Lock: Default + Send + Sync {
    /// Takes the lock, waiting if it must.
    fn lock(&self);

    /// Takes the lock if that needs no wait.
    fn try_lock(&self) -> bool;

    /// Gives up the lock.
    ///
    /// # Safety
    ///
    /// The calling thread holds it.
    unsafe fn unlock(&self);
}
