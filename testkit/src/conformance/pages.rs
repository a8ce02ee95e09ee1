//! Checks of a backend's pages, with no pool above them: runs, and moves.

use fencepool::backend::{Memory, Slab};
use fencepool::{Error, Result};

use super::rig::Stop;

/// Reads and writes the first word of a page, through whatever can reach the memory.
pub trait Probe {
    /// Returns once the word has been written.
    fn write(&self, range: &Slab, offset: u64, value: u32) -> Result<()>;
    /// `None` if the memory has no bytes to read.
    fn read(&self, range: &Slab, offset: u64) -> Result<Option<u32>>;
}

/// Goes through host pointers, and touches nothing if there are none.
#[derive(Clone, Copy, Debug)]
pub struct Cpu;

impl Probe for Cpu {
    fn write(&self, range: &Slab, offset: u64, value: u32) -> Result<()> {
        // SAFETY: the checks probe only pages that they have mapped.
        range
            .host_pointer()
            .inspect(|at| unsafe { at.add(offset as usize).cast().write_volatile(value) });
        Ok(())
    }

    fn read(&self, range: &Slab, offset: u64) -> Result<Option<u32>> {
        // SAFETY: as above.
        Ok(range.host_pointer().map(|at| unsafe { at.add(offset as usize).cast().read_volatile() }))
    }
}

pub(super) type Check = (&'static str, fn(&Pages<'_>) -> Result<(), Stop>);

pub(super) const CHECKS: [Check; 3] = [
    ("each_page_of_a_run_goes_back_alone", each_page_of_a_run_goes_back_alone),
    ("moved_pages_are_the_same_at_both_places", moved_pages_are_the_same_at_both_places),
    ("a_page_lasts_until_its_last_mapping_goes", a_page_lasts_until_its_last_mapping_goes),
];

/// Two ranges of eight pages. Places are numbered through both.
pub(super) struct Pages<'a> {
    memory: &'a dyn Memory,
    probe: &'a dyn Probe,
    size: u64,
    ranges: [Slab; 2],
}

impl<'a> Pages<'a> {
    pub fn check(memory: &'a dyn Memory, probe: &'a dyn Probe, check: Check) -> Result<(), Stop> {
        let size = memory.page_size().ok_or(Stop::Lacks("pages"))?;
        let ranges = [memory.reserve(8 * size)?, memory.reserve(8 * size)?];
        assert!(ranges.iter().all(|it| it.address().is_none_or(|at| at.is_multiple_of(size))));
        let ended = check.1(&Self { memory, probe, size, ranges });
        if !matches!(ended, Err(Stop::Error(..))) {
            // SAFETY: each check leaves nothing mapped.
            ranges.into_iter().try_for_each(|range| unsafe { memory.unreserve(range) })?;
        }
        ended
    }

    fn at(&self, place: u64) -> (Slab, u64) {
        (self.ranges[place as usize / 8], place % 8 * self.size)
    }

    /// Commits a run, and writes to each page its place.
    fn commit(&self, first: u64, count: u64) -> Result<()> {
        let (range, offset) = self.at(first);
        // SAFETY: the checks commit only where nothing is mapped.
        unsafe { self.memory.commit_run(&range, offset, count) }.map_err(|it| it.error)?;
        (first..first + count).try_for_each(|place| self.write(place, place as u32))
    }

    fn remap(&self, from: &[u64], to: u64) -> Result<()> {
        let (from, (range, offset)): (Vec<_>, _) =
            (from.iter().map(|&it| self.at(it)).collect(), self.at(to));
        // SAFETY: the checks move only committed pages, to where nothing is mapped.
        unsafe { self.memory.remap(&from, &range, offset) }.map_err(|it| it.error)
    }

    fn decommit(&self, places: &[u64]) -> Result<()> {
        // SAFETY: they are committed, and the probe has finished.
        places
            .iter()
            .map(|&it| self.at(it))
            .try_for_each(|(range, at)| unsafe { self.memory.decommit(&range, at) })
    }

    fn unmap(&self, places: &[u64]) -> Result<()> {
        // SAFETY: they are retired, and the probe has finished.
        places
            .iter()
            .map(|&it| self.at(it))
            .try_for_each(|(range, at)| unsafe { self.memory.unmap(&range, at) })
    }

    fn write(&self, place: u64, value: u32) -> Result<()> {
        let (range, offset) = self.at(place);
        self.probe.write(&range, offset, value)
    }

    #[track_caller]
    fn assert_hold(&self, values: &[(u64, u32)]) -> Result<(), Error> {
        for &(place, value) in values {
            let (range, offset) = self.at(place);
            assert_eq!(
                self.probe.read(&range, offset)?.unwrap_or(value),
                value,
                "at place {place}"
            );
        }
        Ok(())
    }

    fn needing_moves(&self) -> Result<(), Stop> {
        self.memory.moves_pages().then_some(()).ok_or(Stop::Lacks("pages that move"))
    }
}

fn each_page_of_a_run_goes_back_alone(pages: &Pages<'_>) -> Result<(), Stop> {
    pages.commit(1, 4)?;
    pages.decommit(&[2, 3])?;
    pages.assert_hold(&[(1, 1), (4, 4)])?;
    pages.commit(2, 2)?;
    pages.commit(5, 0)?;
    pages.assert_hold(&[(1, 1), (2, 2), (3, 3), (4, 4)])?;
    Ok(pages.decommit(&[4, 1, 3, 2])?)
}

fn moved_pages_are_the_same_at_both_places(pages: &Pages<'_>) -> Result<(), Stop> {
    pages.needing_moves()?;
    pages.commit(1, 3)?;
    pages.commit(9, 1)?;
    pages.remap(&[3, 9, 1], 12)?;
    pages.assert_hold(&[(12, 3), (13, 9), (14, 1), (2, 2)])?;
    // As work that was pending does.
    pages.write(9, 90)?;
    pages.unmap(&[3, 9, 1])?;
    pages.assert_hold(&[(12, 3), (13, 90), (14, 1)])?;
    // An old place takes a new page, or the one that left it.
    pages.commit(9, 1)?;
    pages.remap(&[12], 3)?;
    pages.unmap(&[12])?;
    pages.assert_hold(&[(9, 9), (13, 90), (3, 3)])?;
    Ok(pages.decommit(&[2, 3, 9, 13, 14])?)
}

fn a_page_lasts_until_its_last_mapping_goes(pages: &Pages<'_>) -> Result<(), Stop> {
    pages.needing_moves()?;
    pages.commit(1, 1)?;
    pages.remap(&[1], 2)?;
    pages.remap(&[2], 10)?;
    pages.decommit(&[10])?;
    pages.unmap(&[2])?;
    pages.commit(10, 1)?;
    pages.assert_hold(&[(1, 1), (10, 10)])?;
    pages.unmap(&[1])?;
    Ok(pages.decommit(&[10])?)
}
