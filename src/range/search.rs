//! Finding room for a request.

use super::node::{EDGE, FIRST_PENDING, HOT, IDLE, NIL, RING};
use super::runs::Spot;
use super::tree::Seek;
use super::{Claim, Ranges, Store};
use crate::timeline::{Progress, Timeline};

/// A size that is a multiple of the granule, and an alignment that is a power of two.
#[derive(Clone, Copy, Debug)]
pub struct Want {
    pub size: u64,
    pub alignment: u64,
}

impl Want {
    /// Its address in the range from `start` to `end`, if it fits.
    pub fn within(self, start: u64, end: u64) -> Option<u64> {
        let address = start.checked_add(self.alignment - 1)? & !(self.alignment - 1);
        (end.checked_sub(address)? >= self.size).then_some(address)
    }
}

/// How many more steps may be taken. Each takes logarithmic time at worst.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Work(pub u64);

impl Work {
    pub const UNLIMITED: Self = Self(u64::MAX);

    pub fn spend(&mut self) -> bool {
        let any = self.0 > 0;
        self.0 -= u64::from(any);
        any
    }

    pub fn is_spent(self) -> bool {
        self.0 == 0
    }

    pub fn is_capped(self) -> bool {
        self.0 <= u32::MAX.into()
    }

    /// The nodes that one search of a tree may visit: under a cap, two paths of the highest tree.
    pub(super) fn per_search(self) -> Self {
        if self.is_capped() { Self(96) } else { Self::UNLIMITED }
    }
}

/// A place in the ring that can be checked after other calls have changed the ring.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Cursor {
    node: u32,
    pub(super) steps: u32,
    start: u64,
}

impl Cursor {
    pub const START: Self = Self { node: RING, steps: 0, start: 0 };

    /// The start of the ring, with a count that a search of something else can keep here.
    pub fn after_steps(steps: u32) -> Self {
        Self { steps, ..Self::START }
    }

    pub fn steps(self) -> u32 {
        self.steps
    }
}

#[derive(Debug)]
pub enum Search {
    Found(Claim),
    /// There is no room, or none that a quick look finds.
    Missed,
    /// There is room, but a capped search has been all round the ring without freeing a node for it.
    /// Another search would start that again, and the two might take turns for ever.
    Starved,
    /// The work ran out.
    Paused(Cursor),
}

impl<S: Store> Ranges<S> {
    /// Reserves a range whose frontier is within `reach`. With a cursor, a miss is certain; without
    /// one, long runs of small nodes may be overlooked.
    pub fn take(
        &mut self,
        want: Want,
        reach: &impl Fn(Timeline) -> u64,
        thorough: Option<Cursor>,
        progress: &impl Progress,
        work: &mut Work,
    ) -> Search {
        let from = thorough.unwrap_or(Cursor::START);
        // An allowance of its own, so that a search which takes all the work cannot starve it.
        let mut thrift = *work;
        self.hot_lists().for_each(|hot| self.sweep_crumbs(hot));
        loop {
            let spot = match self.find(want, reach, thorough, progress, work) {
                Ok(Some(spot)) => spot,
                Ok(None) => {
                    self.note_demand(None, reach);
                    return Search::Missed;
                }
                Err(cursor) => return Search::Paused(cursor),
            };
            if let Some(claim) = self.reserve(spot, want.size) {
                self.note_demand(Some(&claim.birth), reach);
                if !work.is_capped() {
                    self.warm(reach, progress);
                }
                return Search::Found(claim);
            }
            let keep = self.node(spot.node).start..spot.address + want.size;
            match self.economise(keep, progress, &mut thrift) {
                Some(true) => {}
                Some(false) if thrift.is_capped() => return Search::Starved,
                Some(false) => return Search::Missed,
                None => return Search::Paused(from),
            }
        }
    }

    fn find(
        &mut self,
        want: Want,
        reach: &impl Fn(Timeline) -> u64,
        thorough: Option<Cursor>,
        progress: &impl Progress,
        work: &mut Work,
    ) -> Result<Option<Spot>, Cursor> {
        let mut spot = self.best_node(want, reach, work);
        if spot.is_none() && self.harvest(progress, work) {
            spot = self.best_node(want, reach, work);
        }
        let mut certain = false;
        if !work.is_capped() {
            (spot, certain) = match spot {
                Some(first) => (Some(first), true),
                None => self.best_run(want, reach),
            };
            spot = spot.map(|first| self.tighten(first, want, reach));
        }
        match thorough {
            _ if spot.is_some() || certain => Ok(spot),
            _ if work.is_spent() => Err(thorough.unwrap_or(Cursor::START)),
            Some(from) if work.is_capped() => self.sweep_merging(want, reach, from, progress, work),
            Some(_) => Ok(self.sweep(want, reach)),
            None => Ok(None),
        }
    }

    /// Whether a node is free, with a frontier within `reach`.
    pub(super) fn is_usable(&self, index: u32, reach: &impl Fn(Timeline) -> u64) -> bool {
        match self.node(index).list {
            list if list >= HOT => self.hot_is_usable(list - HOT, reach),
            list if list >= FIRST_PENDING => self.blocker(index, reach).is_none(),
            list => list == IDLE,
        }
    }

    pub(super) fn usable_hot(&self, reach: &impl Fn(Timeline) -> u64) -> impl Iterator<Item = u32> {
        self.hot_lists().filter(move |&hot| self.hot_is_usable(hot, reach))
    }

    fn hot_is_usable(&self, hot: u32, reach: &impl Fn(Timeline) -> u64) -> bool {
        let point = self.hot_point(hot);
        self.hot_bytes(hot) != 0 && point.epoch() <= reach(point.timeline())
    }

    /// A timeline on which a node in a tree is out of reach.
    fn blocker(&self, index: u32, reach: &impl Fn(Timeline) -> u64) -> Option<Timeline> {
        self.store.death(index, |death| {
            let mut points = death.points().iter();
            points.find(|point| point.epoch() > reach(point.timeline())).map(|at| at.timeline())
        })
    }

    pub(super) fn reach_in(&self, list: u32, reach: &impl Fn(Timeline) -> u64) -> [u64; 2] {
        let [first, second] = self.list(list).key;
        let on = |timeline| if timeline == Timeline::NONE { 0 } else { reach(timeline) };
        [on(first), on(second)]
    }

    /// The smallest node that serves the request, and the lowest of those.
    fn best_node(
        &mut self,
        want: Want,
        reach: &impl Fn(Timeline) -> u64,
        work: &mut Work,
    ) -> Option<Spot> {
        let padded = want.size + want.alignment.saturating_sub(self.granule);
        let mut best = None;
        for size in [want.size, padded] {
            for list in IDLE..self.list_count() {
                let found = self.smallest_in(list, size, reach, work);
                best = self.better(best, found, want);
            }
            for hot in self.usable_hot(reach) {
                best = self
                    .hot_near(hot, size)
                    .fold(best, |best, at| self.better(best, Some(at), want));
            }
            if padded == want.size {
                break;
            }
        }
        best
    }

    fn better(&self, best: Option<Spot>, other: Option<u32>, want: Want) -> Option<Spot> {
        let node =
            other.filter(|&node| best.is_none_or(|best| self.key(node) < self.key(best.node)));
        let spot = node.and_then(|node| {
            Some(Spot { node, address: want.within(self.node(node).start, self.end(node))? })
        });
        spot.or(best)
    }

    fn smallest_in(
        &mut self,
        list: u32,
        size: u64,
        reach: &impl Fn(Timeline) -> u64,
        work: &mut Work,
    ) -> Option<u32> {
        if self.list(list).root == NIL {
            return None;
        }
        let seek = Seek::at_least(size, self.reach_in(list, reach));
        loop {
            let index = self.seek(self.list(list).root, &seek, &mut work.per_search())?;
            match self.blocker(index, reach) {
                None => return Some(index),
                // Reach only grows, but a failure can take it back between two looks.
                Some(blocker) if self.list(list).key.contains(&blocker) => return None,
                Some(blocker) if work.spend() => self.watch(index, blocker),
                Some(_) => return None,
            }
        }
    }

    pub(super) fn cursor(&self, node: u32, steps: u32) -> Cursor {
        Cursor { node, steps, start: self.node(node).start }
    }

    /// The cursor's node, or the start of the ring if that has been merged away.
    pub(super) fn resume(&self, cursor: Cursor) -> u32 {
        let node = self.node(cursor.node);
        let valid = cursor.node != NIL && node.list >= EDGE && node.start == cursor.start;
        if valid { cursor.node } else { RING }
    }
}
