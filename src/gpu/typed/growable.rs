//! Typed buffers that grow and shrink in place.

use cudarc::driver::{DeviceRepr, ValidAsZeroBits};

use super::queue::{backend_of, request};
use super::uses::{Access, User};
use super::{CudaBuffer, CudaQueue};
use crate::backend::gpu::process;
use crate::{Error, Result};

impl CudaQueue {
    /// Makes an empty buffer that can [grow](Self::resize) in place to `capacity` elements.
    ///
    /// # Errors
    ///
    /// As for [`Queue::alloc_growable`](crate::Queue::alloc_growable).
    pub fn alloc_growable<T: DeviceRepr + ValidAsZeroBits>(
        &self,
        capacity: usize,
    ) -> Result<CudaBuffer<T>> {
        process::check()?;
        let growable = self.queue().alloc_growable(request::<T>(capacity))?;
        Ok(CudaBuffer::growable(growable, self.stay().clone()))
    }

    /// Sets the number of elements of a buffer from [`alloc_growable`](Self::alloc_growable), and
    /// enqueues setting the new ones to zero. Growth counts as a write on this queue.
    ///
    /// # Errors
    ///
    /// As for [`Queue::resize`](crate::Queue::resize), or the driver's, with the length unchanged.
    /// [`Invalid`](crate::ErrorKind::Invalid) for a buffer that is not growable.
    pub fn resize<T: DeviceRepr + ValidAsZeroBits>(
        &self,
        buffer: &mut CudaBuffer<T>,
        len: usize,
    ) -> Result<()> {
        process::check()?;
        let fixed = Error::invalid("only a buffer from `alloc_growable` can be resized");
        let (old, new) = (request::<T>(buffer.len()).size, request::<T>(len).size);
        let growable = buffer.as_growable().ok_or(fixed)?;
        self.queue().resize(growable, new)?;
        if new > old {
            let (at, size) = (growable.address() + old, (new - old) as usize);
            buffer.declare(User::Queue(self.stay().clone()), Access::Write)?;
            // SAFETY: the bytes are the buffer's, and this queue is ordered after its other uses.
            unsafe { backend_of(self.queue().pool())?.zero(self.queue().gpu_stream()?, at, size)? };
        }
        // SAFETY: it has the memory, and each new element is written before any later use.
        unsafe { buffer.set_len(len) };
        Ok(())
    }
}
