//! Queues that wait for semaphores and signal them.
//!
//! A signal is a closed epoch, whose marker reports to the semaphore. A wait for a signal that has
//! been submitted is a wait for that marker, on the device. A wait for any other holds the stream
//! until the value is reached, and adds the marker's wait when there is one, which is how the queue
//! comes to inherit the signal's frontier before the signal has run.

use std::sync::Arc;

use super::track::{Closed, is_gated};
use super::{Queue, Track};
use crate::backend::Marker;
use crate::timeline::semaphore::{Identity, Promise, Prospect, Role, Scope, Shared, Waiter};
use crate::timeline::{Driver, Frontier, Point, Table};
use crate::{Compatibility, Device, Error, Result, Semaphore, Timepoint};

impl Device {
    /// A semaphore that only `queues` may use, or all of this device's if there are none, and the
    /// host as far as `compatibility` allows.
    ///
    /// # Errors
    ///
    /// [`Invalid`](crate::ErrorKind::Invalid) if one of the queues is another device's, or as for
    /// [`Semaphore::new`].
    pub fn semaphore(
        &self,
        initial: u64,
        compatibility: Compatibility,
        queues: &[&Queue],
    ) -> Result<Semaphore> {
        let tracks = queues.iter().map(|queue| Identity::of(queue.track.clone())).collect();
        let scope = Scope { device: Identity::of(self.state.backend.clone()), queues: tracks };
        queues.iter().try_for_each(|queue| queue.is_within(&scope))?;
        Semaphore::scoped(initial, compatibility, Some(scope))
    }
}

impl Promise for Closed {
    fn poll(&self) -> Result<bool> {
        let outcome = self.marker.query();
        if !matches!(outcome, Ok(false)) {
            publish(self.point, &outcome);
        }
        outcome
    }

    fn is_gated(&self) -> bool {
        is_gated(&self.known)
    }

    fn frontier(&self) -> Frontier {
        let mut frontier = Frontier::clone(&self.known);
        frontier.insert(self.point);
        frontier
    }

    fn closed(self: Arc<Self>) -> Option<Arc<Closed>> {
        Some(self)
    }
}

/// Tells a queue's slot how an epoch ended.
fn publish<T>(point: Point, outcome: &Result<T>) {
    match (Table::slot(point.timeline()), outcome) {
        (Some(slot), Ok(_)) => slot.advance(point.epoch()),
        (Some(slot), Err(error)) => slot.fail(point.epoch(), error.clone()),
        (None, _) => {}
    }
}

/// The epoch whose completion completes a semaphore's `point`, if it is sure to come.
pub(super) fn secured(point: Point) -> Option<Arc<Closed>> {
    Shared::of(point.timeline())?.secured_at(point.epoch())?.closed()
}

impl Queue {
    /// Orders all later work after `timepoint`, and after everything that its signal is ordered
    /// after. The host does not wait, and the signal need not have been submitted. If the semaphore
    /// fails first, so does the queue.
    ///
    /// # Errors
    ///
    /// The error of the semaphore or the queue if it has failed, or the driver's.
    /// [`Invalid`](crate::ErrorKind::Invalid) without [`DEVICE_WAIT`](Compatibility::DEVICE_WAIT),
    /// or if the semaphore is for other queues. [`Unsupported`](crate::ErrorKind::Unsupported) if
    /// the stream cannot wait for the host, and the signal has not been submitted by a queue or
    /// depends on one that has not.
    pub fn wait_for(&self, timepoint: &Timepoint) -> Result<()> {
        self.may(timepoint, Compatibility::DEVICE_WAIT)?;
        self.pool.core.trace(|trace| trace.wait(self.timeline, timepoint.point()));
        self.order_after_value(timepoint)
    }

    /// Has the semaphore reach `timepoint` when the work enqueued so far has completed, or fail if
    /// that fails. Waiters inherit all that this queue is ordered after. If a lower signal is still
    /// under way, the queue first waits for that.
    ///
    /// # Errors
    ///
    /// As for [`wait_for`](Self::wait_for), with [`DEVICE_SIGNAL`](Compatibility::DEVICE_SIGNAL).
    /// [`Invalid`](crate::ErrorKind::Invalid) if the value is not an increase, as
    /// [`Semaphore::signal`] has it, or if this queue itself waits for it.
    pub fn signal(&self, timepoint: &Timepoint) -> Result<()> {
        self.may(timepoint, Compatibility::DEVICE_SIGNAL)?;
        let Timepoint { shared, value } = timepoint;
        let closed = loop {
            let earlier = shared.predecessor(*value)?;
            if shared.is_awaited_by(&self.track.known.get(), *value) {
                return Err(Error::invalid("the queue waits for the value that it is to signal"));
            }
            if let Some(value) = earlier {
                self.order_after_value(&Timepoint { shared: shared.clone(), value })?;
            }
            let closed = self.track.record()?;
            // Another thread may have submitted a signal in between, which has to come first too.
            if shared.submit(*value, &(closed.clone() as _), |now| now <= earlier)? {
                break closed;
            }
        };
        self.pool.core.trace(|trace| trace.record(self.timeline, timepoint.point()));
        let (shared, value, point) = (Arc::downgrade(shared), *value, closed.point);
        closed.marker.clone().notify(Box::new(move |outcome| {
            publish(point, &outcome);
            shared.upgrade().into_iter().for_each(|shared| shared.report(value, outcome.clone()));
        }));
        Ok(())
    }

    fn may(&self, timepoint: &Timepoint, flag: Compatibility) -> Result<()> {
        timepoint.shared.compatibility.require(flag)?;
        timepoint.shared.scope.iter().try_for_each(|scope| self.is_within(scope))?;
        self.check()
    }

    fn is_within(&self, scope: &Scope) -> Result<()> {
        scope.admits(&self.pool.core.backend, &self.track)
    }

    pub(super) fn order_after_value(&self, timepoint: &Timepoint) -> Result<()> {
        match timepoint.shared.prospect(timepoint.value)? {
            Prospect::Reached => inherit(&self.track, timepoint),
            Prospect::Promised(promise) => match promise.closed() {
                Some(closed) => self.wait_for_signal(timepoint, &closed),
                None => self.hold_until(timepoint),
            },
            Prospect::Submitted(_) | Prospect::Unknown => self.hold_until(timepoint),
        }
    }

    fn wait_for_signal(&self, timepoint: &Timepoint, signal: &Closed) -> Result<()> {
        if signal.point.timeline() == self.timeline {
            return Ok(());
        }
        if !self.is_after(signal.point)? {
            self.track.follow(signal)?;
        }
        self.track.wait(&timepoint.awaited(), |_| Ok(()))?;
        // The marker knows nothing of a failure that the host gives the semaphore.
        let (track, behind) = (Arc::downgrade(&self.track), self.now());
        let waiter = Waiter::new(Role::Queue, move |outcome| {
            if outcome.is_err() {
                track.upgrade().into_iter().for_each(|track| track.poll());
                publish(behind, &outcome);
            }
        });
        timepoint.shared.register(timepoint.value, waiter);
        Ok(())
    }

    fn hold_until(&self, timepoint: &Timepoint) -> Result<()> {
        let mut lift = None;
        self.track.wait(&timepoint.awaited(), |stream| stream.hold().map(|it| lift = Some(it)))?;
        let (track, reached) = (Arc::downgrade(&self.track), timepoint.clone());
        let waiter = Waiter::new(Role::Queue, move |outcome| {
            if let Some(track) = track.upgrade().filter(|_| outcome.is_ok()) {
                _ = inherit(&track, &reached);
                // The gate is open, so a blocked request may now wait for this queue on the device.
                track.poll();
                track.slot.rouse();
            }
            lift.into_iter().for_each(|lift| lift(outcome.clone()));
        });
        // Inheriting only saves the pool work, so nothing is lost if the driver refuses the wait.
        let track = Arc::downgrade(&self.track);
        let heir = move |promise: Arc<dyn Promise>| {
            if let Some((track, signal)) = track.upgrade().zip(promise.closed()) {
                _ = track.follow(&signal);
            }
        };
        let Timepoint { shared, value } = timepoint;
        shared.register(*value, waiter.with_heir(Box::new(heir.clone())));
        // It may have been submitted before the heir was there to hear of it.
        if let Ok(Some(promise)) = shared.prospect(*value).map(Prospect::signal) {
            heir(promise);
        }
        Ok(())
    }
}

/// Takes on the frontier of a timepoint that has been reached. That work has finished, so there is
/// nothing to enqueue.
fn inherit(track: &Track, timepoint: &Timepoint) -> Result<()> {
    let frontier = timepoint.shared.inheritance(timepoint.value);
    if frontier.points().is_empty() { Ok(()) } else { track.wait(&frontier, |_| Ok(())) }
}

struct Imported(Arc<dyn Marker>);

impl Promise for Imported {
    fn poll(&self) -> Result<bool> {
        self.0.query()
    }
}

impl Timepoint {
    /// The recorded marker that completes when this timepoint is reached, for a backend to export as
    /// its driver's event. It is not recorded again while a reference to it lives. `None` if the
    /// value has been reached, so that there is nothing to wait for.
    ///
    /// # Errors
    ///
    /// The semaphore's error, if it has failed. [`Invalid`](crate::ErrorKind::Invalid) without
    /// [`DEVICE_WAIT`](Compatibility::DEVICE_WAIT), or if no queue has submitted the signal: an
    /// event that was never recorded would read as complete.
    pub fn marker(&self) -> Result<Option<Arc<dyn Marker>>> {
        self.shared.compatibility.require(Compatibility::DEVICE_WAIT)?;
        // This asks the driver, which may have got further than the semaphore has heard.
        self.is_reached()?;
        let signal = match self.shared.prospect(self.value)? {
            Prospect::Reached => return Ok(None),
            prospect => prospect.signal().and_then(Promise::closed),
        };
        let early =
            Error::invalid("no queue has submitted the timepoint's signal, so it has no event");
        Ok(Some(signal.ok_or(early)?.marker.clone()))
    }
}

impl Semaphore {
    /// Has the semaphore reach `value` when a recorded marker completes, and the lower signals have
    /// taken effect, or fail if the marker does. This is how a backend imports its driver's event.
    ///
    /// # Errors
    ///
    /// The semaphore's error, if it has failed. [`Invalid`](crate::ErrorKind::Invalid) without
    /// [`DEVICE_SIGNAL`](Compatibility::DEVICE_SIGNAL), or if `value` is not an increase.
    pub fn import_marker(&self, value: u64, marker: Arc<dyn Marker>) -> Result<()> {
        self.compatibility().require(Compatibility::DEVICE_SIGNAL)?;
        let shared = self.at(value).shared;
        shared.submit(value, &(Arc::new(Imported(marker.clone())) as _), |_| true)?;
        let shared = Arc::downgrade(&shared);
        marker.notify(Box::new(move |outcome| {
            if let Some(shared) = shared.upgrade() {
                shared.report(value, outcome);
            }
        }));
        Ok(())
    }
}
