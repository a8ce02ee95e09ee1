//! What a release does for the recorder and the meter, without waiting or allocating (promise 6).
//!
//! 1. The recorder reads a shard's notes before it marks one, so a note is on the inbox once at most.
//! 2. A note is pushed before its reservation is released. So a free's row comes ahead of the row of
//!    whoever gets the memory next.

use super::super::Shard;
use super::super::meter::{Counted, Meter};
use crate::pool::Source;
use crate::sync::shim::Ordering::Relaxed;
use crate::sync::shim::{AtomicBool, AtomicU32, Mutex};
use crate::sync::{Inbox, Segments};
use crate::timeline::{Frontier, Point, Table};

/// One note for each of a shard's reservations, by index. The inbox has them one higher.
#[derive(Default)]
pub struct Notes {
    inbox: Inbox,
    notes: Segments<Note>,
}

#[derive(Default)]
struct Note {
    /// The release has something to do here, and whether a trace is among it. Both travel with the
    /// reservation, so they need no order of their own.
    is_marked: AtomicBool,
    is_traced: AtomicBool,
    /// Only the reservation's holder takes this lock.
    counted: Mutex<Option<Counted>>,
    link: AtomicU32,
    /// The release has it before the push, and the recorder after: neither waits.
    death: Mutex<Vec<Noted>>,
}

/// A point of a death frontier.
#[derive(Clone, Copy)]
pub struct Noted {
    pub point: Point,
    /// Whether its queue's latest work was in it.
    pub was_open: bool,
}

impl Shard {
    /// Has a reservation leave a note, with room for a frontier of `points`.
    pub(super) fn mark(&self, index: u32, points: usize) {
        let note = self.mark_note(index);
        let mut death = note.death.lock();
        death.clear();
        death.reserve(points);
        note.is_traced.store(true, Relaxed);
    }

    /// Keeps a reservation counted until its release.
    pub(in super::super) fn count(&self, index: u32, counted: Counted) {
        *self.mark_note(index).counted.lock() = Some(counted);
    }

    /// Changes the bytes that a reservation counts for, if it is counted. Only from its holder.
    pub(in super::super) fn recount(&self, index: u32, meter: &Meter, bytes: u64) {
        if let Some((_, note)) = self.marked(index)
            && let Some(counted) = &mut *note.counted.lock()
        {
            meter.recount(counted, bytes);
        }
    }

    fn mark_note(&self, index: u32) -> &Note {
        let note = self.notes.get_or_init(Box::default).notes.get_or_grow(index);
        note.is_marked.store(true, Relaxed);
        note
    }

    fn marked(&self, index: u32) -> Option<(&Notes, &Note)> {
        let notes = self.notes.get()?;
        Some((notes, notes.notes.get(index).filter(|note| note.is_marked.load(Relaxed))?))
    }

    /// Whether a reservation's release has to go through [`note`](Self::note).
    pub fn is_marked(&self, index: u32) -> bool {
        self.marked(index).is_some()
    }

    /// Only from the holder of the reservation, before it is released.
    pub fn note(&self, index: u32, death: &Frontier) {
        let Some((_, note)) = self.marked(index) else { return };
        self.note_for_trace(index, death);
        *note.counted.lock() = None;
        note.is_marked.store(false, Relaxed);
    }

    /// The same for one that stays live, and that a trace is to show as freed.
    pub fn note_for_trace(&self, index: u32, death: &Frontier) {
        let Some((notes, note)) = self.marked(index) else { return };
        if !note.is_traced.swap(false, Relaxed) {
            return;
        }
        note.death.lock().extend(death.points().iter().map(|&point| {
            let open = Table::slot(point.timeline()).map_or(0, |slot| slot.open());
            Noted { point, was_open: point.epoch() >= open }
        }));
        notes.inbox.push(index + 1, &note.link);
    }

    /// Takes the notes that have been left, oldest first.
    pub(super) fn read_notes(&self, mut read: impl FnMut(u32, &[Noted])) {
        let Some(Notes { inbox, notes }) = self.notes.get().map(|notes| &**notes) else { return };
        let at = |link: u32| Some((link.checked_sub(1)?, notes.get(link - 1)?));
        let chain =
            std::iter::successors(at(inbox.take()), |(_, note)| at(note.link.load(Relaxed)));
        for (index, note) in chain.collect::<Vec<_>>().into_iter().rev() {
            read(index, &note.death.lock());
        }
    }

    /// What a reservation of this shard goes back to.
    pub fn source(&self, index: u32) -> &dyn Source {
        match self.is_marked(index) {
            // SAFETY: `Noting` is a transparent wrapper.
            true => unsafe { &*std::ptr::from_ref(self).cast::<Noting>() },
            false => self,
        }
    }
}

/// A shard as the source of marked reservations, so that the others have nothing to check.
#[repr(transparent)]
struct Noting(Shard);

impl Source for Noting {
    unsafe fn release(&self, index: u32, death: Frontier) {
        self.0.note(index, &death);
        // SAFETY: the reservation is the wrapped shard's, and the caller gives it up.
        unsafe { self.0.release(index, death) };
    }

    fn shard(&self) -> Option<&Shard> {
        Some(&self.0)
    }
}
