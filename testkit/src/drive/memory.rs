//! Taking memory, using it and giving it back.

use fencepool::{Buffer, ErrorKind, Frontier, Outcome, Reservation, Result};

use super::verdict::{Answer, on_a_queue};
use super::world::{Held, World};
use super::{pick, take};
use crate::op::{Ask, BLOCK, Exit, Manner, Shape};
use crate::oracle::{Clock, Lane};

/// More than the hand-outs after which a heap takes a queue's frees to be private.
const CHURN: usize = 1100;

impl<'pool> World<'pool> {
    /// Fits a request to the pool, and notes whose memory it would commit.
    pub fn aim(&mut self, ask: Ask) -> Ask {
        let ask = self.setup.aim(ask);
        self.device.member = self.setup.member(ask);
        ask
    }

    /// All of a stream's work so far, in a death frontier. A queue that has gone has closed its last
    /// epoch, unless that failed.
    fn now(&self, lane: Lane) -> Clock {
        let has_closed =
            self.queue_of(lane).is_none() && !self.device.epochs.unclosed.contains(&lane);
        [(lane, self.device.count(lane).saturating_sub(has_closed.into()))].into()
    }

    fn keep(&mut self, queue: usize, buffer: Buffer) {
        let home = self.lane(queue);
        let birth = self.now(home);
        self.device.oracle.admit(buffer.address(), Some(home));
        self.device.oracle.rebirth(buffer.address(), birth);
        self.buffers.push(Held { buffer, home, users: Vec::new(), undeclared: false });
    }

    pub fn grant(&mut self, queue: usize, buffer: Buffer, ask: Ask) {
        assert_eq!(buffer.len(), ask.size(self.setup.unit));
        if !buffer.is_empty() {
            // A lower budget may rule out a slab for it, but not the reuse of one.
            let footprint = self.pool.conform(ask.request(self.setup.unit));
            let size = footprint.map_or_else(|_| buffer.allocation_size(), |it| it.size);
            assert!(size >= buffer.len());
            let range = buffer.address()..buffer.address() + size;
            self.device.oracle.grant(range, ask.alignment.max(256));
            self.keep(queue, buffer);
        }
    }

    pub fn alloc(&mut self, queue: usize, ask: Ask, after: Option<u8>) {
        let ask = self.aim(ask);
        let (request, lane) = (ask.request(self.setup.unit), self.lane(queue));
        let case = self.open_case(on_a_queue(ask), Some(lane), self.sleepers.len());
        let before = self.device.oracle.clock(lane);
        let after = after.and_then(|event| pick(event, self.events.len()));
        let after = after.map(|at| self.events[at].clone());
        let result = match after.clone() {
            Some((event, _)) => self.queues[queue].enqueue().after(&[event]).alloc(request),
            None => self.queues[queue].alloc(request),
        };
        self.sync();
        match &after {
            Some((_, work)) => {
                assert!(result.is_err() || self.device.oracle.is_safe(work, Some(lane)));
            }
            None => self.semaphores.check_no_new_gate(&before, &self.device.oracle.clock(lane)),
        }
        match result {
            Ok(buffer) => {
                // The log does not tell the list's wait from the pool's.
                self.served(&case, after.map(|_| false));
                self.grant(queue, buffer, ask);
            }
            Err(error) => self.failed(&case, &error),
        }
    }

    pub fn alloc_many(&mut self, queue: usize, count: u64) {
        if !matches!(self.setup.shape, Shape::Fixed | Shape::Set) {
            return;
        }
        let (ask, lane) = (self.aim(Ask::plain(BLOCK)), self.lane(queue));
        let (size, faults) = (ask.size(self.setup.unit), self.device.faults_fired());
        let ready = self.device.oracle.ready_blocks(0, size, self.standing(Some(lane)));
        let result = self.queues[queue].alloc_many(ask.request(self.setup.unit), count);
        self.sync();
        match result {
            Ok(buffers) => {
                assert_eq!(buffers.len() as u64, count);
                buffers.into_iter().for_each(|buffer| self.grant(queue, buffer, ask));
            }
            Err(error) if matches!(error.kind(), ErrorKind::TimedOut | ErrorKind::Quarantined) => {
                let is_behind = self.setup.fair && !self.sleepers.is_empty();
                let is_excused = is_behind || faults != self.device.faults_fired();
                assert!(
                    ready < count || is_excused,
                    "promise 5: {ready} blocks are ready: {error}"
                );
                assert!(error.kind() == ErrorKind::TimedOut || self.is_troubled(), "{error}");
            }
            Err(error) => {
                let never = self.pool.conform(ask.request(self.setup.unit)).is_err();
                assert!(never || self.is_troubled(), "nothing failed, but: {error}");
            }
        }
    }

    pub fn churn(&mut self, queue: usize, ask: Ask) {
        let (ask, faults, mut last) = (self.aim(ask), self.device.stream_faults, None);
        for _ in (0..CHURN).filter(|_| ask.units != 0) {
            let Ok(buffer) = self.queues[queue].alloc(ask.request(self.setup.unit)) else { break };
            // The oracle need not hear of the same range twice running.
            if last.replace(buffer.address()) != last {
                self.sync();
                self.grant(queue, buffer, ask);
                self.buffers
                    .pop()
                    .inspect(|held| self.device.oracle.release(held.buffer.address()));
            }
            self.settled = false;
            if self.setup.member(ask).is_none() {
                break;
            }
        }
        self.sync();
        self.merged |= self.device.stream_faults != faults;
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
            Some(at) => {
                self.queues[at].record_use(&buffer);
                users.push(home);
            }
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
        let told: Clock = users.iter().flat_map(|&lane| self.now(lane)).collect();
        self.device.oracle.keep_until(address, &told);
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

    /// One `acquire`, to the end of its instalments, or one `allocate` that does not sleep. Returns
    /// whether it was served.
    pub fn try_acquire(&mut self, queue: Option<usize>, ask: Ask) -> Result<bool> {
        let known = queue.map_or(Frontier::new(), |queue| self.queues[queue].frontier());
        let (mut request, mut calls) = (ask.request(self.setup.unit), 0);
        let (blocks, lane) = (ask.manner == Manner::Blocking, queue.map(|queue| self.lane(queue)));
        let ask = if blocks { Ask { device_wait: None, work: None, ..ask } } else { ask };
        let case = self.open_case(ask, lane, self.sleepers.len());
        let outcome = loop {
            calls += 1;
            assert!(calls < 100_000, "a capped request never ends");
            if blocks {
                break self.pool.allocate(request, &known).map(Outcome::Reused);
            }
            match self.pool.acquire(request, &known) {
                Ok(Outcome::CallAgain(from)) => request = request.resume(from),
                outcome => break outcome,
            }
        };
        match &outcome {
            Ok(Outcome::Exhausted | Outcome::OverBudget) => self.judge(&case, Answer::Refused),
            Ok(granted) => self.served(&case, Some(matches!(granted, Outcome::NeedsWait(_)))),
            Err(error) => self.failed(&case, error),
        }
        let size = ask.size(self.setup.unit);
        let granted = super::audit::granted(&mut self.device.oracle, outcome?, (ask, size), lane);
        let served = granted.is_some();
        self.reservations.extend(granted.filter(|it: &Reservation<'_>| it.size() != 0));
        Ok(served)
    }

    /// Some refusals are tried again after a trim, which must not help (promise 5).
    pub fn acquire(&mut self, queue: Option<usize>, ask: Ask) {
        let (ask, faults) = (self.aim(ask), self.device.faults_fired());
        let is_refused = matches!(self.try_acquire(queue, ask), Ok(false));
        // An eager device completes work when the pool asks after it.
        if is_refused && ask.ragged && ask.work.is_none() && !self.setup.eager {
            self.trim(0);
            let is_served = matches!(self.try_acquire(queue, ask), Ok(true));
            let is_excused = faults != self.device.faults_fired();
            assert!(!is_served || is_excused, "promise 5: only a trim makes room for {ask:?}");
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
