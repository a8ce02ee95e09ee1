//! The process's timelines, and what becomes of them.
//!
//! No device can own this table. A [`Point`] is a plain value that any pool accepts, and
//! `Semaphore::new` makes a timeline with no device at all.
//!
//! Nor can anything tell when the last copy of a point has gone. So an id is handed on only if every
//! point that was given out has completed, which stays true under the next tenant. A timeline that
//! fails with one outstanding keeps its id for good, and its slot, which says how far it got.

use std::collections::VecDeque;
use std::sync::Arc;

use super::{Completed, Driver, Frontier, Point, Progress, Slot, Timeline};
use crate::sync::Segments;
use crate::sync::shim::Ordering::Relaxed;
use crate::sync::shim::{AtomicBool, AtomicU32, FULL_SIZE, Mutex, Padded, global};
use crate::{Deadline, Error, ErrorKind, Result};

/// How many timelines that have failed and gone are left as they were, with the cause for the events
/// and buffers that outlive them. An error's text has no limit, so this is what bounds the memory.
const FAILURES_KEPT: usize = if FULL_SIZE { 256 } else { 0 };
/// How many timelines that have no handle any more a queue remembers being ordered after. Each costs
/// time in every later wait, and the older it is, the less memory is left that it could unlock.
const DEPARTED_KEPT: usize = 32;
/// A semaphore's slot is not handed on beyond this epoch, which leaves the next nearly all its values
/// exact.
const WORN_OUT: u64 = 1 << 48;

/// A slot keeps its kind for ever, and the id shows it: queues are even, semaphores odd.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Queue,
    Semaphore,
}

impl Timeline {
    #[inline]
    pub(crate) fn kind(self) -> Option<Kind> {
        let kind = if self.0.is_multiple_of(2) { Kind::Queue } else { Kind::Semaphore };
        (Self::OWN..Self::NONE.0).contains(&self.0).then_some(kind)
    }
}

#[derive(Default)]
struct Slots {
    /// One array for each kind, so that the ids which one has used up cost the other nothing.
    slots: [Segments<Slot>; 2],
    /// The rest is written, and stays off the lines that every reader of progress needs.
    tenancy: Padded<Mutex<Tenancy>>,
    departures: Padded<AtomicU32>,
}

#[derive(Default)]
struct Tenancy {
    /// For each kind: how many slots it has had, and those that are vacant.
    vacancies: [(u32, Vec<Timeline>); 2],
    /// The latest timelines to have failed and gone, oldest first, each with its last awaited epoch.
    failed: VecDeque<(Timeline, &'static Slot, u64)>,
}

global!(SLOTS: Slots = Slots::default());

// It is set ahead of the failure, so whatever shows a thread the failure shows it this too.
global!(ANY_HAS_FAILED: AtomicBool = AtomicBool::new(false));

#[derive(Clone, Copy, Debug)]
pub struct Table;

impl Table {
    pub fn claim(kind: Kind) -> Result<(Timeline, &'static Slot)> {
        let mut tenancy = SLOTS.tenancy.0.lock();
        let (made, vacant) = &mut tenancy.vacancies[kind as usize];
        let timeline = match vacant.pop() {
            Some(timeline) => timeline,
            None if *made < 1 << 30 => {
                *made += 1;
                Timeline(Timeline::OWN + 2 * (*made - 1) + kind as u32)
            }
            None => return Err(Error::fixed(ErrorKind::OutOfMemory, "too many timelines")),
        };
        let slot = SLOTS.slots[kind as usize].get_or_grow((timeline.0 - Timeline::OWN) / 2);
        slot.begin();
        Ok((timeline, slot))
    }

    pub(super) fn note_failure() {
        ANY_HAS_FAILED.store(true, Relaxed);
    }

    /// Notes that a timeline has lost its last handle. Its work may still be under way.
    pub fn depart(timeline: Timeline) {
        let number = SLOTS.departures.0.fetch_add(1, Relaxed).wrapping_add(1);
        Self::slot(timeline).inspect(|slot| slot.departure.store(number.max(1), Relaxed));
    }

    /// Ends a tenancy. Every epoch that anything names must have completed, or the slot have failed.
    pub fn vacate(timeline: Timeline) {
        Self::vacate_beyond(timeline, 0);
    }

    /// The same, though queues may have waited in vain for epochs up to `awaited`. No memory waits
    /// for those, and no point on them has been given out, so the next tenant can start beyond them.
    ///
    /// That is put off until [`FAILURES_KEPT`] others have failed. Meanwhile they still read as
    /// gates, which keeps the pool from ordering a sound queue after one that is about to fail.
    pub fn vacate_beyond(timeline: Timeline, awaited: u64) {
        let Some(slot) = Self::slot(timeline) else { return };
        slot.end();
        if !slot.completed.has_failed() && slot.completed.epoch() >= awaited {
            return Self::hand_on(timeline, slot);
        }
        let mut tenancy = SLOTS.tenancy.0.lock();
        tenancy.failed.push_back((timeline, slot, awaited));
        let oldest = (tenancy.failed.len() > FAILURES_KEPT).then(|| tenancy.failed.pop_front());
        drop(tenancy);
        if let Some((timeline, slot, awaited)) = oldest.flatten() {
            slot.advance(awaited);
            Self::hand_on(timeline, slot);
        }
    }

    /// Offers a slot to the next tenant, or shrinks it if it can have none.
    fn hand_on(timeline: Timeline, slot: &Slot) {
        match timeline.kind().filter(|_| !slot.completed.has_failed()) {
            Some(kind) if kind == Kind::Queue || slot.completed.epoch() < WORN_OUT => {
                SLOTS.tenancy.0.lock().vacancies[kind as usize].1.push(timeline);
            }
            _ => slot.shrink(),
        }
    }

    /// Keeps what somebody is known to be ordered after from growing with every timeline that has
    /// come and gone. It drops the points that have completed, and those on departed timelines but
    /// for the latest. To know less is only stricter, so this is never for a death frontier.
    ///
    /// A semaphore's point stays while it is gated, since that is how a queue knows of the gate.
    pub fn condense(known: &mut Frontier) {
        Self.prune(known);
        if known.points().len() <= DEPARTED_KEPT {
            return;
        }
        let now = SLOTS.departures.0.load(Relaxed);
        let age = |point: Point| {
            let departure = Self::slot(point.timeline())?.departure.load(Relaxed);
            let is_gate = point.timeline().kind() == Some(Kind::Semaphore)
                && Self.waitable(point.timeline()) < point.epoch();
            // One that has departed since `now` was read comes out negative, and so the youngest.
            (departure != 0 && !is_gate).then(|| now.wrapping_sub(departure).cast_signed())
        };
        let mut ages: Vec<_> = known.points().iter().filter_map(|&point| age(point)).collect();
        if ages.len() > DEPARTED_KEPT {
            let too_old = *ages.select_nth_unstable(DEPARTED_KEPT).1;
            known.rewrite(|point| if age(point) >= Some(too_old) { 0 } else { point.epoch() });
        }
    }

    /// Blocks until `point` has completed.
    pub fn wait(point: Point, deadline: Deadline) -> Result<()> {
        let unknown = Error::fixed(ErrorKind::Failed, "nobody can signal this timeline");
        Self::slot(point.timeline()).ok_or(unknown)?.wait(point.epoch(), deadline)
    }

    pub fn driver(timeline: Timeline) -> Option<Arc<dyn Driver>> {
        Self::slot(timeline)?.driver()
    }

    #[inline]
    pub fn slot(timeline: Timeline) -> Option<&'static Slot> {
        SLOTS.slots[timeline.kind()? as usize].get((timeline.0 - Timeline::OWN) / 2)
    }
}

impl Progress for Table {
    #[inline]
    fn of(&self, timeline: Timeline) -> Option<&Completed> {
        Self::slot(timeline).map(|slot| &slot.completed)
    }

    /// The fast paths ask this, so it looks at no slot until some timeline has failed.
    #[inline]
    fn has_failed(&self, timeline: Timeline) -> bool {
        match timeline.kind() {
            Some(_) if !ANY_HAS_FAILED.load(Relaxed) => false,
            _ => self.state(timeline).0,
        }
    }

    fn waitable(&self, timeline: Timeline) -> u64 {
        Self::slot(timeline).map_or(0, |slot| slot.waitable.load(Relaxed))
    }
}
