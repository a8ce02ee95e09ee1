//! What a typed buffer keeps of the queue that allocated it.
//!
//! cudarc needs a buffer to own its stream, and dropping the last reference to a stream or a queue
//! calls the driver, which a buffer's drop must not do (promise 6). So when a queue is dropped
//! before its buffers, a job takes over the last reference.

use std::mem::ManuallyDrop;
use std::ops::Deref;
use std::sync::{Arc, OnceLock};

use cudarc::driver::CudaStream;

use super::lent::Lenders;
use super::refusal::Drains;
use crate::backend::gpu::GpuStream;
use crate::sync::Job;
use crate::sync::shim::{Mutex, global};
use crate::{Error, Queue, Result};

// The queues that users have, so that a stream which cudarc lends can be traced to its queue.
global!(OPEN: Mutex<Vec<Arc<HomeRef>>> = Mutex::default());

#[derive(Debug)]
pub struct Home {
    pub queue: Queue,
    pub stream: Arc<CudaStream>,
    pub lenders: Lenders,
    pub drains: Drains,
}

impl Home {
    pub fn new(queue: Queue, stream: Arc<CudaStream>) -> Self {
        Self { queue, stream, lenders: Lenders::default(), drains: Drains::default() }
    }

    /// A queue owns its stream, so the handle cannot have been reused. That of a per-thread stream
    /// names another on each thread.
    pub fn is_on(&self, stream: &CudaStream) -> bool {
        *self.stream == *stream && self.queue.gpu_stream().is_ok_and(|it| it.check_thread().is_ok())
    }

    fn captures(&self) -> bool {
        self.queue.gpu_stream().is_ok_and(GpuStream::is_in_known_capture)
    }

    /// Another queue on the same stream, through which that is being captured. What the stream gets
    /// meanwhile is that queue's work.
    #[inline]
    pub fn captor(&self) -> Option<Arc<HomeRef>> {
        if GpuStream::is_any_in_known_capture() { self.find_captor() } else { None }
    }

    #[cold]
    fn find_captor(&self) -> Option<Arc<HomeRef>> {
        let is_captor = |it: &&Arc<HomeRef>| it.captures() && it.is_on(&self.stream);
        if self.captures() { None } else { OPEN.lock().iter().find(is_captor).cloned() }
    }

    pub fn is_in_capture(&self) -> Result<bool> {
        Ok(self.queue.is_in_capture()? || self.captor().is_some())
    }

    pub fn outside_capture(&self, cause: &'static str) -> Result<()> {
        if self.is_in_capture()? { Err(Error::invalid(cause)) } else { Ok(()) }
    }

    /// A queue that does not ask the driver about captures would take the graph's work for work that
    /// runs.
    #[inline]
    pub fn check_sees_capture(&self) -> Result<()> {
        match self.captor().is_some() && !self.queue.is_in_capture()? {
            true => Err(Error::invalid(
                "another queue is capturing this queue's stream: allocate from that one meanwhile",
            )),
            false => Ok(()),
        }
    }
}

/// A reference to a [`Home`] that any thread may drop, in a host function too.
#[derive(Debug)]
pub struct HomeRef {
    home: ManuallyDrop<Arc<Home>>,
    closer: OnceLock<Job>,
}

impl HomeRef {
    pub fn new(home: Home) -> Arc<Self> {
        Arc::new(Self { home: ManuallyDrop::new(Arc::new(home)), closer: OnceLock::new() })
    }

    /// The same for one that its stream leads to.
    pub fn open(home: Home) -> Arc<Self> {
        let home = Self::new(home);
        OPEN.lock().push(home.clone());
        home
    }

    pub fn on(stream: &CudaStream) -> Option<Arc<Self>> {
        OPEN.lock().iter().find(|home| home.is_on(stream)).cloned()
    }

    /// Gives up the user's reference.
    pub fn close(self: Arc<Self>) {
        OPEN.lock().retain(|home| !Arc::ptr_eq(home, &self));
        // Now that it cannot be found, a count of one cannot grow.
        if Arc::strong_count(&self) == 1 {
            return;
        }
        // If there is no thread to be had, the queue is leaked.
        let mut home = ManuallyDrop::new(Some(Arc::clone(&self.home)));
        let closer = Job::new(move |_| {
            drop(home.take());
            None
        });
        _ = closer.map(|closer| self.closer.set(closer));
    }
}

impl Deref for HomeRef {
    type Target = Home;

    fn deref(&self) -> &Home {
        &self.home
    }
}

impl Drop for HomeRef {
    fn drop(&mut self) {
        // SAFETY: it is not used again.
        unsafe { ManuallyDrop::drop(&mut self.home) };
        // Only now, so that the job's reference is the last.
        self.closer.get().inspect(|closer| closer.post());
    }
}
