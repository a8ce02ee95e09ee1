//! Graphs that are captured through a queue.

use std::fmt;
use std::sync::{Arc, Weak};

use crate::backend::gpu::Executable;
use crate::queue::Track;
use crate::queue::capture::Kept;
use crate::sync::shim::Mutex;
use crate::{Buffer, Error, Queue, Request, Result};

/// Work that was captured once, to be launched many times, and the memory that it touches.
///
/// That memory keeps its addresses and counts against the pool's budget. It goes back to the pool
/// when the graph has been dropped and its last launch has completed.
pub struct Graph {
    executable: Executable,
    queue: Weak<Track>,
    kept: Kept,
}

/// A capture that is under way.
#[derive(Debug)]
pub struct Capture<'q> {
    queue: &'q Queue,
    kept: Arc<Mutex<Kept>>,
}

impl Queue {
    /// Captures into a graph what `work` enqueues on this queue's stream, in place of running it.
    ///
    /// The graph keeps each buffer that the queue allocates or is told that it uses.
    ///
    /// The pool carries on meanwhile, on every queue, and nothing it does breaks the capture. A
    /// capture covers one queue, so [`record`](Self::record) is an error until it ends.
    ///
    /// # Errors
    ///
    /// [`Unsupported`](crate::ErrorKind::Unsupported) unless this is a CUDA or HIP queue.
    /// [`Invalid`](crate::ErrorKind::Invalid) on the default stream, or during another capture.
    /// The driver's error if `work` broke the capture; the queue can still be used. If `work`
    /// ended it, the queue fails, and the memory is never reused.
    pub fn capture<R>(&self, work: impl FnOnce(&Capture<'_>) -> R) -> Result<(Graph, R)> {
        /// Ends the capture if `work` panics.
        struct Open<'c>(&'c Capture<'c>);
        impl Drop for Open<'_> {
            fn drop(&mut self) {
                let _ = self.0.end();
            }
        }

        let capture = Capture { queue: self, kept: self.begin_capture()? };
        let open = Open(&capture);
        let result = work(&capture);
        std::mem::forget(open);
        Ok((capture.end()?, result))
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

    fn end(&self) -> Result<Graph> {
        let ended = self.queue.gpu_stream()?.end_capture();
        let kept = std::mem::take(&mut *self.kept.lock());
        match ended {
            Ok(made) => Ok(Graph { executable: made?, queue: self.queue.identity(), kept }),
            Err(error) => {
                self.queue.fail(error.clone());
                // Whoever ended the capture has a graph, and may launch it at any time.
                kept.leak();
                Err(error)
            }
        }
    }
}

impl Graph {
    /// Enqueues the graph's work.
    ///
    /// # Errors
    ///
    /// [`Invalid`](crate::ErrorKind::Invalid) unless `queue` is the one it was captured on, and is
    /// not capturing now. Otherwise whatever the driver reports.
    pub fn launch(&self, queue: &Queue) -> Result<()> {
        if !self.queue.ptr_eq(&queue.identity()) {
            return Err(Error::invalid("a graph is launched on the queue that captured it"));
        }
        self.kept.preludes.iter().try_for_each(|prelude| prelude())?;
        queue.gpu_stream()?.launch(&self.executable)
    }

    /// The bytes that the capture allocated.
    pub fn private_bytes(&self) -> u64 {
        self.kept.private_bytes()
    }
}

impl fmt::Debug for Graph {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Graph").field("kept", &self.kept).finish_non_exhaustive()
    }
}
