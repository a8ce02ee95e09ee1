//! Using a buffer on a stream that has no queue.
//!
//! cudarc only lends the stream, so no event can be recorded on it later. Each use records one at
//! once. A queue of its own makes that event a timeline, which joins the buffer's death frontier.

use std::sync::{Arc, OnceLock};

use cudarc::driver::{CudaEvent, CudaStream};

use crate::backend::cuda::Cuda;
use crate::backend::gpu::GpuStream;
use crate::backend::gpu::driver::Handle;
use crate::backend::gpu::marker::DriverEvent;
use crate::backend::gpu::owned::OwnedStream;
use crate::backend::{Marker, Stream};
use crate::sync::shim::Mutex;
use crate::{Pool, Queue, Result};

/// The uses of one buffer on one such stream.
#[derive(Debug)]
pub struct Lent {
    pub stream_id: u64,
    /// Only told to wait while the stream is lent.
    pub queue: Queue,
    pub event: Arc<CudaEvent>,
}

/// What the buffers of one queue need for such uses.
#[derive(Debug, Default)]
pub struct Lenders {
    /// Turns a user's event into a marker, by waiting for the one and recording the other.
    bridge: OnceLock<Arc<GpuStream>>,
    /// Owned here too, since dropping one calls the driver and a buffer's drop must not.
    all: Mutex<Vec<Arc<Lent>>>,
}

#[derive(Debug)]
struct LentStream {
    cuda: Cuda,
    handle: Handle,
    event: Arc<CudaEvent>,
    bridge: Arc<GpuStream>,
}

impl Lenders {
    /// `cuda` is the stream's context, and `home` that of the buffer.
    pub fn lend(
        &self,
        (home, pool): (&Cuda, &Pool),
        (cuda, stream, stream_id): (Cuda, &CudaStream, u64),
    ) -> Result<Arc<Lent>> {
        let bridge = match self.bridge.get() {
            Some(bridge) => bridge,
            None => {
                let bridge = GpuStream::new(OwnedStream::create(&home.device)?, false);
                self.bridge.get_or_init(|| bridge)
            }
        };
        let event = Arc::new(cuda.new_event(stream.context())?);
        let handle = Handle(stream.cu_stream().cast());
        let lent = LentStream { cuda, handle, event: event.clone(), bridge: bridge.clone() };
        let lent = Arc::new(Lent { stream_id, queue: pool.queue_on(Arc::new(lent))?, event });
        let mut all = self.all.lock();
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
        self.bridge.marker()
    }

    fn record(&self, marker: &dyn Marker) -> Result<()> {
        // SAFETY: `self` keeps the event.
        unsafe { self.bridge.wait_for_event(Handle(self.event.cu_event().cast()))? };
        self.bridge.record(marker)
    }

    fn wait(&self, marker: &dyn Marker) -> Result<()> {
        let event = DriverEvent::of(marker, &self.cuda.device)?;
        // SAFETY: the stream is lent at present, and is of this context.
        self.cuda.device.call(|driver| unsafe { event.hold_up(driver, self.handle).map(drop) })
    }
}
