//! Posts on their way to the dispatcher. Making one takes no lock and no memory.
//!
//! Each job has a cell. Whoever sets the cell's [`POSTED`] bit pushes it on the inbox, and whoever
//! takes it from there clears the bit, so a cell is in the inbox once at most.

use super::Job;
use crate::sync::shim::Ordering::{AcqRel, Relaxed};
use crate::sync::shim::{AtomicU32, AtomicU64};
use crate::sync::{Inbox, Segments};

const POSTED: u64 = 1;

#[derive(Default)]
struct Cell {
    /// The serial number of its job, or 0 for none, and below that [`POSTED`].
    word: AtomicU64,
    link: AtomicU32,
}

#[derive(Default)]
pub struct Mailbox {
    cells: Segments<Cell>,
    inbox: Inbox,
}

/// The cells that no job has. Borrowing it is what admits one thread at a time to all but `post`.
#[derive(Default)]
pub struct Vacancies {
    cells: Vec<u32>,
    cells_made: u32,
    jobs_made: u64,
}

impl Mailbox {
    /// Returns whether the dispatcher has to be told.
    pub fn post(&self, job: Job) -> bool {
        let Some(cell) = self.cells.get(job.index) else { return false };
        let mut word = cell.word.load(Relaxed);
        while word >> 1 == job.serial {
            // AcqRel: pairs with `take`. It writes even if the bit is set, so that the run which this
            // post shares sees what came before it.
            match cell.word.compare_exchange(word, word | POSTED, AcqRel, Relaxed) {
                Ok(_) if word & POSTED != 0 => break,
                Ok(_) => {
                    self.inbox.push(job.index, &cell.link);
                    return true;
                }
                Err(now) => word = now,
            }
        }
        false
    }

    pub fn open(&self, vacancies: &mut Vacancies) -> Job {
        let index = vacancies.cells.pop().unwrap_or_else(|| {
            vacancies.cells_made += 1;
            vacancies.cells_made
        });
        vacancies.jobs_made += 1;
        let old = self.cells.get_or_grow(index).word.swap(vacancies.jobs_made << 1, Relaxed);
        debug_assert_eq!(old, 0, "a vacant cell has no job, and is not in the inbox");
        Job { serial: vacancies.jobs_made, index }
    }

    /// Refuses further posts. A cell that is on its way through the inbox is vacated by `take`.
    pub fn close(&self, job: Job, vacancies: &mut Vacancies) {
        let old = self.cells.get_or_grow(job.index).word.swap(0, Relaxed);
        debug_assert_eq!(old >> 1, job.serial, "a job is closed once");
        if old & POSTED == 0 {
            vacancies.cells.push(job.index);
        }
    }

    /// The jobs that have been posted, newest first.
    pub fn take(&self, vacancies: &mut Vacancies) -> Vec<Job> {
        let (mut next, mut posted) = (self.inbox.take(), Vec::new());
        while next != 0 {
            let (index, cell) = (next, self.cells.get_or_grow(next));
            next = cell.link.load(Relaxed);
            // AcqRel: pairs with `post`, which may write the link again from here on.
            match cell.word.fetch_and(!POSTED, AcqRel) >> 1 {
                0 => vacancies.cells.push(index),
                serial => posted.push(Job { serial, index }),
            }
        }
        posted
    }
}
