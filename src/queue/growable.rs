//! Making growable buffers, and changing their length in stream order.

use super::Queue;
use crate::pool::{Pages, Requester};
use crate::{Error, Growable, Request, Reservation, Result};

impl Queue {
    /// Makes an empty buffer that can [grow](Self::resize) in place to the request's size. It takes
    /// only addresses, so it never waits, and the capacity may be above the budget.
    ///
    /// ```
    /// # #[cfg(unix)] {
    /// let queue = fencepool::Device::host().queue()?;
    /// let mut cache = queue.alloc_growable(1 << 30)?;
    /// let address = cache.address();
    /// queue.resize(&mut cache, 5 << 20)?;
    /// queue.submit([&cache], |[bytes]| bytes.fill(1))?;
    /// assert_eq!((cache.address(), cache.len()), (address, 5 << 20));
    /// # }
    /// # Ok::<(), fencepool::Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// [`Unsupported`](crate::ErrorKind::Unsupported) unless the pool has a heap of that kind of
    /// memory which grows by pages. [`Invalid`](crate::ErrorKind::Invalid) for a capacity of 0, an
    /// alignment above a page, or during a graph capture. Otherwise the queue's, the pool's or the
    /// driver's.
    pub fn alloc_growable(&self, capacity: impl Into<Request>) -> Result<Growable> {
        let request = capacity.into();
        self.check_resizing()?;
        let (memory, address) =
            self.as_requester(|who| self.pool.core.open_growable(&request, who))?;
        // SAFETY: the pool has just made it so.
        Ok(unsafe { Growable::new(memory, (address, request.size), self.now(), self.slot) })
    }

    /// Sets the length of `buffer` to the request's size. Its address and the bytes that remain do not
    /// change. The queue [uses](Self::use_buffer) the buffer.
    ///
    /// Growth takes whole pages, and makes no driver call while it stays within one. It waits for
    /// budget as [`alloc`](Self::alloc) does, with the request's options, and takes the pool's idle or
    /// pending pages when the budget is full. The new bytes are for this queue's later work, and hold
    /// whatever was last written there. Another queue has to use the buffer again to be ordered
    /// after them.
    ///
    /// A shrink is a free in stream order: work that is already enqueued may still touch the old
    /// length.
    ///
    /// # Errors
    ///
    /// Those of `alloc`, with the length unchanged. [`TooLarge`](crate::ErrorKind::TooLarge) above the
    /// capacity. [`Invalid`](crate::ErrorKind::Invalid) on a queue of another pool, during a graph
    /// capture, for a request that forbids growth, and for a shrink while a clone, a view or a graph
    /// has the buffer.
    pub fn resize(&self, buffer: &mut Growable, len: impl Into<Request>) -> Result<()> {
        let (pool, request) = (&self.pool, len.into());
        let Some((pages, growth)) = self.resize_at_once(buffer, request)? else { return Ok(()) };
        let added = pool
            .core
            .block(&growth, Some(self.slot), |standing| self.try_reserve(pool, growth, standing))?;
        self.extend(buffer, &pages, added, request.size)
    }

    /// [`resize`](Self::resize) as a future, like [`alloc_async`](Self::alloc_async).
    ///
    /// # Errors
    ///
    /// As for `resize`.
    pub async fn resize_async(&self, buffer: &mut Growable, len: impl Into<Request>) -> Result<()> {
        let (pool, request) = (&self.pool, len.into());
        let Some((pages, growth)) = self.resize_at_once(buffer, request)? else { return Ok(()) };
        let added = pool.core.suspend(&growth, Some(self.slot), |standing| {
            self.check_resizing()?;
            self.try_reserve(pool, growth, standing)
        });
        self.extend(buffer, &pages, added.await?, request.size)
    }

    fn check_resizing(&self) -> Result<()> {
        self.check()?;
        match self.is_in_capture()? {
            true => {
                Err(Error::invalid("a graph cannot capture the making or resizing of a buffer"))
            }
            false => Ok(()),
        }
    }

    fn as_requester<R>(&self, ask: impl FnOnce(Requester<'_>) -> R) -> R {
        let known = self.track.known.get();
        ask(Requester { known: &known, queue: Some(self.timeline), lane: self.client.lane() })
    }

    /// Does a resize that needs no more pages. Otherwise it returns the request for them.
    fn resize_at_once(
        &self,
        buffer: &mut Growable,
        request: Request,
    ) -> Result<Option<(Pages<'_>, Request)>> {
        let (pages, len) = (buffer.pages(&self.pool.core)?, request.size);
        if len > buffer.capacity() {
            return Err(Error::too_large(len, &"the buffer's capacity", buffer.capacity()));
        }
        if !request.growth {
            return Err(Error::invalid("a resize cannot forbid the pool to grow"));
        }
        self.check_resizing()?;
        self.order_after(buffer.birth())?;
        buffer.shared().uses().add_user(self.now());
        if let Some(growth) = pages.growth(request) {
            return Ok(Some((pages, growth)));
        }
        if len < buffer.len() {
            let death = buffer.last_touch()?;
            // SAFETY: this is the only handle, and it is about to show no more than `len` bytes.
            self.as_requester(|who| unsafe { pages.cut(len, &death, who) });
        }
        // SAFETY: it lacks no page.
        unsafe { buffer.set_len(len) };
        Ok(None)
    }

    /// The queue is ordered after the birth of `added`, and of the buffer.
    fn extend(
        &self,
        buffer: &mut Growable,
        pages: &Pages<'_>,
        added: Reservation<'_>,
        len: u64,
    ) -> Result<()> {
        let mut uses = buffer.shared().uses();
        self.order_after(uses.last_access)?;
        let now = self.now();
        uses.add_user(now);
        uses.last_access = now;
        drop(uses);
        buffer.set_birth(now, self.slot);
        // SAFETY: `added` is what the buffer lacked for `len`, and its death frontier has `now`.
        unsafe {
            self.as_requester(|who| pages.join(added, who));
            buffer.set_len(len);
        }
        Ok(())
    }
}
