//! What a typed buffer keeps of each queue that it has been on.
//!
//! cudarc needs a buffer to own its stream, and dropping the last reference to a stream or a queue
//! calls the driver, which a buffer's drop must not do (promise 6). So when a queue is dropped
//! before its buffers, a thread takes over the last reference.

use std::mem::ManuallyDrop;
use std::ops::Deref;
use std::sync::{Arc, OnceLock};

use cudarc::driver::CudaStream;

use super::lent::Lenders;
use crate::sync::shim::Ordering::{Acquire, Release};
use crate::sync::shim::{AtomicBool, Mutex, global, thread};
use crate::{Deadline, Notification, Os, Queue};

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
    closer: OnceLock<Arc<Closer>>,
}

#[derive(Debug, Default)]
struct Closer {
    vacated: AtomicBool,
    changed: Notification<Os>,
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
        let (home, closer) =
            (Arc::clone(&self.home), self.closer.get_or_init(Arc::default).clone());
        let home = ManuallyDrop::new(home);
        // If there is no thread to be had, the queue is leaked.
        let _ = thread::Builder::new().name("fencepool-close".into()).spawn(move || {
            // Acquire: pairs with the store in `drop`, after which this is the last reference.
            closer
                .changed
                .wait_until(Deadline::NEVER, || closer.vacated.load(Acquire).then_some(()));
            drop(ManuallyDrop::into_inner(home));
        });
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
        if let Some(closer) = self.closer.get() {
            // Release: pairs with the load in `close`.
            closer.vacated.store(true, Release);
            closer.changed.signal();
        }
    }
}
