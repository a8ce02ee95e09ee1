//! Taking memory, using it and giving it back.

use fencepool::{Buffer, DeviceWait, ErrorKind, Frontier, Outcome, Reservation, Result};

use super::world::{Held, World};
use super::{pick, take};
use crate::op::{Ask, BLOCK, Exit, Shape};
use crate::oracle::Lane;

/// More than the hand-outs after which a heap takes a queue's frees to be private.
const CHURN: usize = 1100;

impl<'pool> World<'pool> {
    /// Fits a request to the pool, and notes whose memory it would commit.
    pub fn aim(&mut self, ask: Ask) -> Ask {
        let ask = self.setup.aim(ask);
        self.device.member = self.setup.member(ask);
        ask
    }

    fn keep(&mut self, queue: usize, buffer: Buffer) {
        let home = self.lane(queue);
        self.device.oracle.admit(buffer.address(), Some(home));
        self.buffers.push(Held { buffer, home, users: Vec::new(), undeclared: false });
    }

    fn grant(&mut self, queue: usize, buffer: Buffer, ask: Ask) {
        assert_eq!(buffer.len(), ask.size(self.setup.unit));
        if let Ok(footprint) = self.pool.conform(ask.request(self.setup.unit))
            && !buffer.is_empty()
        {
            assert!(footprint.size >= buffer.len());
            let range = buffer.address()..buffer.address() + footprint.size;
            self.device.oracle.grant(range, ask.alignment.max(256));
            self.keep(queue, buffer);
        } else {
            // A lower budget may rule out a slab for it, but not the reuse of one.
            self.queues[queue].free(buffer);
            self.settled = false;
        }
    }

    pub fn alloc(&mut self, queue: usize, ask: Ask, after: Option<u8>) {
        let ask = self.aim(ask);
        let (request, lane) = (ask.request(self.setup.unit), self.lane(queue));
        let before = self.device.oracle.clock(lane);
        let after = after.and_then(|event| pick(event, self.events.len()));
        let after = after.map(|at| self.events[at].clone());
        let result = match after.clone() {
            Some((event, _)) => self.queues[queue].enqueue().after(&[event]).alloc(request),
            None => self.queues[queue].alloc(request),
        };
        self.sync();
        match after {
            Some((_, work)) => {
                assert!(result.is_err() || self.device.oracle.is_safe(&work, Some(lane)));
            }
            None => self.semaphores.check_no_new_gate(&before, &self.device.oracle.clock(lane)),
        }
        match result {
            Ok(buffer) => self.grant(queue, buffer, ask),
            Err(error) if error.kind() == ErrorKind::TimedOut => {
                self.check_refusal(ask, ask.device_wait != Some(DeviceWait::Never));
            }
            Err(error) => self.check_error(ask, error),
        }
    }

    pub fn alloc_many(&mut self, queue: usize, count: u64) {
        if !matches!(self.setup.shape, Shape::Fixed | Shape::Set) {
            return;
        }
        let ask = self.aim(Ask::plain(BLOCK));
        let result = self.queues[queue].alloc_many(ask.request(self.setup.unit), count);
        self.sync();
        match result {
            Ok(buffers) => {
                assert_eq!(buffers.len() as u64, count);
                buffers.into_iter().for_each(|buffer| self.grant(queue, buffer, ask));
            }
            Err(error) if error.kind() != ErrorKind::TimedOut => self.check_error(ask, error),
            Err(_) if self.setup.shape == Shape::Fixed && self.settled && !self.is_troubled() => {
                assert!(
                    self.device.oracle.reserved().0 + count > 4 * self.setup.pages,
                    "promise 5"
                );
            }
            Err(_) => {}
        }
    }

    pub fn churn(&mut self, queue: usize, ask: Ask) {
        let (ask, unit) = (self.aim(ask), self.setup.unit);
        if self.setup.member(ask).is_some() {
            // They are given no work, so the oracle need not hear of them.
            _ = (0..CHURN).try_for_each(|_| self.queues[queue].alloc(ask.request(unit)).map(drop));
            self.settled = false;
        }
    }

    pub fn launch(&mut self, queue: usize, buffer: u8) {
        let Some(at) = pick(buffer, self.buffers.len()) else { return };
        let lane = self.lane(queue);
        if lane == self.buffers[at].home {
            self.buffers[at].undeclared = true;
        } else {
            let used = self.queues[queue].use_buffer(&self.buffers[at].buffer);
            let Some(()) = self.unless_troubled(used) else { return };
            self.buffers[at].users.push(lane);
        }
        let (address, work) = (self.buffers[at].buffer.address(), self.kernel(queue));
        self.device.oracle.admit(address, Some(lane));
        self.device.oracle.touch(address, &work);
    }

    fn queue_of(&self, lane: Lane) -> Option<usize> {
        (0..self.queues.len()).find(|&queue| self.lane(queue) == lane)
    }

    /// Gives a range one more kernel on each of these streams that is still there.
    fn last_kernels(&mut self, address: u64, lanes: &[Lane]) {
        for queue in lanes.iter().filter_map(|&lane| self.queue_of(lane)).collect::<Vec<_>>() {
            let work = self.kernel(queue);
            self.device.oracle.touch(address, &work);
        }
    }

    pub fn free(&mut self, queue: usize, buffer: u8, mut exit: Exit) {
        let Some(Held { buffer, home, mut users, undeclared }) = take(buffer, &mut self.buffers)
        else {
            return;
        };
        // A free elsewhere covers the home queue's work only if that has been declared.
        match self.queue_of(home) {
            _ if !undeclared || home == self.lane(queue) => {}
            Some(home) => self.queues[home].record_use(&buffer),
            None => exit = Exit::Drop,
        }
        users.extend((exit != Exit::Drop).then(|| self.lane(queue)));
        users.extend(matches!(exit, Exit::Drop | Exit::View).then_some(home));
        let address = buffer.address();
        self.last_kernels(address, &users);
        let event = match exit {
            Exit::After => self.record((queue + 1) % self.queues.len()),
            _ => None,
        };
        event.iter().for_each(|(_, work)| self.device.oracle.touch(address, work));
        self.device.oracle.release(address);
        self.settled = false;
        let queue = &self.queues[queue];
        let freed = match exit {
            Exit::Free => return queue.free(buffer),
            Exit::Drop => return drop(buffer),
            Exit::View => buffer.view(buffer.len() / 2, 1).map(|view| {
                drop(buffer);
                queue.free(view);
            }),
            // SAFETY: the address is held, and this is its one free.
            Exit::Raw => buffer.into_raw().and_then(|address| unsafe { queue.free_raw(address) }),
            Exit::After => {
                queue.enqueue().after(event.map(|(event, _)| event).as_slice()).free(buffer)
            }
        };
        freed.expect("a free does not fail");
    }

    /// One `acquire`, to the end of its instalments. Returns whether it was served.
    pub fn try_acquire(&mut self, queue: Option<usize>, ask: Ask) -> Result<bool> {
        let known = queue.map_or(Frontier::new(), |queue| self.queues[queue].frontier());
        let (mut request, mut calls) = (ask.request(self.setup.unit), 0);
        self.device.member = self.setup.member(ask);
        let outcome = loop {
            calls += 1;
            assert!(calls < 100_000, "a capped request never ends");
            match self.pool.acquire(request, &known) {
                Ok(Outcome::CallAgain(from)) => request = request.resume(from),
                outcome => break outcome,
            }
        };
        self.sync();
        let (size, lane) = (ask.size(self.setup.unit), queue.map(|queue| self.lane(queue)));
        let granted = super::audit::granted(&mut self.device.oracle, outcome?, (ask, size), lane);
        let served = granted.is_some();
        self.reservations.extend(granted.filter(|it: &Reservation<'_>| it.size() != 0));
        Ok(served)
    }

    pub fn acquire(&mut self, queue: Option<usize>, ask: Ask) {
        let ask = self.aim(ask);
        match self.try_acquire(queue, ask) {
            Ok(true) => {}
            Ok(false) if ask.work.is_some() => {}
            Ok(false) => self.check_refusal(ask, ask.allows_wait()),
            Err(error) => self.check_error(ask, error),
        }
    }

    pub fn use_until(&mut self, queue: usize, reservation: u8) {
        let Some(at) = pick(reservation, self.reservations.len()) else { return };
        self.last_kernels(self.reservations[at].address(), &[self.lane(queue)]);
        self.reservations[at].use_until(&self.queues[queue].now().into());
    }

    pub fn release(&mut self, queue: Option<usize>, reservation: u8) {
        let Some(reservation) = take(reservation, &mut self.reservations) else { return };
        let address = reservation.address();
        if let Some(queue) = queue {
            self.last_kernels(address, &[self.lane(queue)]);
            reservation.release(self.queues[queue].now());
        }
        self.device.oracle.release(address);
        self.settled = false;
    }

    pub fn adopt(&mut self, queue: usize, reservation: u8, borrow: bool) {
        let Some(mut reservation) = take(reservation, &mut self.reservations) else { return };
        let (address, lane) = (reservation.address(), self.lane(queue));
        if borrow {
            let (device, on) = (&mut self.device, &self.queues[queue]);
            let work = on.borrow(&mut reservation, |_| device.kernel(on));
            if let Some(work) = self.unless_troubled(work) {
                self.adopted(queue, address);
                self.device.oracle.admit(address, Some(lane));
                self.device.oracle.touch(address, &work);
            }
            return self.reservations.push(reservation);
        }
        let buffer = self.queues[queue].adopt(reservation);
        match self.unless_troubled(buffer) {
            Some(buffer) => {
                self.adopted(queue, address);
                self.keep(queue, buffer);
            }
            None => self.device.oracle.release(address),
        }
    }
}
