//! Read-only summaries: statistics, what is pending, and what quarantine leaves.

use super::node::{EDGE, FIRST_PENDING, IDLE, NIL, QUARANTINE, RING};
use super::tree::Seek;
use super::{Ranges, Store};
use crate::timeline::{Point, Progress};

/// Bytes by state. Each is counted where it changes, not derived from the others.
#[derive(Clone, Copy, Debug, Default)]
pub struct Totals {
    pub reservations: u64,
    pub reserved: u64,
    pub idle: u64,
    pub pending: u64,
    pub quarantined: u64,
    pub largest_free: u64,
}

/// Free memory that waits for a timeline.
#[derive(Clone, Copy, Debug)]
pub struct Pending {
    /// Nothing of it completes before this does.
    pub next: Point,
    /// All of it is past this timeline by then.
    pub last: u64,
    pub bytes: u64,
}

impl<S: Store> Ranges<S> {
    pub fn totals(&self) -> Totals {
        let hot = self.hot_lists();
        let trees = FIRST_PENDING..self.list_count();
        let largest = (IDLE..self.list_count())
            .filter_map(|list| self.walk(list, Seek::largest([u64::MAX; 2])).next())
            .chain(hot.clone().flat_map(|hot| self.hot_descending(hot).take(32)));
        Totals {
            reservations: self.live,
            reserved: self.live_bytes,
            idle: self.list(IDLE).bytes,
            pending: trees.map(|list| self.list(list).bytes).sum::<u64>()
                + hot.map(|hot| self.hot_bytes(hot)).sum::<u64>(),
            quarantined: self.quarantined(),
            largest_free: largest.map(|index| self.size(index)).max().unwrap_or(0),
        }
    }

    /// The free bytes that have completed, whether or not they have been harvested.
    #[cfg(feature = "std")]
    pub fn completed(&self, progress: &impl Progress) -> u64 {
        let reach = |timeline| progress.completed(timeline);
        let hot = self
            .hot_lists()
            .filter(|&hot| progress.is_complete(self.hot_point(hot)))
            .map(|hot| self.hot_bytes(hot));
        let trees = (FIRST_PENDING..self.list_count())
            .flat_map(|list| self.walk(list, Seek::at_least(0, self.reach_in(list, &reach))))
            .filter(|&index| self.is_usable(index, &reach))
            .map(|index| self.size(index));
        self.list(IDLE).bytes + hot.chain(trees).sum::<u64>()
    }

    pub fn quarantined(&self) -> u64 {
        self.list(QUARANTINE).bytes
    }

    /// Reports what each list waits for. A caller that does this, then searches without moving a
    /// node, and then arms these points, is woken for everything that its search did not see.
    pub fn pending(&self, progress: &impl Progress, mut visit: impl FnMut(Pending)) {
        for hot in self.hot_lists().filter(|&hot| self.hot_bytes(hot) != 0) {
            let next = self.hot_point(hot);
            visit(Pending { next, last: next.epoch(), bytes: self.hot_bytes(hot) });
        }
        for list in (FIRST_PENDING..self.list_count()).map(|list| self.list(list)) {
            if list.root == NIL {
                continue;
            }
            let epochs = self.floor(list.root).into_iter().zip(list.ceiling);
            for (timeline, (first, last)) in list.key.into_iter().zip(epochs) {
                // Where the other timeline holds the earliest nodes back, any progress may matter.
                let completed = progress.completed(timeline);
                if last > completed {
                    let next = timeline.at(first.max(completed + 1));
                    visit(Pending { next, last, bytes: list.bytes });
                }
            }
        }
    }

    /// The largest range that could ever be free again. `page` is the unit that quarantine pins, or
    /// `None` for whole slabs. `growth` is told the bytes and slabs pinned, and says how much the
    /// pool could commit beside them. What is pinned is of use only to a pool that `reuses`.
    pub fn room_beside_quarantine(
        &self,
        page: Option<u64>,
        reuses: bool,
        growth: impl FnOnce(u64, u64) -> u64,
    ) -> u64 {
        let (mut pinned, mut slabs) = (0, 0);
        self.gaps(page, |_, pinned_here, slab| {
            pinned += pinned_here;
            slabs += u64::from(slab);
        });
        let growth = growth(pinned + self.quarantined(), slabs);
        let mut room = growth;
        if reuses {
            self.gaps(page, |size, pinned, _| {
                room = room.max(size.min(pinned.saturating_add(growth)))
            });
        }
        room
    }

    /// Reports each stretch beside a quarantined node: its size, how much of it can never be given
    /// back, and whether it is the last of its slab.
    fn gaps(&self, page: Option<u64>, mut visit: impl FnMut(u64, u64, bool)) {
        let mut index = self.node(RING).next;
        let (mut start, mut after_quarantine) = (self.node(index).start, false);
        while index != RING {
            let node = self.node(index);
            let quarantined = node.list == QUARANTINE;
            if quarantined || node.list == EDGE {
                let size = node.start - start;
                let pinned = page.map_or(size, |page| {
                    let head = if after_quarantine { start.wrapping_neg() & (page - 1) } else { 0 };
                    size.min(head + if quarantined { node.start & (page - 1) } else { 0 })
                });
                if quarantined || after_quarantine {
                    visit(size, pinned, !quarantined);
                }
                (start, after_quarantine) = (self.end(index), quarantined);
            }
            index = node.next;
        }
    }
}
