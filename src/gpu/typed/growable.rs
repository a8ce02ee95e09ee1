//! Typed buffers that grow and shrink in place.

use cudarc::driver::{DeviceRepr, ValidAsZeroBits};

use super::queue::{backend_of, request};
use super::view::Span;
use super::{CudaBuffer, CudaQueue};
use crate::backend::gpu::process;
use crate::queue::conflicts::Access;
use crate::{Error, Growable, Request, Result};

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
        self.alloc_growable_with(capacity, |request| request)
    }

    /// The same with options, such as a [tag](Request::tag).
    ///
    /// # Errors
    ///
    /// As for [`alloc_growable`](Self::alloc_growable).
    pub fn alloc_growable_with<T: DeviceRepr + ValidAsZeroBits>(
        &self,
        capacity: usize,
        options: impl FnOnce(Request) -> Request,
    ) -> Result<CudaBuffer<T>> {
        process::check()?;
        self.home().check_sees_capture()?;
        let growable = self.queue().alloc_growable(request::<T>(capacity, options))?;
        Ok(CudaBuffer {
            is_growable: true,
            ..CudaBuffer::new(growable.into(), 0, self.home().clone()).may_be_zeroed(true)
        })
    }

    /// Sets the number of elements of a buffer from [`alloc_growable`](Self::alloc_growable), and
    /// enqueues setting the new ones to zero. That is a write of those alone, on this queue.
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
        self.resize_with(buffer, len, |request| request)
    }

    /// The same with options, as for [`alloc_with`](Self::alloc_with).
    ///
    /// # Errors
    ///
    /// As for [`resize`](Self::resize).
    pub fn resize_with<T: DeviceRepr + ValidAsZeroBits>(
        &self,
        buffer: &mut CudaBuffer<T>,
        len: usize,
        options: impl FnOnce(Request) -> Request,
    ) -> Result<()> {
        process::check()?;
        self.home().check_sees_capture()?;
        if !buffer.is_growable {
            return Err(Error::invalid("only a buffer from `alloc_growable` can be resized"));
        }
        // SAFETY: the flag says that it was one.
        let growable = unsafe { Growable::restored(&mut buffer.tracked.buffer) };
        self.queue().resize(growable, request::<T>(len, options))?;
        let span = Span::new(growable.address(), len);
        let added = buffer.span.bytes().end..span.bytes().end;
        if !added.is_empty() {
            buffer.tracked.declare(self.home(), &added, Access::Write)?;
            let _visit = self.queue().visit_to(&buffer.tracked.buffer)?;
            let (cuda, size) = (backend_of(self.queue().pool())?, added.end - added.start);
            // SAFETY: the bytes are the buffer's, and this queue is ordered after their other uses.
            unsafe { cuda.zero(self.queue().gpu_stream()?, added.start, size as usize)? };
        }
        buffer.span = span;
        Ok(())
    }
}
