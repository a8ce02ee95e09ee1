//! The pool that a backend feeds.
//!
//! A pool has one *route* for each [`Member`] that it was built with, under one budget. A route leads
//! to one or more *shards*. A shard is an *allocator* (heap, direct or fixed) over a *backing* (slabs
//! or pages).
//!
//! | file | job |
//! |---|---|
//! | `fast` | A queue's allocation and free, when the memory is there |
//! | `stages` | One try at any other request |
//! | `blocking`, `line` | Tries repeated until one succeeds; whom to wake for the next |
//! | `headroom`, `pressure` | What lower priorities leave free; the callback that makes room |
//! | `meter`, `numbers`, `events` | Tags and the live peak; what dashboards and `tracing` are told |
//! | `route`, `shard`, `allocator`, `backing`, `budget` | What those work on |
//! | `growable` | The ranges of growable buffers, and the requests that add pages to them |
//! | `trim` | Giving memory back, and closing |
//! | `sleep`, `door`, `roll` | Sleep and wake; keeping safe code off the memory; the pages meanwhile |
//!
//! # Lock order
//!
//! 0. The headroom's door, for one try of a request that has to leave some.
//! 1. The budget's ledger. Whatever changes the committed bytes holds it from the check of the budget
//!    until the driver has answered (promise 3). A request takes it only after it has found no room.
//! 2. The recorder, or a queue's epochs. Those are held across calls to that queue's stream.
//! 3. One heap, never across a driver call. A release only tries for it (promise 6).
//! 4. One of a queue's known frontier, the line, the meter, the door, a block's frontier, and a
//!    backing's roll and then its slabs.
//! 5. A timeline's slot.

mod allocation;
mod allocator;
mod backing;
mod blocking;
mod budget;
mod builder;
mod device;
mod device_state;
mod door;
mod events;
mod fast;
mod growable;
mod handle;
mod headroom;
mod line;
mod member;
mod meter;
mod numbers;
mod pressure;
mod roll;
mod route;
mod shard;
mod sleep;
mod stages;
mod store;
#[cfg(all(test, not(any(loom, shuttle))))]
mod tests;
mod trace;
mod trim;

use std::sync::{Arc, OnceLock};
use std::time::Duration;

pub use allocation::Allocation;
pub use blocking::Wait;
pub use builder::PoolBuilder;
pub use device::Device;
pub use device_state::DeviceState;
#[cfg(any(feature = "cuda", loom))]
pub use door::{Against, Veto};
pub use door::{Door, Visit};
pub use fast::{Client, Contention};
pub use growable::Pages;
pub use handle::Pool;
pub use line::{Bell, Standing};
pub use member::{Member, SlabPolicy};
pub use numbers::MemberStats;
pub use route::{Footprint, Lane};
pub use shard::Shard;
pub use sleep::Contents;
pub use stages::{Answer, Refusal, Requester};
pub use trace::Recording;

use super::{Outcomes, Survey};
use crate::backend::Backend;
use crate::range::Pending;
use crate::sync::shim::Ordering::Relaxed;
use crate::sync::shim::{AtomicU32, Mutex};
use crate::sync::{Notification, Os, Pins};
use crate::timeline::{Point, Table, Tally};
use crate::{Error, ErrorKind, Properties, Request, Result};

// A pool's state is the lowest priority that may take the fast path. Its low byte is the lowest that
// need leave no headroom, and each of these bits puts it above them all.
const CLOSED: u32 = 1 << 8;
const RECORDING: u32 = 1 << 9;
/// Somebody in line may not be overtaken. A request that misses this overtakes once.
const QUEUED: u32 = 1 << 10;
/// The pool tracks its live peak.
const METERED: u32 = 1 << 11;
const ASLEEP: u32 = 1 << 12;

/// What the handles of a pool, its queues and its tear-down share.
pub struct Core {
    pub backend: Arc<dyn Backend>,
    pub device: Arc<DeviceState>,
    routes: route::Routes,
    state: AtomicU32,
    budget: budget::Budget,
    pub notification: Arc<Notification<Os>>,
    pins: Arc<Pins>,
    pub door: Arc<Door>,
    /// A sleep or a wake is under way.
    is_changing: Mutex<bool>,
    timeout: Option<Duration>,
    line: line::Line,
    headroom: headroom::Headroom,
    pressure: pressure::Pressure,
    meter: meter::Meter,
    outcomes: Outcomes,
    pub tally: Tally,
    /// Pinned memory for the handles of transient buffers.
    cells: OnceLock<Pool>,
    recorder: Mutex<Option<Box<trace::Recorder>>>,
}

impl Core {
    /// Whether it serves requests.
    fn check_open(&self) -> Result<()> {
        match self.state.load(Relaxed) & (CLOSED | ASLEEP) {
            0 => Ok(()),
            _ => self.check_not_closed().and(Err(door::IS_ASLEEP)),
        }
    }

    fn check_not_closed(&self) -> Result<()> {
        match self.state.load(Relaxed) & CLOSED != 0 {
            true => Err(Error::fixed(ErrorKind::Closed, "the pool is closed")),
            false => Ok(()),
        }
    }

    #[inline(always)]
    fn bars_fast_path(&self, request: &Request) -> bool {
        self.state.load(Relaxed) > u32::from(request.priority)
    }

    fn shards(&self) -> impl Iterator<Item = &Shard> {
        self.routes.iter().flat_map(route::Route::all_shards)
    }

    fn survey(&self) -> Survey {
        let mut survey = Survey::default();
        self.shards().for_each(|shard| shard.allocator().survey(&mut survey));
        survey
    }

    /// What all the free memory waits for, once what has completed is filed.
    fn pending(&self) -> Vec<Pending> {
        let mut pending = Vec::new();
        self.shards().for_each(|shard| shard.pending(&mut pending, true));
        pending.extend(self.unreported());
        pending
    }

    /// The part of that which is slow to find, so that a request asks only before it is refused.
    fn unreported(&self) -> Vec<Pending> {
        let pending = |&next: &Point| Pending { next, last: next.epoch(), bytes: u64::MAX };
        let of =
            |it: &Shard| Vec::from_iter(it.allocator().unreported().points().iter().map(pending));
        self.shards().flat_map(of).collect()
    }

    /// Closes the epochs that this memory waits for, and asks the driver how far they are.
    fn poll_all(&self, pending: &[Pending]) {
        for Pending { next, last, .. } in pending {
            if let Some(driver) = Table::driver(next.timeline()) {
                driver.nudge(*last, true, &self.tally);
                driver.poll();
            }
        }
    }

    /// Has the notification signalled when any of these points completes or fails.
    fn arm(&self, pending: &[Pending]) {
        for Pending { next, .. } in pending {
            let Some(slot) = Table::slot(next.timeline()) else { continue };
            slot.watch(next.epoch(), &self.notification);
            if let Some(driver) = slot.driver() {
                driver.arm(next.epoch(), &self.tally);
            }
        }
    }

    /// What each member obtains its slabs or pages from.
    #[cfg(any(feature = "cuda", feature = "hip"))]
    pub fn memories(&self) -> impl Iterator<Item = &Arc<dyn crate::backend::Memory>> {
        self.routes.iter().map(|route| &route.shards[0].backing.memory)
    }

    /// The size and the kind of memory that a request gets. An error means that it never does.
    pub fn describe(&self, request: &Request) -> Result<(u64, Properties)> {
        self.check_open()?;
        let target = self.routes.target(request, Lane::FIRST, self.budget.limit())?;
        Ok(target.map_or((0, Properties::ANY), |at| (at.want.size, at.route.properties())))
    }
}
