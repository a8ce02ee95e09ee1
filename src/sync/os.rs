//! The platform of programs that have `std`.

use std::time::{Duration, Instant};

use super::shim::Ordering::{Acquire, Relaxed, Release};
use super::shim::{AtomicBool, AtomicU32, back_off, const_fn, futex};
use super::{Deadline, Lock, Platform};

/// The operating system's clock, in nanoseconds, and its futex.
#[derive(Debug)]
#[non_exhaustive]
pub struct Os;

impl Platform for Os {
    type Lock = BackOffLock;

    fn now() -> u64 {
        futex::now()
    }

    fn wait(word: &AtomicU32, expected: u32, deadline: Deadline) {
        match deadline {
            Deadline::NEVER => futex::wait(word, expected),
            _ => futex::wait_until(word, expected, deadline.ticks()),
        }
    }

    fn wake_all(word: &AtomicU32) {
        futex::wake_all(word);
    }
}

impl Deadline {
    /// The time `timeout` from now. One too far off to represent never passes.
    pub fn after(timeout: Duration) -> Self {
        let nanos = u64::try_from(timeout.as_nanos()).unwrap_or(u64::MAX);
        Self::at(Os::now().saturating_add(nanos))
    }
}

impl From<Instant> for Deadline {
    fn from(instant: Instant) -> Self {
        Self::after(instant.saturating_duration_since(Instant::now()))
    }
}

/// A lock whose waiters back off rather than sleep on a futex. Unlocking is then one plain store,
/// which is cheap, makes no system call in a release, and is the holder's last touch of the lock.
#[derive(Debug, Default)]
pub struct BackOffLock(AtomicBool);

// SAFETY: the swap admits one holder, and pairs with the store that the last one left with.
unsafe impl Lock for BackOffLock {
    #[inline]
    fn lock(&self) {
        #[cfg(loom)]
        if self.0.take_as_ideal_lock() {
            return;
        }
        if !self.try_lock() {
            self.contend();
        }
    }

    #[inline]
    fn try_lock(&self) -> bool {
        // Acquire: pairs with `unlock`.
        self.0.compare_exchange(false, true, Acquire, Relaxed).is_ok()
    }

    #[inline]
    unsafe fn unlock(&self) {
        // Release: pairs with `try_lock`.
        self.0.store(false, Release);
    }
}

impl BackOffLock {
    const_fn! {
        /// A lock that nobody holds.
        pub fn new() -> Self {
            Self(AtomicBool::new(false))
        }
    }

    #[cold]
    fn contend(&self) {
        let mut round = 0u32;
        while self.0.load(Relaxed) || !self.try_lock() {
            back_off(round);
            round = round.saturating_add(1);
        }
    }
}
