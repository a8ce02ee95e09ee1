//! The calls that a replay makes for memory, so that a test can put a worse pool under `--verify`.

use fencepool::{Buffer, Queue, Request, Result};

/// Allocation and free in a queue's order.
///
/// # Safety
///
/// An address is a multiple of 256 in the memory of the queue's device. Its bytes stay committed
/// until the work that was enqueued while they were allocated is done.
pub unsafe trait Allocator {
    /// What is held until the free.
    type Buffer;

    /// Returns a buffer and its address.
    ///
    /// # Errors
    ///
    /// There is no room, and nothing pending will make any.
    fn alloc(&mut self, queue: &Queue, size: u64) -> Result<(Self::Buffer, u64)>;

    /// The queue may touch the buffer until it is freed.
    fn record_use(&mut self, queue: &Queue, buffer: &Self::Buffer);

    /// Frees the buffer after the queue's work so far.
    fn free(&mut self, queue: &Queue, buffer: Self::Buffer);
}

/// The queue's own pool, used as any program would use it.
#[derive(Debug)]
pub struct Pooled;

// SAFETY: the pool promises this.
unsafe impl Allocator for Pooled {
    type Buffer = Buffer;

    #[inline]
    fn alloc(&mut self, queue: &Queue, size: u64) -> Result<(Buffer, u64)> {
        // There is no other thread, so only pending work can make room.
        let buffer = queue.alloc(Request::new(size).pending_only(true))?;
        let address = buffer.address();
        Ok((buffer, address))
    }

    #[inline]
    fn record_use(&mut self, queue: &Queue, buffer: &Buffer) {
        queue.record_use(buffer);
    }

    #[inline]
    fn free(&mut self, queue: &Queue, buffer: Buffer) {
        queue.free(buffer);
    }
}
