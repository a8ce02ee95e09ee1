//! Waiting for room. A thread, a future and a parked queue all take the same step, [`Wait::step`],
//! and differ only in how they sleep between two.

use std::sync::Arc;
use std::task::{Poll, Waker};
use std::time::Duration;

use super::budget::Lack;
use super::events::event;
use super::line::Turn;
use super::{Bell, Core, Refusal, Requester, Standing};
use crate::sync::shim::{FULL_SIZE, Mutex};
use crate::sync::{Job, Notification, Os};
use crate::timeline::Slot;
use crate::tuning::DRIVER_RETRY;
use crate::{Deadline, Error, ErrorKind, Request, Reservation, Result};

/// A request that stands in line.
pub struct Wait {
    core: Arc<Core>,
    turn: Turn,
    request: Request,
    queue: Option<&'static Slot>,
    deadline: Deadline,
    /// How long it next leaves a driver alone that has no room.
    pause: Duration,
    is_watcher: bool,
    /// Its queue has been asked to report a failure.
    is_listening: bool,
    /// The live bytes when it last asked for room in place of giving up. It does so again only if
    /// they have fallen, so its end is not put off for ever.
    live_at_last_call: u64,
}

impl Wait {
    /// `queue` is the timeline whose failure ends the request.
    pub fn new(
        core: &Arc<Core>,
        request: &Request,
        deadline: Deadline,
        (bell, queue): (Bell, Option<&'static Slot>),
    ) -> Result<Self> {
        core.pressure.check_may_wait()?;
        let (turn, request) = (core.join_line(request, bell, queue)?, *request);
        let (core, pause) = (core.clone(), DRIVER_RETRY[0]);
        Ok(Self {
            core,
            turn,
            request,
            queue,
            deadline,
            pause,
            is_watcher: false,
            is_listening: false,
            live_at_last_call: u64::MAX,
        })
    }

    /// One more try. `Err` gives the time of the next, unless its bell rings first. The last comes
    /// after the deadline, so that a change which races the time-out is not missed.
    pub fn step<T>(
        &mut self,
        attempt: impl FnOnce(Standing) -> Result<Result<T, Refusal>>,
    ) -> Result<Result<T>, Deadline> {
        let (core, is_last) = (&*self.core, self.deadline.has_passed::<Os>());
        let Request { size, priority, tag, .. } = self.request;
        let standing = self.turn.begin();
        self.is_watcher = standing.is_watcher;
        // Its failure wakes every watcher, whatever the epoch.
        self.queue.inspect(|slot| slot.watch(u64::MAX, &core.notification));
        let refusal = match attempt(standing) {
            Ok(Err(refusal)) => refusal,
            Ok(Ok(granted)) => {
                if let Some(waited) = self.turn.waited() {
                    event!(
                        DEBUG,
                        size = size,
                        tag = tag,
                        seconds = waited.as_secs_f64(),
                        "served after a wait"
                    );
                }
                return Ok(Ok(granted));
            }
            Err(error) => return Ok(Err(error)),
        };
        let is_hopeless = self.request.pending_only && !refusal.is_pending;
        let asks_for_room = core.pressure.has_callback() && refusal.is_for_room();
        let shortage = || core.shortage(Some((&self.request, refusal)));
        if is_hopeless || is_last {
            let shortage = shortage();
            if asks_for_room && shortage.live_bytes < self.live_at_last_call {
                self.live_at_last_call = shortage.live_bytes;
                self.turn.end(refusal);
                core.pressure.relieve(&shortage);
                return Err(Deadline::NOW);
            }
            event!(INFO, size = size, tag = tag, cause = shortage.to_string(), "a request gave up");
            let kind = if is_hopeless { ErrorKind::OutOfMemory } else { ErrorKind::TimedOut };
            return Ok(Err(Error::short(kind, shortage)));
        }
        if self.turn.waited().is_none() {
            event!(DEBUG, size = size, tag = tag, priority = priority, "a request waits");
        }
        // Until then, pending memory brings another try.
        if !refusal.is_pending && !std::mem::replace(&mut self.is_listening, true) {
            self.queue.inspect(|slot| core.listen_for_failure(slot));
        }
        self.turn.end(refusal);
        // It counts as asleep by now, so a release in the callback wakes it like any other.
        if asks_for_room {
            core.pressure.relieve(&shortage());
        }
        if !matches!(refusal.lack, Some(Lack::Driver(_))) || !FULL_SIZE {
            return Err(self.deadline);
        }
        let again = Deadline::after(self.pause);
        self.pause = DRIVER_RETRY[1].min(2 * self.pause);
        Err(self.deadline.min(again))
    }
}

/// A future's bell: a job that calls its waker. Dropping it ends the job.
struct Alarm {
    job: Job,
    waker: Arc<Mutex<Option<Waker>>>,
}

impl Alarm {
    fn new() -> Result<Self> {
        let waker = Arc::<Mutex<Option<Waker>>>::default();
        let theirs = waker.clone();
        let job = Job::new(move |_| {
            let waker = theirs.lock().take();
            waker.into_iter().for_each(Waker::wake);
            Some(Deadline::NEVER)
        })?;
        Ok(Self { job, waker })
    }

    /// Cloning and dropping a waker is the executor's code, so both happen outside the lock.
    fn leave(&self, waker: Option<Waker>) {
        let old = std::mem::replace(&mut *self.waker.lock(), waker);
        drop(old);
    }
}

impl Drop for Alarm {
    fn drop(&mut self) {
        self.leave(None);
        self.job.cancel();
    }
}

impl Core {
    pub fn deadline(&self, request: &Request) -> Deadline {
        request.deadline.or_else(|| self.timeout.map(Deadline::after)).unwrap_or(Deadline::NEVER)
    }

    /// A stream reports a failure only through a marker, so its work so far gets one. loom's models
    /// leave that out, for their size.
    fn listen_for_failure(&self, queue: &Slot) {
        if let Some(driver) = queue.driver().filter(|_| FULL_SIZE) {
            driver.arm(queue.open(), &self.tally);
        }
    }

    /// One try for a range that needs no wait.
    pub fn try_ready(
        &self,
        request: &Request,
        who: Requester<'_>,
        standing: Standing,
    ) -> Result<Result<Reservation<'_>, Refusal>> {
        let request = Request { device_wait: None, ..request.uncapped() };
        let answer = self.attempt(&request, 1, who, standing)?;
        Ok(answer.outcome.ready().ok_or(answer.refusal))
    }

    /// Repeats `attempt` until it gives something, with the thread asleep in between. The first try
    /// does not observe, since an observer makes every release signal.
    pub fn block<T>(
        self: &Arc<Self>,
        request: &Request,
        queue: Option<&'static Slot>,
        mut attempt: impl FnMut(Standing) -> Result<Result<T, Refusal>>,
    ) -> Result<T> {
        let deadline = self.deadline(request);
        if let Ok(granted) = attempt(Standing::default())? {
            return Ok(granted);
        }
        let bell = Arc::<Notification<Os>>::default();
        let mut wait = Wait::new(self, request, deadline, (Bell::Thread(bell.clone()), queue))?;
        loop {
            let (signal, ring) = (self.notification.begin_observe(), bell.begin_observe());
            match wait.step(&mut attempt) {
                Ok(ended) => return ended,
                Err(until) if wait.is_watcher => self.notification.wait_for_token(signal, until),
                Err(until) => bell.wait_for_token(ring, until),
            };
        }
    }

    /// The same with the task asleep. Only a poll takes memory, so a future that is dropped has none
    /// to lose.
    pub async fn suspend<T>(
        self: &Arc<Self>,
        request: &Request,
        queue: Option<&'static Slot>,
        mut attempt: impl FnMut(Standing) -> Result<Result<T, Refusal>>,
    ) -> Result<T> {
        let deadline = self.deadline(request);
        if let Ok(granted) = attempt(Standing::default())? {
            return Ok(granted);
        }
        let alarm = Alarm::new()?;
        let mut wait = Wait::new(self, request, deadline, (Bell::Task(alarm.job), queue))?;
        std::future::poll_fn(|context| {
            alarm.leave(Some(context.waker().clone()));
            let ended = wait.step(&mut attempt).inspect_err(|&until| alarm.job.post_at(until));
            ended.map_or(Poll::Pending, Poll::Ready)
        })
        .await
    }
}
