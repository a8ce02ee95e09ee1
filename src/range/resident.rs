//! The *resident*: the one queue whose extents are kept up to date with all that it may use.
//!
//! In real programs one stream makes most of the requests. Looking through the other holders for each
//! would cost more than the rest of its allocation. So it adopts memory once, when a wait has ordered
//! it after the free, and then needs to look only at its own bins. The other queues take from it
//! without adopting, so nothing moves to and fro. All of this is about speed and placement: the exact
//! search believes none of it.

use super::node::{Holder, NIL};
use super::{Ranges, Store, Want, Watch};
use crate::timeline::{Progress, Reach, Timeline};
use crate::tuning::{RUN, STREAK, VISITS_PER_REQUEST};

pub struct Resident {
    queue: Timeline,
    /// Its count of waits when it last caught up.
    waits: u32,
    /// The fragments that it had to visit to move in.
    cost: u64,
    /// The queue that made the last request, and the heap's count of hand-outs before its first in a row.
    latest: (Timeline, u64),
}

impl Resident {
    pub const NOBODY: Self =
        Self { queue: Timeline::NONE, waits: 0, cost: 0, latest: (Timeline::NONE, 0) };

    #[inline(always)]
    pub fn is(&self, queue: Timeline) -> bool {
        self.queue == queue
    }

    #[inline(always)]
    pub fn is_current(&self, queue: Timeline, waits: u32) -> bool {
        self.queue == queue && self.waits == waits
    }

    #[inline(always)]
    pub fn note_request(&mut self, queue: Timeline, now: u64) {
        if self.latest.0 != queue {
            self.latest = (queue, now);
        }
    }

    /// `queue` has just adopted all that it may use, for which it visited `cost` fragments.
    pub fn replace(&mut self, queue: Timeline, cost: u64) {
        (self.queue, self.cost) = (queue, cost);
    }
}

impl<S: Store> Ranges<S> {
    /// The queue that made the last request.
    pub fn latest_queue(&self) -> Timeline {
        self.resident.latest.0
    }

    /// Reserves for a queue, which needs no birth. Returns the node and its address.
    pub fn take_ordered<P: Progress>(
        &mut self,
        size: u64,
        waits: u32,
        reach: &Reach<'_, P>,
    ) -> Option<(u32, u64)> {
        let (want, queue) = (Want { size, alignment: self.granule }, reach.ordered_queue()?);
        if self.watch(queue).is_none() {
            // A newcomer takes over the bins of a queue that has failed, which only a harvest frees.
            self.harvest(reach.progress);
        }
        let holder = self.watch_for(queue)?.holder;
        let streak = self.counts.handed_out - self.resident.latest.1;
        if !self.resident.is(queue) && streak >= STREAK + self.resident.cost / VISITS_PER_REQUEST {
            self.harvest(reach.progress);
            self.search_exactly(want, reach);
            self.resident.waits = waits;
        } else if self.resident.is(queue) && self.resident.waits != waits {
            self.resident.waits = waits;
            self.catch_up(holder, reach);
        }
        let (first, room) = self.fit(holder, size);
        let is_settled = self.resident.is(queue) || super::steady::is_close(room, size);
        let own = (holder.is_queue() && first != NIL && is_settled)
            .then(|| self.place(self.extent(first), want))
            .flatten()
            .filter(|&spot| self.may_take(spot, size, reach));
        let spot = own.or_else(|| self.find(want, reach))?;
        self.take_at(spot, size)
    }

    /// Adopts the fragments that have come within reach. They are near the back of their lists.
    fn catch_up<P: Progress>(&mut self, own: Holder, reach: &Reach<'_, P>) {
        for at in 0..self.store.watches().len() {
            let watch = &mut self.store.watches_mut()[at];
            let Watch { timeline, sentinel, adopted, .. } = *watch;
            let epoch = reach.known.epoch(timeline);
            if epoch <= adopted {
                continue;
            }
            watch.adopted = epoch;
            let (mut next, mut passed) = (self.earlier(sentinel), 0);
            while next != sentinel && self.node(next).epoch > adopted && passed < RUN {
                let index = next;
                next = self.earlier(index);
                if self.node(index).epoch > epoch || self.node(index).holder == own {
                    passed += 1;
                } else if self.is_usable_or_rewatch(index, reach) {
                    let run = self.run_around(index, reach, own, RUN);
                    self.adopt(run.first, run.last, own);
                }
            }
        }
    }
}
