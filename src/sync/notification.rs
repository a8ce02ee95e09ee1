//! An event count on a futex.
//!
//! An observer counts itself in and then checks its condition; a signaller changes the condition
//! and then looks for observers. A sequentially consistent fence between the two steps on each side
//! means that at least one of them sees the other (promise 4).

use core::fmt;
use core::marker::PhantomData;

use super::shim::Ordering::{Acquire, Relaxed, SeqCst};
use super::shim::{AtomicU32, const_fn, fence};
use super::{Deadline, Platform};

/// Lets threads sleep until something may have changed, with no lost wake-up.
///
/// Take a token, *then* check the condition, then wait for the token.
///
/// ```
/// # use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
/// use fencepool::{Deadline, Notification, Os};
///
/// let (ready, changed) = (AtomicBool::new(false), Notification::<Os>::new());
/// std::thread::scope(|threads| {
///     threads.spawn(|| {
///         ready.store(true, Relaxed);
///         changed.signal();
///     });
///     loop {
///         let token = changed.begin_observe();
///         if ready.load(Relaxed) {
///             break;
///         }
///         changed.wait_for_token(token, Deadline::NEVER);
///     }
/// });
/// ```
pub struct Notification<P> {
    /// The futex word: counts the signals that found an observer, and wraps. A token goes wrong only
    /// if exactly a multiple of 2³² signals, each a system call, pass between two of its reads.
    signals: AtomicU32,
    observers: AtomicU32,
    platform: PhantomData<fn() -> P>,
}

/// An observation of a [`Notification`]. Dropping it ends the observation.
#[must_use = "a token is only of use to `wait_for_token`"]
#[derive(Debug)]
pub struct Token<'a> {
    signals: &'a AtomicU32,
    observers: &'a AtomicU32,
    seen: u32,
}

impl<P: Platform> Notification<P> {
    const_fn! {
        /// A notification with no observers.
        pub fn new() -> Self {
            Self::starting_at(0)
        }
    }

    const_fn! {
        pub(crate) fn starting_at(signals: u32) -> Self {
            Self {
                signals: AtomicU32::new(signals),
                observers: AtomicU32::new(0),
                platform: PhantomData,
            }
        }
    }

    /// Starts to observe. Whatever the caller's next check misses will end a wait for the token.
    pub fn begin_observe(&self) -> Token<'_> {
        self.observers.fetch_add(1, Relaxed);
        // SeqCst: pairs with the fence in `signal`.
        fence(SeqCst);
        // Acquire: pairs with the increment in `signal`, so a signal that the token already counts
        // has its change visible to the check.
        let seen = self.signals.load(Acquire);
        Token { signals: &self.signals, observers: &self.observers, seen }
    }

    /// Sleeps until a signal later than the token, and returns `true`, at once if there has been
    /// one. Returns `false` if the deadline passes first. Nothing else ends the wait.
    pub fn wait_for_token(&self, token: Token<'_>, deadline: Deadline) -> bool {
        // Acquire: pairs with the increment in `signal`.
        while token.signals.load(Acquire) == token.seen {
            if deadline.has_passed::<P>() {
                return false;
            }
            P::wait(token.signals, token.seen, deadline);
        }
        true
    }

    /// Wakes every observer: any one of them may be unable to use what changed. With no observer
    /// it makes no system call and writes nothing.
    #[inline]
    pub fn signal(&self) {
        // SeqCst: pairs with the fence in `begin_observe`.
        fence(SeqCst);
        if self.is_observed() {
            // The fence makes this a release, for the loads in `begin_observe` and `wait_for_token`.
            self.signals.fetch_add(1, Relaxed);
            P::wake_all(&self.signals);
        }
    }

    /// Whether a signal is needed. Without a fence, that is only reliable under a lock which
    /// observers take for their check.
    #[inline]
    pub(crate) fn is_observed(&self) -> bool {
        self.observers.load(Relaxed) != 0
    }

    /// The count of signals. It moves with every signal only while somebody observes.
    pub(crate) fn count(&self) -> u32 {
        // Acquire: pairs with the increment in `signal`, as in `begin_observe`.
        self.signals.load(Acquire)
    }

    /// Ends an observation whose token was forgotten, since its owner cannot borrow this.
    pub(crate) fn end_forgotten_observation(&self) {
        self.observers.fetch_sub(1, Relaxed);
    }

    /// Repeats `check` until it gives something, and sleeps in between. The last check comes after
    /// the deadline, so that a change which races the time-out is not missed.
    pub(crate) fn wait_until<T>(
        &self,
        deadline: Deadline,
        mut check: impl FnMut() -> Option<T>,
    ) -> Option<T> {
        loop {
            let last = deadline.has_passed::<P>();
            let token = self.begin_observe();
            let found = check();
            if found.is_some() || last {
                return found;
            }
            self.wait_for_token(token, deadline);
        }
    }
}

impl<P: Platform> Default for Notification<P> {
    fn default() -> Self {
        Self::new()
    }
}

impl<P> fmt::Debug for Notification<P> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Notification").field("observers", &self.observers).finish_non_exhaustive()
    }
}

impl Drop for Token<'_> {
    fn drop(&mut self) {
        self.observers.fetch_sub(1, Relaxed);
    }
}
