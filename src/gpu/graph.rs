//! Graphs that are captured through a queue, and the memory of those that are not.

use std::fmt;
use std::sync::{Arc, Weak};

use super::doors::Doors;
use crate::backend::gpu::Executable;
use crate::queue::Track;
use crate::queue::capture::{Origin, Preludes, Private, Session};
use crate::{Buffer, Error, Queue, Request, Result};

/// Work that was captured once, to be launched many times, and the memory that it touches.
///
/// That memory keeps its addresses and counts against the pool's budget. It goes back to the pool
/// when the graph has been dropped and its last launch has completed.
pub struct Graph {
    executable: Executable,
    queue: Weak<Track>,
    borrowed: Vec<Buffer>,
    preludes: Arc<Preludes>,
    private: Arc<Private>,
    doors: Doors,
}

/// Memory that is private to some graphs of one queue, which never run at once. Each reuses what
/// the others have freed, so a graph for each batch size takes about as much as the largest.
///
/// It goes back to the pool when this and each [`Graph`] in it have been dropped, and the queue's
/// work so far has completed. See [`Queue::capture_in`] and [`Queue::announce_capture`].
#[derive(Default)]
pub struct GraphPool(Arc<Private>);

/// A capture that is under way.
pub struct Capture<'q> {
    queue: &'q Queue,
    session: Arc<Session>,
}

/// Calls its function when it is dropped, as it is if a capture's work panics.
struct Finally<F: FnMut()>(F);

impl<F: FnMut()> Drop for Finally<F> {
    fn drop(&mut self) {
        self.0();
    }
}

impl Queue {
    /// Captures into a graph what `work` enqueues on this queue's stream, in place of running it.
    ///
    /// The graph keeps each buffer that the queue allocates or is told that it uses. Memory that is
    /// allocated and dropped meanwhile is split and merged for the capture's later requests.
    ///
    /// The pool carries on meanwhile, on every queue, and nothing it does breaks the capture. Other
    /// queues come into it through [`join`](Self::join), and [`record`](Self::record) is an error
    /// until it ends.
    ///
    /// # Errors
    ///
    /// [`Unsupported`](crate::ErrorKind::Unsupported) unless this is a CUDA or HIP queue.
    /// [`Invalid`](crate::ErrorKind::Invalid) on a default stream, or during another capture.
    /// The driver's error if `work` broke the capture; the queue can still be used. If `work`
    /// ended it, the queue fails, and the memory is never reused.
    pub fn capture<R>(&self, work: impl FnOnce(&Capture<'_>) -> R) -> Result<(Graph, R)> {
        // SAFETY: no other graph gets this pool.
        unsafe { self.capture_in(&GraphPool::new(), work) }
    }

    /// As [`capture`](Self::capture), with private memory that the graphs of `pool` share.
    ///
    /// # Errors
    ///
    /// As for `capture`. [`Invalid`](crate::ErrorKind::Invalid) if `pool` is another queue's.
    ///
    /// # Safety
    ///
    /// A launch may overwrite the buffers that the pool's other captures allocated, those that are
    /// still alive too. Until such a buffer has been written again, nothing reads it, unless any
    /// bytes are valid there.
    pub unsafe fn capture_in<R>(
        &self,
        pool: &GraphPool,
        work: impl FnOnce(&Capture<'_>) -> R,
    ) -> Result<(Graph, R)> {
        let capture = Capture { queue: self, session: self.begin_capture(Origin::Queue, &pool.0)? };
        let on_panic = Finally(|| drop(capture.session.end(self)));
        let result = work(&capture);
        std::mem::forget(on_panic);
        let (executable, borrowed) = capture.session.end(self)?;
        let (preludes, private) = (capture.session.preludes.clone(), pool.0.clone());
        let doors = Doors::of(private.lock().buffers().chain(&borrowed));
        Ok((
            Graph { executable, queue: self.identity(), borrowed, preludes, private, doors },
            result,
        ))
    }

    /// Tells the pool that other code captures this queue's stream while `work` runs. That code may
    /// begin the capture before or in `work`, and end it in or after.
    ///
    /// `pool` keeps what the queue allocates or uses meanwhile, and dropping it releases that. So the
    /// memory comes back on HIP too, and the backend need not watch for such captures.
    ///
    /// # Errors
    ///
    /// [`Unsupported`](crate::ErrorKind::Unsupported) unless this is a CUDA or HIP queue.
    /// [`Invalid`](crate::ErrorKind::Invalid) during a capture that the pool has been told of, or if
    /// `pool` is another queue's. `work` is then not called.
    ///
    /// # Safety
    ///
    /// The graph is launched only on this queue's stream, and not after `pool` has been dropped. A
    /// typed buffer that `work` allocates holds any bytes until the graph has written it, even if
    /// it is to be zeros. The rule of [`capture_in`](Self::capture_in) applies too.
    pub unsafe fn announce_capture<R>(
        &self,
        pool: &GraphPool,
        work: impl FnOnce() -> R,
    ) -> Result<R> {
        let session = self.begin_capture(Origin::Announced, &pool.0)?;
        let _end = Finally(|| session.end_announcement(self));
        // If the capture has yet to begin, other queues can then wait for what this one has freed.
        self.close_epoch()?;
        Ok(work())
    }

    /// Orders this queue's later work after all that `other` has now, like a
    /// [`wait`](Self::wait) for its [`record`](Self::record).
    ///
    /// If `other` is in a [`capture`](Self::capture), that order is in the graph, and this queue
    /// becomes a branch of the capture until it ends. Branches that are still apart then are joined.
    ///
    /// # Errors
    ///
    /// Those of `record` and `wait`. [`Invalid`](crate::ErrorKind::Invalid) if this queue cannot be a
    /// branch: it is on a default stream or another device, or is in another capture.
    pub fn join(&self, other: &Self) -> Result<()> {
        match other.own_capture() {
            Some(session) => session.join(self, other),
            None => self.wait(&other.record()?),
        }
    }
}

impl GraphPool {
    /// One with no memory yet. It belongs to the first queue that captures in it.
    pub fn new() -> Self {
        Self::default()
    }

    /// The bytes that its captures have taken from pools.
    pub fn bytes(&self) -> u64 {
        self.0.bytes()
    }
}

impl Capture<'_> {
    /// Allocates memory that is private to the graph. Once it is dropped, a later request of this
    /// capture may get it, and nobody else does.
    ///
    /// # Errors
    ///
    /// As for [`Queue::alloc`].
    pub fn alloc(&self, request: impl Into<Request>) -> Result<Buffer> {
        self.queue.alloc(request)
    }

    /// Keeps `buffer` for as long as the graph can run. Call it for each buffer that captured work
    /// touches and that did not come from [`alloc`](Self::alloc).
    ///
    /// # Errors
    ///
    /// As for [`Queue::use_buffer`].
    pub fn keep(&self, buffer: &Buffer) -> Result<()> {
        self.queue.use_buffer(buffer)
    }
}

impl Graph {
    /// Enqueues the graph's work. It counts as a use of each typed buffer in the graph, though it
    /// borrows none: a conflicting use that another thread enqueues meanwhile is not ordered with it.
    ///
    /// # Errors
    ///
    /// [`Invalid`](crate::ErrorKind::Invalid) unless `queue` is the one it was captured on, and is
    /// not capturing now, or while a pool that it has memory of sleeps. Otherwise the driver's.
    pub fn launch(&self, queue: &Queue) -> Result<()> {
        if !self.queue.ptr_eq(&queue.identity()) {
            return Err(Error::invalid("a graph is launched on the queue that captured it"));
        }
        self.preludes.run(queue)?;
        self.private.preludes.run(queue)?;
        self.doors.visit(queue, || queue.gpu_stream()?.launch(&self.executable))
    }

    /// The bytes that the capture took from the pool, with those of the others in its [`GraphPool`].
    pub fn private_bytes(&self) -> u64 {
        self.private.bytes()
    }
}

impl fmt::Debug for Graph {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Graph")
            .field("private_bytes", &self.private_bytes())
            .field("borrowed", &self.borrowed.len())
            .finish_non_exhaustive()
    }
}

impl fmt::Debug for GraphPool {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("GraphPool").field("bytes", &self.bytes()).finish_non_exhaustive()
    }
}

impl<'q> fmt::Debug for Capture<'q> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Capture").field("queue", self.queue).finish_non_exhaustive()
    }
}
