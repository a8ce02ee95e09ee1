//! The free list with a safe interface: it owns its links, and knows which indices are out.

use core::fmt;

use super::TaggedStack;
use super::shim::Ordering::Relaxed;
use super::shim::{AtomicU32, const_fn, repeat};

/// The link of an index that has been popped. No link in a stack has its top bits set.
const OUT: u32 = u32::MAX;

/// A lock-free stack of the indices below `N`, of which each has one owner at a time.
///
/// What an owner did before [`push`](Self::push) happens before the next owner's [`pop`](Self::pop)
/// returns. `N` is below 2²⁴.
///
/// ```
/// static SLOTS: fencepool::FreeList<2> = fencepool::FreeList::new();
///
/// assert_eq!([SLOTS.pop(), SLOTS.pop(), SLOTS.pop()], [Some(0), Some(1), None]);
/// SLOTS.push(1)?;
/// assert!(SLOTS.push(1).is_err());
/// assert_eq!(SLOTS.pop(), Some(1));
/// # Ok::<(), fencepool::Error>(())
/// ```
pub struct FreeList<const N: usize> {
    stack: TaggedStack,
    links: [AtomicU32; N],
}

impl<const N: usize> FreeList<N> {
    const_fn! {
        /// A list with every index in it, and 0 on top.
        pub fn new() -> Self {
            const { assert!(N <= TaggedStack::CAPACITY as usize, "a free list has under 2^24 indices") };
            let mut links: [AtomicU32; N] = repeat!(TaggedStack::link(None));
            let mut at = 1;
            while at < N {
                links[at - 1] = TaggedStack::link(Some(at as u32));
                at += 1;
            }
            Self { stack: TaggedStack::starting_at(if N == 0 { None } else { Some(0) }), links }
        }
    }

    /// Takes the index that was pushed last. `None` if the list was empty at some moment of the call.
    #[inline]
    pub fn pop(&self) -> Option<usize> {
        loop {
            let top = self.stack.top();
            let index = top.index()? as usize;
            let link = self.links.get(index)?;
            if self.stack.try_pop(top, link) {
                link.store(OUT, Relaxed);
                return Some(index);
            }
        }
    }

    /// Gives back an index that [`pop`](Self::pop) gave out.
    ///
    /// # Errors
    ///
    /// [`Invalid`](crate::ErrorKind::Invalid) if the index is not out. The list is then unchanged.
    #[inline]
    pub fn push(&self, index: usize) -> crate::Result<()> {
        // Of two threads that push one index, this lets one through.
        let claims = |link: &&AtomicU32| link.compare_exchange(OUT, 0, Relaxed, Relaxed).is_ok();
        let Some(link) = self.links.get(index).filter(claims) else {
            return Err(crate::Error::invalid("the index has not been popped from this list"));
        };
        self.stack.push(index as u32, link, |_| {});
        Ok(())
    }
}

impl<const N: usize> Default for FreeList<N> {
    fn default() -> Self {
        Self::new()
    }
}

impl<const N: usize> fmt::Debug for FreeList<N> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("FreeList").field("top", &self.stack.top().index()).finish_non_exhaustive()
    }
}
