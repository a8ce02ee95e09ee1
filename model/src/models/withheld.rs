//! A marker that no stream can wait for at present, as during another library's graph capture.

use std::any::Any;
use std::sync::Arc;

use fencepool::Result;
use fencepool::backend::{Backend, Completion, Marker, Stream};
use fencepool::internals::shim::Mutex;

use crate::device::{Rig, UNIT, slabs};
use crate::harness::{Model, both, model, reach};

pub const MODELS: &[Model] = &[model!(a_request_against_the_end_of_a_capture)
    .preemptions(3)
    .spurious_wakes(0)
    .reaches(&["slept", "waited on the device"])];

/// A stream or a marker, and whether the capture is still under way.
#[derive(Debug)]
struct Captured<T: ?Sized>(Arc<T>, Arc<Mutex<bool>>);

fn inner(marker: &dyn Marker) -> &Captured<dyn Marker> {
    (marker as &dyn Any).downcast_ref().unwrap()
}

// SAFETY: it passes each call on.
unsafe impl Stream for Captured<dyn Stream> {
    fn marker(&self) -> Result<Arc<dyn Marker>> {
        Ok(Arc::new(Captured(self.0.marker()?, self.1.clone())))
    }

    fn record(&self, marker: &dyn Marker) -> Result<()> {
        self.0.record(&*inner(marker).0)
    }

    fn wait(&self, marker: &dyn Marker) -> Result<()> {
        assert!(!marker.is_withheld(), "the pool waits for a marker that is withheld");
        self.0.wait(&*inner(marker).0)
    }
}

// SAFETY: as for the stream.
unsafe impl Marker for Captured<dyn Marker> {
    fn query(&self) -> Result<bool> {
        self.0.query()
    }

    fn notify(self: Arc<Self>, done: Completion) {
        self.0.clone().notify(done);
    }

    fn is_withheld(&self) -> bool {
        *self.1.lock()
    }
}

/// The request neither waits for the marker on the device, nor spins, nor sleeps for good.
fn a_request_against_the_end_of_a_capture() {
    let (rig, pool) = Rig::new(slabs(), 1);
    let (capturing, stream) = (Arc::new(Mutex::new(true)), rig.stream().unwrap());
    let queue_on = |stream| pool.queue_on(Arc::new(Captured(stream, capturing.clone()))).unwrap();
    // The rig knows a stream by its queue.
    let bare = pool.queue_on(stream.clone()).unwrap();
    let (owner, other) = (queue_on(stream), queue_on(rig.stream().unwrap()));
    rig.kernel(&bare, &owner.alloc(UNIT).unwrap());
    let end = || {
        *capturing.lock() = false;
        rig.complete(&bare);
    };
    drop(both(|| other.alloc(UNIT).unwrap(), end));
    if pool.stats().waits > 0 {
        reach("waited on the device");
    }
    rig.finish(&pool);
}
