//! Where a block keeps a death frontier that has more points than its watch.

use crate::pool::death::Death;
use crate::sync::shim::Ordering::Relaxed;
use crate::sync::shim::{AtomicU64, Padded};
use crate::timeline::{Frontier, Point, Timeline};

pub trait Wide: Default {
    #[cfg(not(loom))]
    const EMPTY: Self;
    /// The timelines below this are those that [`shown`](Self::shown) can name.
    const SHOWS: u32;
    /// Has the alignment of a block that holds this.
    type Alignment;

    /// # Safety
    ///
    /// The caller owns the block.
    unsafe fn put(&self, death: Frontier);

    /// # Safety
    ///
    /// The caller owns the block.
    unsafe fn take(&self) -> Frontier;

    /// # Safety
    ///
    /// The caller owns the block.
    unsafe fn find(&self, wanted: impl Fn(&Point) -> bool) -> Option<Point>;

    /// The points, if they can be read without owning the block.
    fn shown(&self) -> Option<impl Iterator<Item = Point>>;
}

/// For any timelines. Only the block's owner can read it.
impl Wide for Death {
    #[cfg(not(loom))]
    const EMPTY: Self = Self::new();
    const SHOWS: u32 = 0;
    type Alignment = Padded<()>;

    unsafe fn put(&self, death: Frontier) {
        // SAFETY: only a block's owner touches it.
        unsafe { self.replace(death) };
    }

    unsafe fn take(&self) -> Frontier {
        // SAFETY: only a block's owner touches it.
        unsafe { self.replace(Frontier::new()) }
    }

    unsafe fn find(&self, wanted: impl Fn(&Point) -> bool) -> Option<Point> {
        // SAFETY: only a block's owner touches it.
        unsafe { self.read(|all| all.points().iter().copied().find(wanted)) }
    }

    fn shown(&self) -> Option<impl Iterator<Item = Point>> {
        None::<core::iter::Empty<_>>
    }
}

/// An epoch for each of the caller's own timelines, which anyone can read. It must be given no other.
#[derive(Default)]
pub struct Epochs([AtomicU64; Timeline::OWN as usize]);

impl Epochs {
    fn points(&self) -> impl Iterator<Item = Point> {
        (0..).zip(&self.0).map(|(id, epoch)| Timeline(id).at(epoch.load(Relaxed)))
    }
}

impl Wide for Epochs {
    #[cfg(not(loom))]
    const EMPTY: Self = Self([const { AtomicU64::new(0) }; _]);
    const SHOWS: u32 = Timeline::OWN;
    type Alignment = ();

    unsafe fn put(&self, death: Frontier) {
        (0..).zip(&self.0).for_each(|(id, epoch)| epoch.store(death.epoch(Timeline(id)), Relaxed));
    }

    unsafe fn take(&self) -> Frontier {
        self.points().collect()
    }

    unsafe fn find(&self, wanted: impl Fn(&Point) -> bool) -> Option<Point> {
        self.points().find(wanted)
    }

    fn shown(&self) -> Option<impl Iterator<Item = Point>> {
        Some(self.points())
    }
}
