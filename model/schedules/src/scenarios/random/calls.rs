//! What each operation does. A call may fail only for a reason that its docs give.

use std::pin::pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};

use fencepool::{Buffer, Deadline, Error, ErrorKind, Frontier, Outcome, Queue, Result, Semaphore};
use fencepool_testkit::drive::verdict::on_a_queue;
use fencepool_testkit::drive::{pick, take};
use fencepool_testkit::op::{Ask, BLOCK, Exit, Manner, Op, Shape, Touch};
use shuttle::future::block_on;

use super::{Crowd, Lent};
use crate::explore::narrate;
use crate::stage::{Held, UNIT, stall};

impl Crowd<'_> {
    /// Only one thread may set the budget, so that the oracle knows which is in force.
    pub fn apply(&self, op: Op, sets_budget: bool) {
        let (pool, bytes) = (&self.stage.pool, |units: u8| u64::from(units % 64) * UNIT);
        narrate(format_args!("{op:?}"));
        let result = match op {
            Op::Alloc { queue, ask, after } => self.alloc(&self.queue(queue), ask, after),
            Op::AllocMany { queue, count } => self.alloc_many(&self.queue(queue), count.into()),
            Op::Churn { queue, ask } => (0..3).try_for_each(|_| {
                let queue = self.queue(queue);
                self.alloc(&queue, ask, None).and_then(|()| self.free(&queue, 0, Exit::Drop))
            }),
            Op::Observe { ask } => self.poll_once(&self.queue(0), ask),
            Op::Launch { queue, buffer, touch } => self.launch(&self.queue(queue), buffer, touch),
            Op::Free { queue, buffer, exit } => self.free(&self.queue(queue), buffer, exit),
            Op::Acquire { queue, ask } => self.acquire(queue.map(|it| self.queue(it)), ask),
            Op::Release { reservation, .. } | Op::ReleaseAt { reservation, .. } => {
                let taken = take(reservation, &mut self.table().reservations);
                drop(taken);
                Ok(())
            }
            Op::UseUntil { queue, reservation } => {
                self.adopt(&self.queue(queue), reservation, true)
            }
            Op::Adopt { queue, reservation, borrow } => {
                self.adopt(&self.queue(queue), reservation, borrow)
            }
            Op::Record { queue } => {
                self.queue(queue).record().map(|event| self.table().events.push(event))
            }
            Op::Wait { queue, event } => {
                self.event(event).map_or(Ok(()), |event| self.queue(queue).wait(&event))
            }
            Op::Stall { queue } => {
                let stalled = stall(&self.queue(queue));
                self.table().stalls.push(stalled);
                Ok(())
            }
            Op::WaitFor { queue, .. } => self.gate(&self.queue(queue)),
            Op::Resume { stall } | Op::Signal { semaphore: stall, .. } => {
                self.resume(stall);
                Ok(())
            }
            Op::Complete { queue } => {
                let queue = self.queue(queue);
                self.patiently(None, |deadline| queue.synchronize(deadline))
            }
            Op::Replace { queue } => pool.queue().map(|new| {
                let at = usize::from(queue) % self.stage.setup.queues;
                let old = std::mem::replace(&mut self.table().queues[at], Arc::new(new));
                drop(old);
            }),
            Op::Trim { units } => pool.trim(bytes(units)),
            Op::Reserve { units } => {
                _ = pool.reserve(bytes(units));
                Ok(())
            }
            Op::SetBudget { units } if sets_budget => self.set_budget(bytes(units)),
            Op::Fault { after, out_of_memory } => {
                let kind = if out_of_memory { ErrorKind::OutOfMemory } else { ErrorKind::Failed };
                self.stage.books.lock().fault = Some((after % 3, kind));
                Ok(())
            }
            Op::Fail { queue } => {
                self.waits.note_failure();
                stall(&self.queue(queue))(Err(Error::new(ErrorKind::Failed, "injected")));
                Ok(())
            }
            _ => {
                let stats = pool.stats();
                assert!(stats.committed_bytes <= stats.peak_committed_bytes, "{stats:?}");
                Ok(())
            }
        };
        narrate(format_args!("{result:?}"));
        // A request can be too large for the budget of the moment.
        let is_pending_only = matches!(op, Op::Alloc { ask, .. } | Op::Acquire { ask, .. } | Op::Observe { ask } if ask.pending_only);
        match result {
            Err(error) if is_pending_only && error.kind() == ErrorKind::OutOfMemory => {}
            Err(error) if ![ErrorKind::TimedOut, ErrorKind::TooLarge].contains(&error.kind()) => {
                assert!(self.is_troubled(), "nothing failed, but {op:?} gave: {error}");
            }
            _ => {}
        }
    }

    fn queue(&self, number: u8) -> Arc<Queue> {
        self.table().queues[usize::from(number) % self.stage.setup.queues].clone()
    }

    fn event(&self, number: u8) -> Option<fencepool::Event> {
        let table = self.table();
        pick(number, table.events.len()).map(|at| table.events[at].clone())
    }

    /// The request as the pool takes it, and the bytes that it then holds. `None` if it takes none.
    fn fit(&self, ask: Ask) -> Option<(Ask, u64)> {
        let ask = self.stage.setup.aim(ask);
        let size = self.stage.pool.conform(ask.request(UNIT)).ok()?.size;
        (size != 0).then_some((ask, size))
    }

    fn keep(&self, queue: &Arc<Queue>, held: Held) -> Result<()> {
        let ran = held.owner().kernel(queue);
        self.table().buffers.push(Arc::new(Lent { held, home: Arc::downgrade(queue) }));
        ran
    }

    fn grant(&self, queue: &Arc<Queue>, buffer: Buffer, (ask, size): (Ask, u64)) -> Result<()> {
        self.note_dedicated(ask, buffer.address());
        self.keep(queue, self.stage.hold_rounded(buffer, size, ask.alignment))
    }

    fn note_dedicated(&self, ask: Ask, address: u64) {
        if self.stage.setup.member(ask).is_none() {
            self.stage.books.lock().oracle.dedicate(address);
        }
    }

    fn alloc(&self, queue: &Arc<Queue>, ask: Ask, after: Option<u8>) -> Result<()> {
        let Some((ask, size)) = self.fit(ask) else { return Ok(()) };
        let list = after.and_then(|event| self.event(event));
        let enqueue = || queue.enqueue().after(list.as_slice());
        let (request, sleeper) = (|at| ask.request(UNIT).deadline(at), Some(on_a_queue(ask)));
        let buffer = match ask.manner {
            Manner::AtOnce => enqueue().alloc(request(Deadline::NOW)),
            Manner::Blocking => self.patiently(sleeper, |at| enqueue().alloc(request(at))),
            Manner::Awaited => {
                self.patiently(sleeper, |at| block_on(queue.alloc_async(request(at))))
            }
            Manner::Transient if !self.parks => enqueue().alloc(request(Deadline::NOW)),
            Manner::Transient => {
                let request = ask.request(UNIT).dedicated(false).pending_only(false);
                let buffer = self.park(queue, |at| enqueue().alloc_transient(request.deadline(at)));
                return self.keep(queue, self.stage.hold(buffer?));
            }
        };
        self.grant(queue, buffer?, (ask, size))
    }

    fn alloc_many(&self, queue: &Arc<Queue>, count: u64) -> Result<()> {
        let has_blocks = matches!(self.stage.setup.shape, Shape::Fixed | Shape::Set);
        let Some((ask, size)) = self.fit(Ask::plain(BLOCK)).filter(|_| has_blocks) else {
            return Ok(());
        };
        let all =
            self.patiently(None, |at| queue.alloc_many(ask.request(UNIT).deadline(at), count));
        let all: Vec<_> = all?.into_iter().map(|it| self.stage.hold_rounded(it, size, 1)).collect();
        all.into_iter().try_for_each(|held| self.keep(queue, held))
    }

    /// With no room, the future is dropped while it waits.
    fn poll_once(&self, queue: &Arc<Queue>, ask: Ask) -> Result<()> {
        let Some((ask, size)) = self.fit(ask) else { return Ok(()) };
        let future = pin!(queue.alloc_async(ask.request(UNIT).deadline(Deadline::NEVER)));
        match future.poll(&mut Context::from_waker(Waker::noop())) {
            Poll::Ready(buffer) => self.grant(queue, buffer?, (ask, size)),
            Poll::Pending => Ok(()),
        }
    }

    fn launch(&self, queue: &Arc<Queue>, buffer: u8, touch: Touch) -> Result<()> {
        let lent = {
            let table = self.table();
            pick(buffer, table.buffers.len()).map(|at| table.buffers[at].clone())
        };
        let Some(Lent { held, home }) = lent.as_deref() else { return Ok(()) };
        let result = match touch {
            Touch::Kernel if home.as_ptr() == Arc::as_ptr(queue) => held.owner().kernel(queue),
            Touch::Kernel => {
                queue.use_buffer(&held.buffer).and_then(|()| held.owner().kernel(queue))
            }
            Touch::Closure => held.closure(queue),
            Touch::Host => self.patiently(None, |deadline| held.on_host(deadline)),
        };
        match result {
            // Another thread has the bytes.
            Err(error) if touch != Touch::Kernel && error.kind() == ErrorKind::Invalid => Ok(()),
            result => result,
        }
    }

    fn free(&self, queue: &Arc<Queue>, buffer: u8, exit: Exit) -> Result<()> {
        // If another thread is using the handle, that one drops it.
        let taken = take(buffer, &mut self.table().buffers);
        let Some(Lent { held, home }) = taken.and_then(Arc::into_inner) else { return Ok(()) };
        if exit == Exit::View {
            let twin = Arc::new(Lent { held: held.clone(), home: home.clone() });
            self.table().buffers.push(twin);
        }
        let Some(home) = home.upgrade().filter(|_| exit != Exit::Drop) else { return Ok(()) };
        if exit == Exit::After {
            // The free is at home, and only its list covers this queue's kernel.
            queue.wait(&home.record()?)?;
            let listed = held.owner().kernel(queue).and_then(|()| queue.record());
            // Nothing can cover the kernel of a queue that has failed, but a use.
            listed.as_ref().err().inspect(|_| queue.record_use(&held.buffer));
            return home.enqueue().after(&[listed?]).free(held.give_up());
        }
        // A free elsewhere covers the home queue's kernels only by an order, or by a use.
        if !Arc::ptr_eq(&home, queue) {
            match exit {
                Exit::Free => queue.wait(&home.record()?)?,
                _ => home.record_use(&held.buffer),
            }
        }
        if exit != Exit::Raw {
            queue.free(held.give_up());
        } else if let Ok(address) = held.give_up().into_raw() {
            // SAFETY: the address is held, and this is its one free.
            unsafe { queue.free_raw(address) }.expect("a free does not fail");
        }
        Ok(())
    }

    fn acquire(&self, queue: Option<Arc<Queue>>, ask: Ask) -> Result<()> {
        let Some((ask, _)) = self.fit(ask) else { return Ok(()) };
        let (pool, mut request) = (&self.stage.pool, ask.request(UNIT));
        let known = queue.as_ref().map_or(Frontier::new(), |queue| queue.frontier());
        let (reservation, is_ready) = loop {
            if ask.manner != Manner::AtOnce {
                let allocate = |at| pool.allocate(request.deadline(at), &known);
                break (
                    self.patiently(Some(Ask { device_wait: None, work: None, ..ask }), allocate)?,
                    true,
                );
            }
            match pool.acquire(request, &known)? {
                Outcome::CallAgain(from) => request = request.resume(from),
                Outcome::Fresh(ready) | Outcome::Reused(ready) => break (ready, true),
                Outcome::NeedsWait(pending) if ask.allows_wait() => break (pending, false),
                Outcome::NeedsWait(_) => panic!("promise 2: a wait that was not accepted"),
                _ => return Ok(()),
            }
        };
        self.note_dedicated(ask, reservation.address());
        let (title, mut reservation) = (self.stage.title(&reservation), reservation);
        let mut ran = Ok(());
        match queue {
            Some(queue) if is_ready => {
                ran = title.0.kernel(&queue);
                reservation.use_until(&queue.now().into());
            }
            None if is_ready => title.0.on_host().run(),
            _ => {}
        }
        self.table().reservations.push((title, reservation));
        ran
    }

    fn adopt(&self, queue: &Arc<Queue>, reservation: u8, borrow: bool) -> Result<()> {
        let taken = take(reservation, &mut self.table().reservations);
        let Some((title, mut reservation)) = taken else { return Ok(()) };
        // An adoption that fails releases the memory before the oracle can be told.
        if borrow || self.stage.setup.faults || self.is_troubled() {
            let ran = queue.borrow(&mut reservation, |_| title.0.kernel(queue));
            self.table().reservations.push((title, reservation));
            return ran?;
        }
        let buffer = queue.adopt(reservation)?;
        self.keep(queue, Held::new(title, buffer))
    }

    fn gate(&self, queue: &Queue) -> Result<()> {
        let semaphore = Semaphore::new(0)?;
        self.waits.note_gate();
        queue.wait_for(&semaphore.at(1))?;
        self.table().stalls.push(Box::new(move |_| semaphore.signal(1).unwrap()));
        Ok(())
    }

    /// Returns whether there was a stall to end.
    pub fn resume(&self, stall: u8) -> bool {
        let taken = take(stall, &mut self.table().stalls);
        taken.map(|resume| resume(Ok(()))).is_some()
    }

    fn set_budget(&self, bytes: u64) -> Result<()> {
        self.waits.note_budget();
        let old = self.stage.books.lock().oracle.budget;
        self.stage.books.lock().oracle.budget = old.map(|old| old.max(bytes));
        let changed = self.stage.pool.set_budget(bytes);
        self.stage.books.lock().oracle.budget = if changed.is_ok() { Some(bytes) } else { old };
        changed
    }
}
