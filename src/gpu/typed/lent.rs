//! Uses that each record an event at once.
//!
//! cudarc only lends a stream that has no queue, so no event can be recorded on it later. And the host
//! should wait for a copy from pinned memory, not for what the stream got after it. A queue of its own
//! makes the event of such uses a timeline, which joins the buffer's death frontier.

use std::sync::Arc;

use cudarc::driver::{CudaEvent, CudaStream};

use crate::backend::cuda::Cuda;
use crate::backend::gpu::driver::Handle;
use crate::backend::gpu::marker::DriverEvent;
use crate::backend::{Marker, Stream};
use crate::sync::shim::Mutex;
use crate::{Pool, Queue, Result};

/// The uses of one buffer on one stream.
#[derive(Debug)]
pub struct Lent {
    pub stream_id: u64,
    /// Only told to wait while the stream is lent.
    pub queue: Queue,
    pub event: Arc<CudaEvent>,
}

/// Those of one queue's buffers. It owns them too, since dropping one calls the driver and a buffer's
/// drop must not.
#[derive(Debug, Default)]
pub struct Lenders(Mutex<Vec<Arc<Lent>>>);

#[derive(Debug)]
struct LentStream {
    cuda: Cuda,
    handle: Handle,
    event: Arc<CudaEvent>,
}

impl Lent {
    /// `cuda` is the stream's context. Until the event is recorded, all of the queue's epochs complete
    /// at once.
    pub fn new(pool: &Pool, (cuda, stream, stream_id): (Cuda, &CudaStream, u64)) -> Result<Self> {
        let event = Arc::new(cuda.new_event(stream.context())?);
        let lent =
            LentStream { cuda, handle: Handle(stream.cu_stream().cast()), event: event.clone() };
        Ok(Self { stream_id, queue: pool.queue_on(Arc::new(lent))?, event })
    }
}

impl Lenders {
    pub fn lend(&self, pool: &Pool, stream: (Cuda, &CudaStream, u64)) -> Result<Arc<Lent>> {
        let (lent, mut all) = (Arc::new(Lent::new(pool, stream)?), self.0.lock());
        if all.len() == all.capacity() {
            all.retain(|lent| Arc::strong_count(lent) > 1);
            let kept = all.len();
            all.reserve(kept);
        }
        all.push(lent.clone());
        Ok(lent)
    }
}

// SAFETY: a marker stands for every use whose borrow of the buffer has ended, since cudarc has
// recorded the event behind each of those. Nothing asks about a use that is still borrowing it.
unsafe impl Stream for LentStream {
    fn marker(&self) -> Result<Arc<dyn Marker>> {
        let (event, owner) = (Handle(self.event.cu_event().cast()), Box::new(self.event.clone()));
        // SAFETY: the event is of this context, and is recorded only on this stream, outside captures.
        unsafe { DriverEvent::borrow(&self.cuda.device, event, owner) }
    }

    fn record(&self, marker: &dyn Marker) -> Result<()> {
        // The queue is the pool's own, so nothing else has this stream to pass it another's marker.
        DriverEvent::of(marker, &self.cuda.device).map(DriverEvent::look_again)
    }

    fn wait(&self, marker: &dyn Marker) -> Result<()> {
        let event = DriverEvent::of(marker, &self.cuda.device)?;
        // SAFETY: the stream is lent at present, and is of this context.
        self.cuda.device.call(|driver| unsafe { event.hold_up(driver, self.handle).map(drop) })
    }
}
