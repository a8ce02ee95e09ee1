//! Buffers whose memory the queue did not allocate: reservations, and memory from elsewhere.

use super::Queue;
use crate::backend::Slab;
use crate::buffer::{Backing, External, Shared};
use crate::{Buffer, Error, ErrorKind, Properties, Reservation, Result};

impl Queue {
    /// Hands a reservation over to a buffer whose home is this queue. The queue is first ordered
    /// after the reservation's [`frontier`](Reservation::frontier), so one that
    /// [needs a wait](crate::Outcome::NeedsWait) gets it here.
    ///
    /// # Errors
    ///
    /// [`Unsupported`](ErrorKind::Unsupported) for a reservation from an [`arena`](crate::arena)
    /// pool, or those of [`wait`](Self::wait). The reservation then goes back to its pool.
    pub fn adopt(&self, reservation: Reservation<'_>) -> Result<Buffer> {
        self.prepare(&reservation)?;
        let len = reservation.size();
        Ok(self.kept_if_captured(self.buffer_of(reservation, len)))
    }

    /// Shows a reservation as a buffer while `work` runs, ordered as by [`adopt`](Self::adopt). The
    /// caller keeps the reservation, whose frontier then covers every use of the buffer.
    ///
    /// # Errors
    ///
    /// Those of `adopt`, or [`Invalid`](ErrorKind::Invalid) during a graph capture, with the
    /// reservation untouched. `Invalid` if a clone or a view of the buffer outlives `work`: the memory is then theirs, and the reservation is
    /// left empty. If `work` panics it is left empty too, and the memory is released.
    pub fn borrow<R>(
        &self,
        reservation: &mut Reservation<'_>,
        work: impl FnOnce(&Buffer) -> R,
    ) -> Result<R> {
        if self.is_in_capture()? {
            return Err(Error::invalid("a graph would outlive the borrow: adopt the reservation"));
        }
        self.prepare(reservation)?;
        let len = reservation.size();
        let buffer = self.buffer_of(std::mem::replace(reservation, Reservation::empty()), len);
        let result = work(&buffer);
        // SAFETY: the memory goes back to the reservation that it came from, with its lifetime.
        *reservation = unsafe { buffer.into_reservation() }
            .ok_or(Error::invalid("a clone or a view outlived the borrow of its reservation"))?;
        Ok(result)
    }

    fn prepare(&self, reservation: &Reservation<'_>) -> Result<()> {
        if reservation.size() != 0 && reservation.shard().is_none() {
            let text = "a reservation from an arena cannot become a buffer";
            return Err(Error::fixed(ErrorKind::Unsupported, text));
        }
        self.check()?;
        reservation.shard().inspect(|shard| self.list_at(&shard.door));
        reservation.frontier().points().iter().try_for_each(|&point| self.order_after(point))
    }

    /// Makes a buffer of memory from elsewhere, whose home is this queue. No budget counts it.
    ///
    /// `release` is called once, after the last handle has gone and all work that uses the buffer
    /// has completed. It runs on one of the library's helper threads, where it may block and may
    /// call this library. If some of that work failed, it gets the error.
    ///
    /// # Errors
    ///
    /// [`Invalid`](ErrorKind::Invalid) if the memory runs past the end of the address space, or the
    /// queue's error. `release` is then dropped, and never called.
    ///
    /// # Safety
    ///
    /// The slab is valid, and touched only through the buffer or by work that this queue is ordered
    /// after, until `release` is given `Ok`: failed work may never stop. Behind a host pointer, every
    /// byte is initialised and readable, and writable unless the buffer is
    /// [restricted](Buffer::restrict) before it is used.
    pub unsafe fn wrap(
        &self,
        slab: Slab,
        properties: Properties,
        release: impl FnOnce(Result<()>) + Send + 'static,
    ) -> Result<Buffer> {
        self.check()?;
        let (address, len) = (slab.address().unwrap_or(0), slab.size());
        if address.checked_add(len).is_none() || isize::try_from(len).is_err() {
            return Err(Error::invalid("the memory runs past the end of the address space"));
        }
        let external = External::new(&self.pool.core.device, (slab, properties), release)?;
        let backing = Backing::External(Box::new(external));
        // SAFETY: the memory stays valid until `release` runs, and only this buffer reaches it.
        let shared = unsafe { Shared::new(backing, (address, len), self.now(), self.slot) };
        Ok(self.kept_if_captured(Buffer::from_shared(shared)))
    }
}
