//! Closing a queue's epochs, and following their completion.
//!
//! A free only notes the open epoch. Its marker is recorded when somebody needs it, by any thread:
//!
//! 1. The epoch is advanced, then the marker recorded, then the pair published. So all work that saw
//!    the epoch open is ahead of the marker, and nobody queries a marker that was never recorded.
//! 2. What the queue is known to be ordered after grows only once the driver's wait is enqueued.
//! 3. A *gate* is a wait for a semaphore, direct or inherited, whose signal has not been submitted
//!    or is itself behind a gate. The open epoch is closed ahead of it, and the pool adds no wait of
//!    its own for an epoch behind it.
//! 4. Nor does it add one for a marker that is withheld. Whoever meets one lowers `waitable`, so that
//!    the next try looks elsewhere or sleeps. A poll raises it again.

use std::collections::VecDeque;
use std::sync::Arc;

use crate::backend::Stream;
use crate::sync::shim::Ordering::Relaxed;
use crate::sync::shim::{AtomicBool, Mutex};
use crate::timeline::{
    Driver, Frontier, Kind, Known, Point, Progress, Slot, Table, Tally, Timeline,
};
use crate::{Error, ErrorKind, Result};

pub use crate::timeline::Closed;

/// How many of the oldest and of the newest epochs keep their markers when a queue has many.
const KEPT: usize = 16;

/// The part of a queue that other queues and pools reach, through its slot. It stays until the
/// queue has gone and its work has completed.
pub struct Track {
    pub timeline: Timeline,
    pub slot: &'static Slot,
    /// Held across calls to this stream, and never together with another track's.
    state: Mutex<State>,
    /// It grows under `state`.
    pub known: Arc<Known>,
}

struct State {
    /// `None` once the queue has gone.
    stream: Option<Arc<dyn Stream>>,
    /// Published and not known to have completed, oldest first.
    closed: VecDeque<Arc<Closed>>,
    /// The length at which `closed` is next thinned.
    crowded: usize,
    /// Nothing else refers to these, or to their markers.
    spare: Vec<Arc<Closed>>,
    /// The last few that completed while an event still had them, as one that is awaited does.
    lingering: VecDeque<Arc<Closed>>,
}

pub fn is_gated(known: &Frontier) -> bool {
    known.points().iter().any(|&point| is_gate(point))
}

fn is_gate(point: Point) -> bool {
    point.timeline().kind() == Some(Kind::Semaphore)
        && !Table.is_complete(point)
        && Table::slot(point.timeline()).is_none_or(|it| it.waitable.load(Relaxed) < point.epoch())
}

impl State {
    fn recycle(&mut self, mut closed: Arc<Closed>) {
        // Another reference is somebody who can still query it, wait on it or be notified by it.
        let unique = (Arc::strong_count(&closed) == 1).then(|| Arc::get_mut(&mut closed)).flatten();
        match unique.map(|closed| Arc::get_mut(&mut closed.marker).is_some()) {
            Some(true) if self.spare.len() < 2 * KEPT => self.spare.push(closed),
            Some(_) => {}
            None => {
                if self.lingering.len() == KEPT {
                    self.lingering.pop_front();
                }
                self.lingering.push_back(closed);
            }
        }
    }

    /// Bounds the markers of a queue that is far behind. An epoch that loses its own is covered by
    /// the next, which is stricter; so the last one ahead of a gate stays.
    fn thin(&mut self) {
        let all = std::mem::take(&mut self.closed);
        let (count, mut all) = (all.len(), all.into_iter().enumerate().peekable());
        while let Some((at, closed)) = all.next() {
            let last_before_gate = all
                .peek()
                .is_some_and(|(_, next)| is_gated(&next.known) && next.known != closed.known);
            if at < KEPT || at + KEPT >= count || last_before_gate || Arc::strong_count(&closed) > 1
            {
                self.closed.push_back(closed);
            } else {
                self.recycle(closed);
            }
        }
        self.crowded = 2 * self.closed.len();
    }
}

impl Track {
    pub fn start(stream: Arc<dyn Stream>) -> Result<Arc<Self>> {
        let (timeline, slot) = Table::claim(Kind::Queue)?;
        let state = State {
            stream: Some(stream),
            closed: VecDeque::new(),
            crowded: 4 * KEPT,
            spare: Vec::new(),
            lingering: VecDeque::new(),
        };
        let track =
            Arc::new(Self { timeline, slot, state: Mutex::new(state), known: Arc::default() });
        slot.waitable.store(u64::MAX, Relaxed);
        slot.set_driver(Some(track.clone()));
        Ok(track)
    }

    /// Closes the open epoch.
    pub fn record(&self) -> Result<Arc<Closed>> {
        self.close(&mut self.state.lock(), true)
    }

    /// Rule 1. A failure fails the queue, since its progress can no longer be seen.
    fn close(&self, state: &mut State, open_next: bool) -> Result<Arc<Closed>> {
        if state.spare.is_empty() {
            for _ in 0..state.lingering.len().min(2) {
                state.lingering.pop_front().into_iter().for_each(|closed| state.recycle(closed));
            }
            self.poll_locked(state);
        }
        self.slot.check()?;
        let stream =
            state.stream.as_ref().ok_or(Error::fixed(ErrorKind::Invalid, "the queue has gone"))?;
        let epoch = self.slot.open();
        if open_next {
            self.slot.open_next();
        }
        let point = self.timeline.at(epoch);
        let blank = |marker| Closed {
            point,
            marker,
            known: Frontier::new(),
            armed: AtomicBool::new(false),
        };
        let closed = state.spare.pop().map_or_else(|| stream.marker().map(blank).map(Arc::new), Ok);
        let closed = closed.and_then(|closed| stream.record(&*closed.marker).map(|()| closed));
        let mut closed = closed.inspect_err(|error| self.slot.fail(epoch, error.clone()))?;
        debug_assert_eq!(Arc::strong_count(&closed), 1);
        if let Some(closed) = Arc::get_mut(&mut closed) {
            (closed.point, closed.armed) = (point, AtomicBool::new(false));
            self.known.read(|known| closed.known.copy_from(known));
        }
        state.closed.push_back(closed.clone());
        if state.closed.len() >= state.crowded.max(4 * KEPT) {
            state.thin();
        }
        Ok(closed)
    }

    /// Rules 2 and 3: `enqueue` makes the stream wait for all of `after`.
    pub fn wait(
        &self,
        after: &Frontier,
        enqueue: impl FnOnce(&dyn Stream) -> Result<()>,
    ) -> Result<()> {
        self.wait_at(after, Point::NONE, enqueue)
    }

    /// The same for `after` and a queue's `point`.
    pub fn wait_at(
        &self,
        after: &Frontier,
        point: Point,
        enqueue: impl FnOnce(&dyn Stream) -> Result<()>,
    ) -> Result<()> {
        let mut state = self.state.lock();
        self.slot.check()?;
        if is_gated(after) {
            state.stream.as_ref().map_or(Ok(()), super::capture::admit_gate)?;
            let ahead = self.close(&mut state, true)?;
            self.slot.waitable.fetch_min(ahead.point.epoch(), Relaxed);
        }
        state.stream.as_deref().map_or(Ok(()), enqueue)?;
        self.known.grow(|known| {
            known.join(after);
            known.insert(point);
        });
        Ok(())
    }

    fn poll_locked(&self, state: &mut State) {
        while let Some(oldest) = state.closed.front() {
            let epoch = oldest.point.epoch();
            match self.slot.reached(epoch) {
                Ok(true) => {}
                Ok(false) => match oldest.marker.query() {
                    Ok(true) => self.slot.advance(epoch),
                    Ok(false) => break,
                    Err(error) => self.slot.fail(epoch, error),
                },
                Err(_) => return state.closed.clear(),
            }
            state.closed.pop_front().into_iter().for_each(|closed| state.recycle(closed));
        }
        // After the queue has gone, the slot may be another's.
        if state.stream.is_some() && self.slot.waitable.load(Relaxed) != u64::MAX {
            let is_open = |it: &&Arc<Closed>| !is_gated(&it.known) && !it.marker.is_withheld();
            let open = state.closed.iter().take_while(is_open).count();
            let ahead = open.checked_sub(1).map_or(0, |last| state.closed[last].point.epoch());
            let is_barred = open < state.closed.len() || self.known.read(is_gated);
            self.slot.waitable.store(if is_barred { ahead } else { u64::MAX }, Relaxed);
        }
    }

    /// Closes the last epoch and opens no other, so that a buffer which outlives the queue is freed
    /// in that one. The slot is handed on when it completes.
    pub fn retire(&self) {
        Table::depart(self.timeline);
        let mut state = self.state.lock();
        let last = self.close(&mut state, false);
        self.poll_locked(&mut state);
        (state.stream, state.spare, state.lingering) = Default::default();
        drop(state);
        let (timeline, slot) = (self.timeline, self.slot);
        match last {
            Ok(last) if matches!(slot.reached(last.point.epoch()), Ok(false)) => {
                last.armed.store(true, Relaxed);
                Self::notify(slot, &last, move || Table::vacate(timeline));
            }
            _ => Table::vacate(timeline),
        }
    }

    /// Publishes how an epoch ends, and then calls `then`.
    pub fn notify(slot: &'static Slot, closed: &Closed, then: impl FnOnce() + Send + 'static) {
        let epoch = closed.point.epoch();
        closed.marker.clone().notify(Box::new(move |result| {
            match result {
                Ok(()) => slot.advance(epoch),
                Err(error) => slot.fail(epoch, error),
            }
            then();
        }));
    }
}

impl Driver for Track {
    fn poll(&self) {
        self.poll_locked(&mut self.state.lock());
    }

    fn nudge(&self, epoch: u64, insist: bool, tally: &Tally) {
        let mut state = self.state.lock();
        self.poll_locked(&mut state);
        let open = epoch >= self.slot.open() && state.stream.is_some();
        // A failure is the queue's to report.
        if open && (insist || state.closed.is_empty()) && self.close(&mut state, true).is_ok() {
            tally.events.fetch_add(1, Relaxed);
        }
    }

    fn arm(&self, epoch: u64, tally: &Tally) {
        // A failure has reached the slot, and so its watchers.
        if let Ok(Some(closed)) = self.cover(epoch, tally)
            && !closed.armed.swap(true, Relaxed)
        {
            self.poll();
            if matches!(self.slot.reached(closed.point.epoch()), Ok(false)) {
                tally.stalls.fetch_add(1, Relaxed);
                Self::notify(self.slot, &closed, || {});
            }
        }
    }

    fn cover(&self, epoch: u64, tally: &Tally) -> Result<Option<Arc<Closed>>> {
        let mut state = self.state.lock();
        if self.slot.reached(epoch)? {
            return Ok(None);
        }
        let at = state.closed.partition_point(|closed| closed.point.epoch() < epoch);
        if let Some(closed) = state.closed.get(at) {
            return Ok(Some(closed.clone()));
        }
        let closed = self.close(&mut state, true)?;
        tally.events.fetch_add(1, Relaxed);
        Ok(Some(closed))
    }

    /// Rule 4.
    fn bar(&self, withheld: &Closed) {
        let mut state = self.state.lock();
        if state.stream.is_some() {
            self.slot.waitable.fetch_min(withheld.point.epoch() - 1, Relaxed);
            self.poll_locked(&mut state);
        }
    }
}
