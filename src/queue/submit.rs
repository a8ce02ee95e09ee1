//! Running closures on a host queue, with the bytes of the buffers that they declare.

use std::any::Any;
use std::ptr::NonNull;
use std::sync::Arc;

use super::Queue;
use crate::backend::host::Worker;
use crate::buffer::Bytes;
use crate::{Access, Buffer, Error, ErrorKind, Result};

impl Queue {
    /// Runs `work` in this queue's order, with the bytes of `buffers`. For host queues only.
    ///
    /// The queue [uses](Self::use_buffer) each buffer, and is also ordered after the closures that
    /// were given any part of it before, on any queue, so no two can race. The buffers may be dropped
    /// at once. If `work` panics, the queue fails.
    ///
    /// # Errors
    ///
    /// [`Unsupported`](ErrorKind::Unsupported) on another backend's queue, or for memory that the
    /// CPU cannot see. [`Invalid`](ErrorKind::Invalid) if two of the buffers overlap, the host has
    /// the bytes of one, its [`access`](Buffer::access) is restricted, or its pool sleeps. Otherwise
    /// as for [`wait`](Self::wait).
    pub fn submit<const N: usize>(
        &self,
        buffers: [&Buffer; N],
        work: impl FnOnce([&mut [u8]; N]) + Send + 'static,
    ) -> Result<()> {
        self.submit_reading([], buffers, |[], bytes| work(bytes))
    }

    /// As [`submit`](Self::submit), with `inputs` that are only read. They may overlap each other.
    ///
    /// # Errors
    ///
    /// As for `submit`.
    pub fn submit_reading<const I: usize, const N: usize>(
        &self,
        inputs: [&Buffer; I],
        buffers: [&Buffer; N],
        work: impl FnOnce([&[u8]; I], [&mut [u8]; N]) + Send + 'static,
    ) -> Result<()> {
        let not_host = Error::fixed(ErrorKind::Unsupported, "only a host queue runs closures");
        let worker = (self.stream() as &dyn Any).downcast_ref::<Worker>().ok_or(not_host)?;
        for (at, buffer) in buffers.iter().enumerate() {
            if inputs.iter().chain(&buffers[..at]).any(|other| buffer.overlaps(other)) {
                return Err(Error::invalid("two of a closure's buffers overlap"));
            }
        }
        let all = || inputs.iter().chain(&buffers);
        let bytes = all().map(|buffer| buffer.bytes()).collect::<Result<Vec<_>>>()?;
        let _visits = all().map(|buffer| self.visit_to(buffer)).collect::<Result<Vec<_>>>()?;
        // Locked in one order by everybody, and held until the closure has its place in the queue.
        let mut shared: Vec<_> = all().map(|buffer| buffer.shared()).collect();
        shared.sort_by_key(|shared| Arc::as_ptr(shared));
        shared.dedup_by_key(|shared| Arc::as_ptr(shared));
        let mut uses: Vec<_> = shared.iter().map(|shared| shared.uses()).collect();
        for (shared, uses) in shared.iter().zip(&uses) {
            let is_written = buffers.iter().any(|buffer| Arc::ptr_eq(buffer.shared(), shared));
            uses.admit(if is_written { Access::all() } else { Access::READ })?;
        }
        self.slot.check()?;
        uses.iter().try_for_each(|uses| self.order_after(uses.last_access))?;
        worker.run(Box::new(move || {
            let (inputs, buffers) = (pointers(&bytes[..I])?, pointers(&bytes[I..])?);
            // SAFETY: the ranges are initialised, and those that are written overlap no other. The
            // closure is ordered after their earlier users, and all later ones, the pool among them,
            // are ordered after it.
            let (inputs, buffers) =
                unsafe { (inputs.map(|at| at.as_ref()), buffers.map(|mut at| at.as_mut())) };
            work(inputs, buffers);
            Ok(())
        }))?;
        let now = self.now();
        for uses in &mut uses {
            uses.add_user(now);
            uses.last_access = now;
        }
        Ok(())
    }
}

fn pointers<const N: usize>(bytes: &[Bytes]) -> Result<[NonNull<[u8]>; N]> {
    let mut pointers = [NonNull::slice_from_raw_parts(NonNull::dangling(), 0); N];
    for (pointer, bytes) in pointers.iter_mut().zip(bytes) {
        *pointer = bytes.get()?;
    }
    Ok(pointers)
}
