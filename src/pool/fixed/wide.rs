//! Where a block keeps a death frontier that has more points than its watch.

use crate::sync::shim::Ordering::Relaxed;
use crate::sync::shim::{AtomicU64, const_fn, repeat};
use crate::timeline::{Frontier, Point, Timeline};
#[cfg(feature = "std")]
use crate::{
    pool::death::Death,
    sync::shim::{Mutex, Padded},
};

/// A release fills it without holding it, so that it never waits (promise 6). The block's flag keeps
/// readers out until then.
pub trait Wide {
    /// Has the alignment of a block that holds this.
    type Alignment;

    /// Keeps a reader and the owner who empties it apart, for as long as the result lives.
    fn hold(&self) -> impl Sized;

    /// # Safety
    ///
    /// The caller owns the block, whose flag is down.
    unsafe fn put(&self, death: Frontier);

    /// # Safety
    ///
    /// The caller owns the block, and holds this.
    unsafe fn take(&self) -> Frontier;

    /// # Safety
    ///
    /// The caller holds this, and has since seen the block's flag up.
    unsafe fn find(&self, wanted: impl FnMut(&Point) -> bool) -> Option<Point>;
}

/// For any timelines.
#[cfg(feature = "std")]
#[derive(Default)]
pub struct Points(Mutex<()>, Death);

#[cfg(feature = "std")]
impl Wide for Points {
    type Alignment = Padded<()>;

    fn hold(&self) -> impl Sized {
        self.0.lock()
    }

    unsafe fn put(&self, death: Frontier) {
        // SAFETY: with the flag down, only the owner touches it.
        unsafe { self.1.replace(death) };
    }

    unsafe fn take(&self) -> Frontier {
        // SAFETY: the lock keeps readers out, and only the owner puts.
        unsafe { self.1.replace(Frontier::new()) }
    }

    unsafe fn find(&self, wanted: impl FnMut(&Point) -> bool) -> Option<Point> {
        // SAFETY: the put has ended, and the flag stays up while the lock is held.
        unsafe { self.1.read(|all| all.points().iter().copied().find(wanted)) }
    }
}

/// An epoch for each of the caller's own timelines, which needs no lock. It must be given no other.
pub struct Epochs([AtomicU64; Timeline::OWN as usize]);

impl Epochs {
    const_fn! {
        pub fn new() -> Self {
            Self(repeat!(AtomicU64::new(0)))
        }
    }

    fn points(&self) -> impl Iterator<Item = Point> {
        (0..).zip(&self.0).map(|(id, epoch)| Timeline(id).at(epoch.load(Relaxed)))
    }
}

impl Wide for Epochs {
    type Alignment = ();

    fn hold(&self) -> impl Sized {}

    unsafe fn put(&self, death: Frontier) {
        (0..).zip(&self.0).for_each(|(id, epoch)| epoch.store(death.epoch(Timeline(id)), Relaxed));
    }

    unsafe fn take(&self) -> Frontier {
        self.points().collect()
    }

    unsafe fn find(&self, wanted: impl FnMut(&Point) -> bool) -> Option<Point> {
        self.points().find(wanted)
    }
}
