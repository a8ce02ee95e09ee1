//! The pool that a backend feeds.
//!
//! A pool is a set of *groups*, one for each [`Member`] it was built with, under one budget. A group
//! is one or more *parts*: a heap for each shard and one for dedicated slabs, or a fixed pool.
//!
//! Whatever changes the committed bytes holds the *ledger* from its check of the budget until the
//! driver has answered (promise 3). A request takes that lock only after it has found no room, and
//! no heap's lock is held across a driver call.

mod attempt;
mod blocking;
mod builder;
mod device;
mod future;
mod group;
mod growth;
mod handle;
mod lease;
mod ledger;
mod member;
mod part;
mod shrink;
mod site;
mod store;
mod trace;

use std::sync::{Arc, OnceLock};
use std::time::Duration;

pub use attempt::{Answer, Requester};
pub use blocking::{Refusal, Turn};
pub use builder::PoolBuilder;
pub use device::Device;
pub use group::Footprint;
pub use handle::Pool;
pub use lease::Lease;
pub use member::{Member, SlabPolicy};
pub use part::Part;
pub use site::Site;
pub use trace::Recording;

use super::{Outcomes, Survey};
use crate::backend::Backend;
use crate::sync::shim::Ordering::Relaxed;
use crate::sync::shim::{AtomicU32, AtomicU64, Mutex, Padded};
use crate::sync::{Dispatcher, Notification, Os, Pins};
use crate::timeline::Tally;
use crate::{Error, ErrorKind, Result};

/// What every address and size is a multiple of.
const GRANULE: u64 = 256;

/// The bits of a pool's state. Either keeps requests off the steady path.
const CLOSED: u32 = 1;
const RECORDING: u32 = 2;

/// What the handles of a pool, its queues and its tear-down share.
pub struct Core {
    pub backend: Arc<dyn Backend>,
    pub site: Arc<Site>,
    groups: Box<[group::Group]>,
    pub notification: Arc<Notification<Os>>,
    pins: Arc<Pins>,
    /// Written under the ledger. `u64::MAX` means none.
    budget: AtomicU64,
    state: AtomicU32,
    timeout: Option<Duration>,
    line: blocking::Line,
    /// Counts queues, to spread them over shards.
    queues: AtomicU64,
    ledger: Padded<Mutex<ledger::Ledger>>,
    outcomes: Outcomes,
    pub tally: Tally,
    /// Waits for the requests that have no thread: futures and parked queues.
    pub dispatcher: Arc<Dispatcher>,
    /// Pinned memory for the handles of transient buffers.
    cells: OnceLock<Pool>,
    recorder: Mutex<Option<Box<trace::Recorder>>>,
}

impl Core {
    fn parts(&self) -> impl Iterator<Item = &Part> {
        self.groups.iter().flat_map(|group| &group.parts)
    }

    fn budget(&self) -> Option<u64> {
        Some(self.budget.load(Relaxed)).filter(|&budget| budget != u64::MAX)
    }

    fn check_open(&self) -> Result<()> {
        match self.state.load(Relaxed) & CLOSED != 0 {
            true => Err(Error::fixed(ErrorKind::Closed, "the pool is closed")),
            false => Ok(()),
        }
    }

    /// Whether a request may take what it finds without further ado.
    #[inline]
    fn is_calm(&self) -> bool {
        self.state.load(Relaxed) == 0 && self.line.is_empty()
    }

    fn survey(&self) -> Survey {
        let mut survey = Survey::default();
        self.parts().for_each(|part| part.survey(&mut survey));
        survey
    }

    /// The number by which a new queue picks its shard.
    pub fn next_lane(&self) -> u32 {
        self.queues.fetch_add(1, Relaxed) as u32
    }

    /// What each member obtains its slabs or pages from.
    #[cfg(any(feature = "cuda", feature = "hip"))]
    pub fn memories(&self) -> impl Iterator<Item = &Arc<dyn crate::backend::Memory>> {
        self.groups.iter().map(|group| &group.parts[0].memory)
    }
}
