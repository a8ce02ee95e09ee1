//! What could have served a request, by trying every place (promises 5 and 7).

use std::ops::Range;

use super::{Chunk, Oracle, Past, overlap};

/// How a requester stands to some released memory, from best to worst. A driver that is not sure
/// says the worse, so that the oracle never asks for too much.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Standing {
    /// The pool can find out that its work has completed.
    Complete,
    /// The requester is ordered after that work.
    Dominated,
    /// The requester could wait for it on the device.
    Waitable,
    /// It is going to complete.
    Pending,
    /// It may be quarantined.
    Doubtful,
    /// Work that has not run may touch it, and the pool knows that this has failed.
    Lost,
}

/// A request, and the limits on growing for it.
#[derive(Clone, Copy, Debug)]
pub struct Need {
    /// The member whose cached memory could serve it.
    pub member: Option<usize>,
    /// The bytes that it takes.
    pub size: u64,
    /// What its address is a multiple of.
    pub alignment: u64,
    /// What an empty pool would commit for it.
    pub commit: u64,
    /// The size of a page, if it may lie across several.
    pub page: Option<u64>,
    /// The most that can be committed.
    pub limit: u64,
    /// The most slabs that the pool may have, and whether only its member's count.
    pub most_slabs: Option<(usize, bool)>,
}

/// The ways in which a request could be served.
#[derive(Clone, Copy, Debug)]
pub struct Outlook {
    /// A place that needs no wait.
    pub ready: Option<u64>,
    /// A place that needs a wait on the device at most.
    pub waitable: Option<u64>,
    /// A place once what is pending has completed.
    pub soon: Option<u64>,
    /// Whether the pool can grow for it, after giving back all that is idle.
    pub can_grow: bool,
    /// The same once what is pending has completed.
    pub can_grow_soon: bool,
    /// Whether the whole pages that need no wait, and growth, add up to it.
    pub can_move: bool,
    /// The same with pages that need a wait on the device.
    pub can_move_waiting: bool,
    /// Whether it is sure to fit beside quarantined memory, once all else has been released.
    pub fits_in_the_end: bool,
    /// Whether it is sure not to.
    pub is_hopeless: bool,
    /// Whether all released memory has completed.
    pub is_settled: bool,
}

fn bytes<'a>(ranges: impl Iterator<Item = &'a Range<u64>>) -> u64 {
    ranges.map(|range| range.end - range.start).sum()
}

impl Oracle {
    /// The ranges that a requester can do no better with than `worst`.
    fn barred(&self, worst: Standing, standing: &impl Fn(&Past) -> Standing) -> Vec<Range<u64>> {
        let released = self.released.iter().filter(|gone| standing(&gone.past) >= worst);
        let condemned = self.condemned.iter().filter(|_| worst < Standing::Lost);
        released.map(|gone| &gone.range).chain(condemned).cloned().collect()
    }

    /// The most bytes that can be quarantined.
    pub fn doubtful(&self, standing: impl Fn(&Past) -> Standing) -> u64 {
        bytes(self.barred(Standing::Doubtful, &standing).iter())
    }

    /// How many blocks of `size` bytes in a member's slab need no wait.
    pub fn ready_blocks(
        &self,
        member: usize,
        size: u64,
        standing: impl Fn(&Past) -> Standing,
    ) -> u64 {
        let mut taken = self.barred(Standing::Waitable, &standing);
        taken.extend(self.live.values().map(|live| live.range.clone()));
        let slabs = self.chunks.values().filter(|chunk| chunk.member == Some(member));
        let blocks = slabs.flat_map(|slab| slab.range.clone().step_by(size as usize));
        blocks.filter(|&at| !taken.iter().any(|range| overlap(range, &(at..at + size)))).count()
            as u64
    }

    /// Looks at every way of serving `need`.
    pub fn outlook(&self, need: Need, standing: impl Fn(&Past) -> Standing) -> Outlook {
        let with_live = |worst| {
            let live = self.live.values().map(|live| live.range.clone());
            live.chain(self.barred(worst, &standing)).collect::<Vec<_>>()
        };
        let doubtful = self.barred(Standing::Doubtful, &standing);
        // Other members' memory does not move, so it helps only by going back to the driver.
        let others = self.kept(&with_live(Standing::Dominated));
        let others = others.iter().filter(|chunk| chunk.member != need.member);
        let others: Vec<_> = others.map(|chunk| chunk.range.clone()).collect();
        let can_move = |worst| self.can_grow(need, &[with_live(worst), others.clone()].concat());
        Outlook {
            ready: self.place(need, &with_live(Standing::Waitable)),
            waitable: self.place(need, &with_live(Standing::Pending)),
            soon: self.place(need, &with_live(Standing::Doubtful)),
            can_grow: self.can_grow(need, &with_live(Standing::Dominated)),
            can_grow_soon: self.can_grow(need, &with_live(Standing::Doubtful)),
            can_move: can_move(Standing::Waitable),
            can_move_waiting: can_move(Standing::Pending),
            fits_in_the_end: self.place(need, &doubtful).is_some()
                || self.can_grow(need, &doubtful),
            is_hopeless: self.is_hopeless(need, &self.barred(Standing::Lost, &standing)),
            is_settled: self.released.iter().all(|it| standing(&it.past) == Standing::Complete),
        }
    }

    /// A place in the member's committed memory that is clear of `taken`. If there is one, there is
    /// one at the start of a run or at the end of something taken.
    fn place(&self, need: Need, taken: &[Range<u64>]) -> Option<u64> {
        let runs = self.runs().into_iter().filter(|(_, its)| its.is_some() && *its == need.member);
        runs.into_iter().find_map(|(run, _)| {
            let starts = taken.iter().map(|range| range.end).chain([run.start]);
            starts.map(|start| start.next_multiple_of(need.alignment)).find(|&start| {
                let place = start..start + need.size;
                run.start <= place.start
                    && place.end <= run.end
                    && !taken.iter().any(|range| overlap(range, &place))
            })
        })
    }

    /// The chunks that cannot go back to the driver.
    fn kept(&self, taken: &[Range<u64>]) -> Vec<&Chunk> {
        self.chunks.values().filter(|it| taken.iter().any(|at| overlap(at, &it.range))).collect()
    }

    fn can_grow(&self, need: Need, taken: &[Range<u64>]) -> bool {
        let kept = self.kept(taken);
        let has_all_slabs = need.most_slabs.is_some_and(|(most, only_own)| {
            kept.iter().filter(|chunk| !only_own || chunk.member == need.member).count() >= most
        });
        !has_all_slabs && bytes(kept.iter().map(|chunk| &chunk.range)) + need.commit <= need.limit
    }

    /// Gives the request every benefit: any alignment, and a slab of just its size.
    fn is_hopeless(&self, need: Need, lost: &[Range<u64>]) -> bool {
        let (kept, need) = (self.kept(lost), Need { alignment: 1, ..need });
        let Some(budget) = self.budget.filter(|_| !lost.is_empty()) else { return false };
        let spare = budget.saturating_sub(bytes(kept.iter().map(|chunk| &chunk.range)));
        let Some(page) = need.page else {
            return need.size > spare && self.place(need, lost).is_none();
        };
        // The cheapest place touches something lost, or an end of a page that stays.
        let edges = lost.iter().chain(kept.iter().map(|chunk| &chunk.range));
        let edges = edges.flat_map(|range| [range.start, range.end]);
        let starts = edges.flat_map(|edge| [edge, edge.saturating_sub(need.size)]);
        let fits = |start: u64| {
            let place = start..start + need.size;
            let pages = place.end.div_ceil(page) - start / page;
            let has = kept.iter().filter(|chunk| overlap(&chunk.range, &place)).count() as u64;
            !lost.iter().any(|range| overlap(range, &place))
                && pages.saturating_sub(has) * page <= spare
        };
        need.commit > spare && !starts.into_iter().any(fits)
    }
}
