//! The state that a semaphore's handles and timepoints share, and its waiters.
//!
//! 1. The value and the fate change only under the lock, and are read without it.
//! 2. No waiter, driver call or destructor of another's runs under the lock. A waiter belongs to
//!    whoever takes it out of the map, so it ends exactly once.
//! 3. The slot hears of a change only if a point names a value that the change concerns.
//! 4. It fails only if such a point has been *given out*, since memory may then wait for it. A point
//!    that only says what a queue is ordered after guards nothing, so without one that has been given
//!    out, a semaphore that fails still hands its slot on.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use super::dispatch::{self, Done};
use super::history::History;
use super::scale::Scale;
use super::signals::{Promise, Submitted};
use super::{Compatibility, Scope};
use crate::sync::shim::Ordering::{Acquire, Relaxed, Release};
use crate::sync::shim::{AtomicBool, AtomicU32, AtomicU64, Mutex, MutexGuard};
use crate::sync::{Deadline, Sleepers};
use crate::timeline::{Frontier, Kind, Point, Slot, Table, Timeline};
use crate::{Error, ErrorKind, Result};

/// How often a blocking wait looks again before it sleeps: for about as long as a thread that is
/// running on another core takes to answer. Neither then makes a system call.
const GLANCES: u32 = if crate::sync::shim::FULL_SIZE { 8 } else { 1 };

const LIVE: u32 = 0;
/// Nobody can signal any more. Values that were reached stay so.
const ABANDONED: u32 = 1;
const FAILED: u32 = 2;

pub const TIMED_OUT: Error = Error::fixed(ErrorKind::TimedOut, "the deadline passed first");
const NO_SIGNALLER: Error =
    Error::fixed(ErrorKind::Failed, "the semaphore was dropped, so nobody can signal it any more");

/// A waiter's value, and a number that tells it from the others there.
pub type Key = (u64, u64);

/// Told of the signal that is going to end a wait, when that is submitted.
pub type Heir = Box<dyn FnOnce(Arc<dyn Promise>) + Send>;

pub struct Waiter {
    done: Done,
    pub(super) heir: Option<Heir>,
    role: Role,
}

/// What a waiter does when it ends. Those that are due together end in this order.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Role {
    /// Wakes a thread, a task or a descriptor's reader. It is never put off, so a callback that
    /// signals finds it ended.
    Wake,
    /// Lets a queue go on, which may bring more signals.
    Queue,
    /// The user's code, which may wait for what another waiter sets going.
    Callback,
}

impl Waiter {
    pub fn new(role: Role, done: impl FnOnce(Result<()>) + Send + 'static) -> Self {
        Self { done: Box::new(done), heir: None, role }
    }

    pub fn with_heir(self, heir: Heir) -> Self {
        Self { heir: Some(heir), ..self }
    }

    pub(super) fn end(self, outcome: Result<()>) {
        match self.role {
            Role::Wake => dispatch::call(self.done, outcome),
            Role::Queue | Role::Callback => dispatch::run(self.done, outcome),
        }
    }
}

pub struct Shared {
    pub(super) value: AtomicU64,
    fate: AtomicU32,
    /// Mirrors `State::submitted`, so that a query with nothing submitted takes no lock.
    pub(super) expecting: AtomicBool,
    /// The threads that are blocked in `wait`. Every other kind of wait is a `Waiter`.
    sleepers: Sleepers,
    pub(super) state: Mutex<State>,
    pub compatibility: Compatibility,
    /// `None` if every queue may use it.
    pub scope: Option<Scope>,
    pub timeline: Timeline,
    pub(super) slot: &'static Slot,
    pub(super) scale: Scale,
}

#[derive(Default)]
pub(super) struct State {
    /// The handles that can signal.
    pub handles: usize,
    pub error: Option<Error>,
    pub waiters: BTreeMap<Key, Waiter>,
    waiters_made: u64,
    /// Signals that have not taken effect, by value.
    pub submitted: VecDeque<Submitted>,
    /// Every value up to this is reached with no further call from the user.
    pub secured: u64,
    /// The highest signal that came in below another which is not known to be ordered after it.
    pub jumped: u64,
    pub history: History,
    /// The highest epoch that any point names.
    named: u64,
    /// The highest that a point which has been given out names (rule 4).
    given_out: u64,
    /// Set while a waiter or a point depends on the semaphore, since neither holds a reference.
    keep_alive: Option<Arc<Shared>>,
}

impl State {
    fn new_key(&mut self, value: u64) -> Key {
        self.waiters_made += 1;
        (value, self.waiters_made)
    }
}

impl Shared {
    /// A semaphore with one handle.
    pub(super) fn new(
        initial: u64,
        compatibility: Compatibility,
        scope: Option<Scope>,
    ) -> Result<Arc<Self>> {
        let (timeline, slot) = Table::claim(Kind::Semaphore)?;
        let shared = Arc::new(Self {
            value: AtomicU64::new(initial),
            fate: AtomicU32::new(LIVE),
            expecting: AtomicBool::new(false),
            sleepers: Sleepers::default(),
            state: Mutex::new(State { handles: 1, ..State::default() }),
            compatibility,
            scope,
            timeline,
            slot,
            scale: Scale { base: slot.completed.epoch(), initial },
        });
        slot.waitable.store(0, Relaxed);
        slot.set_semaphore(Arc::downgrade(&shared));
        Ok(shared)
    }

    pub fn of(timeline: Timeline) -> Option<Arc<Self>> {
        Table::slot(timeline)?.semaphore()
    }

    /// The value, unless a wait for `wanted` has to fail.
    #[inline]
    pub(super) fn observe(&self, wanted: u64) -> Result<u64> {
        // Acquire: pairs with `end`, so the value read next is the final one.
        let fate = self.fate.load(Acquire);
        // Acquire: pairs with `raise`, so what came before the signal is visible.
        let value = self.value.load(Acquire);
        if fate == LIVE || (fate == ABANDONED && value >= wanted) {
            return Ok(value);
        }
        Err(self.state.lock().error.clone().unwrap_or(NO_SIGNALLER))
    }

    /// How a wait for `value` ends, if it does now.
    #[inline]
    fn outcome(&self, value: u64) -> Option<Result<()>> {
        self.observe(value).map(|now| (now >= value).then_some(())).transpose()
    }

    /// The same under the lock.
    pub(super) fn outcome_in(&self, state: &State, value: u64) -> Option<Result<()>> {
        let reached = self.value.load(Relaxed) >= value;
        match &state.error {
            Some(error) if !reached || self.fate.load(Relaxed) == FAILED => {
                Some(Err(error.clone()))
            }
            _ => reached.then_some(Ok(())),
        }
    }

    #[inline]
    pub(super) fn wait(self: &Arc<Self>, value: u64, deadline: Deadline) -> Result<()> {
        self.compatibility.require(Compatibility::HOST_WAIT)?;
        let at_once = self.outcome(value).or_else(|| {
            self.poll();
            let mut glances = (0..GLANCES).map(|_| std::hint::spin_loop());
            let soon = glances.find_map(|()| self.outcome(value));
            soon.or_else(|| self.sleepers.wait_until(value, deadline, || self.outcome(value)))
        });
        at_once.unwrap_or(Err(TIMED_OUT))
    }

    /// Adds a waiter, or ends it here if it need not wait.
    pub fn register(self: &Arc<Self>, value: u64, waiter: Waiter) -> Option<Key> {
        let mut state = self.state.lock();
        let key = state.new_key(value);
        self.register_in(state, key, waiter)
    }

    /// A key for a waiter that has to know its own before it is registered.
    pub(super) fn new_key(&self, value: u64) -> Key {
        self.state.lock().new_key(value)
    }

    pub(super) fn register_as(self: &Arc<Self>, key: Key, waiter: Waiter) -> Option<Key> {
        self.register_in(self.state.lock(), key, waiter)
    }

    fn register_in(
        self: &Arc<Self>,
        mut state: MutexGuard<'_, State>,
        key: Key,
        waiter: Waiter,
    ) -> Option<Key> {
        if let Some(outcome) = self.outcome_in(&state, key.0) {
            drop(state);
            waiter.end(outcome);
            return None;
        }
        state.waiters.insert(key, waiter);
        self.update_keep_alive(&mut state);
        Some(key)
    }

    /// Takes a waiter back, unless somebody else is ending it.
    pub(super) fn withdraw(self: &Arc<Self>, key: Key) -> Option<Waiter> {
        let mut state = self.state.lock();
        let waiter = state.waiters.remove(&key);
        self.update_keep_alive(&mut state);
        waiter
    }

    /// Ends a wait with `error`. Returns `false` if something else has ended it.
    pub(super) fn cut_short(self: &Arc<Self>, key: Key, error: Error) -> bool {
        self.withdraw(key).map(|waiter| waiter.end(Err(error))).is_some()
    }

    /// The point at which the semaphore reaches `value`, only for the frontier that a queue keeps of
    /// what it is ordered after (rule 4).
    pub fn awaited(self: &Arc<Self>, value: u64) -> Point {
        let (epoch, mut state) = (self.scale.needed(value), self.state.lock());
        state.named = state.named.max(epoch);
        self.update_keep_alive(&mut state);
        self.timeline.at(epoch)
    }

    /// Makes such a frontier fit to be given out. It loses the semaphores that have gone, whose waits
    /// are over.
    pub fn give_out_all(known: &mut Frontier) {
        known.rewrite(|point| match point.timeline().kind() {
            Some(Kind::Semaphore) => Self::of(point.timeline())
                .filter(|shared| point.epoch() > shared.scale.base)
                .map_or(0, |shared| shared.give_out(point.epoch()).epoch()),
            _ => point.epoch(),
        });
    }

    /// A point that anybody may keep, and release memory at.
    pub(super) fn give_out(self: &Arc<Self>, epoch: u64) -> Point {
        let mut state = self.state.lock();
        (state.named, state.given_out) = (state.named.max(epoch), state.given_out.max(epoch));
        self.update_keep_alive(&mut state);
        let error = state.error.clone();
        drop(state);
        if let Some(error) = error {
            self.slot.fail(epoch, error);
        }
        self.timeline.at(epoch)
    }

    /// Whether `frontier` shows that its owner waits for `value` or beyond.
    pub fn is_awaited_by(&self, frontier: &Frontier, value: u64) -> bool {
        frontier.epoch(self.timeline) > self.scale.completed(value.saturating_sub(1))
            && self.scale.completed(value) == self.scale.needed(value)
    }

    /// The caller has a reference of its own, so this never drops the last.
    fn update_keep_alive(self: &Arc<Self>, state: &mut State) {
        let needed = state.error.is_none()
            && (!state.waiters.is_empty() || state.named > self.slot.completed.epoch());
        if needed != state.keep_alive.is_some() {
            state.keep_alive = needed.then(|| self.clone());
        }
    }

    /// Takes the lock, changes the semaphore, and tells whoever that concerns.
    #[inline]
    pub(super) fn change<T>(
        self: &Arc<Self>,
        change: impl FnOnce(&mut State) -> Result<T>,
    ) -> Result<T> {
        let mut state = self.state.lock();
        let watched = state.named > self.slot.completed.epoch();
        let result = change(&mut state)?;
        if state.handles == 0 && state.submitted.is_empty() {
            self.end(&mut state, ABANDONED, NO_SIGNALLER);
        }
        if state.keep_alive.is_none() && !self.expecting.load(Relaxed) {
            // No waiter, no point and no other signal: the host's steady path.
            let settled = self.settled(&state);
            drop(state);
            self.sleepers.wake(settled);
        } else {
            self.announce(state, watched);
        }
        Ok(result)
    }

    /// The value up to which every wait is over.
    #[inline]
    fn settled(&self, state: &State) -> u64 {
        if state.error.is_some() { u64::MAX } else { self.value.load(Relaxed) }
    }

    fn announce(self: &Arc<Self>, mut state: MutexGuard<'_, State>, watched: bool) {
        let (value, error, given_out) =
            (self.value.load(Relaxed), state.error.clone(), state.given_out);
        let dropped = error.is_some().then(|| std::mem::take(&mut state.submitted));
        self.expecting.store(!state.submitted.is_empty(), Relaxed);
        let secured_more = self.secure(&mut state);
        let (settled, mut due) = (self.settled(&state), Vec::new());
        while let Some(first) = state.waiters.first_entry()
            && first.key().0 <= settled
        {
            let ((wanted, _), waiter) = first.remove_entry();
            due.push((waiter, error.clone().filter(|_| wanted > value).map_or(Ok(()), Err)));
        }
        self.update_keep_alive(&mut state);
        drop(state);
        drop(dropped);
        // Rule 3, and ahead of the waiters, which may go on to use what the slot guards.
        if watched {
            self.slot.advance(self.scale.completed(value));
            match error {
                Some(error) => self.slot.fail(given_out, error),
                None if secured_more => self.slot.rouse(),
                None => {}
            }
        }
        self.sleepers.wake(settled);
        due.sort_by_key(|(waiter, _)| waiter.role);
        due.into_iter().for_each(|(waiter, outcome)| waiter.end(outcome));
    }

    /// Only under the lock, and with a higher value.
    #[inline]
    pub(super) fn raise(&self, state: &mut State, value: u64, frontier: Option<Frontier>) {
        if let Some(frontier) = frontier {
            state.history.push(self.value.load(Relaxed) + 1, frontier);
        }
        // The slot first: who sees the value may expect its point to have completed.
        self.slot.completed.advance(self.scale.completed(value));
        // Release: pairs with `observe`.
        self.value.store(value, Release);
    }

    /// The first error wins.
    fn end(&self, state: &mut State, fate: u32, error: Error) {
        if state.error.is_none() {
            state.error = Some(error);
            // Release: pairs with `observe`.
            self.fate.store(fate, Release);
        }
    }

    pub(super) fn fail_in(&self, state: &mut State, error: Error) {
        self.end(state, FAILED, error);
    }

    pub(super) fn fail(self: &Arc<Self>, error: Error) {
        _ = self.change(|state| {
            self.fail_in(state, error);
            Ok(())
        });
    }
}

impl Drop for Shared {
    fn drop(&mut self) {
        // `keep_alive` has gone, so every point that was given out has completed, or the slot has failed.
        let named = self.state.lock().named;
        Table::vacate_beyond(self.timeline, named);
    }
}
