//! Runs: neighbours with different frontiers that one requester may use as one range.

use super::node::{IDLE, RING};
use super::tree::Seek;
use super::{Cursor, Ranges, Store, Want, Work};
use crate::timeline::{Progress, Timeline};

/// How many of a list's largest nodes a quick look starts from, and how far it goes from each.
pub(super) const GLANCE: u64 = 32;

/// Where a range could go: its address, and a free node that starts at or before it.
#[derive(Clone, Copy, Debug)]
pub struct Spot {
    pub node: u32,
    pub address: u64,
}

impl<S: Store> Ranges<S> {
    /// The furthest node in one direction to which everything from `index` is usable.
    pub(super) fn extend(
        &self,
        mut index: u32,
        up: bool,
        reach: &impl Fn(Timeline) -> u64,
        steps: &mut Work,
    ) -> u32 {
        loop {
            let node = self.node(index);
            let further = if up { node.next } else { node.prev };
            if !self.is_usable(further, reach) || !steps.spend() {
                return index;
            }
            index = further;
        }
    }

    /// The size of the run around a usable node, and where the request goes in it.
    pub(super) fn run_around(
        &self,
        index: u32,
        want: Want,
        reach: &impl Fn(Timeline) -> u64,
        steps: &mut Work,
    ) -> Option<(u64, Spot)> {
        let node = self.extend(index, false, reach, steps);
        let (start, end) =
            (self.node(node).start, self.end(self.extend(index, true, reach, steps)));
        Some((end - start, Spot { node, address: want.within(start, end)? }))
    }

    /// The smallest run that serves the request among those with a large node, and whether those
    /// were all the runs. The time it takes does not depend on the nodes that are out of reach.
    pub(super) fn best_run(
        &self,
        want: Want,
        reach: &impl Fn(Timeline) -> u64,
    ) -> (Option<Spot>, bool) {
        let (mut best, mut all) = (None::<(u64, Spot)>, true);
        let mut look = |nodes: &mut dyn Iterator<Item = u32>| {
            for index in (&mut *nodes).take(GLANCE as usize) {
                let mut steps = Work(GLANCE);
                if self.is_usable(index, reach)
                    && let Some(run) = self.run_around(index, want, reach, &mut steps)
                    && best.is_none_or(|best| run.0 < best.0)
                {
                    best = Some(run);
                }
                all &= !steps.is_spent();
            }
            all &= nodes.next().is_none();
        };
        for list in IDLE..self.list_count() {
            look(&mut self.walk(list, Seek::largest(self.reach_in(list, reach))));
        }
        for hot in self.usable_hot(reach) {
            look(&mut self.hot_descending(hot));
        }
        (best.map(|(_, spot)| spot), all)
    }

    /// The nodes of a tree that `seek` admits, in its order.
    pub(super) fn walk(&self, list: u32, mut seek: Seek) -> impl Iterator<Item = u32> {
        core::iter::from_fn(move || {
            let index = self.seek(self.list(list).root, &seek, &mut { Work::UNLIMITED })?;
            seek.pass(self.key(index));
            Some(index)
        })
    }

    /// The first run in the ring that serves the request.
    pub(super) fn sweep(&self, want: Want, reach: &impl Fn(Timeline) -> u64) -> Option<Spot> {
        let mut index = self.node(RING).next;
        while index != RING {
            if self.is_usable(index, reach) {
                let (node, last) =
                    (index, self.extend(index, true, reach, &mut { Work::UNLIMITED }));
                if let Some(address) = want.within(self.node(node).start, self.end(last)) {
                    return Some(Spot { node, address });
                }
                index = last;
            }
            index = self.node(index).next;
        }
        None
    }

    /// The same in instalments. A run can be longer than one instalment, so it is merged as it is
    /// passed, which keeps the progress. `Err` says where to go on.
    pub(super) fn sweep_merging(
        &mut self,
        want: Want,
        reach: &impl Fn(Timeline) -> u64,
        from: Cursor,
        progress: &impl Progress,
        work: &mut Work,
    ) -> Result<Option<Spot>, Cursor> {
        let mut node = self.resume(from);
        while work.spend() {
            let next = self.node(node).next;
            if self.is_usable(node, reach) {
                if let Some(address) = want.within(self.node(node).start, self.end(node)) {
                    return Ok(Some(Spot { node, address }));
                }
                if self.is_usable(next, reach) {
                    node = self.fuse(node, next, progress);
                    continue;
                }
            }
            if next == RING {
                return Ok(None);
            }
            node = next;
        }
        Err(self.cursor(node, 0))
    }
}
