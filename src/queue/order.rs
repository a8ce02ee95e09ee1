//! Ordering one queue after another.

use std::sync::Arc;

use super::track::{Closed, is_gated};
use super::{Event, Queue, Track, semaphore};
use crate::backend::Stream;
use crate::buffer::Shared;
use crate::sync::shim::Ordering::Relaxed;
use crate::timeline::{Frontier, Kind, Point, Table, Tally};
use crate::{Buffer, ErrorKind, Result, Timepoint};

impl Queue {
    /// Marks the work enqueued so far.
    ///
    /// # Errors
    ///
    /// The queue's error. If the driver cannot record, the queue fails with the driver's.
    /// [`Invalid`](ErrorKind::Invalid) while the queue captures a graph.
    pub fn record(&self) -> Result<Event> {
        self.check()?;
        if self.stream.is_capturing() {
            return Err(crate::Error::invalid(
                "captured work has not run, so no event can mark it: order the queues of a \
                 capture with `join`",
            ));
        }
        let (closed, core) = (self.track.record()?, &self.pool.core);
        core.trace(|trace| trace.record(self.timeline, closed.point));
        Ok(Event::new(closed, core.is_recording().then(|| Arc::downgrade(core))))
    }

    /// Orders all later work after `event`, and after everything that `event` is ordered after. The
    /// host does not wait. The event may be from any device or backend.
    ///
    /// # Errors
    ///
    /// The error of either queue if it has failed, or the driver's.
    pub fn wait(&self, event: &Event) -> Result<()> {
        self.check()?;
        self.pool.core.trace(|trace| trace.wait(self.timeline, event.point()));
        if self.is_after(event.point())? { Ok(()) } else { self.track.follow(&event.closed) }
    }

    /// Lets this queue's later work use `buffer`: orders it after the buffer's birth, and keeps the
    /// memory from reuse until all the work that this queue has when the buffer is freed is done.
    /// It does not order this queue after other uses.
    ///
    /// # Errors
    ///
    /// As for [`wait`](Self::wait). [`Invalid`](ErrorKind::Invalid) while the buffer's pool sleeps.
    pub fn use_buffer(&self, buffer: &Buffer) -> Result<()> {
        buffer.check_awake()?;
        self.order_after(buffer.birth())?;
        self.record_use(buffer);
        Ok(())
    }

    /// The second half of [`use_buffer`](Self::use_buffer) alone, for callers that order their own
    /// streams. Its one driver call asks whether the stream is being captured, since the graph then
    /// keeps the buffer.
    pub fn record_use(&self, buffer: &Buffer) {
        self.record_use_of(buffer.shared());
    }

    pub(super) fn record_use_of(&self, shared: &Arc<Shared>) {
        shared.door().inspect(|door| self.list_at(door));
        shared.uses().add_user(self.now());
        self.keep_if_captured(|| Buffer::from_shared(shared.clone()));
    }

    /// Whether later work is ordered after `point` as things are.
    #[inline]
    pub(super) fn is_after(&self, point: Point) -> Result<bool> {
        let timeline = point.timeline();
        let reached =
            Table::slot(timeline).map_or(Ok(false), |slot| slot.reached(point.epoch()))?;
        Ok(reached
            || timeline == self.timeline
            || self.track.known.read(|known| known.epoch(timeline)) >= point.epoch())
    }

    /// Orders later work after a point on another timeline, because the user asked.
    pub(crate) fn order_after(&self, point: Point) -> Result<()> {
        self.check()?;
        self.pool.core.trace(|trace| trace.wait(self.timeline, point));
        if point.timeline().kind() == Some(Kind::Semaphore)
            && let Some(timepoint) = Timepoint::of(point)
            && !self.is_after(point)?
        {
            return self.order_after_value(&timepoint);
        }
        match self.cover(point, &Tally::default())? {
            Some(closed) => self.track.follow(&closed),
            None if self.is_after(point)? => Ok(()),
            None => Err(crate::Error::fixed(ErrorKind::Failed, "nobody can signal this timeline")),
        }
    }

    /// The same for the pool's own sake. It gives up, rather than wait behind a gate, for a marker
    /// that is withheld, or for a queue that has failed.
    pub(super) fn try_order_after(&self, frontier: &Frontier, tally: &Tally) -> Result<bool> {
        for &point in frontier.points() {
            match self.cover(point, tally) {
                Ok(Some(closed)) if closed.marker.is_withheld() => {
                    Table::driver(closed.point.timeline()).inspect(|track| track.bar(&closed));
                    return Ok(false);
                }
                Ok(Some(closed)) if !is_gated(&closed.known) => self.track.follow(&closed)?,
                Ok(None) if self.is_after(point).unwrap_or(false) => continue,
                _ => return Ok(false),
            }
            tally.waits.fetch_add(1, Relaxed);
        }
        Ok(true)
    }

    fn cover(&self, point: Point, tally: &Tally) -> Result<Option<Arc<Closed>>> {
        match Table::driver(point.timeline()) {
            Some(track) if !self.is_after(point)? => track.cover(point.epoch(), tally),
            // A semaphore has no track, and a queue loses its own when it has completed or failed.
            _ if self.is_after(point)? => Ok(None),
            _ => Ok(semaphore::secured(point)),
        }
    }
}

impl Track {
    pub(super) fn follow(&self, closed: &Closed) -> Result<()> {
        self.wait_at(&closed.known, closed.point, |stream: &dyn Stream| {
            match stream.wait(&*closed.marker) {
                Err(error) if error.kind() == ErrorKind::Unsupported => {
                    stream.hold().map(|lift| closed.marker.clone().notify(lift))
                }
                result => result,
            }
        })
    }
}
