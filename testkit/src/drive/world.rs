//! A pool and its queues on the simulated device.

use std::sync::Arc;

use fencepool::backend::Completion;
use fencepool::{Buffer, Deadline, Device, ErrorKind, Event, Pool, PoolBuilder, Queue};
use fencepool::{Reservation, Result, Token};

use super::device::{Watched, injected};
use super::judge::Judged;
use super::semaphores::Semaphores;
use super::sleepers::Sleeper;
use super::{pick, take};
use crate::op::{Ask, Manner, Op, Setup};
use crate::oracle::{Clock, Lane};

/// What a run did, for tests that have to know that it did something.
#[derive(Clone, Copy, Debug, Default)]
pub struct Summary {
    /// Whether a call to the driver was failed.
    pub faulted: bool,
    /// How many pages have moved.
    pub moved: u64,
    /// The pool's own figures, ahead of closing.
    pub stats: fencepool::Stats,
    /// The answers that the oracle has judged.
    pub judged: Judged,
}

pub struct Held {
    pub buffer: Buffer,
    pub home: Lane,
    /// The queues that have declared a use.
    pub users: Vec<Lane>,
    /// Whether the home queue has work on it that it has not declared.
    pub undeclared: bool,
}

pub struct World<'pool> {
    pub setup: Setup,
    pub pool: &'pool Pool,
    pub device: Watched,
    pub sleepers: Vec<Sleeper>,
    pub queues: Vec<Arc<Queue>>,
    pub buffers: Vec<Held>,
    pub reservations: Vec<Reservation<'pool>>,
    /// Each with the kernel ahead of it.
    pub events: Vec<(Event, Clock)>,
    pub semaphores: Semaphores,
    pub observer: Option<(Token<'pool>, Ask)>,
    stalls: Vec<Completion>,
    /// Whether the test has failed a queue or a semaphore.
    pub sabotaged: bool,
    /// Whether the pool knows that all released memory has completed.
    pub settled: bool,
    /// Whether a capped request, a move or a rollback may have merged ranges whose frontiers differ.
    pub merged: bool,
    pub judged: Judged,
}

/// Runs `ops` on a pool, then gives everything back and closes it.
pub fn pool(setup: Setup, ops: &[Op]) -> Summary {
    let device = Watched::new(setup);
    let builder = setup.builder(&Device::new(device.sim.clone()));
    let pool = setup.members().into_iter().fold(builder, PoolBuilder::member).build();
    let pool = pool.expect("the setup is valid");
    let mut world = World {
        setup,
        pool: &pool,
        sleepers: Vec::new(),
        queues: (0..setup.queues)
            .map(|_| pool.queue().expect("no fault is planned").into())
            .collect(),
        device,
        buffers: Vec::new(),
        reservations: Vec::new(),
        events: Vec::new(),
        semaphores: Semaphores::new(setup),
        observer: None,
        stalls: Vec::new(),
        sabotaged: false,
        settled: true,
        merged: false,
        judged: Judged::default(),
    };
    for &op in ops {
        world.apply(op);
        world.poll_sleepers();
        world.sync();
    }
    let stats = world.finish();
    Summary {
        faulted: world.device.has_faulted(),
        moved: world.device.moved,
        stats,
        judged: world.judged,
    }
}

impl World<'_> {
    pub fn queue(&self, number: u8) -> usize {
        usize::from(number) % self.queues.len()
    }

    pub fn lane(&self, queue: usize) -> Lane {
        self.device.lane(&self.queues[queue])
    }

    pub fn kernel(&mut self, queue: usize) -> Clock {
        self.device.kernel(&self.queues[queue])
    }

    /// Whether anything has failed, so that calls may.
    pub fn is_troubled(&self) -> bool {
        self.sabotaged || self.device.has_faulted()
    }

    /// Passes on what the device has done.
    pub fn sync(&mut self) {
        self.device.poll();
        self.semaphores.note_progress(&mut self.device.oracle);
        self.device.read_log();
        self.merged |= std::mem::take(&mut self.device.has_gathered);
    }

    /// The result of a call that fails only if something has.
    #[track_caller]
    pub fn unless_troubled<T>(&mut self, result: Result<T>) -> Option<T> {
        self.sync();
        result.inspect_err(|error| assert!(self.is_troubled(), "nothing failed, but: {error}")).ok()
    }

    fn apply(&mut self, op: Op) {
        let bytes = |units: u8| u64::from(units) * self.setup.unit;
        match op {
            Op::Alloc { queue, ask, after: None } if ask.manner == Manner::Awaited => {
                self.alloc_async(self.queue(queue), ask);
            }
            Op::Alloc { queue, ask, after } => self.alloc(self.queue(queue), ask, after),
            Op::AllocMany { queue, count } => self.alloc_many(self.queue(queue), count.into()),
            Op::Churn { queue, ask } => self.churn(self.queue(queue), ask),
            Op::Launch { queue, buffer, .. } => self.launch(self.queue(queue), buffer),
            Op::Free { queue, buffer, exit } => self.free(self.queue(queue), buffer, exit),
            Op::Acquire { queue, ask } => self.acquire(queue.map(|it| self.queue(it)), ask),
            Op::UseUntil { queue, reservation } => self.use_until(self.queue(queue), reservation),
            Op::Release { queue, reservation } => {
                self.release(queue.map(|it| self.queue(it)), reservation);
            }
            Op::Adopt { queue, reservation, borrow } => {
                self.adopt(self.queue(queue), reservation, borrow);
            }
            Op::Record { queue } => {
                let event = self.record(self.queue(queue));
                self.events.extend(event);
                self.events.drain(..self.events.len().saturating_sub(6));
            }
            Op::Wait { queue, event } => self.wait(self.queue(queue), event),
            Op::Stall { queue } => {
                let stream = self.queues[self.queue(queue)].stream();
                self.stalls.extend(self.device.exempt(|| stream.hold()));
            }
            Op::Resume { stall } => {
                take(stall, &mut self.stalls).into_iter().for_each(|lift| lift(Ok(())));
            }
            Op::Complete { queue } => {
                // It shows how many of the pool's markers have completed.
                self.kernel(self.queue(queue));
                self.device.sim.complete(self.queues[self.queue(queue)].stream());
                self.check_observer();
            }
            Op::Settle => self.settle(),
            Op::Replace { queue } => self.replace(self.queue(queue)),
            Op::Trim { units } => self.trim(bytes(units)),
            Op::Reserve { units } => self.reserve(bytes(units)),
            Op::SetBudget { units } => self.set_budget(bytes(units)),
            Op::Audit => _ = self.audit(),
            Op::Observe { ask } => self.observe(ask),
            Op::Fault { after, out_of_memory } => {
                let kind = if out_of_memory { ErrorKind::OutOfMemory } else { ErrorKind::Failed };
                self.device.plan_fault(Some((after, kind)));
            }
            Op::Fail { queue } => {
                self.fail(self.queue(queue), queue >= 128);
            }
            Op::Signal { queue, semaphore, ahead } => {
                self.signal(queue.map(|it| self.queue(it)), semaphore, ahead);
            }
            Op::WaitFor { queue, semaphore, ahead } => {
                self.wait_for(self.queue(queue), semaphore, ahead);
            }
            Op::ReleaseAt { reservation, semaphore, ahead } => {
                self.release_at(reservation, semaphore, ahead);
            }
            Op::Listen { semaphore, ahead, future } => {
                self.semaphores.listen(semaphore, ahead, future);
            }
            Op::Cancel { listener } => self.semaphores.cancel(listener),
            Op::WaitList { ahead } => self.semaphores.wait_list(ahead),
            Op::End { semaphore, fail } => self.end(semaphore, fail),
        }
        if self.setup.semaphores {
            self.check_semaphores();
        }
    }

    fn replace(&mut self, queue: usize) {
        let (lane, new) = (self.lane(queue), self.pool.queue());
        self.sleepers.retain(|sleeper| sleeper.queue != queue);
        let Some(new) = self.unless_troubled(new) else { return };
        let (recordings, faults) = (self.device.count(lane), self.device.faults_fired());
        self.queues[queue] = new.into();
        self.sync();
        if self.device.count(lane) == recordings && self.device.faults_fired() != faults {
            self.device.epochs.unclosed.insert(lane);
        }
    }

    /// Unless the host synchronises, the pool has to find out for itself.
    fn fail(&mut self, queue: usize, synchronizes: bool) {
        let (lane, queue) = (self.lane(queue), &self.queues[queue]);
        self.sabotaged = true;
        self.device.epochs.doubtful.insert(lane);
        self.device.sim.fail(queue.stream(), injected(ErrorKind::Failed));
        let has_failed = |error: fencepool::Error| error.kind() != ErrorKind::TimedOut;
        if synchronizes && queue.synchronize(Deadline::NOW).is_err_and(has_failed) {
            self.device.epochs.lost.insert(lane);
        }
    }

    pub fn record(&mut self, queue: usize) -> Option<(Event, Clock)> {
        let (work, event) = (self.kernel(queue), self.queues[queue].record());
        Some((self.unless_troubled(event)?, work))
    }

    fn wait(&mut self, queue: usize, event: u8) {
        let Some(at) = pick(event, self.events.len()) else { return };
        let waited = self.queues[queue].wait(&self.events[at].0);
        if self.unless_troubled(waited).is_some() {
            let ordered = self.device.oracle.is_safe(&self.events[at].1, Some(self.lane(queue)));
            assert!(ordered, "a queue is not ordered after the event that it waited for");
        }
    }

    pub fn settle(&mut self) {
        self.stalls.drain(..).for_each(|lift| lift(Ok(())));
        let events: Vec<_> = (0..self.queues.len()).map(|queue| self.record(queue)).collect();
        // Each round may lift holds, as signals take effect.
        for _ in 0..=self.semaphores.under_way() {
            self.device.sim.complete_all();
        }
        self.settled = !self.semaphores.is_used();
        for (queue, event) in events.into_iter().enumerate() {
            let answer = event.as_ref().and_then(|(it, _)| self.unless_troubled(it.is_complete()));
            let (Some((_, work)), Some(complete)) = (event, answer) else {
                self.device.epochs.lost.insert(self.lane(queue));
                continue;
            };
            assert!(!complete || self.device.oracle.is_safe(&work, None), "promise 7");
            assert!(complete || self.is_troubled() || self.semaphores.is_used(), "a queue hangs");
            // The event's marker is the recording after its kernel.
            let seen = work.iter().map(|(&lane, count)| (lane, count + 1));
            self.device.epochs.seen.extend(seen.filter(|_| complete));
        }
        // So have the last epochs of queues that have gone.
        if self.settled && !self.is_troubled() {
            let lanes: Vec<_> = self.device.oracle.clocks.keys().copied().collect();
            let seen: Clock = lanes.into_iter().map(|it| (it, self.device.count(it))).collect();
            self.device.epochs.seen.extend(seen);
            self.merged = false;
        }
    }

    fn finish(&mut self) -> fencepool::Stats {
        self.sleepers.clear();
        let stats = self.audit();
        while !self.buffers.is_empty() {
            self.free(0, 0, crate::op::Exit::Drop);
        }
        while !self.reservations.is_empty() {
            self.release(None, 0);
        }
        self.finish_semaphores();
        self.settle();
        self.check_whole_budget();
        self.queues.clear();
        // A close may have to record events, or meet a fault, before it can end.
        let closed = (0..3).map(|_| {
            self.device.sim.complete_all();
            self.pool.close(Deadline::NOW)
        });
        let closed = closed.collect::<Vec<_>>().remove(2);
        let timed_out = closed.as_ref().is_err_and(|error| error.kind() == ErrorKind::TimedOut);
        assert!(!timed_out, "promise 5: a pool with no work left does not close: {closed:?}");
        self.unless_troubled(closed.clone());
        let left = self.audit();
        assert_eq!(closed.is_ok(), left.committed_bytes == 0, "{closed:?}, with {left:?}");
        self.device.plan_fault(None);
        stats
    }
}
