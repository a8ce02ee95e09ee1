//! Queues: allocation and free in stream order.

mod adopt;
mod alloc;
#[cfg_attr(not(any(feature = "cuda", feature = "hip")), path = "no_capture.rs")]
pub(crate) mod capture;
#[cfg(any(feature = "cuda", shuttle))]
pub mod conflicts;
mod enqueue;
mod event;
mod growable;
mod order;
mod semaphore;
mod sleep;
mod submit;
#[cfg(all(test, not(loom)))]
mod tests;
mod track;
mod transient;

use std::fmt;
use std::sync::Arc;

pub use enqueue::Enqueue;
pub use event::Event;
pub use track::Track;

use crate::backend::Stream;
use crate::pool::Client;
use crate::sync::shim::Mutex;
use crate::timeline::{Frontier, Point, Slot, Timeline};
use crate::{Deadline, Device, Pool, Result};

/// A stream as the pool sees it. Any thread may use it.
///
/// Memory that is freed on a queue is reused there at once, and on another queue as soon as that is
/// ordered after the free, or the free has completed. Order streams through [`record`](Self::record)
/// and [`wait`](Self::wait), so that the pool learns of it.
///
/// Dropping a queue does not wait: its work finishes, and its memory is reused after that.
pub struct Queue {
    timeline: Timeline,
    slot: &'static Slot,
    client: Client,
    pool: Pool,
    track: Arc<Track>,
    stream: Arc<dyn Stream>,
    captures: capture::Captures,
    gate: Mutex<transient::Gate>,
}

impl Pool {
    /// Creates a stream, and a queue on it that allocates from this pool.
    ///
    /// # Errors
    ///
    /// Whatever the backend reports.
    pub fn queue(&self) -> Result<Queue> {
        self.queue_on(self.core.backend.stream()?)
    }

    /// Creates a queue on a stream that exists already. It is a new timeline, and inherits nothing
    /// from any other queue that had the stream.
    ///
    /// # Errors
    ///
    /// [`OutOfMemory`](crate::ErrorKind::OutOfMemory) if the process has 2³⁰ queues.
    pub fn queue_on(&self, stream: Arc<dyn Stream>) -> Result<Queue> {
        let track = Track::start(stream.clone())?;
        let (timeline, slot) = (track.timeline, track.slot);
        self.core.door.list(timeline.at(slot.open()));
        Ok(Queue {
            timeline,
            slot,
            client: self.core.client(timeline, track.known.clone()),
            pool: self.clone(),
            track,
            captures: capture::Captures::of(&stream),
            stream,
            gate: Mutex::default(),
        })
    }
}

impl Device {
    /// Creates a stream, and a queue on it that allocates from the [default pool](Self::pool).
    ///
    /// # Errors
    ///
    /// Whatever the backend reports.
    pub fn queue(&self) -> Result<Queue> {
        self.pool()?.queue()
    }
}

impl Queue {
    /// The pool that it allocates from.
    pub fn pool(&self) -> &Pool {
        &self.pool
    }

    /// The backend's stream.
    pub fn stream(&self) -> &dyn Stream {
        &*self.stream
    }

    /// The point that covers the work enqueued so far: what to release a
    /// [`Reservation`](crate::Reservation) at. It makes no driver call, and work enqueued later may
    /// share it.
    #[inline]
    pub fn now(&self) -> Point {
        self.timeline.at(self.slot.open())
    }

    /// All that work enqueued from now on is ordered after: what to
    /// [`acquire`](Pool::acquire) with.
    pub fn frontier(&self) -> Frontier {
        let mut frontier = self.track.known.get();
        frontier.insert(self.now());
        crate::timeline::semaphore::Shared::give_out_all(&mut frontier);
        frontier
    }

    /// Blocks until the work enqueued so far has completed.
    ///
    /// # Errors
    ///
    /// [`TimedOut`](crate::ErrorKind::TimedOut), or the queue's error if it has failed.
    pub fn synchronize(&self, deadline: Deadline) -> Result<()> {
        self.record()?.synchronize(deadline)
    }

    /// Tells this queue from every other. Its timeline's id does not, since a later queue gets that.
    #[cfg(any(feature = "cuda", feature = "hip"))]
    pub(crate) fn identity(&self) -> std::sync::Weak<Track> {
        Arc::downgrade(&self.track)
    }

    /// Closes the open epoch, even during a capture.
    #[cfg(any(feature = "cuda", feature = "hip"))]
    pub(crate) fn close_epoch(&self) -> Result<()> {
        self.track.record().map(drop)
    }
}

impl Drop for Queue {
    fn drop(&mut self) {
        self.track.retire();
    }
}

impl fmt::Debug for Queue {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Queue")
            .field("timeline", &self.timeline)
            .field("stream", &self.stream)
            .finish_non_exhaustive()
    }
}
