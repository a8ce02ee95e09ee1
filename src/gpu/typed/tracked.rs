//! A buffer that is told of each use of its bytes, on any stream.

use std::sync::{Arc, OnceLock};

use cudarc::driver::{CudaStream, SyncOnDrop};

use super::home::{Home, HomeRef};
use super::queue::backend_of;
use super::uses::Uses;
use crate::backend::cuda::Cuda;
use crate::backend::gpu::driver::Handle;
use crate::backend::gpu::process;
use crate::pool::{Against, Veto};
use crate::queue::capture::Preludes;
use crate::queue::conflicts::{Access, Bytes, Order};
use crate::sync::shim::Mutex;
use crate::timeline::{Table, Tally};
use crate::{Buffer, Deadline, Error, Queue, Result};

#[derive(Debug)]
pub struct Tracked {
    /// First, so that it is freed while the queues below are still open.
    pub buffer: Buffer,
    /// Made at the first use, and shared with each graph that the buffer is in.
    uses: OnceLock<Arc<Mutex<Uses>>>,
    /// Keeps its pool awake once cudarc has had its address. cudarc's guard runs no code of ours, so
    /// only the sole borrow of the buffer shows that the work has been enqueued.
    pub loan: OnceLock<Veto>,
    /// Zeros are known to be valid elements. Set it before the first use.
    pub may_be_zeroed: bool,
    pub home: Arc<HomeRef>,
}

impl Tracked {
    #[inline]
    pub fn new(buffer: Buffer, home: Arc<HomeRef>) -> Self {
        Self { buffer, uses: OnceLock::new(), loan: OnceLock::new(), may_be_zeroed: false, home }
    }

    /// The same for memory that no work touches, so that no use has to follow its birth.
    pub fn idle(buffer: Buffer, home: Arc<HomeRef>) -> Self {
        let uses = Arc::new(Mutex::new(Uses::new(Order::default(), &home)));
        Self { uses: uses.into(), ..Self::new(buffer, home) }
    }

    pub fn whole(&self) -> Bytes {
        self.buffer.address()..self.buffer.address() + self.buffer.len()
    }

    fn uses(&self) -> &Arc<Mutex<Uses>> {
        self.uses.get_or_init(|| {
            let order = Order::born(self.whole(), self.buffer.birth());
            let mut uses = Uses::new(order, &self.home);
            // Not at the allocation: it has no elements to lose until it is used.
            let door = self.buffer.door().filter(|_| !self.may_be_zeroed);
            uses.contents = door.map(|door| Veto::new(door, Against::Discard));
            Arc::new(Mutex::new(uses))
        })
    }

    /// Comes before cudarc gets an address.
    pub fn begin_loan(&self) -> Result<()> {
        if let (None, Some(door)) = (self.loan.get(), self.buffer.door()) {
            process::check()?;
            let _visit = door.enter()?;
            self.loan.get_or_init(|| Veto::new(door, Against::Sleep));
        }
        Ok(())
    }

    /// Orders the later work of the stream of `on` after the uses that conflict with this one, and
    /// keeps the memory for it.
    pub fn declare(&self, on: &Home, bytes: &Bytes, access: Access) -> Result<()> {
        let captor = on.captor();
        self.declare_on(captor.as_ref().map_or(&on.queue, |it| &it.queue), bytes, access)
    }

    fn declare_on(&self, queue: &Queue, bytes: &Bytes, access: Access) -> Result<()> {
        process::check()?;
        queue.check()?;
        self.buffer.check_awake()?;
        if bytes.is_empty() {
            return Ok(());
        }
        let session = queue.own_capture();
        let is_news = self.uses().lock().declare((queue, session.as_ref()), bytes, access)?;
        match std::ptr::eq(queue, &self.home.queue) {
            true => queue.keep_if_captured(|| self.buffer.clone()),
            false => queue.record_use(&self.buffer),
        }
        if let (true, Some(session)) = (is_news, session) {
            self.declare_at_each_launch(&session.preludes, bytes.clone(), access);
        }
        Ok(())
    }

    /// Has every use follow all that the home queue has done, for a buffer with an earlier life.
    pub fn declare_arrival(&self) -> Result<()> {
        self.uses().lock().order.declare_on(&self.home.queue, &self.whole(), Access::Write)
    }

    /// Declares what the home queue may do to a buffer that it has just allocated in its own capture.
    /// Whatever this one is used for, any graph that shares its memory may write that for another.
    pub fn declare_private(&self) -> Result<()> {
        let (queue, bytes) = (&self.home.queue, self.whole());
        let Some(session) = queue.own_capture().filter(|_| !bytes.is_empty()) else {
            return Ok(());
        };
        self.declare_arrival()?;
        self.uses().lock().declare((queue, Some(&session)), &bytes, Access::Write)?;
        self.declare_at_each_launch(&session.private.preludes, bytes, Access::Write);
        Ok(())
    }

    fn declare_at_each_launch(&self, preludes: &Preludes, bytes: Bytes, access: Access) {
        let uses = self.uses().clone();
        preludes.push(move |queue| {
            // Once the buffer has gone, one launch follows its last uses, and the rest follow that.
            let has_other_users = Arc::strong_count(&uses) > 1;
            let mut uses = uses.lock();
            // Each launch may copy its elements to a buffer that is still alive.
            let guards_contents = access == Access::Read && uses.contents.is_some();
            uses.order
                .declare_on(queue, &bytes, access)
                .map(|()| has_other_users || guards_contents)
        });
    }

    /// Whether some graph that the pool launches touches it.
    pub fn is_in_a_graph(&self) -> bool {
        self.uses.get().is_some_and(|uses| Arc::strong_count(uses) > 1)
    }

    /// Ends the uses of `bytes`, of which the caller has the only borrow, and marks each end.
    pub fn end_uses(&self, bytes: &Bytes) -> Result<()> {
        process::check()?;
        let ends = self.uses().lock().end(bytes);
        ends.points().iter().try_for_each(|end| match Table::driver(end.timeline()) {
            Some(track) => track.cover(end.epoch(), &Tally::default()).map(drop),
            None => Ok(()),
        })
    }

    /// Blocks until the uses that conflict with the caller's borrow have completed.
    pub fn wait_on_host(&self, access: Access) -> Result<()> {
        process::check()?;
        let ends = self.uses().lock().order.end(&self.whole(), access, &Table);
        ends.points().iter().try_for_each(|&end| Table::wait(end, Deadline::NEVER))
    }

    /// The backend of `stream`, its id, and whether it is being captured.
    pub fn ask_about(&self, stream: &CudaStream) -> Result<(Cuda, u64, bool)> {
        let home = backend_of(self.home.queue.pool())?;
        let cuda = match home.is_of(stream.context()) {
            true => home.clone(),
            false => Cuda::from_context(stream.context().clone())?,
        };
        let handle = Handle(stream.cu_stream().cast());
        // SAFETY: the stream is borrowed, and is of this context.
        let (id, capturing) = unsafe {
            (cuda.stream_id(handle.0)?, cuda.device.call(|driver| driver.is_capturing(handle))?)
        };
        Ok((cuda, id, capturing))
    }

    /// Declares a use that records an event behind itself, on a stream that `ask_about` described.
    pub fn lend<'a>(
        &'a self,
        (stream, (cuda, id, capturing)): (&'a CudaStream, (Cuda, u64, bool)),
        bytes: &Bytes,
        access: Access,
    ) -> Result<SyncOnDrop<'a>> {
        if capturing {
            return Err(Error::invalid("a capture of a pooled buffer begins through a queue"));
        }
        let mut uses = self.uses().lock();
        let lent = match uses.lent.iter().find(|lent| lent.stream_id == id) {
            Some(lent) => lent.clone(),
            None => {
                let lent = self.home.lenders.lend(self.home.queue.pool(), (cuda, stream, id))?;
                uses.lent.push(lent.clone());
                lent
            }
        };
        drop(uses);
        self.declare_on(&lent.queue, bytes, access)?;
        Ok(match stream.context().is_managing_stream_synchronization() {
            // SAFETY: `self.uses` keeps the event for as long as `self`.
            true => SyncOnDrop::Record(Some((unsafe { &*Arc::as_ptr(&lent.event) }, stream))),
            // cudarc would skip the record, so the use has to complete before the borrow ends.
            false => SyncOnDrop::sync_stream(stream),
        })
    }

    /// Declares a use on the queue of `stream`, or else one that records an event.
    pub fn declare_on_stream<'a>(
        &'a self,
        stream: &'a CudaStream,
        bytes: &Bytes,
        access: Access,
    ) -> Result<SyncOnDrop<'a>> {
        process::check()?;
        self.begin_loan()?;
        let home = self.home.is_on(stream).then(|| self.home.clone());
        match home.or_else(|| HomeRef::on(stream)) {
            Some(home) => self.declare(&home, bytes, access).map(|()| SyncOnDrop::Sync(None)),
            None => self.lend((stream, self.ask_about(stream)?), bytes, access),
        }
    }
}
