//! Where a free range keeps its death frontier.

use crate::sync::shim::{UnsafeCell, const_fn};
use crate::timeline::Frontier;
#[cfg(feature = "std")]
use crate::timeline::{Point, Timeline};

/// A form that a frontier is stored in.
pub trait Stored {
    const EMPTY: Self;

    fn lend<R>(&self, read: impl FnOnce(&Frontier) -> R) -> R;
    fn replace(&mut self, new: Frontier) -> Frontier;
}

impl Stored for Frontier {
    const EMPTY: Self = Self::new();

    #[inline]
    fn lend<R>(&self, read: impl FnOnce(&Frontier) -> R) -> R {
        read(self)
    }

    #[inline]
    fn replace(&mut self, new: Frontier) -> Frontier {
        core::mem::replace(self, new)
    }
}

/// The form in the caller's metadata. It owns no memory and has one size, with `std` or without, so
/// that turning `std` on changes neither when a static pool lets go of its metadata nor how much it needs.
#[cfg(not(feature = "std"))]
pub type Flat = Frontier;

#[cfg(feature = "std")]
pub struct Flat {
    len: u8,
    points: [Point; Timeline::OWN as usize],
}

#[cfg(feature = "std")]
impl Stored for Flat {
    const EMPTY: Self = Self { len: 0, points: [Point::NONE; Timeline::OWN as usize] };

    fn lend<R>(&self, read: impl FnOnce(&Frontier) -> R) -> R {
        read(&self.points.iter().take(self.len.into()).copied().collect())
    }

    /// Of too many points it keeps the last. One of those is on a timeline that a static pool does not
    /// know, so the memory is lost for good whatever the others were.
    fn replace(&mut self, new: Frontier) -> Frontier {
        let old = self.points.iter().take(self.len.into()).copied().collect();
        let kept = &new.points()[new.points().len().saturating_sub(self.points.len())..];
        self.points[..kept.len()].copy_from_slice(kept);
        self.len = kept.len() as u8;
        old
    }
}

/// A death frontier that passes from thread to thread with its range.
#[derive(Debug)]
pub struct Death<F = Frontier>(UnsafeCell<F>);

// SAFETY: its methods make their callers answer for exclusive access.
unsafe impl<F: Send> Sync for Death<F> {}

impl<F: Stored> Death<F> {
    const_fn! {
        pub fn new() -> Self {
            Self(UnsafeCell::new(F::EMPTY))
        }
    }

    /// # Safety
    ///
    /// The caller has the only access.
    #[inline]
    pub unsafe fn read<R>(&self, read: impl FnOnce(&Frontier) -> R) -> R {
        // SAFETY: nothing writes it meanwhile.
        self.0.with_mut(|death| unsafe { &*death }.lend(read))
    }

    /// # Safety
    ///
    /// The caller has the only access.
    #[inline]
    pub unsafe fn replace(&self, new: Frontier) -> Frontier {
        // SAFETY: nothing else refers to it.
        self.0.with_mut(|death| unsafe { &mut *death }.replace(new))
    }
}

impl<F: Stored> Default for Death<F> {
    fn default() -> Self {
        Self::new()
    }
}
