//! A backend with no memory and no threads, for tests. It completes work when told, injects faults
//! and logs every call.
//!
//! ```
//! use fencepool::backend::sim::Sim;
//! use fencepool::{Device, Pool};
//!
//! let sim = Sim::new();
//! let queue = Pool::builder(&Device::new(sim.clone())).build()?.queue()?;
//! let event = queue.record()?;
//! assert!(!event.is_complete()?);
//! sim.complete(queue.stream());
//! assert!(event.is_complete()?);
//! # Ok::<(), fencepool::Error>(())
//! ```

mod memory;
mod streams;

use std::fmt;
use std::sync::Arc;

use super::{Backend, Memory, Stream};
use crate::sync::shim::Mutex;
use crate::{Error, Properties, Result};

/// A call to the backend. Streams and markers are numbered from 0, as they are made.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
#[expect(missing_docs, reason = "the fields are the call's arguments")]
pub enum Call {
    /// [`Memory::allocate`].
    Allocate { address: u64, size: u64 },
    /// [`Memory::release`].
    Release { address: u64, size: u64 },
    /// [`Memory::reserve`].
    Reserve { address: u64, size: u64 },
    /// [`Memory::unreserve`].
    Unreserve { address: u64, size: u64 },
    /// [`Memory::commit`], or one page of [`Memory::commit_run`].
    Commit { address: u64, size: u64 },
    /// [`Memory::decommit`].
    Decommit { address: u64, size: u64 },
    /// [`Memory::free_foreign`].
    FreeForeign { address: u64 },
    /// [`Backend::stream`].
    CreateStream { stream: usize },
    /// [`Stream::marker`].
    CreateMarker { marker: usize },
    /// [`Stream::record`].
    Record { stream: usize, marker: usize },
    /// [`Stream::wait`].
    Wait { stream: usize, marker: usize },
    /// [`Stream::hold`].
    Hold { stream: usize },
    /// [`Marker::query`](super::Marker::query).
    Query { marker: usize },
    /// [`Marker::notify`](super::Marker::notify): the host waits for the marker.
    Notify { marker: usize },
    /// [`Memory::remap`] logs this for each old place, in order, ahead of the new ones.
    Retire { address: u64, size: u64 },
    /// [`Memory::remap`], for each new place.
    Remap { address: u64, size: u64 },
    /// [`Memory::unmap`].
    Unmap { address: u64, size: u64 },
    /// [`Memory::save`].
    Save { address: u64, size: u64 },
    /// [`Memory::restore`].
    Restore { address: u64, size: u64 },
}

/// When recorded work completes, beside [`Sim::complete`]. Work behind a hold never does.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Pace {
    /// At no other time.
    #[default]
    Manual,
    /// When the host waits for it: the slowest device that never hangs.
    WhenAwaited,
    /// At once: the fastest device.
    Immediate,
}

type Fault = Box<dyn FnMut(&Call) -> Option<Error> + Send>;

#[derive(Default)]
struct State {
    log: Vec<Call>,
    fault: Option<Fault>,
    memory: memory::Space,
    work: streams::Work,
}

impl State {
    fn ask(&mut self, call: &Call) -> Result<()> {
        self.fault.as_mut().and_then(|fault| fault(call)).map_or(Ok(()), Err)
    }

    /// Logs a call, unless a fault stops it.
    fn call(&mut self, call: Call) -> Result<()> {
        self.ask(&call)?;
        self.log.push(call);
        Ok(())
    }
}

/// The simulated device. Clones share it: give one to a [`Device`](crate::Device), and steer with
/// another.
///
/// By default it has pages of 2 MiB and no limit. Its slabs are aligned to 256 bytes and no more.
/// Nothing can touch its memory. A call that breaks the backend's contract is an error.
#[derive(Clone, Default)]
pub struct Sim(Arc<Mutex<State>>);

impl Sim {
    /// A device at [`Pace::Manual`].
    pub fn new() -> Self {
        Self::default()
    }

    /// Sets when work completes.
    pub fn set_pace(&self, pace: Pace) {
        self.change(|work| work.pace = pace);
    }

    /// Sets the size of a page, or with `None` takes virtual ranges away, for pools built later.
    pub fn set_page_size(&self, bytes: Option<u64>) {
        self.0.lock().memory.page = bytes;
    }

    /// Sets whether pages can be [moved](Memory::remap), for pools built later. By default they can.
    pub fn set_moves_pages(&self, moves: bool) {
        self.0.lock().memory.moves = moves;
    }

    /// Sets the committed bytes beyond which the device is out of memory.
    pub fn set_capacity(&self, bytes: u64) {
        self.0.lock().memory.capacity = bytes;
    }

    /// Asks `fault` before each call. If it gives an error, the call fails with that, has no effect
    /// and is not logged. `fault` must not call this device.
    pub fn set_fault(&self, fault: impl FnMut(&Call) -> Option<Error> + Send + 'static) {
        self.0.lock().fault = Some(Box::new(fault));
    }

    /// Takes the calls that have succeeded since the log was last taken.
    pub fn take_log(&self) -> Vec<Call> {
        std::mem::take(&mut self.0.lock().log)
    }

    /// How long CUDA would have taken for the memory calls so far, by published figures for pages of
    /// 2 MiB. In microseconds: 29 to create a page or a slab and 23 to release it, 2 to map a page and
    /// 34 to unmap it, and 38 to set the access of each run.
    pub fn driver_time(&self) -> std::time::Duration {
        self.0.lock().memory.time
    }

    /// The bytes in slabs and committed pages.
    pub fn committed_bytes(&self) -> u64 {
        self.0.lock().memory.committed
    }
}

// SAFETY: there is no memory to touch, and markers complete only in the order of their waits.
unsafe impl Backend for Sim {
    fn memory(&self, wanted: Properties) -> Result<Arc<dyn Memory>> {
        let memory::Space { page, moves, .. } = self.0.lock().memory;
        Ok(Arc::new(memory::SimMemory {
            sim: self.clone(),
            properties: wanted.or_device(),
            page,
            moves,
        }))
    }

    fn stream(&self) -> Result<Arc<dyn Stream>> {
        self.create_stream()
    }
}

impl fmt::Debug for Sim {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Sim").finish_non_exhaustive()
    }
}
