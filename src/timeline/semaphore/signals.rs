//! Signals, from their submission until they take effect.
//!
//! They take effect in the order of their values, whatever order they report in. One may be
//! submitted below another only while that other is gated, since only then can it be ordered first:
//! "wait for 1, then signal 2" is often enqueued before anybody signals 1. Whether it really is
//! ordered first cannot always be seen, so the higher signal's work then does not stand for its value.

use std::sync::Arc;

use super::Compatibility;
use super::shared::{Shared, State};
use crate::sync::shim::Ordering::Relaxed;
use crate::timeline::{Closed, Frontier};
use crate::{Error, ErrorKind, Result};

/// The work that a submitted signal stands behind. Dropping it means that nobody cares any more.
pub trait Promise: Send + Sync {
    /// Whether the work has finished. It does not wait.
    fn poll(&self) -> Result<bool>;

    /// Whether the work may depend on something that the user has yet to do. It is called under the
    /// semaphore's lock, and never turns true again.
    fn is_gated(&self) -> bool {
        true
    }

    /// All that has completed when the work has.
    fn frontier(&self) -> Frontier {
        Frontier::new()
    }

    /// The work as an epoch that a stream can wait for, if a queue does it.
    fn closed(self: Arc<Self>) -> Option<Arc<Closed>> {
        None
    }
}

pub struct Submitted {
    value: u64,
    promise: Arc<dyn Promise>,
    kept: bool,
}

/// What stands between a semaphore and a value.
pub enum Prospect {
    Reached,
    /// The signal that will reach it, whose work is ordered after all lower ones. To wait for that
    /// work cannot deadlock where a wait for the value would not.
    Promised(Arc<dyn Promise>),
    /// The value's own signal, though a lower one may outlast it.
    Submitted(Arc<dyn Promise>),
    Unknown,
}

impl Prospect {
    /// The submitted signal that is going to end a wait for the value.
    pub fn signal(self) -> Option<Arc<dyn Promise>> {
        match self {
            Self::Promised(promise) | Self::Submitted(promise) => Some(promise),
            Self::Reached | Self::Unknown => None,
        }
    }
}

impl Shared {
    /// Where a signal of `value` goes among those submitted.
    #[inline]
    fn place(&self, state: &State, value: u64) -> Result<usize> {
        if let Some(error) = &state.error {
            return Err(error.clone());
        }
        let (now, at) = (self.value.load(Relaxed), first_from(state, value));
        match state.submitted.get(at) {
            _ if value <= now => Err(no_increase(value, "is already at", now)),
            Some(next) if next.value == value || next.kept || !next.promise.is_gated() => {
                Err(no_increase(value, "already has a signal submitted for", next.value))
            }
            _ => Ok(at),
        }
    }

    /// The submitted signal that one of `value` has to be ordered after.
    pub fn predecessor(&self, value: u64) -> Result<Option<u64>> {
        let state = self.state.lock();
        Ok(before(&state, self.place(&state, value)?))
    }

    #[inline]
    pub(super) fn signal(self: &Arc<Self>, value: u64, frontier: Option<Frontier>) -> Result<()> {
        self.compatibility.require(Compatibility::HOST_SIGNAL)?;
        self.poll();
        self.change(|state| match before(state, self.place(state, value)?) {
            Some(earlier) => Err(Error::new(
                ErrorKind::Invalid,
                format_args!(
                    "a signal must be ordered after the one before it: wait for {earlier}, which \
                     is still under way, before signalling {value}"
                ),
            )),
            None => {
                self.raise(state, value, frontier);
                Ok(())
            }
        })
    }

    /// Adds a signal, unless `follows` refuses its predecessor. Returns whether it did. The caller
    /// sees to it that [`report`](Self::report) is called.
    pub fn submit(
        self: &Arc<Self>,
        value: u64,
        promise: &Arc<dyn Promise>,
        follows: impl FnOnce(Option<u64>) -> bool,
    ) -> Result<bool> {
        let heirs = self.change(|state| {
            let at = self.place(state, value)?;
            let earlier = before(state, at);
            if !follows(earlier) {
                return Ok(None);
            }
            if let Some(next) = state.submitted.get(at)
                && !self.is_awaited_by(&next.promise.frontier(), value)
            {
                state.jumped = state.jumped.max(value);
            }
            state.submitted.insert(at, Submitted { value, promise: promise.clone(), kept: false });
            self.expecting.store(true, Relaxed);
            // A lower signal may yet come in ahead of one that is gated.
            let lowest = if promise.is_gated() { value } else { earlier.map_or(0, |it| it + 1) };
            let waiters = state.waiters.range_mut((lowest, 0)..=(value, u64::MAX));
            Ok(Some(waiters.filter_map(|(_, waiter)| waiter.heir.take()).collect::<Vec<_>>()))
        })?;
        Ok(heirs.map(|heirs| heirs.into_iter().for_each(|heir| heir(promise.clone()))).is_some())
    }

    /// Says how the work behind a submitted signal ended. A second report changes nothing.
    pub fn report(self: &Arc<Self>, value: u64, outcome: Result<()>) {
        let mut finished = Vec::new();
        _ = self.change(|state| {
            let at = first_from(state, value);
            match (state.submitted.get_mut(at).filter(|it| it.value == value), outcome) {
                (None, _) => {}
                (Some(signal), Ok(())) => signal.kept = true,
                (Some(_), Err(error)) => self.fail_in(state, error),
            }
            while state.submitted.front().is_some_and(|first| first.kept)
                && let Some(first) = state.submitted.pop_front()
            {
                self.raise(state, first.value, Some(first.promise.frontier()));
                finished.push(first);
            }
            Ok(())
        });
    }

    /// Asks after the submitted signals, whose reports may lag behind what the caller has seen.
    #[inline]
    pub(super) fn poll(self: &Arc<Self>) {
        // Relaxed: a caller that happens after the submission sees it, and others need not.
        if self.expecting.load(Relaxed) {
            while self.poll_first() {}
        }
    }

    fn poll_first(self: &Arc<Self>) -> bool {
        let first = self.state.lock().submitted.front().map(|it| (it.value, it.promise.clone()));
        let Some((value, promise)) = first else { return false };
        let outcome = promise.poll().map(|finished| finished.then_some(())).transpose();
        outcome.map(|outcome| self.report(value, outcome)).is_some()
    }

    /// Moves `secured` up to the first signal that is gated, and returns whether it moved.
    pub(super) fn secure(&self, state: &mut State) -> bool {
        if self.is_jumped(state) {
            return false;
        }
        let free =
            state.submitted.range(first_unsecured(state)..).take_while(|it| !it.promise.is_gated());
        let Some(value) = free.last().map(|last| last.value) else { return false };
        state.secured = value;
        self.slot.waitable.store(self.scale.completed(value), Relaxed);
        true
    }

    fn is_jumped(&self, state: &State) -> bool {
        self.value.load(Relaxed) < state.jumped
    }

    /// Whether no value below the submitted signal at `at` is left for another to take.
    fn is_gapless(&self, state: &State, at: usize) -> bool {
        let start = state.secured.max(self.value.load(Relaxed));
        state.submitted[at].value - start == (at + 1 - first_unsecured(state)) as u64
    }

    /// # Errors
    ///
    /// The one that a wait for `value` gets.
    pub fn prospect(&self, value: u64) -> Result<Prospect> {
        let state = self.state.lock();
        if let Some(outcome) = self.outcome_in(&state, value) {
            return outcome.map(|()| Prospect::Reached);
        }
        let at = first_from(&state, value);
        let Some(signal) = state.submitted.get(at) else { return Ok(Prospect::Unknown) };
        let promise = signal.promise.clone();
        Ok(if signal.value <= state.secured {
            Prospect::Promised(promise)
        } else if signal.value != value {
            Prospect::Unknown
        } else if self.is_gapless(&state, at) && !self.is_jumped(&state) {
            Prospect::Promised(promise)
        } else {
            Prospect::Submitted(promise)
        })
    }

    /// The frontier of the first signal at or above a value that has been reached.
    pub fn inheritance(&self, value: u64) -> Frontier {
        self.state.lock().history.at(value)
    }

    /// The signal that will complete `epoch` with no further call from the user.
    pub fn secured_at(&self, epoch: u64) -> Option<Arc<dyn Promise>> {
        let state = self.state.lock();
        let at = state.submitted.partition_point(|it| self.scale.completed(it.value) < epoch);
        let signal = state.submitted.get(at).filter(|signal| signal.value <= state.secured);
        signal.map(|signal| signal.promise.clone())
    }
}

#[inline]
fn first_from(state: &State, value: u64) -> usize {
    state.submitted.partition_point(|signal| signal.value < value)
}

fn first_unsecured(state: &State) -> usize {
    state.submitted.partition_point(|signal| signal.value <= state.secured)
}

#[inline]
fn before(state: &State, at: usize) -> Option<u64> {
    Some(state.submitted.get(at.checked_sub(1)?)?.value)
}

#[cold]
fn no_increase(value: u64, relation: &str, other: u64) -> Error {
    let cause = format!(
        "a signal must increase the value: it is {value}, and the semaphore {relation} {other}"
    );
    Error::new(ErrorKind::Invalid, cause)
}
