//! One block's metadata.
//!
//! Its owner (whoever popped it) writes it, and anyone may read it while it is on a stack. Such a
//! reader trusts what it read only if the stack's head has not changed since.

use super::wide::Wide;
use crate::sync::TaggedStack;
use crate::sync::shim::Ordering::{Acquire, Relaxed, Release};
use crate::sync::shim::{AtomicBool, AtomicU32, AtomicU64, const_fn, repeat};
use crate::timeline::{Frontier, Point, Progress, Timeline};

/// The one or two timelines that a block is filed under.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Key(pub u64);

impl Key {
    /// Waits for nothing.
    pub const IDLE: Self = Self::new(Timeline::NONE, Timeline::NONE);

    #[inline]
    pub const fn new(first: Timeline, second: Timeline) -> Self {
        Self((second.0 as u64) << 32 | first.0 as u64)
    }

    #[inline]
    pub fn at(self, epochs: [u64; 2]) -> Watch {
        Watch([
            Timeline(self.0 as u32).at(epochs[0]),
            Timeline((self.0 >> 32) as u32).at(epochs[1]),
        ])
    }
}

/// The part of a death frontier that can be read without owning the block: all of it, up to two
/// points.
#[derive(Clone, Copy, Debug)]
pub struct Watch(pub [Point; 2]);

impl Watch {
    pub const IDLE: Self = Self([Point::NONE; 2]);

    #[inline]
    pub fn key(self) -> Key {
        Key::new(self.0[0].timeline(), self.0[1].timeline())
    }

    pub fn points(self) -> impl Iterator<Item = Point> {
        self.0.into_iter().filter(|point| point.timeline() != Timeline::NONE)
    }

    pub fn is_within(self, reach: &impl Fn(Timeline) -> u64) -> bool {
        self.points().all(|point| point.epoch() <= reach(point.timeline()))
    }
}

#[repr(C)]
pub struct Block<W: Wide> {
    /// In a backed pool it has cache lines of its own, since neighbours belong to different threads.
    _alignment: [W::Alignment; 0],
    pub link: AtomicU32,
    /// Whether `more` is in use, so that the watch leaves points out. It falls only while that is held.
    wide: AtomicBool,
    key: AtomicU64,
    epochs: [AtomicU64; 2],
    /// The earliest epochs of this block and all under it.
    floor: [AtomicU64; 2],
    /// Counts hand-outs and releases, so it is odd while the block is reserved.
    turns: AtomicU64,
    /// `turns` when the memory was last committed.
    committed_at: AtomicU64,
    /// The whole frontier, if it has more than two points.
    more: W,
}

// Release and Acquire here pair with each other: a reader that sees a later owner's value also sees
// that owner's pop, and so finds the head changed.
#[inline]
fn publish(cell: &AtomicU64, value: u64) {
    cell.store(value, Release);
}

#[inline]
fn peek(cell: &AtomicU64) -> u64 {
    cell.load(Acquire)
}

impl<W: Wide> Block<W> {
    const_fn! {
        /// A block of fresh memory that lies on the block `below`.
        pub fn on(below: Option<u32>, more: W) -> Self {
            Self {
                _alignment: [],
                link: TaggedStack::link(below),
                wide: AtomicBool::new(false),
                key: AtomicU64::new(Key::IDLE.0),
                epochs: repeat!(AtomicU64::new(0)),
                floor: repeat!(AtomicU64::new(0)),
                turns: AtomicU64::new(0),
                committed_at: AtomicU64::new(0),
                more,
            }
        }
    }

    #[inline]
    pub fn watch(&self) -> Watch {
        Key(peek(&self.key)).at([self.first_epoch(), peek(&self.epochs[1])])
    }

    #[inline]
    pub fn first_epoch(&self) -> u64 {
        peek(&self.epochs[0])
    }

    #[inline]
    pub fn set_watch(&self, watch: Watch) {
        publish(&self.key, watch.key().0);
        publish(&self.epochs[0], watch.0[0].epoch());
        publish(&self.epochs[1], watch.0[1].epoch());
    }

    #[inline]
    pub fn floor(&self) -> [u64; 2] {
        [peek(&self.floor[0]), peek(&self.floor[1])]
    }

    #[inline]
    pub fn set_floor(&self, watch: Watch, below: [u64; 2]) {
        publish(&self.floor[0], watch.0[0].epoch().min(below[0]));
        publish(&self.floor[1], watch.0[1].epoch().min(below[1]));
    }

    #[inline]
    pub fn turns(&self) -> u64 {
        self.turns.load(Relaxed)
    }

    /// Only the owner counts, so this needs no read-modify-write.
    #[inline]
    pub fn turn(&self) {
        self.turns.store(self.turns().wrapping_add(1), Relaxed);
    }

    pub fn is_fresh(&self) -> bool {
        self.committed_at.load(Relaxed) == self.turns()
    }

    pub fn refresh(&self) {
        self.committed_at.store(self.turns(), Relaxed);
    }

    fn is_wide(&self) -> bool {
        self.wide.load(Relaxed)
    }

    /// A point of the death frontier, if that has more points than the watch.
    pub fn find_wide(&self, wanted: impl FnMut(&Point) -> bool) -> Option<Point> {
        let _held = self.is_wide().then(|| self.more.hold())?;
        // Acquire: pairs with `put_more`.
        // SAFETY: it is held, and the flag is up.
        self.wide.load(Acquire).then(|| unsafe { self.more.find(wanted) })?
    }

    fn any(&self, wanted: impl Fn(&Point) -> bool) -> bool {
        self.watch().points().find(&wanted).or_else(|| self.find_wide(wanted)).is_some()
    }

    /// Whether it waits for a point that will never complete.
    pub fn is_lost(&self, progress: &impl Progress) -> bool {
        self.any(|&point| progress.is_lost(point))
    }

    pub fn is_idle(&self, progress: &impl Progress) -> bool {
        !self.any(|&point| !progress.is_complete(point))
    }

    /// A point out of reach that the watch left out.
    pub fn blocker(&self, reach: &impl Fn(Timeline) -> u64) -> Option<Point> {
        self.find_wide(|point| point.epoch() > reach(point.timeline()))
    }

    /// Keeps a death frontier that has more points than a watch.
    ///
    /// # Safety
    ///
    /// The caller owns the block.
    pub unsafe fn put_more(&self, death: Frontier) {
        // SAFETY: the caller owns the block, and the flag fell when that was handed out.
        unsafe { self.more.put(death) };
        // Release: pairs with `find_wide`.
        self.wide.store(true, Release);
    }

    /// Takes the death frontier out.
    ///
    /// # Safety
    ///
    /// The caller owns the block.
    pub unsafe fn take_death(&self) -> Frontier {
        if !self.is_wide() {
            return self.watch().points().collect();
        }
        let _held = self.more.hold();
        self.wide.store(false, Relaxed);
        // SAFETY: the caller owns the block, and `more` is held.
        unsafe { self.more.take() }
    }
}

impl<W: Wide + Default> Default for Block<W> {
    fn default() -> Self {
        Self::on(None, W::default())
    }
}
