//! What a replay measures.

use crate::trace::Op;

/// The totals of a replay.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Figures {
    /// Rows replayed.
    pub operations: u64,
    /// The most bytes live at once, with each size rounded up to 256.
    pub peak_live: u64,
    /// The same, with the whole of each private pool in place of its buffers.
    /// No smaller budget serves.
    pub peak_held: u64,
    /// The most bytes held from the backend.
    pub peak_committed: u64,
    /// Pages or slabs obtained.
    pub commits: u64,
    /// Pages or slabs given back.
    pub decommits: u64,
    /// Events that the pool recorded for itself.
    pub events: u64,
    /// Times that the pool made a stream wait.
    pub waits: u64,
    /// Times that the pool made the host wait.
    pub stalls: u64,
    /// Checks of a buffer's stamps, under `--verify`.
    pub checks: u64,
}

impl Figures {
    /// The committed peak over the live peak.
    pub fn overhead(&self) -> f64 {
        self.peak_committed as f64 / self.peak_live.max(1) as f64
    }
}

/// The state after a row.
#[derive(Clone, Copy, Debug, Default)]
pub struct Gauges {
    /// Bytes in live buffers.
    pub live: u64,
    /// Bytes held from the backend.
    pub committed: u64,
    /// As in [`Figures`], so far.
    pub waits: u64,
    /// As in [`Figures`], so far.
    pub stalls: u64,
}

/// A row that has been replayed.
#[derive(Clone, Copy, Debug)]
pub struct Step {
    /// From 1.
    pub number: u64,
    /// What the row asked for.
    pub op: Op,
    /// Where an allocation went, and otherwise 0.
    pub address: u64,
    /// What an allocation took, and otherwise 0.
    pub size: u64,
}
