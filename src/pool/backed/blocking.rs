//! Blocking allocation, and the line that blocked requests stand in when the pool is fair.

use std::collections::VecDeque;
use std::sync::Arc;

use super::{Answer, Core, Requester};
use crate::sync::shim::Ordering::Relaxed;
use crate::sync::shim::{AtomicBool, Mutex};
use crate::{Deadline, Error, ErrorKind, Os, Outcome, Request, Reservation, Result};

pub struct Line {
    fair: bool,
    /// Mirrors `tickets`. A request that misses a change overtakes once, which is harmless.
    occupied: AtomicBool,
    /// The next number, and the numbers that stand in line.
    tickets: Mutex<(u64, VecDeque<u64>)>,
}

impl Line {
    pub fn new(fair: bool) -> Self {
        Self { fair, occupied: AtomicBool::new(false), tickets: Mutex::default() }
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        !self.occupied.load(Relaxed)
    }

    pub fn admits(&self, turn: &Turn) -> bool {
        match &turn.ticket {
            Some((_, number)) => self.tickets.lock().1.front() == Some(number),
            None => self.is_empty(),
        }
    }
}

/// A request's standing. Dropping it leaves the line.
#[derive(Default)]
pub struct Turn {
    /// The request sleeps if this try fails, so it has to be woken for what changes.
    pub blocked: bool,
    ticket: Option<(Arc<Core>, u64)>,
}

impl Drop for Turn {
    fn drop(&mut self) {
        if let Some((core, number)) = &self.ticket {
            let mut tickets = core.line.tickets.lock();
            tickets.1.retain(|other| other != number);
            core.line.occupied.store(!tickets.1.is_empty(), Relaxed);
            drop(tickets);
            core.notification.signal();
        }
    }
}

/// Why a try gave nothing.
#[derive(Clone, Copy, Debug)]
pub struct Refusal {
    over_budget: bool,
    pending: bool,
}

impl Refusal {
    /// The memory was there, but slipped away.
    pub const MOMENTARY: Self = Self { over_budget: false, pending: true };
}

impl Answer<'_> {
    pub fn refusal(&self) -> Refusal {
        Refusal { over_budget: matches!(self.outcome, Outcome::OverBudget), pending: self.pending }
    }
}

impl Core {
    /// The standing of a request that has just been refused, and is going to wait.
    pub fn join_line(self: &Arc<Self>) -> Turn {
        let ticket = self.line.fair.then(|| {
            let (next, standing) = &mut *self.line.tickets.lock();
            standing.push_back(*next);
            self.line.occupied.store(true, Relaxed);
            (self.clone(), std::mem::replace(next, *next + 1))
        });
        Turn { blocked: true, ticket }
    }

    pub fn deadline(&self, request: &Request) -> Deadline {
        request.deadline.or_else(|| self.timeout.map(Deadline::after)).unwrap_or(Deadline::NEVER)
    }

    /// One more try of a request that waits. `None` if it has to go on waiting. The last try comes
    /// after the deadline, so that a change which races the time-out is not missed.
    pub fn retry<T>(
        &self,
        request: &Request,
        deadline: Deadline,
        attempt: impl FnOnce() -> Result<Result<T, Refusal>>,
    ) -> Option<Result<T>> {
        let is_last = deadline.has_passed::<Os>();
        let refusal = match attempt() {
            Ok(Ok(granted)) => return Some(Ok(granted)),
            Ok(Err(refusal)) => refusal,
            Err(error) => return Some(Err(error)),
        };
        let kind = match request.pending_only && !refusal.pending {
            true => ErrorKind::OutOfMemory,
            false => is_last.then_some(ErrorKind::TimedOut)?,
        };
        let shortage = self.survey().shortage(request.size, refusal.over_budget, self.budget());
        Some(Err(Error::short(kind, shortage)))
    }

    /// One try for a range that needs no wait.
    pub fn try_ready(
        &self,
        request: &Request,
        who: Requester<'_>,
        turn: &Turn,
    ) -> Result<Result<Reservation<'_>, Refusal>> {
        let request = Request { device_wait: None, ..request.uncapped() };
        let answer = self.attempt(&request, 1, who, turn)?;
        let refusal = answer.refusal();
        Ok(answer.outcome.ready().ok_or(refusal))
    }

    /// Repeats `attempt` until it gives something, with a sleep between tries. The first try does
    /// not observe, since an observer makes every release signal.
    pub fn block<T>(
        self: &Arc<Self>,
        request: &Request,
        mut attempt: impl FnMut(&Turn) -> Result<Result<T, Refusal>>,
    ) -> Result<T> {
        let deadline = self.deadline(request);
        if let Ok(granted) = attempt(&Turn::default())? {
            return Ok(granted);
        }
        let turn = self.join_line();
        loop {
            let token = self.notification.begin_observe();
            if let Some(ended) = self.retry(request, deadline, || attempt(&turn)) {
                return ended;
            }
            self.notification.wait_for_token(token, deadline);
        }
    }
}
