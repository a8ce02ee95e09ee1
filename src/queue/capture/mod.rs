//! What a queue does while its stream is being captured into a graph.
//!
//! A graph has addresses built into it, so it keeps a handle of every buffer that its queue uses
//! during the capture, and cuts new ones from memory that is private to it. The pool sees both as
//! live, and so neither reuses nor trims them.
//!
//! | file | job |
//! |---|---|
//! | `session` | One capture: what it keeps, and the order of its branches |
//! | `private` | The memory of a graph, or of several that never run at once |
//! | `holes` | Splitting and merging that memory |
//!
//! Locks are taken in this order: a list of preludes, a typed buffer's uses, a queue's latest
//! capture, a session, private memory, and then those of tracks, streams and buffers.

mod holes;
mod private;
mod session;

use std::sync::{Arc, Weak};

pub(crate) use private::{Preludes, Private};
pub(crate) use session::{Origin, Session};

use self::private::{Kind, Want};
use super::Queue;
use crate::backend::Stream;
use crate::backend::gpu::GpuStream;
use crate::pool::Standing;
use crate::sync::shim::Mutex;
use crate::{Buffer, DeviceWait, Error, ErrorKind, Frontier, Pool, Request, Result};

/// A queue's side of the captures on its stream.
pub(super) struct Captures {
    /// `None` on a backend that has no graphs.
    stream: Option<Arc<GpuStream>>,
    /// The latest capture, with the driver's id if it is foreign.
    latest: Mutex<(Option<u64>, Weak<Session>)>,
}

impl Captures {
    pub fn of(stream: &Arc<dyn Stream>) -> Self {
        Self { stream: stream.clone().gpu(), latest: Mutex::default() }
    }
}

/// Whether `stream` may wait for a signal that has not been submitted.
pub(super) fn admit_gate(stream: &Arc<dyn Stream>) -> Result<()> {
    stream.clone().gpu().map_or(Ok(()), |stream| stream.admit_gate())
}

impl Queue {
    /// The CUDA or HIP stream, to launch work on.
    ///
    /// # Errors
    ///
    /// [`Unsupported`](ErrorKind::Unsupported) on a queue of another backend.
    pub fn gpu_stream(&self) -> Result<&GpuStream> {
        let other = Error::fixed(ErrorKind::Unsupported, "this is not a CUDA or HIP queue");
        self.captures.stream.as_deref().ok_or(other)
    }

    /// Whether this thread may give the queue work.
    pub(crate) fn check(&self) -> Result<()> {
        self.slot.check()?;
        self.captures.stream.as_ref().map_or(Ok(()), |stream| stream.check_thread())
    }

    /// Whether work that is enqueued now goes into a graph.
    #[inline(always)]
    pub(crate) fn is_in_capture(&self) -> Result<bool> {
        self.captures.stream.as_ref().map_or(Ok(false), |stream| stream.is_in_capture())
    }

    /// Begins a capture, or announces one, whose buffers come from `private`.
    pub(crate) fn begin_capture(
        &self,
        origin: Origin,
        private: &Arc<Private>,
    ) -> Result<Arc<Session>> {
        let (stream, mut latest) = (self.gpu_stream()?, self.captures.latest.lock());
        self.check()?;
        private.belong_to(self)?;
        match origin {
            Origin::Queue => stream.begin_capture()?,
            Origin::Announced | Origin::Foreign => stream.announce_capture()?,
        }
        let session = Session::new(origin, self, private.clone());
        *latest = (None, Arc::downgrade(&session));
        drop(latest);
        private.restart(self);
        Ok(session)
    }

    /// The capture, if the pool was told of it. It makes no driver call.
    fn known_capture(&self) -> Option<Arc<Session>> {
        self.captures.stream.as_ref().filter(|stream| stream.is_in_known_capture())?;
        self.captures.latest.lock().1.upgrade()
    }

    /// The capture, if it began through a queue. It makes no driver call.
    pub(crate) fn own_capture(&self) -> Option<Arc<Session>> {
        self.known_capture().filter(|session| session.origin == Origin::Queue)
    }

    /// The capture, whoever began it. `None` if no graph will come of it. Only after
    /// [`is_in_capture`](Self::is_in_capture) has said that there is one.
    pub(crate) fn capture_under_way(&self) -> Result<Option<Arc<Session>>> {
        let Some(stream) = &self.captures.stream else { return Ok(None) };
        let mut latest = self.captures.latest.lock();
        if stream.is_in_known_capture()
            && let (None, Some(session)) = (latest.0, latest.1.upgrade())
        {
            return Ok(Some(session));
        }
        let Some(capture) = stream.capture()? else { return Ok(None) };
        if latest.0 != Some(capture.id) {
            let session = Session::new(Origin::Foreign, self, Arc::default());
            *latest = (Some(capture.id), Arc::downgrade(&session));
            // It holds only buffers, which a driver's callback may drop (promise 6).
            stream.after_graph(capture, move || drop(session));
        }
        Ok(latest.1.upgrade())
    }

    /// Has the graph keep `buffer`, if one is being captured. If the driver does not say, the memory
    /// is never reused.
    #[inline]
    pub(crate) fn keep_if_captured(&self, buffer: impl FnOnce() -> Buffer) {
        let session = |is| if is { self.capture_under_way() } else { Ok(None) };
        match self.is_in_capture().and_then(session) {
            Ok(None) => {}
            Ok(Some(session)) => session.keep(buffer()),
            Err(_) => std::mem::forget(buffer()),
        }
    }

    /// Allocates memory that is private to the graph.
    #[cold]
    pub(super) fn alloc_captured(&self, pool: &Pool, request: Request) -> Result<Buffer> {
        // A wait would break a capture that began elsewhere.
        let own = self.own_capture().is_some();
        let request = if own { request } else { request.device_wait(DeviceWait::Never) };
        let at_once = |request: Request| {
            let reservation = self.try_reserve(pool, request, Standing::default())?.ok();
            Ok(reservation.map(|reservation| self.buffer_of(reservation, request.size)))
        };
        let in_the_end = || self.alloc_plainly(pool, request);
        self.alloc_private((pool, request, false), at_once, in_the_end)
    }

    /// The same from memory that no work touches before the graph does. It does not wait.
    #[cfg_attr(not(feature = "cuda"), allow(dead_code))]
    pub(crate) fn alloc_idle(&self, request: Request) -> Result<Buffer> {
        const NONE: Error = Error::fixed(
            ErrorKind::OutOfMemory,
            "no memory is idle, and a capture that began outside the pool cannot wait for it",
        );
        let at_once = |request: Request| {
            let reservation = self.pool.acquire(request, &Frontier::new())?.ready();
            Ok(reservation.map(|reservation| self.buffer_of(reservation, request.size)))
        };
        self.alloc_private((&self.pool, request, true), at_once, || at_once(request)?.ok_or(NONE))
    }

    /// Cuts a buffer from the graph's memory, which first grows if it has no room: by what its
    /// largest hole lacks if the pool has that beside it, and otherwise by the whole request.
    fn alloc_private(
        &self,
        (pool, request, is_idle): (&Pool, Request, bool),
        at_once: impl FnOnce(Request) -> Result<Option<Buffer>>,
        in_the_end: impl FnOnce() -> Result<Buffer>,
    ) -> Result<Buffer> {
        self.check()?;
        let footprint = pool.conform(request)?;
        let Some(session) = self.capture_under_way()?.filter(|_| request.size != 0) else {
            return in_the_end();
        };
        let want = Want { kind: Kind::new(pool, &request, is_idle), len: request.size, footprint };
        let gap = match session.cut(self, &want) {
            Ok(buffer) => return Ok(buffer),
            Err(gap) => gap,
        };
        if let Some(gap) = gap {
            let growth = request.growth && gap.can_grow;
            let filler = Request { size: gap.size, alignment: 1, growth, ..request };
            // Whatever is wrong with that size, the whole request may still succeed.
            if let Some(chunk) = at_once(filler).ok().flatten().filter(|it| gap.is_filled_by(it)) {
                session.add(self, &want, chunk);
                if let Ok(buffer) = session.cut(self, &want) {
                    return Ok(buffer);
                }
            }
        }
        Ok(session.add_and_cut(self, &want, in_the_end()?))
    }
}
