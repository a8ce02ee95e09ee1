//! A reference count that the checkers can see.

use std::ops::Deref;
use std::sync::Arc;

#[cfg(any(loom, shuttle))]
use super::{AtomicU64, Ordering, fence};

/// An `Arc` whose last drop reads what the other owners wrote before theirs.
///
/// As it ships, it is nothing more. Under a checker, each drop also takes the steps that `Arc`'s
/// takes, on an atomic of the checker's, which otherwise sees no order between the owners.
#[derive(Debug)]
pub struct Counted<T> {
    value: Arc<T>,
    #[cfg(any(loom, shuttle))]
    drops: Arc<AtomicU64>,
}

impl<T> Counted<T> {
    /// The number of owners, read with no order.
    pub fn owners(&self) -> usize {
        #[cfg(any(loom, shuttle))]
        self.drops.fetch_add(0, Ordering::Relaxed);
        Arc::strong_count(&self.value)
    }

    /// The value, if this is its only owner.
    pub fn into_inner(self) -> Option<T> {
        let value = self.value.clone();
        #[cfg(any(loom, shuttle))]
        let drops = self.drops.clone();
        drop(self);
        let value = Arc::into_inner(value)?;
        #[cfg(any(loom, shuttle))]
        drops.fetch_add(0, Ordering::Acquire);
        Some(value)
    }
}

impl<T> From<Arc<T>> for Counted<T> {
    #[inline]
    fn from(value: Arc<T>) -> Self {
        Self {
            value,
            #[cfg(any(loom, shuttle))]
            drops: Arc::default(),
        }
    }
}

impl<T> Clone for Counted<T> {
    #[inline]
    fn clone(&self) -> Self {
        Self {
            value: self.value.clone(),
            #[cfg(any(loom, shuttle))]
            drops: self.drops.clone(),
        }
    }
}

impl<T> Deref for Counted<T> {
    type Target = Arc<T>;

    #[inline]
    fn deref(&self) -> &Arc<T> {
        &self.value
    }
}

#[cfg(any(loom, shuttle))]
impl<T> Drop for Counted<T> {
    fn drop(&mut self) {
        self.drops.fetch_add(1, Ordering::Release);
        // No other thread runs between that step and the drop of a reference which is not the last.
        if Arc::strong_count(&self.value) == 1 {
            fence(Ordering::Acquire);
        }
    }
}
