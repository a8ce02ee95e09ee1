//! What a typed buffer keeps of each queue that it has been on.
//!
//! cudarc needs a buffer to own its stream, and dropping the last reference to a stream or a queue
//! calls the driver, which a buffer's drop must not do (promise 6). So when a queue is dropped
//! before its buffers, a job takes over the last reference.

use std::mem::ManuallyDrop;
use std::ops::Deref;
use std::sync::{Arc, OnceLock};

use cudarc::driver::CudaStream;

use super::lent::Lenders;
use crate::Queue;
use crate::sync::Job;
use crate::sync::shim::{Mutex, global};

// The queues that users have, so that a stream which cudarc lends can be traced to its queue.
global!(OPEN: Mutex<Vec<Arc<Stay>>> = Mutex::default());

#[derive(Debug)]
pub struct Home {
    pub queue: Queue,
    pub stream: Arc<CudaStream>,
    pub lenders: Lenders,
}

/// A reference to a [`Home`] that any thread may drop, in a host function too.
#[derive(Debug)]
pub struct Stay {
    home: ManuallyDrop<Arc<Home>>,
    closer: OnceLock<Job>,
}

impl Stay {
    pub fn open(home: Home) -> Arc<Self> {
        let home = ManuallyDrop::new(Arc::new(home));
        let stay = Arc::new(Self { home, closer: OnceLock::new() });
        OPEN.lock().push(stay.clone());
        stay
    }

    /// A queue owns its stream, so the handle of an open one cannot have been reused.
    pub fn on(stream: &CudaStream) -> Option<Arc<Self>> {
        OPEN.lock().iter().find(|stay| *stay.stream == *stream).cloned()
    }

    /// Gives up the user's reference.
    pub fn close(self: Arc<Self>) {
        OPEN.lock().retain(|stay| !Arc::ptr_eq(stay, &self));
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

impl Deref for Stay {
    type Target = Home;

    fn deref(&self) -> &Home {
        &self.home
    }
}

impl Drop for Stay {
    fn drop(&mut self) {
        // SAFETY: it is not used again.
        unsafe { ManuallyDrop::drop(&mut self.home) };
        // Only now, so that the job's reference is the last.
        self.closer.get().inspect(|closer| closer.post());
    }
}
