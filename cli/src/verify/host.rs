//! Stamps on the host backend. Its closures declare no buffer, since declaring one would order the
//! queues, and hide the very faults that are looked for.

use std::ops::Range;
use std::ptr;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use fencepool::{Queue, Result};

use super::stamper::{GRANULE, Stamper, Verdict};

#[derive(Debug)]
pub(crate) struct HostStamper;

/// The offset and first word of each granule. They are atomic because a faulty pool makes them race.
///
/// # Safety
///
/// `bytes` is whole granules of host memory, committed for as long as the words are used.
unsafe fn words<'a>(bytes: Range<u64>) -> impl Iterator<Item = (u64, &'a AtomicU32)> {
    (0..bytes.end - bytes.start).step_by(GRANULE as usize).map(move |offset| {
        let word = ptr::with_exposed_provenance_mut((bytes.start + offset) as usize);
        // SAFETY: a host address is a pointer that the backend exposed, to initialised bytes. It
        // is aligned, and nothing else in a replay touches it.
        (offset, unsafe { AtomicU32::from_ptr(word) })
    })
}

impl Stamper for HostStamper {
    unsafe fn stamp(&self, queue: &Queue, bytes: Range<u64>, stamp: u32) -> Result<()> {
        queue.submit([], move |[]| {
            // SAFETY: the caller keeps the bytes committed until this has run.
            unsafe { words(bytes) }.for_each(|(_, word)| word.store(stamp, Relaxed))
        })
    }

    unsafe fn check(
        &self,
        queue: &Queue,
        bytes: Range<u64>,
        stamp: u32,
        verdict: Verdict,
    ) -> Result<()> {
        queue.submit([], move |[]| {
            // SAFETY: the caller keeps the bytes committed until this has run.
            let mut found =
                unsafe { words(bytes) }.map(|(offset, word)| (offset, word.load(Relaxed)));
            verdict(found.find(|&(_, word)| word != stamp));
        })
    }

    fn pause(&self, queue: &Queue, time: Duration) -> Result<()> {
        queue.submit([], move |[]| std::thread::sleep(time))
    }
}
