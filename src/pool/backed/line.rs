//! The requests that wait, in the order that they came, and which of them to wake (promise 4).
//!
//! A release may only signal the pool's notification, and that wakes all who sleep on it. So few do:
//! the first thread in line, the *watcher*, and the pool's observer while any request has no thread.
//! The others sleep on bells of their own.
//!
//! 1. A request is *stale* if the notification has been signalled since its last try began.
//! 2. After each signal the watcher tries, or the observer runs. Then, and whenever any request ends a
//!    try or leaves, the turn is passed on: to the first stale request that the pool may now serve.
//! 3. Nobody is rung while another is trying, since that one passes the turn on when it has done. A
//!    future may never be polled, so it holds the others up only while the observer is timing it.
//! 4. Only the highest priority in line may try, and in a fair pool only the first that has it. One
//!    that may have kept others back signals as it leaves. Priorities do not choose the watcher.

#[cfg(all(test, not(any(loom, shuttle))))]
mod tests;

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use super::budget::Lack;
use super::{Core, QUEUED, Refusal};
use crate::sync::shim::Ordering::Relaxed;
use crate::sync::shim::{FULL_SIZE, Mutex};
use crate::sync::{Job, Notification, Os, Platform, dispatcher};
use crate::timeline::{Progress, Slot, Table};
use crate::tuning::POLL_GRACE;
use crate::{Deadline, Request, Result};

/// How a request that waits is told to try again.
#[derive(Clone)]
pub enum Bell {
    Thread(Arc<Notification<Os>>),
    /// The job wakes a future's task.
    Task(Job),
    /// The job makes the try, for a queue that is parked until it succeeds.
    Parked(Job),
}

/// What a try knows of its place in the line.
#[derive(Clone, Copy, Debug, Default)]
pub struct Standing {
    /// The request sleeps if this try fails, so it has to be woken for what changes.
    pub is_in_line: bool,
    pub(super) is_watcher: bool,
    pub(super) has_company: bool,
    has_turn: bool,
    is_parked: bool,
}

pub struct Line {
    is_fair: bool,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    next_ticket: u64,
    waiters: VecDeque<Waiter>,
    /// The highest of their priorities, or 0.
    top: u8,
    /// The waits that have ended.
    waits: Waits,
    is_observed: bool,
    /// When the observer stops waiting for the futures that it has rung.
    grace: Option<Deadline>,
}

/// Requests that were refused in line, and their time there since.
#[derive(Clone, Copy, Default)]
pub struct Waits {
    pub now: u64,
    pub count: u64,
    pub time: Duration,
}

struct Waiter {
    ticket: u64,
    priority: u8,
    /// When it was first refused in line.
    since: Option<u64>,
    bell: Bell,
    /// The timeline whose failure ends the request, and its completed epoch when last watched.
    queue: Option<(&'static Slot, u64)>,
    /// It has to fail once nothing is pending, however little is free.
    is_pending_only: bool,
    activity: Activity,
    /// It keeps an observation open. Signals are counted only while somebody does, and rule 1 needs
    /// them all, unless it is the watcher from the start.
    is_counting: bool,
    /// The count of signals when its last try began, and the end of that try.
    seen: Option<u32>,
    refusal: Refusal,
    /// As they were before that try.
    terms: Terms,
    decommits: u64,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Activity {
    Asleep,
    Trying,
    /// A future that was rung, and has not been polled in time.
    Overdue,
}

/// What decides whether a request can ever succeed.
#[derive(Clone, Copy, PartialEq, Eq)]
struct Terms {
    budget: u64,
    quarantined: u64,
    is_closed: bool,
}

/// What the pool has to offer, at most.
struct Outlook {
    terms: Terms,
    free: u64,
    headroom: u64,
    decommits: u64,
}

/// A place in the line. Dropping it leaves.
pub struct Turn {
    core: Arc<Core>,
    ticket: u64,
    /// As its waiter has it.
    since: Option<u64>,
}

impl Line {
    pub fn new(is_fair: bool) -> Self {
        Self { is_fair, state: Mutex::default() }
    }

    /// With those that have not ended.
    pub fn waits(&self) -> Waits {
        let line = self.state.lock();
        let mut waits = line.waits;
        for since in line.waiters.iter().filter_map(|waiter| waiter.since) {
            waits.now += 1;
            waits.add(since);
        }
        waits
    }

    /// Whether a request in line keeps any others back.
    fn is_barrier(&self, priority: u8) -> bool {
        self.is_fair || priority != 0
    }

    /// Rule 4, for a request at `at` in line or about to join there. The first of the highest
    /// priority is at `lead`.
    fn gives_turn(&self, (priority, at): (u8, usize), (top, lead): (u8, usize)) -> bool {
        priority > top || priority == top && (!self.is_fair || at == lead)
    }
}

impl Waits {
    fn add(&mut self, since: u64) {
        self.count += 1;
        self.time = self.time.saturating_add(elapsed(since));
    }
}

/// Under loom, reading the clock would be a step of the model.
fn clock() -> u64 {
    if FULL_SIZE { Os::now() } else { 0 }
}

fn elapsed(since: u64) -> Duration {
    Duration::from_nanos(clock().saturating_sub(since))
}

impl State {
    fn place(&self, ticket: u64) -> usize {
        self.waiters.partition_point(|waiter| waiter.ticket < ticket)
    }

    /// The highest priority, and the first place that has it.
    fn lead(&self) -> (u8, usize) {
        (self.top, self.waiters.iter().position(|it| it.priority == self.top).unwrap_or(0))
    }

    fn watcher(&self) -> Option<usize> {
        self.waiters.iter().position(|waiter| matches!(waiter.bell, Bell::Thread(_)))
    }

    fn needs_observer(&self) -> bool {
        self.waiters.iter().any(|waiter| !matches!(waiter.bell, Bell::Thread(_)))
    }
}

impl Waiter {
    fn ring(&mut self) {
        self.activity = Activity::Trying;
        match &self.bell {
            Bell::Thread(bell) => bell.signal(),
            Bell::Task(job) | Bell::Parked(job) => job.post(),
        }
    }

    /// False only if a try is sure to be refused. `refused` is a try that is not stale.
    fn has_hope(&self, outlook: &Outlook, refused: Option<Refusal>) -> bool {
        let Refusal { lack, bytes, shard, .. } = self.refusal;
        let growth = match lack {
            Some(Lack::Budget(_)) => outlook.headroom,
            // Only the driver knows how much it has for the rest, and under a policy a slab that
            // goes back can make way for a larger one.
            Some(Lack::Driver(_) | Lack::Policy(_)) => u64::MAX,
            _ if outlook.decommits != self.decommits => u64::MAX,
            _ => 0,
        };
        let is_answered = refused.is_some_and(|it| it.shard == shard && it.bytes <= bytes);
        self.is_pending_only || bytes <= outlook.free.saturating_add(growth) && !is_answered
    }
}

impl Core {
    /// Whether a request may try. One goes out of turn only where waiting for its turn
    /// could deadlock: it is to wait for nothing but pending memory, or it parks a queue while memory
    /// is pending behind a gate, which may be its own.
    pub(super) fn admits(&self, request: &Request, standing: Standing) -> bool {
        let is_gated =
            || self.pending().iter().any(|it| Table.waitable(it.next.timeline()) < it.last);
        // At the lowest priority a newcomer passes nobody, and need not ask.
        let would_have_turn = || {
            let line = self.line.state.lock();
            self.line.gives_turn((request.priority, line.waiters.len()), line.lead())
        };
        standing.has_turn
            || self.state.load(Relaxed) & QUEUED == 0
            || request.pending_only
            || !standing.is_in_line && request.priority != 0 && would_have_turn()
            || standing.is_parked && is_gated()
    }

    /// Puts a request in line, which then has to try.
    pub(super) fn join_line(
        self: &Arc<Self>,
        request: &Request,
        bell: Bell,
        queue: Option<&'static Slot>,
    ) -> Result<Turn> {
        let mut line = self.line.state.lock();
        if !matches!(bell, Bell::Thread(_)) && !line.is_observed {
            let core = self.clone();
            dispatcher::spawn(move || core.observe())?;
            line.is_observed = true;
        }
        let is_counting = !matches!(bell, Bell::Thread(_)) || !line.waiters.is_empty();
        std::mem::forget(is_counting.then(|| self.notification.begin_observe()));
        let ticket = line.next_ticket;
        line.next_ticket += 1;
        line.waiters.push_back(Waiter {
            ticket,
            priority: request.priority,
            since: None,
            bell,
            queue: queue.map(|slot| (slot, slot.completed.epoch())),
            is_pending_only: request.pending_only,
            activity: Activity::Asleep,
            is_counting,
            seen: None,
            refusal: Refusal::MOMENTARY,
            terms: Terms { budget: self.budget.limit(), quarantined: 0, is_closed: false },
            decommits: 0,
        });
        line.top = line.top.max(request.priority);
        if self.line.is_barrier(request.priority) {
            self.state.fetch_or(QUEUED, Relaxed);
        }
        Ok(Turn { core: self.clone(), ticket, since: None })
    }

    /// The observer. It has a helper thread for as long as any request in line has none.
    fn observe(&self) {
        loop {
            let token = self.notification.begin_observe();
            let Some(until) = self.pass_on_in_time() else { return };
            self.notification.wait_for_token(token, until);
        }
    }

    /// Returns when to do so again if no signal comes first.
    fn pass_on_in_time(&self) -> Option<Deadline> {
        let mut line = self.line.state.lock();
        if line.grace.is_some_and(|grace| grace.has_passed::<Os>()) {
            let rung = line.waiters.iter_mut().filter(|it| it.activity == Activity::Trying);
            let futures = rung.filter(|waiter| matches!(waiter.bell, Bell::Task(_)));
            futures.for_each(|waiter| waiter.activity = Activity::Overdue);
            line.grace = None;
        } else if FULL_SIZE {
            line.grace.get_or_insert_with(|| Deadline::after(POLL_GRACE));
        }
        drop(line);
        self.pass_on(true);
        let mut line = self.line.state.lock();
        line.is_observed = line.needs_observer();
        line.is_observed.then(|| line.grace.unwrap_or(Deadline::NEVER))
    }

    /// Rules 2 and 3. The outlook is taken after the caller has stopped counting as one who tries, so
    /// whoever it held up is judged by all that has been signalled since.
    fn pass_on(&self, is_observer: bool) {
        let outlook = self.outlook();
        let mut line = self.line.state.lock();
        let (round, watcher, is_timed) =
            (Some(self.notification.count()), line.watcher(), line.grace.is_some());
        let holds_up = |it: &Waiter| {
            it.activity == Activity::Trying && (is_timed || !matches!(it.bell, Bell::Task(_)))
        };
        let fresh =
            line.waiters.iter().filter(|it| it.activity == Activity::Asleep && it.seen == round);
        let refused = fresh.map(|it| it.refusal).filter(|it| it.is_general);
        let refused = refused.min_by_key(|refusal| refusal.bytes);
        let (mut is_busy, mut is_held_up) = (line.waiters.iter().any(holds_up), false);
        let lead = line.lead();
        for (at, waiter) in line.waiters.iter_mut().enumerate() {
            if waiter.activity != Activity::Asleep || Some(at) == watcher {
                continue;
            }
            let must_know = waiter.terms != outlook.terms
                || waiter.queue.is_some_and(|(slot, _)| slot.completed.has_failed());
            let may_try = self.line.gives_turn((waiter.priority, at), lead)
                || waiter.is_pending_only
                || matches!(waiter.bell, Bell::Parked(_));
            let is_hopeful = may_try && waiter.seen != round && waiter.has_hope(&outlook, refused);
            if must_know || is_hopeful && !is_busy {
                (waiter.terms, waiter.decommits) = (outlook.terms, outlook.decommits);
                waiter.ring();
                is_busy |= holds_up(waiter);
            } else {
                is_held_up |= is_hopeful;
                // The pool has one watch on a timeline, which any progress may have used up.
                if let Some((slot, epoch)) = &mut waiter.queue
                    && std::mem::replace(epoch, slot.completed.epoch()) != *epoch
                {
                    slot.watch(u64::MAX, &self.notification);
                }
            }
        }
        if is_observer && !is_held_up {
            line.grace = None;
        }
    }

    fn outlook(&self) -> Outlook {
        let (ledger, mut free, mut quarantined) = (self.budget.ledger(), 0, 0);
        for shard in self.shards() {
            let bytes = shard.allocator().free_and_quarantined();
            (free, quarantined) = (free + bytes.0, quarantined + bytes.1);
        }
        // A callback may free any amount, but only for a request that tries.
        let free = if self.pressure.has_callback() { u64::MAX } else { free };
        let is_closed = self.check_open().is_err();
        let terms = Terms { budget: self.budget.limit(), quarantined, is_closed };
        Outlook { terms, free, headroom: ledger.headroom(), decommits: ledger.decommits }
    }
}

#[cfg(loom)]
impl crate::Pool {
    /// A place in the line with no request, so that a model can race its coming and going alone.
    pub fn stand_in_line(&self) -> Result<impl Send> {
        self.core.join_line(&Request::new(1), Bell::Thread(Arc::default()), None)
    }
}

impl Turn {
    /// Before a try.
    pub fn begin(&self) -> Standing {
        let mut line = self.core.line.state.lock();
        let (at, watcher, count) = (line.place(self.ticket), line.watcher(), line.waiters.len());
        let has_turn = self.core.line.gives_turn((line.waiters[at].priority, at), line.lead());
        let waiter = &mut line.waiters[at];
        waiter.activity = Activity::Trying;
        waiter.seen = (count > 1 || waiter.is_counting).then(|| self.core.notification.count());
        Standing {
            is_in_line: true,
            is_watcher: watcher == Some(at),
            has_company: count > 1,
            has_turn,
            is_parked: matches!(waiter.bell, Bell::Parked(_)),
        }
    }

    /// The time since its first try in line ended, if one has.
    pub fn waited(&self) -> Option<Duration> {
        self.since.map(elapsed)
    }

    /// After a try that was refused.
    pub fn end(&mut self, refusal: Refusal) {
        self.since.get_or_insert_with(clock);
        let mut line = self.core.line.state.lock();
        let at = line.place(self.ticket);
        (line.waiters[at].activity, line.waiters[at].refusal) = (Activity::Asleep, refusal);
        line.waiters[at].since = self.since;
        let is_alone = line.waiters.len() == 1 && line.watcher().is_some();
        drop(line);
        if !is_alone {
            self.core.pass_on(false);
        }
    }
}

impl Drop for Turn {
    fn drop(&mut self) {
        let core = &*self.core;
        let mut line = core.line.state.lock();
        let (at, watcher) = (line.place(self.ticket), line.watcher());
        let was_barrier = core.line.is_barrier(line.waiters[at].priority);
        self.since.into_iter().for_each(|since| line.waits.add(since));
        if line.waiters.remove(at).is_some_and(|waiter| waiter.is_counting) {
            core.notification.end_forgotten_observation();
        }
        if let Some(heir) = line.watcher().filter(|_| watcher == Some(at)) {
            line.waiters[heir].ring();
        }
        let is_empty = line.waiters.is_empty();
        if line.top != 0 {
            line.top = line.waiters.iter().map(|waiter| waiter.priority).max().unwrap_or(0);
        }
        if was_barrier && (is_empty || !core.line.is_barrier(line.top)) {
            core.state.fetch_and(!QUEUED, Relaxed);
        }
        // It may be another's turn now, and an observer with nobody left has to end.
        let signals = was_barrier || line.is_observed && !line.needs_observer();
        drop(line);
        if signals {
            core.notification.signal();
        }
        if !is_empty {
            core.pass_on(false);
        }
    }
}
