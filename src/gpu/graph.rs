//! Graph capture, and the memory that is private to a graph.
//!
//! A graph has addresses built into it, so it keeps a handle of every buffer that it may touch.
//! The pool sees them as live, and so neither reuses nor trims them.

use std::collections::{BTreeMap, HashSet};
use std::fmt;
use std::sync::Arc;

use crate::backend::gpu::Executable;
use crate::sync::shim::Mutex;
use crate::{Buffer, Error, Queue, Request, Result, Timeline};

/// Run before each launch.
type Prelude = Box<dyn Fn() -> Result<()> + Send + Sync>;

/// Work that was captured once, to be launched many times, and the memory that it touches.
///
/// That memory keeps its addresses and counts against the pool's budget. It goes back to the pool
/// when the graph has been dropped and its last launch has completed.
pub struct Graph {
    executable: Executable,
    queue: Timeline,
    kept: Kept,
}

/// A capture that is under way.
#[derive(Debug)]
pub struct Capture<'q> {
    queue: &'q Queue,
    pub(super) kept: Arc<Mutex<Kept>>,
}

#[derive(Default)]
pub(super) struct Kept {
    /// What the capture allocated, by size and address, with the request that it was made for.
    private: BTreeMap<(u64, u64), (Buffer, Request)>,
    /// What it uses besides.
    borrowed: Vec<Buffer>,
    /// Which allocations both are. A second handle would keep a private buffer from reuse.
    allocations: HashSet<usize>,
    pub preludes: Vec<Prelude>,
}

impl Queue {
    /// Captures into a graph what `work` enqueues on this queue's stream, in place of running it.
    ///
    /// The pool carries on meanwhile, on every queue, and nothing it does breaks the capture. A
    /// capture covers one queue, so [`record`](Self::record) is an error until it ends.
    ///
    /// # Errors
    ///
    /// [`Unsupported`](crate::ErrorKind::Unsupported) unless this is a CUDA or HIP queue.
    /// [`Invalid`](crate::ErrorKind::Invalid) on the default stream, or during another capture.
    /// The driver's error if `work` broke the capture; the queue can still be used.
    pub fn capture<R>(&self, work: impl FnOnce(&Capture<'_>) -> R) -> Result<(Graph, R)> {
        /// Ends the capture if `work` panics.
        struct Open<'q>(&'q Queue);
        impl Drop for Open<'_> {
            fn drop(&mut self) {
                let _ = self.0.end_capture();
            }
        }

        self.gpu_stream()?.begin_capture()?;
        let (open, capture) = (Open(self), Capture { queue: self, kept: Arc::default() });
        let result = work(&capture);
        std::mem::forget(open);
        let executable = self.end_capture()?;
        let kept = std::mem::take(&mut *capture.kept.lock());
        Ok((Graph { executable, queue: self.now().timeline(), kept }, result))
    }

    fn end_capture(&self) -> Result<Executable> {
        self.gpu_stream()?.end_capture().inspect_err(|error| self.fail(error.clone()))?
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
        alloc(&self.kept, self.queue, request.into())
    }

    /// Keeps `buffer` for as long as the graph can run. Call it for each buffer that captured work
    /// touches and that did not come from [`alloc`](Self::alloc).
    ///
    /// # Errors
    ///
    /// As for [`Queue::use_buffer`].
    pub fn keep(&self, buffer: &Buffer) -> Result<()> {
        self.queue.use_buffer(buffer)?;
        self.kept.lock().keep(buffer);
        Ok(())
    }
}

pub(super) fn alloc(kept: &Mutex<Kept>, queue: &Queue, request: Request) -> Result<Buffer> {
    crate::pool::check_alignment(request.alignment)?;
    if let Some(buffer) = kept.lock().reuse(&request) {
        return Ok(buffer);
    }
    let buffer = queue.alloc(request)?;
    if !buffer.is_empty() {
        let kept = &mut *kept.lock();
        kept.allocations.insert(identity(&buffer));
        kept.private.insert((buffer.len(), buffer.address()), (buffer.clone(), request));
    }
    Ok(buffer)
}

/// An address would not do: transient buffers have none.
fn identity(buffer: &Buffer) -> usize {
    Arc::as_ptr(buffer.shared()).addr()
}

impl Kept {
    /// The smallest private buffer that only the graph still has. Captured work runs in the order
    /// it was captured, so the last user is ahead of the next in every launch.
    fn reuse(&self, request: &Request) -> Option<Buffer> {
        // A small request that lives long must not take a large buffer out of circulation.
        let sizes = (request.size, 0)..=(request.size.saturating_mul(2), u64::MAX);
        let kind = |request: &Request| (request.properties, request.dedicated);
        (self.private.range(sizes))
            .filter(|(_, (_, made_for))| kind(made_for) == kind(request))
            .filter(|((_, address), _)| address.is_multiple_of(request.alignment))
            .find_map(|(_, (buffer, _))| buffer.hand_on(request.size))
    }

    pub fn keep(&mut self, buffer: &Buffer) {
        if !buffer.is_empty() && self.allocations.insert(identity(buffer)) {
            self.borrowed.push(buffer.clone());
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
        if queue.now().timeline() != self.queue {
            return Err(Error::invalid("a graph is launched on the queue that captured it"));
        }
        self.kept.preludes.iter().try_for_each(|prelude| prelude())?;
        queue.gpu_stream()?.launch(&self.executable)
    }

    /// The bytes that the capture allocated.
    pub fn private_bytes(&self) -> u64 {
        self.kept.private.keys().map(|(len, _)| len).sum()
    }
}

impl fmt::Debug for Kept {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} private and {} borrowed buffers", self.private.len(), self.borrowed.len())
    }
}

impl fmt::Debug for Graph {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Graph").field("queue", &self.queue).field("kept", &self.kept).finish()
    }
}
