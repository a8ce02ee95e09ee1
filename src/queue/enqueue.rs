//! Allocation and free with a wait list, another pool or an event out, and free by pointer.

use super::{Event, Queue};
use crate::buffer::{Shared, defer};
use crate::timeline::Frontier;
use crate::{Buffer, Error, ErrorKind, Pool, Properties, Request, Result};

/// One allocation or free on a queue, with options. [`Queue::enqueue`] starts it.
///
/// ```
/// use fencepool::{Device, Properties, Request};
///
/// let device = Device::host();
/// let (upload, compute) = (device.queue()?, device.queue()?);
/// let (request, mut ready) = (Request::new(4096).properties(Properties::HOST), None);
/// let staging = upload.enqueue().event(&mut ready).alloc(request)?;
/// compute.wait(&ready.unwrap())?;
/// upload.enqueue().after(&[compute.record()?]).free(staging)?;
/// # Ok::<(), fencepool::Error>(())
/// ```
#[derive(Debug)]
#[must_use = "nothing is enqueued until an allocation or a free is called"]
pub struct Enqueue<'a> {
    queue: &'a Queue,
    pool: &'a Pool,
    waits: &'a [Event],
    event: Option<&'a mut Option<Event>>,
}

impl Queue {
    /// Starts an allocation or a free that has options.
    pub fn enqueue(&self) -> Enqueue<'_> {
        Enqueue { queue: self, pool: &self.pool, waits: &[], event: None }
    }

    /// [`Enqueue::free_raw`], with no options.
    ///
    /// # Errors
    ///
    /// As for that call.
    ///
    /// # Safety
    ///
    /// As for that call.
    pub unsafe fn free_raw(&self, address: u64) -> Result<()> {
        // SAFETY: with no events to wait for, the two calls have one contract.
        unsafe { self.enqueue().free_raw(address) }
    }

    /// [`record_use`](Self::record_use) of the buffer that [`Buffer::into_raw`] gave `address` for,
    /// in any pool of this queue's device. 0 is ignored.
    ///
    /// # Errors
    ///
    /// [`Invalid`](ErrorKind::Invalid) if the pointer is foreign or already freed.
    pub fn record_use_raw(&self, address: u64) -> Result<()> {
        if address != 0 {
            self.record_use_of(&Shared::by_address(&self.pool.core.device, address, false)?);
        }
        Ok(())
    }
}

impl<'a> Enqueue<'a> {
    /// The wait list. An allocation makes the queue [`wait`](Queue::wait) for it first. A free adds
    /// it to the death frontier, and holds the queue up only if an event is asked for.
    pub fn after(self, events: &'a [Event]) -> Self {
        Self { waits: events, ..self }
    }

    /// Allocates from `pool`, not from the queue's own. Pointers are looked up on its device.
    pub fn pool(self, pool: &'a Pool) -> Self {
        Self { pool, ..self }
    }

    /// On success, stores an event that is ordered after the wait list and the operation.
    pub fn event(self, event: &'a mut Option<Event>) -> Self {
        Self { event: Some(event), ..self }
    }

    /// As [`Queue::alloc`]. The request's [`properties`](Request::properties) choose device, shared
    /// or pinned host memory.
    ///
    /// # Errors
    ///
    /// Those of [`Queue::alloc`], [`Queue::wait`] and [`Queue::record`]. A request that can never
    /// succeed enqueues no wait.
    pub fn alloc(self, request: impl Into<Request>) -> Result<Buffer> {
        self.alloc_by(Queue::alloc_in, request.into())
    }

    /// As [`Queue::alloc_transient`].
    ///
    /// # Errors
    ///
    /// Those of that call, and otherwise as for [`alloc`](Self::alloc).
    pub fn alloc_transient(self, request: impl Into<Request>) -> Result<Buffer> {
        self.alloc_by(Queue::transient_in, request.into())
    }

    fn alloc_by(
        self,
        alloc: impl FnOnce(&Queue, &Pool, Request) -> Result<Buffer>,
        request: Request,
    ) -> Result<Buffer> {
        if !self.waits.is_empty() {
            self.pool.core.describe(&request)?;
            self.wait()?;
        }
        self.queue.list_at(&self.pool.core.door);
        let buffer = alloc(self.queue, self.pool, request)?;
        self.finish().map(|()| buffer)
    }

    /// As [`Queue::free`].
    ///
    /// # Errors
    ///
    /// Only if an event is asked for: those of [`Queue::wait`] and [`Queue::record`]. The buffer is
    /// freed in any case.
    pub fn free(self, buffer: Buffer) -> Result<()> {
        for event in self.waits {
            buffer.shared().uses().keep_until(event.point());
        }
        self.queue.free(buffer);
        self.finish()
    }

    /// Frees the buffer that [`Buffer::into_raw`] gave `address` for, in any pool of the device.
    /// Finding it takes constant time on average, and no lock. 0 frees nothing.
    ///
    /// # Errors
    ///
    /// [`Invalid`](ErrorKind::Invalid) if the pointer is foreign or already freed: the text says
    /// which, and nothing changes. Otherwise as for [`free`](Self::free).
    ///
    /// # Safety
    ///
    /// If `address` is held, it is the caller's to free. A pointer that was freed and has been
    /// handed out again cannot be told from its new owner's.
    pub unsafe fn free_raw(self, address: u64) -> Result<()> {
        match address {
            0 => self.finish(),
            _ => {
                let shared = Shared::by_address(&self.pool.core.device, address, true)?;
                self.free(Buffer::from_shared(shared))
            }
        }
    }

    /// Frees memory that the caller got straight from the driver, with
    /// [`Memory::free_foreign`](crate::backend::Memory::free_foreign) of the memory with
    /// `properties`, once this queue's work so far and the wait list have completed.
    ///
    /// `done` is then told the driver's answer, on one of the library's helper threads. If the
    /// work fails, it is told that, and the memory is not freed.
    ///
    /// # Errors
    ///
    /// [`Invalid`](ErrorKind::Invalid) if the pointer is 0, lies in a pool or is waiting to be freed,
    /// and [`Unsupported`](ErrorKind::Unsupported) if the device has no such memory. `done` is then
    /// never called. Otherwise as for [`free`](Self::free).
    ///
    /// # Safety
    ///
    /// The driver's own allocator returned `address`, the caller owns it, and no other work touches
    /// it.
    pub unsafe fn free_foreign(
        self,
        address: u64,
        properties: Properties,
        done: impl FnOnce(Result<()>) + Send + 'static,
    ) -> Result<()> {
        let device = &self.pool.core.device;
        let refuse = |cause| {
            Err(Error::new(ErrorKind::Invalid, format_args!("the pointer {address:#x} {cause}")))
        };
        let memory = device.backend.memory(properties)?;
        if address == 0 {
            return refuse("is null");
        } else if device.is_pooled(address) || device.raw.get(address).is_some() {
            return refuse("is not foreign: it belongs to a pool or a buffer");
        } else if !device.foreign.lock().insert(address) {
            return refuse("was already freed");
        }
        let death: Frontier =
            self.waits.iter().map(Event::point).chain([self.queue.now()]).collect();
        let theirs = device.clone();
        let free = move |completed: Result<()>| {
            // First, since the driver may hand the address out again at once.
            theirs.foreign.lock().remove(&address);
            // SAFETY: the pointer was given up to this call, and the work that used it has completed.
            done(completed.and_then(|()| unsafe { memory.free_foreign(address) }));
        };
        defer(move || death.clone(), free)
            .inspect_err(|_| _ = device.foreign.lock().remove(&address))?
            .post();
        self.finish()
    }

    fn wait(&self) -> Result<()> {
        self.waits.iter().try_for_each(|event| self.queue.wait(event))
    }

    fn finish(mut self) -> Result<()> {
        if let Some(event) = self.event.take() {
            self.wait()?;
            *event = Some(self.queue.record()?);
        }
        Ok(())
    }
}
