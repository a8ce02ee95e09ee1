//! Simulated streams. Each recording is a vector clock, so memory does not grow with the work.

use std::any::Any;
use std::collections::BTreeMap;
use std::sync::Arc;

use super::{Call, Pace, Sim};
use crate::backend::stream::{NOT_ITS_STREAM, tell};
use crate::backend::{Completion, Marker, Stream};
use crate::sync::shim::Mutex;
use crate::{Error, ErrorKind, Result};

/// A place in a stream: how many recordings of each stream are ahead of it, and which holds.
#[derive(Clone, Debug, Default)]
struct Place {
    clock: BTreeMap<usize, u64>,
    holds: Vec<u64>,
}

#[derive(Default)]
struct Lane {
    now: Place,
    /// The last recording, and the last before each hold, oldest first.
    recordings: Vec<Arc<Place>>,
    done: u64,
    error: Option<Error>,
}

#[derive(Default)]
pub struct Work {
    pub pace: Pace,
    lanes: Vec<Lane>,
    markers: usize,
    holds_made: u64,
    /// Holds that have not been lifted, or were lifted with an error.
    holds: BTreeMap<u64, Option<Error>>,
    awaited: Vec<(Arc<Place>, Completion)>,
}

impl Work {
    /// `None` while the work is under way.
    fn outcome(&self, place: &Place) -> Option<Result<()>> {
        let behind = || place.clock.iter().filter(|&(&at, &count)| self.lanes[at].done < count);
        let errors = behind().map(|(&at, _)| &self.lanes[at].error);
        let mut errors =
            errors.chain(place.holds.iter().filter_map(|hold| self.holds.get(hold))).flatten();
        errors.next().cloned().map(Err).or_else(|| behind().next().is_none().then_some(Ok(())))
    }

    fn is_held(&self, place: &Place) -> bool {
        place.holds.iter().any(|hold| self.holds.contains_key(hold))
    }

    /// Runs the work up to `place`, and returns false if a hold is in the way. A failed stream stays
    /// behind, so what waits for it still fails, while the work ahead of that wait completes.
    fn finish(&mut self, place: &Place) -> bool {
        let can_run = !self.is_held(place);
        for (&at, &count) in place.clock.iter().filter(|_| can_run) {
            let lane = &mut self.lanes[at];
            if lane.error.is_none() {
                lane.done = lane.done.max(count);
            }
        }
        can_run
    }

    fn finish_lane(&mut self, lane: usize) {
        self.lanes[lane].recordings.clone().iter().rev().any(|place| self.finish(place));
    }

    /// Takes the waiters whose work has ended.
    fn due(&mut self) -> Vec<(Completion, Result<()>)> {
        let (awaited, mut due) = (std::mem::take(&mut self.awaited), Vec::new());
        for (place, _) in awaited.iter().filter(|_| self.pace != Pace::Manual).collect::<Vec<_>>() {
            self.finish(place);
        }
        for (place, done) in awaited {
            match self.outcome(&place) {
                Some(result) => due.push((done, result)),
                None => self.awaited.push((place, done)),
            }
        }
        due
    }
}

impl Sim {
    /// Completes all that `stream` has recorded, up to its first hold, and whatever that waits for.
    /// Another backend's stream is left alone.
    pub fn complete(&self, stream: &dyn Stream) {
        if let Some(lane) = self.number(stream) {
            self.change(|work| work.finish_lane(lane));
        }
    }

    /// The same for every stream, also those that have been dropped.
    pub fn complete_all(&self) {
        self.change(|work| (0..work.lanes.len()).for_each(|lane| work.finish_lane(lane)));
    }

    /// Fails the work of `stream` that has not completed, and all work that waits for it.
    pub fn fail(&self, stream: &dyn Stream, error: Error) {
        if let Some(lane) = self.number(stream) {
            self.change(|work| _ = work.lanes[lane].error.get_or_insert(error));
        }
    }

    /// The number that the log gives `stream`, if it is this device's.
    pub fn number(&self, stream: &dyn Stream) -> Option<usize> {
        let stream = (stream as &dyn Any).downcast_ref::<SimStream>();
        stream.filter(|stream| Arc::ptr_eq(&stream.sim.0, &self.0)).map(|stream| stream.number)
    }

    pub(super) fn change(&self, change: impl FnOnce(&mut Work)) {
        let mut state = self.0.lock();
        change(&mut state.work);
        let due = state.work.due();
        drop(state);
        due.into_iter().for_each(|(done, result)| tell(done, result));
    }

    pub(super) fn create_stream(&self) -> Result<Arc<dyn Stream>> {
        let mut state = self.0.lock();
        let number = state.work.lanes.len();
        state.call(Call::CreateStream { stream: number })?;
        state.work.lanes.push(Lane::default());
        Ok(Arc::new(SimStream { sim: self.clone(), number }))
    }
}

#[derive(Debug)]
struct SimStream {
    sim: Sim,
    number: usize,
}

#[derive(Debug)]
struct SimMarker {
    sim: Sim,
    number: usize,
    /// The stream that made it.
    lane: usize,
    /// As on CUDA, one that was never recorded reads as complete.
    place: Mutex<Arc<Place>>,
}

impl SimStream {
    fn ours<'a>(&self, marker: &'a dyn Marker) -> Result<&'a SimMarker> {
        let marker = (marker as &dyn Any).downcast_ref::<SimMarker>();
        let foreign = Error::fixed(ErrorKind::Unsupported, "the marker is another device's");
        marker.filter(|marker| Arc::ptr_eq(&marker.sim.0, &self.sim.0)).ok_or(foreign)
    }
}

// SAFETY: one lock orders every call, and a place includes all that it waited for.
unsafe impl Stream for SimStream {
    fn marker(&self) -> Result<Arc<dyn Marker>> {
        let mut state = self.sim.0.lock();
        let number = state.work.markers;
        state.call(Call::CreateMarker { marker: number })?;
        state.work.markers += 1;
        Ok(Arc::new(SimMarker {
            sim: self.sim.clone(),
            number,
            lane: self.number,
            place: Mutex::default(),
        }))
    }

    fn record(&self, marker: &dyn Marker) -> Result<()> {
        let (marker, mut state) = (self.ours(marker)?, self.sim.0.lock());
        if marker.lane != self.number {
            return Err(NOT_ITS_STREAM);
        }
        state.call(Call::Record { stream: self.number, marker: marker.number })?;
        let Work { lanes, holds, .. } = &mut state.work;
        let lane = &mut lanes[self.number];
        *lane.now.clock.entry(self.number).or_default() += 1;
        lane.now.holds.retain(|hold| holds.contains_key(hold));
        let place = Arc::new(lane.now.clone());
        let open =
            |place: &Place| place.holds.iter().filter(|hold| holds.contains_key(hold)).count();
        lane.recordings.push(place.clone());
        // Of those behind the same holds, the last covers the rest.
        lane.recordings.dedup_by(|later, earlier| {
            open(later) == open(earlier) && {
                std::mem::swap(later, earlier);
                true
            }
        });
        *marker.place.lock() = place;
        Ok(())
    }

    fn wait(&self, marker: &dyn Marker) -> Result<()> {
        let (marker, mut state) = (self.ours(marker)?, self.sim.0.lock());
        state.call(Call::Wait { stream: self.number, marker: marker.number })?;
        let (place, now) = (marker.place.lock().clone(), &mut state.work.lanes[self.number].now);
        for (&lane, &count) in &place.clock {
            let known = now.clock.entry(lane).or_default();
            *known = count.max(*known);
        }
        now.holds.extend(&place.holds);
        now.holds.sort_unstable();
        now.holds.dedup();
        Ok(())
    }

    fn hold(&self) -> Result<Completion> {
        let mut state = self.sim.0.lock();
        state.call(Call::Hold { stream: self.number })?;
        let (sim, hold) = (self.sim.clone(), state.work.holds_made);
        state.work.holds_made += 1;
        state.work.holds.insert(hold, None);
        state.work.lanes[self.number].now.holds.push(hold);
        Ok(Box::new(move |result| {
            sim.change(|work| match result {
                Ok(()) => drop(work.holds.remove(&hold)),
                Err(error) => drop(work.holds.insert(hold, Some(error))),
            });
        }))
    }
}

// SAFETY: there is no real work.
unsafe impl Marker for SimMarker {
    fn query(&self) -> Result<bool> {
        let mut state = self.sim.0.lock();
        state.call(Call::Query { marker: self.number })?;
        let place = self.place.lock().clone();
        if state.work.pace == Pace::Immediate {
            state.work.finish(&place);
        }
        state.work.outcome(&place).transpose().map(|ended| ended.is_some())
    }

    fn notify(self: Arc<Self>, done: Completion) {
        let called = self.sim.0.lock().call(Call::Notify { marker: self.number });
        match called {
            Ok(()) => self.sim.change(|work| work.awaited.push((self.place.lock().clone(), done))),
            Err(error) => done(Err(error)),
        }
    }
}
