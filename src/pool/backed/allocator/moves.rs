//! Moving pages. When nothing more can be committed, the free pages that lie in gaps too small for a
//! request are mapped again, side by side, where it needs them.
//!
//! 1. A page moves while it is still pending, and is pending at its new place. So the request waits
//!    for it on the device if need be, and the host does not stall. No live buffer moves.
//! 2. Its old place is *retired*: out of use, and still mapped, until that work has completed.
//! 3. The driver keeps a page until its last mapping goes. So retired places are unmapped before any
//!    page is given back.

use super::super::backing::{Backing, Denial, NO_METADATA};
use super::{Demand, Heap};
use crate::Result;
use crate::backend::Unfinished;
use crate::range::{Moving, Span};
use crate::timeline::{Progress, Table};

impl Heap {
    /// Moves pages into the place that needs the fewest, until it lacks only `headroom` bytes.
    /// Returns whether it did.
    pub(super) fn move_pages(
        &self,
        backing: &Backing,
        demand: &Demand<'_>,
        headroom: u64,
    ) -> Result<bool, Denial> {
        let Some((page, reach)) = backing.page.zip(demand.reach) else { return Ok(false) };
        let gathered = self.with(&Table, |ranges| {
            ranges.harvest(&Table);
            let plan = demand.plan(ranges, page, &reach)?;
            let bytes = plan.bytes.checked_sub(headroom & !(page - 1)).filter(|&it| it != 0)?;
            Some((ranges.gather(bytes, page, &reach, &plan.window)?, plan.pages))
        });
        let Some((mut sources, holes)) = gathered else { return Ok(false) };
        let result =
            holes.into_iter().try_for_each(|hole| self.fill_from(backing, hole, &mut sources));
        let put_back = |ranges: &mut _, it: Moving| {
            crate::range::Ranges::restore(ranges, it.span, it.death, &Table)
        };
        self.with(&Table, |ranges| sources.into_iter().for_each(|it| put_back(ranges, it)));
        result.map(|()| true)
    }

    /// Maps pages from the end of `sources` at the start of `hole`, in one step.
    fn fill_from(
        &self,
        backing: &Backing,
        hole: Span,
        sources: &mut Vec<Moving>,
    ) -> Result<(), Denial> {
        let (mut moving, mut size) = (Vec::new(), 0);
        while size < hole.size
            && let Some(source) = sources.last_mut()
        {
            let part = source.span.size.min(hole.size - size);
            let Some(span) = self.with(&Table, |it| it.split_off(&mut source.span, part)) else {
                break;
            };
            moving.push(Moving { span, death: source.death.clone() });
            sources.pop_if(|source| source.span.size == 0);
            size += part;
        }
        if size == 0 {
            return Ok(());
        }
        let withdrawn = self.with(&Table, |ranges| ranges.withdraw(Span { size, ..hole }));
        let Some(mut place) = withdrawn.map(|node| Span { node, size, ..hole }) else {
            sources.extend(moving);
            return Err(Denial::Failed(NO_METADATA));
        };
        // SAFETY: the sources are committed and the place is not, and both are withdrawn.
        if let Err(Unfinished { error, left, .. }) = unsafe { backing.remap(&moving, place.start) }
        {
            sources.extend(moving);
            // Places that the driver would not unmap again stay withdrawn.
            let unmapped = size - left * backing.page.unwrap_or(0);
            self.with(&Table, |ranges| {
                let hole =
                    (unmapped != 0).then(|| ranges.split_off(&mut place, unmapped)).flatten();
                hole.inspect(|hole| ranges.punch(hole.node, 0, 0));
            });
            return Err(Denial::of(error, size));
        }
        self.with(&Table, |ranges| {
            for Moving { span, death } in moving.iter().rev() {
                // With no node for the cut, the rest goes whole, and waits for all of them.
                let Some(part) = ranges.split_off(&mut place, span.size) else {
                    let all = moving.iter().flat_map(|it| it.death.points()).copied().collect();
                    return ranges.restore(place, all, &Table);
                };
                ranges.restore(part, death.clone(), &Table);
            }
        });
        backing.retired.lock().extend(moving);
        Ok(())
    }

    /// Makes holes of the retired places whose work has completed. One that the driver will not unmap
    /// stays out of use, as does one whose work has failed.
    pub(super) fn unmap_retired(&self, backing: &Backing) -> Result<()> {
        let mut retired = std::mem::take(&mut *backing.retired.lock());
        let mut result = Ok(());
        retired.retain_mut(|Moving { span, death }| {
            let is_lost = Table.prune_unless_lost(death);
            if death.points().is_empty() {
                // SAFETY: the place is retired, and its work has completed.
                let unmapped = unsafe { backing.unmap(*span) };
                let punched = unmapped.map(|()| self.with(&Table, |it| it.punch(span.node, 0, 0)));
                result = result.clone().and(punched);
            }
            !is_lost && !death.points().is_empty()
        });
        *backing.retired.lock() = retired;
        result
    }
}
