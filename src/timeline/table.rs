//! The process's timelines. One table serves every device, so a point means the same to every pool.

use std::sync::Arc;

use super::{Completed, Driver, Point, Progress, Slot, Timeline};
use crate::sync::Segments;
use crate::sync::shim::Ordering::Relaxed;
use crate::sync::shim::{Mutex, Padded, global};
use crate::{Deadline, Error, ErrorKind, Result};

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
    slots: Segments<Padded<Slot>>,
    /// For each kind: how many slots it has had, and those that are vacant.
    vacancies: Mutex<[(u32, Vec<Timeline>); 2]>,
}

global!(SLOTS: Slots = Slots::default());

#[derive(Clone, Copy, Debug)]
pub struct Table;

impl Table {
    pub fn claim(kind: Kind) -> Result<(Timeline, &'static Slot)> {
        let mut vacancies = SLOTS.vacancies.lock();
        let (made, vacant) = &mut vacancies[kind as usize];
        let timeline = match vacant.pop() {
            Some(timeline) => timeline,
            None if *made < 1 << 30 => {
                *made += 1;
                Timeline(Timeline::OWN + 2 * (*made - 1) + kind as u32)
            }
            None => return Err(Error::fixed(ErrorKind::OutOfMemory, "too many timelines")),
        };
        let slot = &SLOTS.slots.get_or_grow(timeline.0 - Timeline::OWN).0;
        slot.begin();
        Ok((timeline, slot))
    }

    /// Hands a slot on. Every epoch that anything names on it must have completed. One that has
    /// failed keeps its tenant, so that the failure stays visible.
    pub fn vacate(timeline: Timeline) {
        let (Some(kind), Some(slot)) = (timeline.kind(), Self::slot(timeline)) else { return };
        slot.set_driver(None);
        if !slot.completed.has_failed() {
            SLOTS.vacancies.lock()[kind as usize].1.push(timeline);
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
        timeline.kind()?;
        SLOTS.slots.get(timeline.0 - Timeline::OWN).map(|slot| &slot.0)
    }
}

impl Progress for Table {
    #[inline]
    fn of(&self, timeline: Timeline) -> Option<&Completed> {
        Self::slot(timeline).map(|slot| &slot.completed)
    }

    fn is_gated(&self, point: Point) -> bool {
        Self::slot(point.timeline()).is_none_or(|slot| slot.waitable.load(Relaxed) < point.epoch())
    }
}
