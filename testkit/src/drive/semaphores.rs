//! Semaphores, their waiters, and the queues and memory that depend on them.

use std::pin::Pin;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};
use std::task::{Context, Poll, Wake, Waker};

use fencepool::{Callback, Deadline, ErrorKind, Semaphore, Timepoint, Timepoints, Wait};

use super::device::injected;
use super::take;
use super::world::World;
use crate::op::Setup;
use crate::oracle::{Clock, Lane, Oracle, join};

/// One that has been accepted.
struct Signal {
    value: u64,
    /// The kernels on either side of it. The host's has none.
    before: Clock,
    after: Clock,
}

struct Known {
    /// `None` once it has been dropped.
    handle: Option<Semaphore>,
    /// Starts with the initial value.
    signals: Vec<Signal>,
    /// The last value seen, and whether a failure has been.
    value: u64,
    failed: bool,
    /// The highest timepoint that has been signalled, or that a queue or a range depends on.
    last: Option<Timepoint>,
}

impl Known {
    fn expect(&mut self, timepoint: &Timepoint) {
        if self.last.as_ref().map(Timepoint::value) < Some(timepoint.value()) {
            self.last = Some(timepoint.clone());
        }
    }
}

#[derive(Default)]
struct Woken(AtomicBool);

impl Wake for Woken {
    fn wake(self: Arc<Self>) {
        self.0.store(true, Relaxed);
    }
}

enum Listener {
    /// Told whether the wait succeeded.
    Callback(Callback, Arc<OnceLock<bool>>),
    Future(Wait, Arc<Woken>),
}

fn poll(wait: &mut Wait, woken: &Arc<Woken>) -> Option<bool> {
    match Pin::new(wait).poll(&mut Context::from_waker(&Waker::from(woken.clone()))) {
        Poll::Ready(outcome) => Some(outcome.is_ok()),
        Poll::Pending => None,
    }
}

#[derive(Default)]
pub struct Semaphores {
    all: Vec<Known>,
    /// The two that operations name.
    current: [usize; 2],
    listeners: Vec<(usize, Timepoint, Listener)>,
    /// What the callbacks that were cancelled have been told.
    cancelled: Vec<Arc<OnceLock<bool>>>,
    /// Kernels behind a wait, each with what it waits for.
    behind: Vec<(Clock, Clock)>,
    /// The highest value of each that a queue or a range depends on.
    needed: Clock,
}

impl Semaphores {
    pub fn new(setup: Setup) -> Self {
        let mut semaphores = Self::default();
        if setup.semaphores {
            semaphores.current = [semaphores.add(), semaphores.add()];
        }
        semaphores
    }

    fn add(&mut self) -> usize {
        let value = [0, u64::from(u32::MAX) - 2, 7, u64::MAX - 9][self.all.len() % 4];
        let signals = vec![Signal { value, before: Clock::new(), after: Clock::new() }];
        let handle = Some(Semaphore::new(value).expect("there are few semaphores"));
        self.all.push(Known { handle, signals, value, failed: false, last: None });
        self.all.len() - 1
    }

    /// A current semaphore's number, and a timepoint `ahead` of its value.
    fn name(&self, semaphore: u8, ahead: u8) -> (usize, Timepoint) {
        let number = self.current[usize::from(semaphore % 2)];
        (number, self.handle(number).at(self.all[number].value.saturating_add(ahead.into())))
    }

    fn handle(&self, number: usize) -> &Semaphore {
        self.all[number].handle.as_ref().expect("a current semaphore has its handle")
    }

    fn highest(&self, number: usize) -> u64 {
        self.all[number].signals.iter().map(|signal| signal.value).max().unwrap_or(0)
    }

    fn need(&mut self, number: usize, timepoint: &Timepoint) -> Clock {
        let clock = Clock::from([(Lane::Semaphore(number), timepoint.value())]);
        join(&mut self.needed, &clock);
        self.all[number].expect(timepoint);
        clock
    }

    /// Whether any queue or range has depended on one.
    pub fn is_used(&self) -> bool {
        !self.needed.is_empty()
    }

    /// At least the number of signals that have not taken effect.
    pub fn under_way(&self) -> usize {
        self.all.iter().map(|it| it.signals.iter().filter(|s| s.value > it.value).count()).sum()
    }

    /// A semaphore may be as far as any signal whose work has finished.
    pub fn note_progress(&self, oracle: &mut Oracle) {
        for (number, known) in self.all.iter().enumerate() {
            let finished = known.signals.iter().filter(|it| oracle.is_safe(&it.before, None));
            let value = finished.map(|signal| signal.value).max().unwrap_or(0);
            oracle.done.insert(Lane::Semaphore(number), value);
        }
    }

    /// A wait of the pool's own is never for a signal that nobody has submitted.
    pub fn check_no_new_gate(&self, before: &Clock, after: &Clock) {
        for (lane, value) in after.iter().filter(|&(lane, value)| before.get(lane) < Some(value)) {
            if let Lane::Semaphore(number) = *lane {
                assert!(*value <= self.highest(number), "the pool added a wait that may never end");
            }
        }
    }

    pub fn listen(&mut self, semaphore: u8, ahead: u8, future: bool) {
        let (number, timepoint) = self.name(semaphore, ahead);
        let listener = if future {
            let (mut wait, woken) =
                (timepoint.begin_wait(Deadline::NEVER), Arc::<Woken>::default());
            woken.0.store(poll(&mut wait, &woken).is_some(), Relaxed);
            Listener::Future(wait, woken)
        } else {
            let told = Arc::<OnceLock<bool>>::default();
            let tell = told.clone();
            let callback =
                timepoint.on_reached(Deadline::NEVER, move |it| _ = tell.set(it.is_ok()));
            Listener::Callback(callback.expect("the host may wait"), told)
        };
        self.listeners.push((number, timepoint, listener));
    }

    /// Those that had ended were taken off the list when the last operation was checked.
    pub fn cancel(&mut self, listener: u8) {
        match take(listener, &mut self.listeners) {
            Some((_, _, Listener::Callback(callback, told))) => {
                assert!(callback.cancel());
                self.cancelled.push(told);
            }
            Some((_, _, Listener::Future(wait, woken))) => {
                assert!(wait.cancel() && !wait.cancel() && woken.0.load(Relaxed));
                let kind = wait.block().map_err(|error| error.kind());
                assert_eq!(kind, Err(ErrorKind::Cancelled));
            }
            None => {}
        }
    }

    pub fn wait_list(&self, ahead: [u8; 2]) {
        let mut list = Timepoints::new();
        (0..2).for_each(|at| list.push(self.name(at, ahead[usize::from(at)]).1));
        let (all, any) = (list.wait_all(Deadline::NOW), list.wait_any(Deadline::NOW));
        // Each of these may meet an injected fault. That lasts, so the last to ask sees any.
        let polled = list.poll();
        let each: Result<Vec<_>, _> = list.iter().map(Timepoint::is_reached).collect();
        if let Ok(each) = each {
            assert_eq!([all.is_ok(), polled], [each == [true; 2]; 2]);
            assert_eq!(any.ok(), each.iter().position(|&reached| reached));
        } else {
            assert!(!list.poll());
        }
    }
}

impl World<'_> {
    pub fn signal(&mut self, queue: Option<usize>, semaphore: u8, ahead: u8) {
        let (number, timepoint) = self.semaphores.name(semaphore, ahead);
        let (value, highest) = (timepoint.value(), self.semaphores.highest(number));
        let before = queue.map(|queue| self.kernel(queue)).unwrap_or_default();
        let result = match queue {
            Some(queue) => self.queues[queue].signal(&timepoint),
            None => self.semaphores.handle(number).signal(value),
        };
        let known = &self.semaphores.all[number];
        let increases = value > known.value && known.signals.iter().all(|it| it.value != value);
        let lane = Lane::Semaphore(number);
        if result.is_err() {
            let waits =
                |queue| self.device.oracle.clock(self.lane(queue)).get(&lane) >= Some(&value);
            let plainly_legal =
                value > highest && queue.map_or(known.value == highest, |it| !waits(it));
            assert!(!plainly_legal || self.is_troubled(), "{timepoint:?}: {result:?}");
            return;
        }
        assert!(increases && !known.failed, "{timepoint:?} was accepted");
        if let Some(queue) = queue {
            // Ahead of the log, so that the signal's own marker stands for the value.
            self.device.oracle.order(self.lane(queue), &[(lane, value)].into());
        }
        let after = queue.map(|queue| self.kernel(queue)).unwrap_or_default();
        self.semaphores.all[number].expect(&timepoint);
        self.semaphores.all[number].signals.push(Signal { value, before, after });
    }

    pub fn wait_for(&mut self, queue: usize, semaphore: u8, ahead: u8) {
        let (number, timepoint) = self.semaphores.name(semaphore, ahead);
        let waited = self.queues[queue].wait_for(&timepoint);
        if self.unless_troubled(waited).is_some() {
            let needed = self.semaphores.need(number, &timepoint);
            self.put_behind(queue, needed);
        }
    }

    /// The log does not say what a stream is held for, so a kernel behind the hold has to show it.
    fn put_behind(&mut self, queue: usize, needed: Clock) {
        self.device.oracle.order(self.lane(queue), &needed);
        let kernel = self.kernel(queue);
        self.semaphores.behind.push((kernel, needed));
    }

    /// A queue that adopts a range waits for the semaphores that it was released at.
    pub fn adopted(&mut self, queue: usize, address: u64) {
        let mut needed = self.device.oracle.earlier(address).clone();
        needed.retain(|lane, _| matches!(lane, Lane::Semaphore(_)));
        if !needed.is_empty() {
            self.put_behind(queue, needed);
        }
    }

    pub fn release_at(&mut self, reservation: u8, semaphore: u8, ahead: u8) {
        let Some(reservation) = take(reservation, &mut self.reservations) else { return };
        let (number, timepoint) = self.semaphores.name(semaphore, ahead);
        self.device.oracle.touch(reservation.address(), &self.semaphores.need(number, &timepoint));
        self.device.oracle.release(reservation.address());
        reservation.release(timepoint.point());
        self.settled = false;
    }

    pub fn end(&mut self, semaphore: u8, fail: bool) {
        let (semaphores, at) = (&mut self.semaphores, usize::from(semaphore % 2));
        let number = semaphores.current[at];
        if fail {
            semaphores.handle(number).fail(injected(ErrorKind::Failed));
            (semaphores.all[number].failed, self.sabotaged) = (true, true);
        } else {
            let needed = semaphores.needed.get(&Lane::Semaphore(number));
            self.sabotaged |= needed > Some(&semaphores.highest(number));
            (semaphores.all[number].handle, semaphores.current[at]) = (None, semaphores.add());
        }
        self.device.epochs.doubts_all |= self.sabotaged;
    }

    pub fn check_semaphores(&mut self) {
        let queried = self.semaphores.all.iter().map(|it| it.handle.as_ref().map(Semaphore::query));
        let queried: Vec<_> = queried.collect();
        let listeners = self.semaphores.listeners.iter();
        let reached: Vec<_> = listeners.map(|(_, at, _)| at.is_reached().ok()).collect();
        self.sync();
        let (troubled, oracle) = (self.is_troubled(), &self.device.oracle);
        let Semaphores { all, listeners, cancelled, behind, .. } = &mut self.semaphores;
        for (number, (known, queried)) in all.iter_mut().zip(queried).enumerate() {
            let Some(queried) = queried else { continue };
            let Ok(value) = queried else {
                assert!(troubled, "nothing failed, but: {queried:?}");
                known.failed = true;
                continue;
            };
            assert!(value >= known.value && !known.failed, "a semaphore went back");
            known.value = value;
            self.device.epochs.seen.insert(Lane::Semaphore(number), value.saturating_add(1));
            let signal = known.signals.iter().find(|signal| signal.value == value);
            assert!(oracle.is_safe(&signal.expect("it was signalled").before, None), "early");
            let next = known.signals.iter().filter(|it| it.value > value).min_by_key(|it| it.value);
            assert!(next.is_none_or(|next| !oracle.is_safe(&next.after, None)), "a signal is late");
        }
        for (kernel, needed) in behind.extract_if(.., |(kernel, _)| oracle.is_safe(kernel, None)) {
            assert!(oracle.is_safe(&needed, None), "{kernel:?} ran ahead of {needed:?}");
        }
        let mut reached = reached.into_iter();
        listeners.retain_mut(|(number, timepoint, listener)| {
            let told = match listener {
                Listener::Callback(_, told) => told.get().copied(),
                Listener::Future(wait, woken) => {
                    woken.0.load(Relaxed).then(|| poll(wait, woken)).flatten()
                }
            };
            let needed = Clock::from([(Lane::Semaphore(*number), timepoint.value())]);
            match (told, reached.next().flatten()) {
                (Some(true), _) => assert!(oracle.is_safe(&needed, None), "promise 7"),
                (Some(false), _) => assert!(timepoint.is_reached().is_err()),
                (None, reached) => assert_eq!(reached, Some(false), "a waiter was lost"),
            }
            told.is_none()
        });
        assert!(cancelled.iter().all(|told| told.get().is_none()), "a cancelled callback ran");
    }

    /// Sees to it that nothing waits for a semaphore any more: by signals where that can be done.
    pub fn finish_semaphores(&mut self) {
        if !self.setup.semaphores {
            return;
        }
        self.settle();
        self.check_semaphores();
        for semaphore in 0..2 {
            self.signal(None, semaphore, 4);
            self.settle();
            self.check_semaphores();
        }
        // The rest is a cycle of the test's own making, which only a failure ends.
        for known in &mut self.semaphores.all {
            let last = known.last.take().filter(|last| !matches!(last.is_reached(), Ok(true)));
            if let Some(last) = last {
                Timepoints::from_iter([last]).fail(injected(ErrorKind::Failed));
                (self.sabotaged, self.device.epochs.doubts_all) = (true, true);
            }
        }
    }
}
