//! What `--verify` needs from a backend.

use std::fmt::Debug;
use std::ops::Range;
use std::time::Duration;

use fencepool::Queue;

/// Addresses and sizes are multiples of this, so buffers that overlap share a whole granule.
pub const GRANULE: u64 = 256;

/// Told how a check went: `None`, or the offset of a word that differs and what it holds.
pub type Verdict = Box<dyn FnOnce(Option<(u64, u32)>) + Send>;

/// Touches device memory in a queue's order. No call waits, or tells the pool anything.
pub trait Stamper: Debug {
    /// Enqueues writing `stamp` to at least the first word of every [`GRANULE`] of `bytes`.
    ///
    /// # Errors
    ///
    /// Whatever the driver reports.
    ///
    /// # Safety
    ///
    /// `bytes` is whole granules of the queue's device, which stay committed until the work is done.
    unsafe fn stamp(&self, queue: &Queue, bytes: Range<u64>, stamp: u32) -> fencepool::Result<()>;

    /// Enqueues comparing those words with `stamp`. Unless the device fails, `verdict` is called
    /// before the queue's later work completes.
    ///
    /// # Errors
    ///
    /// Whatever the driver reports.
    ///
    /// # Safety
    ///
    /// As for [`stamp`](Self::stamp), and `self` lasts until the work is done. `verdict` calls no
    /// driver.
    unsafe fn check(
        &self,
        queue: &Queue,
        bytes: Range<u64>,
        stamp: u32,
        verdict: Verdict,
    ) -> fencepool::Result<()>;

    /// Enqueues doing nothing for a while.
    ///
    /// # Errors
    ///
    /// Whatever the driver reports.
    fn pause(&self, queue: &Queue, time: Duration) -> fencepool::Result<()>;
}
