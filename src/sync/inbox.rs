//! A lock-free stack of indices that is emptied all at once, which needs no tag.

use super::shim::Ordering::{Acquire, Relaxed, Release};
use super::shim::{AtomicU32, const_fn};

/// Index 0 ends a chain, and is never pushed.
#[derive(Debug, Default)]
pub struct Inbox(AtomicU32);

impl Inbox {
    const_fn! {
        pub fn new() -> Self {
            Self(AtomicU32::new(0))
        }
    }

    pub fn push(&self, index: u32, link: &AtomicU32) {
        let mut head = self.0.load(Relaxed);
        loop {
            link.store(head, Relaxed);
            // Release: pairs with `take`, for the link and whatever came with the index.
            match self.0.compare_exchange(head, index, Release, Relaxed) {
                Ok(_) => return,
                Err(now) => head = now,
            }
        }
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.0.load(Relaxed) == 0
    }

    /// Takes the whole chain, newest first, and returns its head.
    pub fn take(&self) -> u32 {
        // Acquire: pairs with `push`.
        if self.is_empty() { 0 } else { self.0.swap(0, Acquire) }
    }
}
