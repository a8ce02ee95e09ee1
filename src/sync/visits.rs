//! A count of the calls in flight, for a tear-down to wait out.

use super::shim::Ordering::{Acquire, Relaxed, Release};
use super::shim::{AtomicU32, const_fn};

/// The count, under two flags. Sharing a word means that a visit either sees a flag or is seen by
/// whoever raised it.
#[derive(Debug, Default)]
pub struct Visits(AtomicU32);

impl Visits {
    pub const FLAGS: [u32; 2] = [1 << 30, 1 << 31];

    const_fn! {
        pub fn new() -> Self {
            Self(AtomicU32::new(0))
        }
    }

    /// The flags, above the count.
    #[inline]
    pub fn state(&self) -> u32 {
        self.0.load(Relaxed)
    }

    /// Counts a visit in, whatever the flags, and returns the state before it.
    #[inline]
    pub fn enter(&self) -> u32 {
        self.0.fetch_add(1, Relaxed)
    }

    #[inline]
    pub fn leave(&self) {
        // Release: pairs with `have_ended`.
        self.0.fetch_sub(1, Release);
    }

    pub fn raise(&self, flag: u32) {
        self.0.fetch_or(flag, Relaxed);
    }

    /// Forgets every visit, and every flag but this.
    #[cfg(unix)]
    pub fn reset_to(&self, flag: u32) {
        self.0.store(flag, Relaxed);
    }

    pub fn have_ended(&self) -> bool {
        // Acquire: pairs with `leave`, so that each visit precedes the tear-down.
        self.0.load(Acquire).is_multiple_of(Self::FLAGS[0])
    }
}
