//! The frontiers of the signals that have taken effect.

use std::collections::VecDeque;

use crate::timeline::{Frontier, Progress, Table};

const KEPT: usize = 64;

/// Oldest first: the lowest value that a signal reached, and its frontier joined with all earlier
/// ones. A signal that adds nothing has no entry.
#[derive(Default)]
pub struct History(VecDeque<(u64, Frontier)>);

impl History {
    pub fn push(&mut self, lowest: u64, mut frontier: Frontier) {
        Table.prune(&mut frontier);
        if frontier.points().is_empty() {
            return;
        }
        if let Some((_, earlier)) = self.0.back() {
            frontier.join(earlier);
            Table::condense(&mut frontier);
        }
        // The next entry stands in for the oldest. Its signal has taken effect too, so whoever asks
        // from now on is ordered after it.
        if self.0.len() == KEPT
            && let Some((lowest, _)) = self.0.pop_front()
            && let Some(next) = self.0.front_mut()
        {
            next.0 = lowest;
        }
        self.0.push_back((lowest, frontier));
    }

    /// The frontier of the first signal at or above `value`, less what is known to have completed.
    pub fn at(&self, value: u64) -> Frontier {
        let at = self.0.partition_point(|(lowest, _)| *lowest <= value).checked_sub(1);
        let mut frontier = at.map_or_else(Frontier::new, |at| self.0[at].1.clone());
        Table.prune(&mut frontier);
        frontier
    }
}
