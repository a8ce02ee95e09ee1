//! What the pool can know of each stream's progress, worked out from the device's log.
//!
//! A free notes an open epoch, which the next marker that the pool records on that stream closes.
//! So in a death frontier here, a count of recordings stands for the pool's first one after it.

use std::collections::{BTreeMap, BTreeSet};

use crate::oracle::{Clock, Lane, Oracle, Past, Standing};

/// A queue that is this many epochs behind may have let a later marker stand for an earlier one.
const CROWD: usize = 64;

#[derive(Default)]
pub struct Epochs {
    /// For each stream, which of its recordings were the pool's.
    pub closes: BTreeMap<Lane, Vec<u64>>,
    /// The pool has said that all ahead of these counts has completed.
    pub seen: Clock,
    /// Streams that the test has failed, or one of whose calls it has.
    pub doubtful: BTreeSet<Lane>,
    /// Something has failed, and the log does not say what depends on it.
    pub doubts_all: bool,
    /// Streams that the pool has said have failed.
    pub lost: BTreeSet<Lane>,
    /// Streams whose queue has gone, and whose last marker a fault kept from being recorded.
    pub unclosed: BTreeSet<Lane>,
}

impl Epochs {
    /// `has_gates` says that some work may be waiting for a semaphore.
    pub fn standing(
        &self,
        oracle: &Oracle,
        requester: Option<Lane>,
        has_gates: bool,
        past: &Past,
    ) -> Standing {
        let has_run = |lane: Lane, count: u64| oracle.is_safe(&[(lane, count)].into(), None);
        // Of an earlier owner's work the pool learns only when a stream that waits for it gets there.
        let is_lost = |(&lane, &count): (&Lane, &u64)| {
            let is_named = past.death.get(&lane).is_some_and(|&named| named >= count);
            is_named && self.lost.contains(&lane) && !has_run(lane, count)
        };
        if past.work.iter().any(is_lost) {
            return Standing::Lost;
        }
        let point = |(&lane, &count): (&Lane, &u64)| {
            let seen = self.seen.get(&lane).copied().unwrap_or(0);
            let closes = self.closes.get(&lane).map_or(&[][..], Vec::as_slice);
            let close = closes.iter().copied().find(|&close| close > count);
            let is_crowded = closes.iter().filter(|&&close| close > seen).count() >= CROWD;
            let is_after = |close| requester.is_some_and(|it| oracle.is_after(it, lane, close));
            match close {
                _ if count < seen => Standing::Complete,
                _ if self.is_doubtful(oracle, lane, has_gates) => Standing::Doubtful,
                Some(close) if has_run(lane, close) && !is_crowded => Standing::Complete,
                _ if requester == Some(lane) || close.is_some_and(is_after) => Standing::Dominated,
                _ if has_gates => Standing::Pending,
                _ => Standing::Waitable,
            }
        };
        past.death.iter().map(point).max().unwrap_or(Standing::Complete)
    }

    /// A failure reaches every stream that waits for it: by a marker, or through a semaphore.
    fn is_doubtful(&self, oracle: &Oracle, lane: Lane, has_gates: bool) -> bool {
        let reaches =
            |&failed: &Lane| has_gates || failed == lane || oracle.is_after(lane, failed, 1);
        self.doubts_all || self.doubtful.iter().any(reaches)
    }
}
