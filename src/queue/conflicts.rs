//! Orders each use of some bytes after the uses that it conflicts with, as cudarc requires.
//!
//! The pool is told of a use before its work is enqueued, and never hears when that has happened. So a
//! use is *open* at first, and stands for all that its stream has at any time. It *ends*, at its
//! stream's open epoch, when somebody has a borrow that excludes it: its work has been enqueued by then.

use std::ops::Range;

use crate::timeline::{Progress, Table};
use crate::tuning::USES_APART;
use crate::{Frontier, Point, Queue, Result};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Access {
    Read,
    Write,
}

impl Access {
    pub fn conflicts_with(self, other: Self) -> bool {
        self.max(other) == Self::Write
    }
}

/// Addresses.
pub type Bytes = Range<u64>;

pub fn overlap(one: &Bytes, other: &Bytes) -> bool {
    one.start.max(other.start) < one.end.min(other.end)
}

/// The timelines that uses are on: those of queues, or the branches of one capture.
pub trait Clock {
    /// The point that covers all work so far on the timeline of `since`.
    fn until_now(&self, since: Point) -> Point;
    fn is_complete(&self, point: Point) -> bool;
}

impl Clock for Table {
    fn until_now(&self, since: Point) -> Point {
        let slot = Self::slot(since.timeline());
        slot.map_or(since, |slot| since.timeline().at(slot.until_now(since.epoch())))
    }

    fn is_complete(&self, point: Point) -> bool {
        Progress::is_complete(self, point)
    }
}

#[derive(Clone, Debug)]
struct Use {
    bytes: Bytes,
    access: Access,
    /// Its end, or any point of its timeline while it is open.
    at: Point,
    is_open: bool,
}

impl Use {
    fn is_like(&self, other: &Self) -> bool {
        (self.access, self.at.timeline()) == (other.access, other.at.timeline())
    }

    /// Makes it stand for `other` too, and for the bytes between them, which is only stricter.
    fn absorb(&mut self, other: &Self) {
        self.bytes = self.bytes.start.min(other.bytes.start)..self.bytes.end.max(other.bytes.end);
        self.at = self.at.timeline().at(self.at.epoch().max(other.at.epoch()));
        self.is_open |= other.is_open;
    }
}

/// For each byte: the last write, and the reads since.
#[derive(Debug, Default)]
pub struct Order(Vec<Use>);

impl Order {
    /// Every use follows `birth`.
    pub fn born(bytes: Bytes, birth: Point) -> Self {
        Self(vec![Use { bytes, access: Access::Write, at: birth, is_open: false }])
    }

    /// Sets apart what lies in `bytes` of the uses that `which` picks, and keeps it if `visit` says so.
    fn within(
        &mut self,
        bytes: &Bytes,
        which: impl Fn(&Use) -> bool,
        mut visit: impl FnMut(&mut Use) -> bool,
    ) {
        for at in (0..self.0.len()).rev() {
            let whole = self.0[at].clone();
            if !overlap(&whole.bytes, bytes) || !which(&whole) {
                continue;
            }
            let Range { start, end } = whole.bytes;
            self.0[at].bytes = start.max(bytes.start)..end.min(bytes.end);
            if !visit(&mut self.0[at]) {
                self.0.swap_remove(at);
            }
            let rest = [start..bytes.start, bytes.end..end].into_iter().filter(|it| !it.is_empty());
            self.0.extend(rest.map(|bytes| Use { bytes, ..whole }));
        }
    }

    fn end_where(
        &mut self,
        bytes: &Bytes,
        clock: &impl Clock,
        which: impl Fn(&Use) -> bool,
    ) -> Frontier {
        let is_open = |it: &Use| it.is_open && which(it);
        self.within(bytes, is_open, |it| {
            (it.at, it.is_open) = (clock.until_now(it.at), false);
            true
        });
        let ended = self.0.iter().filter(|it| overlap(&it.bytes, bytes) && which(it));
        ended.map(|it| it.at).collect()
    }

    /// Ends the uses that conflict with the caller's borrow of `bytes`, and returns their ends.
    pub fn end(&mut self, bytes: &Bytes, access: Access, clock: &impl Clock) -> Frontier {
        let ends = self.end_where(bytes, clock, |it| it.access.conflicts_with(access));
        self.thin(clock);
        ends
    }

    /// Notes a use on the timeline of `now`, which `follow` orders after a point of another.
    pub fn declare(
        &mut self,
        (bytes, access): (&Bytes, Access),
        (now, clock): (Point, &impl Clock),
        follow: impl Fn(Point) -> Result<()>,
    ) -> Result<()> {
        let mut new = Use { bytes: bytes.clone(), access, at: now, is_open: true };
        let is_ahead =
            |it: &Use| it.access.conflicts_with(access) && it.at.timeline() != now.timeline();
        self.end_where(bytes, clock, is_ahead).points().iter().try_for_each(|&end| follow(end))?;
        self.within(bytes, |it| access == Access::Write || it.is_like(&new), |_| false);
        self.0.retain(|it| {
            let touches = it.bytes.end == new.bytes.start || it.bytes.start == new.bytes.end;
            let merges = touches && it.is_open && it.is_like(&new);
            if merges {
                new.absorb(it);
            }
            !merges
        });
        self.0.push(new);
        self.thin(clock);
        Ok(())
    }

    /// The same on a queue.
    pub fn declare_on(&mut self, queue: &Queue, bytes: &Bytes, access: Access) -> Result<()> {
        self.declare((bytes, access), (queue.now(), &Table), |end| queue.order_after(end))
    }

    fn thin(&mut self, clock: &impl Clock) {
        if self.0.len() <= USES_APART {
            return;
        }
        let end = |it: &Use| if it.is_open { clock.until_now(it.at) } else { it.at };
        self.0.retain(|it| !clock.is_complete(end(it)));
        if self.0.len() > USES_APART / 2 {
            for old in std::mem::take(&mut self.0) {
                match self.0.iter_mut().find(|it| it.is_like(&old)) {
                    Some(like) => like.absorb(&old),
                    None => self.0.push(old),
                }
            }
        }
    }
}
