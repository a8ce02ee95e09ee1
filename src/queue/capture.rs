//! The memory that a graph keeps.
//!
//! A graph has addresses built into it, so it keeps a handle of every buffer that its queue makes or
//! uses during the capture. The pool sees them as live, and so neither reuses nor trims them.
//!
//! A capture that began through the queue hands them to its [`Graph`](crate::gpu::Graph). For a
//! *foreign* one, which another library began, the driver says when the graph has gone. Noticing such
//! a capture takes one query of the driver in each allocation and each use.

use std::any::Any;
use std::collections::{BTreeMap, HashSet};
use std::fmt;
use std::sync::{Arc, Weak};

use super::Queue;
use crate::backend::Stream;
use crate::backend::gpu::GpuStream;
use crate::pool::Core;
use crate::sync::shim::Mutex;
use crate::{Buffer, DeviceWait, Pool, Request, Result};

/// Run before each launch.
type Prelude = Box<dyn Fn() -> Result<()> + Send + Sync>;

/// A queue's side of the captures on its stream.
pub(super) struct Captures {
    /// `None` on a backend that has no graphs.
    stream: Option<Arc<GpuStream>>,
    /// The driver's id of the latest capture, and what that keeps.
    latest: Mutex<(Option<u64>, Weak<Mutex<Kept>>)>,
}

#[derive(Default)]
pub(crate) struct Kept {
    /// What the capture allocated, by size and address.
    private: BTreeMap<(u64, u64), Private>,
    /// What it uses besides.
    borrowed: Vec<Buffer>,
    /// Which allocations both are. A second handle would keep a private buffer from reuse.
    allocations: HashSet<usize>,
    pub preludes: Vec<Prelude>,
}

struct Private {
    buffer: Buffer,
    made_for: Request,
    pool: Weak<Core>,
}

impl Captures {
    pub fn of(stream: &Arc<dyn Stream>) -> Self {
        let stream: Arc<dyn Any + Send + Sync> = stream.clone();
        Self { stream: stream.downcast().ok(), latest: Mutex::default() }
    }
}

impl Queue {
    /// Whether work that is enqueued now goes into a graph.
    #[inline(always)]
    pub(crate) fn is_in_capture(&self) -> Result<bool> {
        self.captures.stream.as_ref().map_or(Ok(false), |stream| stream.is_in_capture())
    }

    /// Begins a capture, whose buffers go to the result.
    pub(crate) fn begin_capture(&self) -> Result<Arc<Mutex<Kept>>> {
        let (mut latest, kept) = (self.captures.latest.lock(), Arc::default());
        self.gpu_stream()?.begin_capture()?;
        *latest = (None, Arc::downgrade(&kept));
        Ok(kept)
    }

    /// What the capture keeps, if it began through this queue. It makes no driver call.
    pub(crate) fn own_capture(&self) -> Option<Arc<Mutex<Kept>>> {
        self.captures.stream.as_ref().filter(|stream| stream.is_in_own_capture())?;
        self.captures.latest.lock().1.upgrade()
    }

    /// What the capture keeps, whoever began it. `None` if no graph will come of it.
    fn kept(&self) -> Result<Option<Arc<Mutex<Kept>>>> {
        let Some(stream) = &self.captures.stream else { return Ok(None) };
        let mut latest = self.captures.latest.lock();
        if stream.is_in_own_capture()
            && let (None, Some(kept)) = (latest.0, latest.1.upgrade())
        {
            return Ok(Some(kept));
        }
        let Some(capture) = stream.capture()? else { return Ok(None) };
        if latest.0 != Some(capture.id) {
            let kept = Arc::default();
            *latest = (Some(capture.id), Arc::downgrade(&kept));
            // It holds only buffers, which a driver's callback may drop (promise 6).
            stream.after_graph(capture, move || drop(kept));
        }
        Ok(latest.1.upgrade())
    }

    /// Has the graph keep `buffer`, if one is being captured. If the driver does not say, the memory
    /// is never reused.
    #[inline]
    pub(crate) fn keep_if_captured(&self, buffer: impl FnOnce() -> Buffer) {
        match self.is_in_capture().and_then(|is| if is { self.kept() } else { Ok(None) }) {
            Ok(None) => {}
            Ok(Some(kept)) => kept.lock().keep(buffer()),
            Err(_) => std::mem::forget(buffer()),
        }
    }

    /// Allocates memory that is private to the graph.
    #[cold]
    pub(super) fn alloc_captured(&self, pool: &Pool, request: Request) -> Result<Buffer> {
        // A wait would break a foreign capture.
        let own = self.own_capture().is_some();
        let request = if own { request } else { request.device_wait(DeviceWait::Never) };
        let alloc = || self.alloc_plainly(pool, request);
        self.slot.check()?;
        crate::pool::check_alignment(request.alignment)?;
        let Some(kept) = self.kept()? else { return alloc() };
        if let Some(buffer) = kept.lock().reuse(pool, &request) {
            return Ok(buffer);
        }
        let buffer = alloc()?;
        if !buffer.is_empty() {
            let (kept, pool) = (&mut *kept.lock(), Arc::downgrade(&pool.core));
            kept.allocations.insert(identity(&buffer));
            let private = Private { buffer: buffer.clone(), made_for: request, pool };
            // Two backends may use one address.
            let other = kept.private.insert((buffer.len(), buffer.address()), private);
            kept.borrowed.extend(other.map(|other| other.buffer));
        }
        Ok(buffer)
    }

    /// Allocates for a foreign capture, from memory that no work touches any more. It does not wait.
    #[cfg(feature = "cuda")]
    pub(crate) fn alloc_idle(&self, request: Request) -> Result<Buffer> {
        let cause =
            "no memory is idle, and a capture that began outside the pool cannot wait for it";
        let none = crate::Error::fixed(crate::ErrorKind::OutOfMemory, cause);
        let reservation = self.pool.acquire(request, &crate::Frontier::new())?.ready();
        self.adopt(reservation.ok_or(none)?)?.view(0, request.size)
    }
}

/// An address would not do: transient buffers have none.
fn identity(buffer: &Buffer) -> usize {
    Arc::as_ptr(buffer.shared()).addr()
}

impl Kept {
    /// The smallest private buffer that only the graph still has. Captured work runs in the order
    /// it was captured, so the last user is ahead of the next in every launch.
    fn reuse(&self, pool: &Pool, request: &Request) -> Option<Buffer> {
        // A small request that lives long must not take a large buffer out of circulation.
        let sizes = (request.size, 0)..=(request.size.saturating_mul(2), u64::MAX);
        let kind = |request: &Request| (request.properties, request.dedicated);
        (self.private.range(sizes).map(|(_, private)| private))
            .filter(|it| it.pool.as_ptr() == Arc::as_ptr(&pool.core))
            .filter(|it| kind(&it.made_for) == kind(request))
            .filter(|it| it.buffer.address().is_multiple_of(request.alignment))
            .find_map(|it| it.buffer.hand_on(request.size))
    }

    pub fn keep(&mut self, buffer: Buffer) {
        if !buffer.is_empty() && self.allocations.insert(identity(&buffer)) {
            self.borrowed.push(buffer);
        }
    }

    /// Keeps the memory from reuse for good.
    pub fn leak(self) {
        std::mem::forget((self.private, self.borrowed));
    }

    pub fn private_bytes(&self) -> u64 {
        self.private.keys().map(|(len, _)| len).sum()
    }
}

impl fmt::Debug for Kept {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} private and {} borrowed buffers", self.private.len(), self.borrowed.len())
    }
}
