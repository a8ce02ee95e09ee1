//! Which points a requester may treat as behind it (promise 2).

use super::{Frontier, Point, Progress, Timeline};

/// A point is within reach if it has completed, or if its timeline has not failed and the requester
/// is ordered after it or is willing to wait for it.
#[derive(Debug)]
pub struct Reach<'a, P> {
    pub known: &'a Frontier,
    pub progress: &'a P,
    /// The requester's own timeline, if it is a queue. It is ordered after all of that.
    queue: Timeline,
    waits: bool,
    /// Whether a heap may give the queue ranges to hold for later requests.
    holds: bool,
}

impl<P> Clone for Reach<'_, P> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<P> Copy for Reach<'_, P> {}

impl<'a, P: Progress> Reach<'a, P> {
    /// That of a requester which is ordered after `known`.
    #[inline]
    pub fn new(known: &'a Frontier, progress: &'a P) -> Self {
        Self { known, progress, queue: Timeline::NONE, waits: false, holds: false }
    }

    /// The same for a queue, which the caller has checked for failure.
    #[inline]
    pub fn of_queue(self, queue: Timeline) -> Self {
        Self { queue, holds: true, ..self }
    }

    /// With the points that it could wait for. A queue cannot wait behind a gate: that could deadlock.
    pub fn waiting(self) -> Self {
        Self { waits: true, holds: false, ..self }
    }

    pub fn holding_nothing(self) -> Self {
        Self { holds: false, ..self }
    }

    pub fn queue(&self) -> Option<Timeline> {
        Some(self.queue).filter(|&queue| queue != Timeline::NONE)
    }

    /// The queue, if whatever is within its reach now stays so.
    #[inline]
    pub fn ordered_queue(&self) -> Option<Timeline> {
        self.holds.then_some(self.queue)
    }

    /// The last epoch of `timeline` that the requester is ordered after or would wait for.
    #[inline(always)]
    pub fn knows(&self, timeline: Timeline) -> u64 {
        match (self.waits, self.queue()) {
            _ if timeline == self.queue => u64::MAX,
            (true, None) => u64::MAX,
            (true, Some(_)) => self.known.epoch(timeline).max(self.progress.waitable(timeline)),
            (false, _) => self.known.epoch(timeline),
        }
    }

    /// The last epoch of `timeline` that is within reach.
    #[inline]
    pub fn on(&self, timeline: Timeline) -> u64 {
        self.progress.reach(timeline, self.knows(timeline))
    }

    #[inline(always)]
    pub fn covers(&self, point: Point) -> bool {
        let timeline = point.timeline();
        timeline == self.queue
            || point.epoch() <= self.knows(timeline) && !self.progress.has_failed(timeline)
            || self.progress.is_complete(point)
    }
}
