//! The list of a backing's pages, and the driver's calls that put them to sleep and wake them. All
//! of it is done under the ledger.
//!
//! The allocator never hears of it. To that, and to the budget, a page that sleeps is committed.
//!
//! ```text
//!          save            give back
//! awake ─────────▶ spent ─────────────▶ asleep
//!       ◀─────────       ◀─────────────
//!         restore           take again
//! ```

use std::collections::BTreeMap;

use super::backing::Backing;
use super::budget::Ledger;
use crate::Result;
use crate::backend::Slab;
use crate::range::Span;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Page {
    Awake,
    /// The driver has it mapped, perhaps without access, and its bytes mean nothing.
    Spent,
    Asleep,
}

#[derive(Default)]
pub struct Roll {
    /// By address. A retired place is here until it is unmapped. What a failed call has left is not.
    pages: BTreeMap<u64, Page>,
    /// What each run of pages held when it went to sleep, by its address.
    saved: BTreeMap<u64, Vec<u8>>,
}

impl Roll {
    pub fn set(&mut self, span: Span, page: u64, state: Page) {
        let addresses = (span.start..span.start + span.size).step_by(page as usize);
        self.pages.extend(addresses.map(|at| (at, state)));
    }

    pub fn remove_all(&mut self, span: Span) {
        while let Some((&at, _)) = self.pages.range(span.start..span.start + span.size).next() {
            self.pages.remove(&at);
        }
    }

    pub fn remove(&mut self, address: u64) -> Option<Page> {
        self.pages.remove(&address)
    }
}

/// Pages that lie side by side in one range.
struct Run {
    span: Span,
    range: Slab,
    offset: u64,
    page: u64,
}

impl Backing {
    pub(super) fn can_sleep(&self) -> bool {
        self.page.is_some() && self.memory.can_sleep()
    }

    /// The bytes in pages that sleep.
    pub(super) fn asleep(&self) -> u64 {
        let count = self.roll.lock().pages.values().filter(|&&page| page == Page::Asleep).count();
        count as u64 * self.page.unwrap_or(0)
    }

    fn runs(&self, state: Page) -> Vec<Run> {
        let Some(page) = self.page.filter(|_| self.can_sleep()) else { return Vec::new() };
        let (roll, mut runs) = (self.roll.lock(), Vec::<Run>::new());
        for (&start, _) in roll.pages.iter().filter(|&(_, &it)| it == state) {
            let Some((range, offset)) = self.locate(start) else { continue };
            match runs.last_mut() {
                Some(run) if run.range == range && run.offset + run.span.size == offset => {
                    run.span.size += page;
                }
                _ => {
                    let span = Span { node: 0, start, size: page };
                    runs.push(Run { span, range, offset, page });
                }
            }
        }
        runs
    }

    /// Copies every page to the host.
    ///
    /// # Safety
    ///
    /// Nothing touches the pages.
    pub(super) unsafe fn save(&self) -> Result<BTreeMap<u64, Vec<u8>>> {
        let save = |run: Run| {
            // SAFETY: the run is committed in a range of this memory, and nothing touches it.
            let bytes = unsafe { self.memory.save(&run.range, run.offset, run.span.size) }?;
            Ok((run.span.start, bytes))
        };
        self.runs(Page::Awake).into_iter().map(save).collect()
    }

    /// Marks every page as spent, and keeps `saved` for the wake.
    ///
    /// # Safety
    ///
    /// Nothing touches the pages until [`finish_waking`](Self::finish_waking).
    pub(super) unsafe fn spend(&self, saved: BTreeMap<u64, Vec<u8>>) {
        for run in self.runs(Page::Awake) {
            self.roll.lock().set(run.span, run.page, Page::Spent);
        }
        self.roll.lock().saved = saved;
    }

    /// Gives back the spent pages. One that the driver refuses stays spent.
    pub(super) fn give_back_spent(&self, ledger: &mut Ledger) -> Result<()> {
        let mut result = Ok(());
        for Run { span, range, offset, page } in self.runs(Page::Spent) {
            for at in (0..span.size).step_by(page as usize) {
                // SAFETY: a spent page is committed, and nothing touches it.
                result =
                    result.and(unsafe { self.memory.decommit(&range, offset + at) }.map(|()| {
                        self.roll.lock().pages.insert(span.start + at, Page::Asleep);
                        (ledger.asleep, ledger.decommits) =
                            (ledger.asleep + page, ledger.decommits + 1);
                    }));
            }
        }
        result
    }

    /// Commits the pages that sleep, which are then spent.
    pub(super) fn take_again(&self, ledger: &mut Ledger) -> Result<()> {
        self.runs(Page::Asleep).into_iter().try_for_each(|Run { span, range, offset, page }| {
            // SAFETY: the run lies in a range of this memory, and none of it is committed.
            let result = unsafe { self.memory.commit_run(&range, offset, span.size / page) };
            let size = result.as_ref().map_or_else(|it| it.left * page, |()| span.size);
            self.roll.lock().set(Span { size, ..span }, page, Page::Spent);
            (ledger.asleep, ledger.commits) = (ledger.asleep - size, ledger.commits + size / page);
            result.map_err(|unfinished| unfinished.error)
        })
    }

    /// Writes what was saved to the spent pages, or else zeros.
    ///
    /// # Safety
    ///
    /// [`take_again`](Self::take_again) has just committed all of them.
    pub(super) unsafe fn restore(&self) -> Result<()> {
        let runs = self.runs(Page::Spent);
        let roll = self.roll.lock();
        runs.into_iter().try_for_each(|Run { span, range, offset, .. }| {
            // No page is added during a sleep, so a run lies within one that was saved.
            let saved = roll.saved.range(..=span.start).next_back();
            let bytes = saved.and_then(|(start, bytes)| {
                bytes.get((span.start - start) as usize..)?.get(..span.size as usize)
            });
            // SAFETY: the run is newly committed, and nothing touches a spent page.
            unsafe { self.memory.restore(&range, offset, span.size, bytes) }
        })
    }

    /// After every backing's [`restore`](Self::restore) has succeeded.
    pub(super) fn finish_waking(&self) {
        let mut roll = self.roll.lock();
        roll.pages.values_mut().for_each(|page| *page = Page::Awake);
        roll.saved.clear();
    }
}
