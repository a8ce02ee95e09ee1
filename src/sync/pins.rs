//! Keeps a pool alive for the rest of a release, after the reservation has stopped doing so.

use super::shim::Ordering::{Acquire, Relaxed, Release};
use super::shim::{AtomicU32, FULL_SIZE, Padded, back_off};

const STRIPES: usize = if FULL_SIZE { 16 } else { 1 };

/// A count that is spread over cache lines, so that queues do not share one.
#[derive(Debug, Default)]
pub struct Pins([Padded<AtomicU32>; STRIPES]);

pub struct Pin<'a>(&'a AtomicU32);

impl Pins {
    /// The caller must go on to publish something that tear-down waits for, which carries this.
    #[inline]
    pub fn pin(&self, stripe: u32) -> Pin<'_> {
        let count = &self.0[stripe as usize % STRIPES].0;
        count.fetch_add(1, Relaxed);
        Pin(count)
    }

    /// Waits out the pins that happened before this call.
    pub fn drain(&self) {
        for Padded(count) in &self.0 {
            let mut round = 0u32;
            // Acquire: pairs with the drop of a pin.
            while count.load(Acquire) != 0 {
                back_off(round);
                round = round.saturating_add(1);
            }
        }
    }
}

impl Drop for Pin<'_> {
    #[inline]
    fn drop(&mut self) {
        // Release: pairs with `drain`. The pool may be gone after this.
        self.0.fetch_sub(1, Release);
    }
}
