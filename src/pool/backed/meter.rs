//! Live bytes by tag, and their peak.
//!
//! The fast paths know nothing of this. A reservation that is counted comes from the slow path, and
//! its shard keeps a [`Counted`] for it, which its release drops. It is counted after its hand-out and
//! no longer before its release, so no count is ever above the truth.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::{Core, Shard};
use crate::Request;
use crate::sync::shim::Ordering::Relaxed;
use crate::sync::shim::{AtomicU64, Mutex};

pub struct Meter {
    /// Counts every reservation, if the pool tracks its peak.
    all: Option<Arc<AtomicU64>>,
    peak: Mutex<u64>,
    /// No entry is ever removed, so a release never frees one (promise 6).
    tags: Mutex<BTreeMap<&'static str, Arc<AtomicU64>>>,
}

/// Bytes that count as live until this is dropped.
pub struct Counted {
    counters: [Option<Arc<AtomicU64>>; 2],
    bytes: u64,
}

impl Drop for Counted {
    fn drop(&mut self) {
        for counter in self.counters.iter().flatten() {
            counter.fetch_sub(self.bytes, Relaxed);
        }
    }
}

impl Meter {
    pub fn new(tracks_peak: bool) -> Self {
        Self { all: tracks_peak.then(Arc::default), peak: Mutex::new(0), tags: Mutex::default() }
    }

    pub fn recount(&self, counted: &mut Counted, bytes: u64) {
        // A fall wraps round, and so subtracts.
        let change = bytes.wrapping_sub(std::mem::replace(&mut counted.bytes, bytes));
        let [tagged, all] = &counted.counters;
        tagged.iter().for_each(|live| _ = live.fetch_add(change, Relaxed));
        if let Some(all) = all {
            // Under the lock, so that a reset cannot come between the sum and its maximum.
            let mut peak = self.peak.lock();
            *peak = all.fetch_add(change, Relaxed).wrapping_add(change).max(*peak);
        }
    }

    pub fn peak(&self) -> Option<u64> {
        self.all.as_ref().map(|_| *self.peak.lock())
    }

    /// Returns the peak that ends.
    pub fn reset_peak(&self) -> Option<u64> {
        let (all, mut peak) = (self.all.as_ref()?, self.peak.lock());
        Some(std::mem::replace(&mut *peak, all.load(Relaxed)))
    }

    pub fn live_by_tag(&self) -> Vec<(&'static str, u64)> {
        self.tags.lock().iter().map(|(&tag, live)| (tag, live.load(Relaxed))).collect()
    }
}

impl Core {
    /// Counts a reservation that has just been handed out, if anybody asks about its bytes.
    pub(super) fn count(&self, shard: &Shard, index: u32, request: &Request, bytes: u64) {
        let meter = &self.meter;
        let tagged = request.tag.map(|tag| meter.tags.lock().entry(tag).or_default().clone());
        if tagged.is_some() || meter.all.is_some() {
            let mut counted = Counted { counters: [tagged, meter.all.clone()], bytes: 0 };
            meter.recount(&mut counted, bytes);
            shard.count(index, counted);
        }
    }
}
