//! A lock-free stack of indices, with a tag against ABA.
//!
//! The links live with the caller, so that many lists can share one array. An index is in one list
//! at most, and only the thread that popped it may push it. Every step is one compare-and-swap,
//! which fails only if another thread's succeeded: a stalled thread holds up nobody.

use super::shim::Ordering::{Acquire, Relaxed, Release};
use super::shim::{AtomicU32, AtomicU64, const_fn};

const INDEX_BITS: u32 = 24;
const END: u32 = (1 << INDEX_BITS) - 1;

#[derive(Debug)]
pub struct TaggedStack {
    /// Bits 0..24: the top index, or all ones. Bits 24..64: the tag, which counts pops. A thread is
    /// fooled only if it stalls within one operation for exactly a multiple of 2⁴⁰ pops of this
    /// list: three hours at 100 million a second.
    head: AtomicU64,
}

/// The head as it was at one moment. While it is current, nothing in the list has changed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Top(u64);

impl Top {
    #[inline]
    pub fn index(self) -> Option<u32> {
        index_in(self.0 as u32)
    }

    /// How many pops there had been, modulo 2⁴⁰.
    pub fn pops(self) -> u64 {
        self.0 >> INDEX_BITS
    }

    #[inline]
    fn pushed(self, index: u32) -> u64 {
        self.0 & !u64::from(END) | u64::from(index)
    }

    #[inline]
    fn popped(self, next: u32) -> u64 {
        self.pushed(next).wrapping_add(1 << INDEX_BITS)
    }
}

#[inline]
fn index_in(word: u32) -> Option<u32> {
    Some(word & END).filter(|&index| index != END)
}

const fn word_of(index: Option<u32>) -> u32 {
    if let Some(index) = index { index } else { END }
}

impl TaggedStack {
    /// Indices are below this.
    pub const CAPACITY: u32 = END;

    /// An empty list whose tag starts at `tag`.
    pub fn with_tag(tag: u64) -> Self {
        Self { head: AtomicU64::new(tag << INDEX_BITS | u64::from(END)) }
    }

    const_fn! {
        /// A list of the chain that starts at `top`.
        pub fn starting_at(top: Option<u32>) -> Self {
            Self { head: AtomicU64::new(word_of(top) as u64) }
        }
    }

    const_fn! {
        /// A link to the index `below`.
        pub fn link(below: Option<u32>) -> AtomicU32 {
            AtomicU32::new(word_of(below))
        }
    }

    /// Looks without taking, so that nothing is hidden from other threads.
    #[inline]
    pub fn top(&self) -> Top {
        // Acquire: pairs with `push`, for the links and whatever the pushers wrote.
        Top(self.head.load(Acquire))
    }

    /// The index under the one that has this link.
    #[inline]
    pub fn below(link: &AtomicU32) -> Option<u32> {
        // Acquire: pairs with the stores to links. Whoever sees a later owner's link then also sees
        // that the head has changed.
        index_in(link.load(Acquire))
    }

    /// Links an index that is in no list to another, for its owner's own use.
    #[inline]
    pub fn chain(link: &AtomicU32, below: Option<u32>) {
        // Release: pairs with `below`.
        link.store(below.unwrap_or(END), Release);
    }

    /// Pushes `index`, whose link is `link`. Before each try, `resting_on` is told the index that
    /// it would cover; what that reads of it is valid if the try succeeds.
    #[inline]
    pub fn push(&self, index: u32, link: &AtomicU32, mut resting_on: impl FnMut(Option<u32>)) {
        loop {
            let top = self.top();
            Self::chain(link, top.index());
            resting_on(top.index());
            // Release: pairs with `top`. It also keeps the reads of the covered index ahead of the
            // writes of whoever pops that index later.
            if self.head.compare_exchange(top.0, top.pushed(index), Release, Relaxed).is_ok() {
                return;
            }
        }
    }

    /// Pops the index of `top`, whose link is `link`, unless the list has changed since. Success
    /// proves that whatever was read about that index in between is valid.
    #[inline]
    pub fn try_pop(&self, top: Top, link: &AtomicU32) -> bool {
        let next = link.load(Relaxed);
        // `top` has acquired already, and the index is published again only by a push.
        self.head.compare_exchange(top.0, top.popped(next), Relaxed, Relaxed).is_ok()
    }
}

impl Default for TaggedStack {
    fn default() -> Self {
        Self::with_tag(0)
    }
}
