//! Judges the calls that are asleep when nothing else can run.
//!
//! Each call that can sleep has a deadline of its own, and the clock moves only when all is at rest,
//! to the earliest. Nothing has changed since that call fell asleep but the time, so it has to time
//! out. If its last try succeeds, a wake-up was lost (promise 4).

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard};

use fencepool::internals::shim::futex::set_clock;
use fencepool::{Buffer, Deadline, ErrorKind, Queue, Result};
use fencepool_testkit::drive::take;
use fencepool_testkit::drive::verdict::{Answer, fault, need};
use fencepool_testkit::op::Ask;
use fencepool_testkit::oracle::{Need, Outlook, Standing};

use super::Crowd;
use crate::explore::{narrate, reach, settle};
use crate::stage::UNIT;

enum Sleeper {
    /// A request for memory, with its wait on the device made explicit.
    Request(Ask),
    /// A transient allocation that no work has got past.
    Parked,
    Other,
}

#[derive(Default)]
struct State {
    /// By deadline.
    sleepers: BTreeMap<u64, Sleeper>,
    last_deadline: u64,
    /// The deadline that has just been reached, until all is at rest again.
    expiring: Option<u64>,
    /// Whether a queue may have failed.
    has_failed: bool,
    has_transients: bool,
    has_gates: bool,
    has_set_budget: bool,
}

#[derive(Default)]
pub struct Waits(Mutex<State>);

impl Waits {
    fn state(&self) -> MutexGuard<'_, State> {
        self.0.try_lock().expect("no thread is switched away from under this lock")
    }

    pub fn note_failure(&self) {
        self.state().has_failed = true;
    }

    pub fn note_gate(&self) {
        self.state().has_gates = true;
    }

    pub fn note_budget(&self) {
        self.state().has_set_budget = true;
    }

    fn begin(&self, sleeper: Sleeper) -> u64 {
        let state = &mut *self.state();
        state.last_deadline += 1;
        state.has_transients |= matches!(sleeper, Sleeper::Parked);
        state.sleepers.insert(state.last_deadline, sleeper);
        state.last_deadline
    }

    fn end(&self, deadline: u64, succeeded: bool) {
        let mut state = self.state();
        state.sleepers.remove(&deadline);
        let slept_on = succeeded && state.expiring == Some(deadline);
        assert!(!slept_on, "promise 4: only its deadline woke a call that could succeed");
    }
}

impl Crowd<'_> {
    /// Whether anything has failed, so that calls may.
    pub fn is_troubled(&self) -> bool {
        let state = self.waits.state();
        // A parked allocation fails its queue if the budget falls below its size.
        let is_squeezed = state.has_transients && state.has_set_budget;
        state.has_failed || is_squeezed || self.stage.books.lock().has_faulted
    }

    /// Whether memory may lie behind a gate that has opened, on a queue that is still busy. If that
    /// queue inherited the gate from another, the pool hears only when the work has completed.
    fn is_late_to_hear(&self) -> bool {
        self.waits.state().has_gates && !self.table().stalls.is_empty()
    }

    /// Makes a call that may sleep.
    pub fn patiently<T>(
        &self,
        request: Option<Ask>,
        call: impl FnOnce(Deadline) -> Result<T>,
    ) -> Result<T> {
        let sleeper = request.map_or(Sleeper::Other, Sleeper::Request);
        let deadline = self.waits.begin(sleeper);
        let result = call(Deadline::at(deadline));
        self.waits.end(deadline, result.is_ok());
        if result.as_ref().is_err_and(|error| error.kind() == ErrorKind::TimedOut) {
            reach("timed out");
        }
        result
    }

    /// Makes a call that may park `queue`.
    pub fn park(
        &self,
        queue: &Queue,
        call: impl FnOnce(Deadline) -> Result<Buffer>,
    ) -> Result<Buffer> {
        let (deadline, waits) = (self.waits.begin(Sleeper::Parked), Arc::clone(&self.waits));
        let buffer = call(Deadline::at(deadline)).inspect_err(|_| waits.end(deadline, false))?;
        if matches!(buffer.handle()?.memory(), Ok(None)) {
            reach("parked");
        }
        queue.submit([], move |[]| waits.end(deadline, true)).map(|()| buffer)
    }

    /// Returns when the other threads have ended.
    pub fn referee(&self, random: &mut fastrand::Rng) {
        loop {
            settle();
            self.waits.state().expiring = None;
            if self.waits.state().sleepers.is_empty() {
                return;
            }
            narrate(format_args!("all is at rest"));
            self.judge();
            // A parked queue fails at its deadline, after which less can be judged.
            let is_parked =
                matches!(self.waits.state().sleepers.values().next(), Some(Sleeper::Parked));
            let expires = !is_parked && random.bool();
            if expires || !(self.resume(random.u8(..)) || self.drop_something(random.u8(..))) {
                self.expire();
            }
        }
    }

    fn drop_something(&self, number: u8) -> bool {
        let buffer = take(number, &mut self.table().buffers);
        buffer.is_some() || {
            let reservation = take(number, &mut self.table().reservations);
            reservation.is_some()
        }
    }

    fn expire(&self) {
        // Nothing says when a driver that had no room has some again.
        let is_excused = self.stage.books.lock().has_faulted || self.is_late_to_hear();
        let mut state = self.waits.state();
        let (deadline, sleeper) = state.sleepers.pop_first().expect("something is asleep");
        state.has_failed |= matches!(sleeper, Sleeper::Parked);
        state.expiring = (!is_excused).then_some(deadline);
        drop(state);
        set_clock(deadline);
    }

    /// Promise 5: the pool has nothing that could serve a request which is asleep.
    fn judge(&self) {
        let state = self.waits.state();
        let requests = state.sleepers.values().filter_map(|sleeper| match *sleeper {
            Sleeper::Request(ask) => Some(ask),
            _ => None,
        });
        let requests: Vec<_> = requests.collect();
        let is_everyone = requests.len() == state.sleepers.len();
        // The oracle does not know where transient buffers lie.
        let is_known = !state.has_transients && !self.stage.books.lock().has_faulted;
        drop(state);
        if requests.is_empty() || !is_known {
            return;
        }
        reach("slept");
        let (is_idle, is_troubled) = (self.table().stalls.is_empty(), self.is_troubled());
        let has_gates = self.waits.state().has_gates;
        // Which epochs a stall holds up depends on the schedule, so it is taken to hold up all.
        let standing = match () {
            _ if is_troubled => Standing::Doubtful,
            _ if is_idle => Standing::Complete,
            _ if has_gates => Standing::Pending,
            _ => Standing::Waitable,
        };
        let setup = self.stage.setup;
        // Every byte of pages that moved together waits for all that was pending on any of them.
        let is_merged = standing != Standing::Complete && self.stage.books.lock().has_moved;
        let faults = requests.iter().map(|&ask| {
            let footprint = self.stage.pool.conform(ask.request(UNIT));
            let footprint = footprint.expect("a request that can never succeed does not sleep");
            let oracle = &self.stage.books.lock().oracle;
            let need = need(setup, oracle, ask, footprint);
            let mut outlook = oracle.outlook(need, |_| standing);
            // This device does not tell its capacity. Where that is the limit, the pool cannot know
            // how many new pages could join those that move, so those have to be enough.
            if oracle.budget != Some(need.limit) {
                let held = oracle.outlook(Need { limit: oracle.committed(), ..need }, |_| standing);
                (outlook.can_move, outlook.can_move_waiting) =
                    (held.can_move, held.can_move_waiting);
            }
            // Another request may take the pending memory that this one sleeps for. It finds that out
            // when the work completes.
            outlook.is_settled &= is_idle;
            if is_merged {
                let (waitable, can_move_waiting) = match standing {
                    Standing::Waitable => (outlook.waitable, outlook.can_move_waiting),
                    _ => (None, false),
                };
                outlook = Outlook {
                    ready: None,
                    waitable,
                    can_grow: false,
                    can_move: false,
                    can_move_waiting,
                    ..outlook
                };
            }
            let fault = fault(setup.shape, (ask, true), outlook, Answer::Asleep);
            fault.map(|fault| format!("{fault}: {ask:?} sleeps, with {outlook:?}"))
        });
        let faults: Vec<_> = faults.flatten().collect();
        // In a fair pool, one of them is first in line and has a right to sleep.
        let allowed = if setup.fair { requests.len() - usize::from(is_everyone) } else { 0 };
        assert!(faults.len() <= allowed, "{faults:?}");
    }

    /// Gives everything back, and closes the pool.
    pub fn finish(self) {
        while self.resume(0) || self.drop_something(0) {}
        let troubled = self.is_troubled();
        self.stage.audit(troubled);
        let stats = self.stage.pool.stats();
        let (has_faulted, has_moved) = {
            let books = self.stage.books.lock();
            (books.has_faulted, books.has_moved)
        };
        let outcomes = [
            (stats.reused, "reused"),
            (stats.waits, "waited"),
            (stats.decommits, "trimmed"),
            (stats.quarantined_bytes, "quarantined"),
            (has_faulted.into(), "the driver refused"),
            (has_moved.into(), "moved pages"),
        ];
        outcomes.iter().filter(|(count, _)| *count != 0).for_each(|(_, outcome)| reach(outcome));
        let closed = self.stage.pool.close(Deadline::NEVER);
        assert!(closed.is_ok() || troubled, "nothing failed, but: {closed:?}");
        let left = self.stage.books.lock().oracle.committed();
        assert!(closed.is_err() || left == 0, "a closed pool kept memory");
    }
}
