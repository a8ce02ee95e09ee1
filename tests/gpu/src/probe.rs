//! Reads and writes device memory for the conformance suite's checks of pages.

use fencepool::backend::Slab;
use fencepool::{Deadline, Queue, Result};
use fencepool_testkit::conformance::Probe;

/// Probes with a queue's fills and copies.
#[derive(Debug)]
pub struct OnQueue(pub Queue);

fn address(range: &Slab, offset: u64) -> u64 {
    range.address().unwrap_or_default() + offset
}

impl Probe for OnQueue {
    fn write(&self, range: &Slab, offset: u64, value: u32) -> Result<()> {
        // SAFETY: the checks probe only pages that they have mapped.
        unsafe { self.0.gpu_stream()?.fill(address(range, offset), value, 1)? };
        self.0.synchronize(Deadline::NEVER)
    }

    fn read(&self, range: &Slab, offset: u64) -> Result<Option<u32>> {
        let mut word = 0u32;
        let to = (&raw mut word).expose_provenance() as u64;
        // SAFETY: as above, and the word outlives the copy.
        unsafe { self.0.gpu_stream()?.copy(to, address(range, offset), 4)? };
        self.0.synchronize(Deadline::NEVER).map(|()| Some(word))
    }
}
