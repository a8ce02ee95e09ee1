//! How far timelines have got.

use super::{Frontier, Point, Timeline};
use crate::sync::shim::Ordering::{Acquire, Relaxed, Release};
use crate::sync::shim::{AtomicBool, AtomicU64, const_fn};

/// One timeline's completed epoch, and whether it will ever grow again.
#[derive(Debug, Default)]
pub struct Completed {
    epoch: AtomicU64,
    failed: AtomicBool,
}

impl Completed {
    const_fn! {
        pub fn new() -> Self {
            Self { epoch: AtomicU64::new(0), failed: AtomicBool::new(false) }
        }
    }

    #[inline]
    pub fn epoch(&self) -> u64 {
        // Acquire: pairs with `advance`, so the finished work happens before its memory's reuse.
        self.epoch.load(Acquire)
    }

    #[inline]
    pub fn has_failed(&self) -> bool {
        // Acquire: pairs with `fail`, so the epoch read next is the final one.
        self.failed.load(Acquire)
    }

    /// Failure is not completion (promise 7): a failed timeline stays where it is.
    pub fn advance(&self, epoch: u64) {
        if !self.failed.load(Relaxed) {
            #[cfg(tsan)]
            crate::sync::shim::show_release(&self.epoch);
            // Release: pairs with `epoch`.
            self.epoch.fetch_max(epoch, Release);
        }
    }

    pub fn fail(&self) {
        // Release: pairs with `has_failed`.
        self.failed.store(true, Release);
    }

    /// Ends a failure. Whoever sees that ahead of the new epoch only takes the work to be under way.
    pub fn recover(&self, epoch: u64) {
        self.failed.store(false, Relaxed);
        self.advance(epoch);
    }
}

/// Where a pool learns of progress.
pub trait Progress {
    /// `None` for a timeline that is not known here. Nobody can signal it, so it has failed.
    fn of(&self, timeline: Timeline) -> Option<&Completed>;

    #[inline]
    fn completed(&self, timeline: Timeline) -> u64 {
        self.of(timeline).map_or(0, Completed::epoch)
    }

    fn has_failed(&self, timeline: Timeline) -> bool {
        timeline != Timeline::NONE && self.of(timeline).is_none_or(Completed::has_failed)
    }

    fn is_complete(&self, point: Point) -> bool {
        self.completed(point.timeline()) >= point.epoch()
    }

    /// Whether a timeline has failed, and its completed epoch, which is then the final one.
    #[inline]
    fn state(&self, timeline: Timeline) -> (bool, u64) {
        let unknown = (timeline != Timeline::NONE, 0);
        self.of(timeline).map_or(unknown, |it| (it.has_failed(), it.epoch()))
    }

    /// The last epoch that lies behind no wait for a signal that has not been submitted.
    fn waitable(&self, _timeline: Timeline) -> u64 {
        u64::MAX
    }

    /// Whether `point` will never complete.
    fn is_lost(&self, point: Point) -> bool {
        self.has_failed(point.timeline()) && !self.is_complete(point)
    }

    /// The last epoch of `timeline` that is safe for one who is ordered after `known` on it.
    #[inline]
    fn reach(&self, timeline: Timeline, known: u64) -> u64 {
        let (has_failed, completed) = self.state(timeline);
        if has_failed { completed } else { known.max(completed) }
    }

    /// Drops the points that have completed, and returns whether one of the rest never will.
    #[inline]
    fn prune_unless_lost(&self, frontier: &mut Frontier) -> bool {
        let is_under_way = |point: &Point| matches!(self.state(point.timeline()), (false, completed) if completed < point.epoch());
        if frontier.points().iter().all(is_under_way) {
            return false;
        }
        let mut is_lost = false;
        frontier.rewrite(|point| {
            let (has_failed, completed) = self.state(point.timeline());
            is_lost |= has_failed && completed < point.epoch();
            if completed < point.epoch() { point.epoch() } else { 0 }
        });
        is_lost
    }

    /// Drops the points that have completed.
    fn prune(&self, frontier: &mut Frontier) {
        frontier.rewrite(|point| if self.is_complete(point) { 0 } else { point.epoch() });
    }
}

impl Progress for [Completed; Timeline::OWN as usize] {
    #[inline]
    fn of(&self, timeline: Timeline) -> Option<&Completed> {
        self.get(timeline.0 as usize)
    }
}
