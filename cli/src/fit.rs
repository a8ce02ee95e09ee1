//! `fit`: replays on `sim` under many budgets.

use std::collections::BTreeMap;

use crate::replay::{Figures, Replay};
use crate::trace::{Failure, Names, Op, Row};
use crate::{Cause, Result, backend};

/// `sim` commits whole pages, so budgets between their multiples gain nothing.
const PAGE: u64 = 2 << 20;
/// Rows that the search may replay while it tries every budget in turn.
const PATIENCE: u64 = 20_000_000;

/// Budgets that are tried at even distances above the smallest, and in a row above any that fails.
const SAMPLES: u64 = 16;

/// The smallest budget that serves a trace, and what it and larger ones cost.
#[derive(Debug)]
pub struct Fit {
    /// This budget serves the trace, and one page less does not.
    pub smallest: u64,
    /// Whether every smaller budget was ruled out. Where buffers lie depends on the budget, so
    /// bisection can miss one that happens to fit.
    pub exhaustive: bool,
    /// This budget serves the trace, as does every larger one that was tried.
    pub safe: u64,
    /// How many budgets were tried.
    pub tried: usize,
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
        (unlimited.peak_held.div_ceil(PAGE), unlimited.peak_committed.div_ceil(PAGE));
    // A replay costs a step for each row, and for each page.
    let turns = PATIENCE / (rows.len() as u64 + most).max(1);
    let (smallest, exhaustive) = search(least, most, turns, |pages| Ok(attempt(pages)?.is_some()))?;
    // Costs fall fastest just above the smallest budget, so the steps double.
    let mut steps = [0, 1, 2, 4, 8, 16, 32, 64]
        .map(|share| smallest + (most.saturating_sub(smallest) * share).div_ceil(64))
        .to_vec();
    steps.dedup();
    let budgets =
        steps.iter().map(|&pages| Ok((pages * PAGE, attempt(pages)?))).collect::<Result<_>>()?;
    let safe = settle(smallest, most, &steps, turns, |pages| Ok(attempt(pages)?.is_some()))?;
    let (smallest, safe, tried) = (smallest * PAGE, safe * PAGE, tried.len());
    Ok(Fit { smallest, exhaustive, safe, tried, budgets, unlimited })
}

/// The rows of a run in which the request that failed is served, and at once freed. The pool would
/// wait for the frees that were pending then, so they come first.
pub fn with_request(rows: &[Row], failure: &Failure, names: &Names) -> Vec<Row> {
    let buffer = rows.iter().filter_map(|row| row.op.allocated()).max().map_or(0, |last| last + 1);
    let stream = names.stream_named(&failure.stream.to_string());
    let pending = failure.pending.iter().filter_map(|&at| {
        Some(Op::Free { buffer: rows[at].op.allocated()?, stream: rows[at].op.stream()? })
    });
    let request =
        [Op::Alloc { buffer, size: failure.requested, stream }, Op::Free { buffer, stream }];
    let added = pending.chain(request).map(|op| Row { op, position: failure.position });
    let (before, after) = rows.split_at(failure.rows);
    before.iter().copied().chain(added).chain(after.iter().copied()).collect()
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
        let double = high.max(1).checked_mul(2 * PAGE).ok_or_else(no_budget)?;
        (low, high) = (high + 1, double / PAGE);
    }
    while low < high {
        let middle = low.midpoint(high);
        if serves(middle)? { high = middle } else { low = middle + 1 }
    }
    Ok((high, high == first))
}

/// The first value from `smallest` on that serves, with all the larger ones that are tried:
/// `known`, and up to `turns` more, spread as far as `likely` and just above each that fails.
fn settle(
    smallest: u64,
    likely: u64,
    known: &[u64],
    turns: u64,
    mut serves: impl FnMut(u64) -> Result<bool>,
) -> Result<u64> {
    let count = SAMPLES.min(turns / 2);
    let spread = (1..count).map(|at| smallest + likely.saturating_sub(smallest) * at / count);
    let mut safe = smallest;
    for value in known.iter().copied().chain(spread) {
        if !serves(value)? {
            safe = safe.max(value + 1);
        }
    }
    let (mut value, mut left) = (safe, turns - count);
    // The answer itself is always tried. Past the last turn, each step is twice the one before.
    let mut step = 1u64;
    while value == safe || left > 0 && value < likely.min(safe + SAMPLES) {
        if serves(value)? {
            value += 1;
        } else {
            step = if left == 0 { 2 * step } else { 1 };
            safe = value
                .checked_add(step)
                .filter(|safe| *safe <= u64::MAX / PAGE)
                .ok_or_else(no_budget)?;
            value = safe;
        }
        left = left.saturating_sub(1);
    }
    Ok(safe)
}

fn no_budget() -> crate::Error {
    crate::Error::new(Cause::NoRoom, "no budget serves the trace")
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
    fn the_safe_budget_lies_above_every_one_that_was_seen_to_fail() {
        for turns in [0, 3, 40, 1000] {
            let mut tried = BTreeMap::new();
            let serves =
                |pages| Ok(*tried.entry(pages).or_insert(![13, 14, 27, 60].contains(&pages)));
            let safe = settle(10, 200, &[10, 13, 200], turns, serves).unwrap();
            assert!(safe > 13 && tried[&safe], "{turns}");
            assert!(tried.range(safe..).all(|(_, &served)| served), "{turns}");
            assert!(turns < 40 || safe == 28, "{turns}: {safe}");
        }
        assert_eq!(settle(0, 5, &[0], 3, |_| Ok(false)).unwrap_err().cause(), Cause::NoRoom);
    }

    #[test]
    fn the_search_goes_past_the_likely_budget_and_ends() {
        assert_eq!(search(0, 0, 0, |pages| Ok(pages >= 33)).unwrap(), (33, false));
        assert_eq!(search(0, 5, 3, |_| Ok(false)).unwrap_err().cause(), Cause::NoRoom);
    }
}
