//! Running closures on a host queue, with the bytes of the buffers that they declare.

use std::any::Any;
use std::ptr::NonNull;
use std::sync::Arc;

use super::Queue;
use crate::backend::host::Worker;
use crate::buffer::BORROWED;
use crate::{Buffer, Error, ErrorKind, Result};

struct Lent<const N: usize>([NonNull<[u8]>; N]);

// SAFETY: they are plain bytes, and `submit` arranges that only the closure touches them.
unsafe impl<const N: usize> Send for Lent<N> {}

impl Queue {
    /// Runs `work` in this queue's order, with the bytes of `buffers`. For host queues only.
    ///
    /// The queue [uses](Self::use_buffer) each buffer, and is also ordered after the closures that
    /// were given it before, on any queue, so no two can race. The buffers may be dropped at once.
    /// If `work` panics, the queue fails.
    ///
    /// # Errors
    ///
    /// [`Unsupported`](ErrorKind::Unsupported) on another backend's queue, or for memory that the
    /// CPU cannot see. [`Invalid`](ErrorKind::Invalid) if two of the buffers overlap, or the host
    /// has the bytes of one. Otherwise as for [`wait`](Self::wait).
    pub fn submit<const N: usize>(
        &self,
        buffers: [&Buffer; N],
        work: impl FnOnce([&mut [u8]; N]) + Send + 'static,
    ) -> Result<()> {
        let not_host = Error::fixed(ErrorKind::Unsupported, "only a host queue runs closures");
        let worker = (self.stream() as &dyn Any).downcast_ref::<Worker>().ok_or(not_host)?;
        let mut lent = Lent([NonNull::slice_from_raw_parts(NonNull::dangling(), 0); N]);
        for (at, buffer) in buffers.iter().enumerate() {
            let bytes = buffer.host_bytes()?;
            if lent.0[..at].iter().any(|&other| overlap(bytes, other)) {
                return Err(Error::invalid("two of a closure's buffers overlap"));
            }
            lent.0[at] = bytes;
        }
        // Locked in one order by everybody, and held until the closure has its place in the queue.
        let mut shared = buffers.map(Buffer::shared).to_vec();
        shared.sort_by_key(|shared| Arc::as_ptr(shared));
        shared.dedup_by_key(|shared| Arc::as_ptr(shared));
        let mut uses: Vec<_> = shared.iter().map(|shared| shared.uses()).collect();
        if uses.iter().any(|uses| uses.borrowed) {
            return Err(BORROWED);
        }
        self.slot.check()?;
        uses.iter().try_for_each(|uses| self.order_after(uses.last_access))?;
        let work = move || {
            let lent = lent;
            // SAFETY: the ranges are disjoint and initialised. The closure is ordered after their
            // earlier users, and all later ones, the pool among them, are ordered after it.
            work(lent.0.map(|mut bytes| unsafe { bytes.as_mut() }));
        };
        worker.run(Box::new(work))?;
        let now = self.now();
        for uses in &mut uses {
            uses.add_user(now);
            uses.last_access = now;
        }
        Ok(())
    }
}

fn overlap(one: NonNull<[u8]>, other: NonNull<[u8]>) -> bool {
    let (low, high) = (one.addr().get(), other.addr().get());
    low.max(high) < (low + one.len()).min(high + other.len())
}
