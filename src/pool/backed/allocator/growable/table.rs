//! What is at each page of the growable buffers' ranges. It calls no driver.
//!
//! ```text
//! | live | live | live | pending | idle | retired | hole | hole |
//! |<-- the buffer ---->|<-- what a shrink has left, or nothing ->|
//! ```

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use crate::range::{Claim, Pending, Totals};
use crate::timeline::{Frontier, Progress, Reach, Table, Timeline};
use crate::{Error, ErrorKind, Result};

const SPOILT: Error = Error::fixed(
    ErrorKind::Quarantined,
    "failed work or a failed driver call has spoilt the addresses that the buffer would grow into",
);

/// A place that is neither live, idle nor a hole.
pub enum Busy {
    Pending(Frontier),
    /// Its page has moved, and stays mapped here too until the frontier has completed.
    Retired(Frontier),
    /// It has a page that is never used again.
    Quarantined,
    /// It has no page of its own, and can never be given one.
    Barred,
}

/// What a growth finds in its way.
#[derive(Default)]
pub struct Way {
    pub holes: Vec<Range<u64>>,
    /// The bytes in holes and retired places.
    pub missing: u64,
    /// Some place is retired, or waits for work that is out of reach.
    pub is_blocked: bool,
}

struct Virtual {
    size: u64,
    /// A buffer has it. Otherwise it is kept for the next of its size, until a trim.
    is_owned: bool,
}

pub struct Pages {
    page: u64,
    /// By their first address.
    ranges: BTreeMap<u64, Virtual>,
    /// By index: a buffer's pages, or those of a growth that has not joined its buffer yet.
    live: BTreeMap<u32, Range<u64>>,
    /// For each range that is owned, its buffer's index.
    buffers: BTreeSet<u32>,
    vacant: Vec<u32>,
    idle: BTreeSet<u64>,
    busy: BTreeMap<u64, Busy>,
    growths: u64,
}

fn is_within(death: &Frontier, reach: &Reach<'_, Table>) -> bool {
    death.points().iter().all(|&point| reach.covers(point))
}

impl Pages {
    pub fn new(page: u64) -> Self {
        let (ranges, live, buffers, vacant, idle, busy) = Default::default();
        Self { page, ranges, live, buffers, vacant, idle, busy, growths: 0 }
    }

    pub fn each(&self, span: Range<u64>) -> impl Iterator<Item = u64> + use<> {
        span.step_by(self.page as usize)
    }

    pub fn span(&self, index: u32) -> Range<u64> {
        self.live.get(&index).cloned().unwrap_or(0..0)
    }

    /// The addresses that a buffer would take with `bytes` more.
    pub fn window(&self, index: u32, bytes: u64) -> Range<u64> {
        let end = self.span(index).end;
        end..end + bytes
    }

    /// Index 0 would end the inbox's chain.
    fn hand_out(&mut self, span: Range<u64>) -> u32 {
        let index = self.vacant.pop().unwrap_or(self.live.len() as u32 + 1);
        self.live.insert(index, span);
        index
    }

    fn take_back(&mut self, index: u32) -> Range<u64> {
        self.vacant.push(index);
        self.live.remove(&index).unwrap_or(0..0)
    }

    /// Gives a range to a new, empty buffer.
    pub fn own(&mut self, start: u64, size: u64) -> u32 {
        self.ranges.insert(start, Virtual { size, is_owned: true });
        let index = self.hand_out(start..start);
        self.buffers.insert(index);
        index
    }

    fn unowned(&self) -> impl Iterator<Item = Range<u64>> {
        let unowned = self.ranges.iter().filter(|(_, range)| !range.is_owned);
        unowned.map(|(&start, range)| start..start + range.size)
    }

    fn is_owned(&self, at: u64) -> bool {
        self.ranges.range(..=at).next_back().is_some_and(|(_, range)| range.is_owned)
    }

    /// The unowned range of `size` bytes with the most pages, among those that hold up no growth.
    pub fn vacancy(&self, size: u64, reach: &Reach<'_, Table>) -> Option<u64> {
        let is_clear = |busy: &Busy| matches!(busy, Busy::Pending(it) if is_within(it, reach));
        let pages = |it: &Range<u64>| {
            self.idle.range(it.clone()).count() + self.busy.range(it.clone()).count()
        };
        (self.unowned().filter(|range| range.end - range.start == size))
            .filter(|range| self.busy.range(range.clone()).all(|(_, busy)| is_clear(busy)))
            .max_by_key(pages)
            .map(|range| range.start)
    }

    /// Forgets the unowned ranges that nothing is mapped in, and returns their first addresses.
    pub fn remove_empty_ranges(&mut self) -> Vec<u64> {
        let is_empty = |it: &Range<u64>| {
            self.idle.range(it.clone()).next().is_none()
                && self.busy.range(it.clone()).next().is_none()
        };
        let starts: Vec<_> = self.unowned().filter(is_empty).map(|range| range.start).collect();
        starts.iter().for_each(|start| _ = self.ranges.remove(start));
        starts
    }

    /// Says what is at a place that is not live. `None` is a hole.
    pub fn set(&mut self, at: u64, busy: Option<Busy>) {
        self.idle.remove(&at);
        self.busy.remove(&at);
        match busy {
            Some(Busy::Pending(death)) if death.points().is_empty() => _ = self.idle.insert(at),
            _ => self.busy.extend(busy.map(|busy| (at, busy))),
        }
    }

    pub fn free(&mut self, span: Range<u64>, death: &Frontier) {
        self.each(span).for_each(|at| self.set(at, Some(Busy::Pending(death.clone()))));
    }

    pub fn release(&mut self, index: u32, death: &Frontier) {
        let span = self.take_back(index);
        if self.buffers.remove(&index) {
            self.ranges.entry(span.start).and_modify(|range| range.is_owned = false);
        }
        self.free(span, death);
    }

    /// Frees all but the first `size` bytes of a buffer.
    pub fn cut(&mut self, index: u32, size: u64, death: &Frontier) {
        let Range { start, end } = self.span(index);
        self.live.insert(index, start..start + size);
        self.free(start + size..end, death);
    }

    /// Adds a growth to the buffer that it was claimed for.
    pub fn join(&mut self, index: u32, growth: u32) {
        let end = self.take_back(growth).end;
        self.live.entry(index).and_modify(|span| span.end = end);
    }

    /// Files the pending pages whose work has completed or failed.
    pub fn harvest(&mut self) {
        self.busy.retain(|&at, busy| {
            let Busy::Pending(death) = busy else { return true };
            match Table.prune_unless_lost(death) {
                true => *busy = Busy::Quarantined,
                false if death.points().is_empty() => return !self.idle.insert(at),
                false => {}
            }
            true
        });
    }

    /// The retired places whose work has completed. It bars those whose work has failed.
    pub fn ripe(&mut self) -> Vec<u64> {
        let mut ripe = Vec::new();
        for (&at, busy) in &mut self.busy {
            let Busy::Retired(death) = busy else { continue };
            match Table.prune_unless_lost(death) {
                true => *busy = Busy::Barred,
                false => ripe.extend(death.points().is_empty().then_some(at)),
            }
        }
        ripe
    }

    pub fn way(&self, window: Range<u64>, reach: &Reach<'_, Table>) -> Result<Way> {
        let mut way = Way::default();
        for at in self.each(window).filter(|at| !self.idle.contains(at)) {
            match self.busy.get(&at) {
                Some(Busy::Pending(death)) => way.is_blocked |= !is_within(death, reach),
                Some(Busy::Retired(_)) => {
                    (way.missing, way.is_blocked) = (way.missing + self.page, true);
                }
                Some(Busy::Quarantined | Busy::Barred) => return Err(SPOILT),
                None => {
                    way.missing += self.page;
                    match way.holes.last_mut().filter(|hole| hole.end == at) {
                        Some(hole) => hole.end += self.page,
                        None => way.holes.push(at..at + self.page),
                    }
                }
            }
        }
        Ok(way)
    }

    /// Reserves a window, if all of it is free and within reach.
    pub fn claim(&mut self, window: Range<u64>, reach: &Reach<'_, Table>) -> Option<Claim> {
        self.way(window.clone(), reach).ok().filter(|it| it.missing == 0 && !it.is_blocked)?;
        let mut birth = Frontier::new();
        for at in self.each(window.clone()) {
            self.idle.remove(&at);
            if let Some(Busy::Pending(death)) = self.busy.remove(&at) {
                birth.join(&death);
            }
        }
        self.growths += 1;
        Some(Claim { address: window.start, index: self.hand_out(window), birth, fresh: false })
    }

    /// The idle pages outside `keep`. Those that no buffer can grow into come first.
    pub fn idle(&self, keep: &Range<u64>) -> impl Iterator<Item = u64> {
        let owned = self.idle.iter().rev().copied().filter(|&at| self.is_owned(at));
        self.orphans().chain(owned).filter(|at| !keep.contains(at))
    }

    /// The idle pages of unowned ranges.
    pub fn orphans(&self) -> impl Iterator<Item = u64> {
        self.unowned().flat_map(|range| self.idle.range(range).rev().copied())
    }

    /// The free pages within reach and outside `keep`, in the order in which to move them.
    pub fn movable(&self, reach: &Reach<'_, Table>, keep: &Range<u64>) -> Vec<(u64, Frontier)> {
        let pending = self.busy.iter().rev().filter_map(|(&at, busy)| match busy {
            Busy::Pending(it) if is_within(it, reach) && !keep.contains(&at) => {
                Some((at, it.clone()))
            }
            _ => None,
        });
        let mut pending: Vec<_> = pending.collect();
        pending.sort_by_key(|&(at, _)| self.is_owned(at));
        self.idle(keep).map(|at| (at, Frontier::new())).chain(pending).collect()
    }

    /// What the pending pages and the retired places wait for, on each timeline.
    pub fn pending(&self) -> impl Iterator<Item = Pending> + use<> {
        let mut all = BTreeMap::<Timeline, Pending>::new();
        for busy in self.busy.values() {
            let (death, bytes) = match busy {
                Busy::Pending(death) => (death, self.page),
                Busy::Retired(death) => (death, 0),
                _ => continue,
            };
            // A place is unmapped only under the ledger, so its frontier may be out of date.
            let is_settled = |point| Table.is_complete(point) || Table.is_lost(point);
            for &next in death.points().iter().filter(|&&it| bytes != 0 || !is_settled(it)) {
                let sum = all.entry(next.timeline()).or_insert(Pending { next, last: 0, bytes: 0 });
                sum.next = next.timeline().at(next.epoch().min(sum.next.epoch()));
                (sum.last, sum.bytes) = (sum.last.max(next.epoch()), sum.bytes + bytes);
            }
        }
        all.into_values()
    }

    pub fn totals(&self) -> Totals {
        let bytes = |is: fn(&Busy) -> bool| {
            self.busy.values().filter(|it| is(it)).count() as u64 * self.page
        };
        Totals {
            reservations: self.live.len() as u64,
            reserved: self.live.values().map(|span| span.end - span.start).sum(),
            idle: self.idle.len() as u64 * self.page,
            pending: bytes(|busy| matches!(busy, Busy::Pending(_))),
            quarantined: bytes(|busy| matches!(busy, Busy::Quarantined)),
            handed_out: self.growths,
            ..Totals::default()
        }
    }
}
