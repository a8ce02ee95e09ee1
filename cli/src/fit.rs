//! `fit`: replays on `sim` under many budgets.

use std::collections::BTreeMap;

use crate::replay::{Figures, Replay};
use crate::trace::{Names, Row};
use crate::{Cause, Result, backend};

/// `sim` commits whole pages, so budgets between their multiples gain nothing.
const PAGE: u64 = 2 << 20;
/// Rows that the search may replay while it tries every budget in turn.
const PATIENCE: u64 = 20_000_000;

/// The smallest budget that serves a trace, and what it and larger ones cost.
#[derive(Debug)]
pub struct Fit {
    /// This budget serves the trace, and one page less does not.
    pub smallest: u64,
    /// Whether every smaller budget was ruled out. Where buffers lie depends on the budget, so
    /// bisection can miss one that happens to fit.
    pub exhaustive: bool,
    /// Budgets from the smallest up to what the trace takes without one. `None` found no room.
    pub budgets: Vec<(u64, Option<Figures>)>,
    /// The replay with no budget.
    pub unlimited: Figures,
}

/// Searches, and calls `tick` for each replay.
///
/// # Errors
///
/// The trace cannot be served even with no budget.
pub fn fit(rows: &[Row], mut tick: impl FnMut()) -> Result<Fit> {
    let unlimited = replay(rows, None)?;
    let mut tried = BTreeMap::new();
    let mut attempt = |pages: u64| -> Result<Option<Figures>> {
        if let Some(&known) = tried.get(&pages) {
            return Ok(known);
        }
        tick();
        let figures = match replay(rows, Some(pages * PAGE)) {
            Err(error) if error.cause() == Cause::NoRoom => None,
            result => Some(result?),
        };
        Ok(*tried.entry(pages).or_insert(figures))
    };
    let (least, most) =
        (unlimited.peak_live.div_ceil(PAGE), unlimited.peak_committed.div_ceil(PAGE));
    // A replay costs a step for each row, and for each page.
    let turns = PATIENCE / (rows.len() as u64 + most).max(1);
    let (smallest, exhaustive) = search(least, most, turns, |pages| Ok(attempt(pages)?.is_some()))?;
    // Costs fall fastest just above the smallest budget, so the steps double.
    let mut steps = [0, 1, 2, 4, 8, 16, 32, 64]
        .map(|share| smallest + (most.saturating_sub(smallest) * share).div_ceil(64))
        .to_vec();
    steps.dedup();
    let budgets = steps
        .into_iter()
        .map(|pages| Ok((pages * PAGE, attempt(pages)?)))
        .collect::<Result<_>>()?;
    Ok(Fit { smallest: smallest * PAGE, exhaustive, budgets, unlimited })
}

fn replay(rows: &[Row], budget: Option<u64>) -> Result<Figures> {
    let (mut replay, names) =
        (Replay::new(backend::open("sim")?, budget, false)?, Names::default());
    rows.iter().try_for_each(|row| replay.step(row, &names).map(drop))?;
    Ok(replay.figures())
}

/// The first value from `least` on that serves: by trying `turns` in order, and then by bisection
/// below `likely`. Says whether trying in order was enough.
fn search(
    least: u64,
    likely: u64,
    turns: u64,
    mut serves: impl FnMut(u64) -> Result<bool>,
) -> Result<(u64, bool)> {
    let mut low = least + turns;
    for value in least..low {
        if serves(value)? {
            return Ok((value, true));
        }
    }
    let (first, mut high) = (low, likely.max(low));
    while !serves(high)? {
        let Some(double) = high.max(1).checked_mul(2 * PAGE) else {
            return Err(crate::Error::new(Cause::NoRoom, "no budget serves the trace"));
        };
        (low, high) = (high + 1, double / PAGE);
    }
    while low < high {
        let middle = low.midpoint(high);
        if serves(middle)? { high = middle } else { low = middle + 1 }
    }
    Ok((high, high == first))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn trying_in_order_finds_a_budget_that_bisection_misses() {
        let serves = |pages| Ok(pages == 12 || pages >= 70);
        assert_eq!(search(10, 100, 5, serves).unwrap(), (12, true));
        assert_eq!(search(10, 100, 2, serves).unwrap(), (70, false));
    }

    #[test]
    fn the_search_goes_past_the_likely_budget_and_ends() {
        assert_eq!(search(0, 0, 0, |pages| Ok(pages >= 33)).unwrap(), (33, false));
        assert_eq!(search(0, 5, 3, |_| Ok(false)).unwrap_err().cause(), Cause::NoRoom);
    }
}
