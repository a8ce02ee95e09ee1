//! A driver's event.

use std::any::Any;
use std::mem::ManuallyDrop;
use std::sync::Arc;

use super::device::Device;
use super::driver::{Call, Driver, Handle};
use super::monitor::Place;
use super::owned::OwnedStream;
use super::process;
use crate::backend::{Completion, Marker};
use crate::sync::shim::Mutex;
use crate::{Error, ErrorKind, Result};

/// The queue recycles a marker that has no other reference, weak ones included. So the stream's
/// weak references go to the event inside.
#[derive(Debug)]
pub struct GpuMarker(pub Arc<DriverEvent>);

/// A stream's earliest hold that ended in an error, with the number of the last record ahead of it.
/// The driver runs on past such a hold, so the later markers have to report the error themselves.
pub type Breach = Arc<Mutex<Option<(u64, Error)>>>;

#[derive(Debug)]
pub struct DriverEvent {
    pub device: Arc<Device>,
    /// The id of the stream that made it.
    pub stream: u64,
    breach: Breach,
    state: Mutex<State>,
}

#[derive(Debug)]
struct State {
    event: Handle,
    /// The last record, if it succeeded. The driver reads an event without one as complete.
    record: Option<Record>,
    /// The event and record from before a move, which an export may still name.
    moved: Option<(Handle, Record)>,
    /// What destroys the event, if it is the user's.
    owner: Option<ManuallyDrop<Box<dyn Any + Send>>>,
}

#[derive(Debug)]
struct Record {
    order: u64,
    /// Unknown for the user's event.
    on: Option<Handle>,
    complete: bool,
    /// Keeps that stream, where the driver needs it for as long as the event.
    _stream: Option<Arc<OwnedStream>>,
}

fn unrecorded() -> Error {
    Error::fixed(ErrorKind::Failed, "the event has not been recorded")
}

impl DriverEvent {
    pub fn new(device: &Arc<Device>, stream: u64, breach: Breach) -> Result<Arc<Self>> {
        let event = device.call(|driver| driver.create_event())?;
        let state = Mutex::new(State { event, record: None, moved: None, owner: None });
        Ok(Arc::new(Self { device: device.clone(), stream, breach, state }))
    }

    /// A marker for the user's event. No stream has its id, so none records it.
    ///
    /// # Safety
    ///
    /// `event` is of `device`, was recorded outside any capture, and stays as it is while `owner`
    /// lives.
    pub unsafe fn borrow(
        device: &Arc<Device>,
        event: Handle,
        owner: Box<dyn Any + Send>,
    ) -> Result<Arc<dyn Marker>> {
        if event.0.is_null() {
            return Err(Error::invalid("the event is null"));
        }
        let record = Some(Record { order: 0, on: None, complete: false, _stream: None });
        let owner = Some(ManuallyDrop::new(owner));
        let state = Mutex::new(State { event, record, moved: None, owner });
        let event = Self {
            device: device.clone(),
            stream: Place::new_stream(),
            breach: Breach::default(),
            state,
        };
        let marker = GpuMarker(Arc::new(event));
        // What the driver refuses is an error here, and not a failure of some semaphore later.
        marker.query()?;
        Ok(Arc::new(marker))
    }

    /// The driver's event. It stays valid, and means the same, until this is recorded again.
    pub fn handle(&self) -> Result<Handle> {
        process::check().map(|()| self.state.lock().event)
    }

    /// Records the event as the `order`th of its stream.
    pub fn record(&self, driver: &dyn Driver, on: &Arc<OwnedStream>, order: u64) -> Call {
        let state = &mut *self.state.lock();
        let last = state.record.take();
        let pending = last.as_ref().is_some_and(|last| !last.complete);
        // SAFETY: the events are this marker's, and their records keep their streams. Destroying
        // an event that is pending leaves the waits already enqueued as they are.
        unsafe {
            if let Some((moved, _record)) = state.moved.take() {
                driver.destroy_event(moved)?;
            }
            if pending && !self.device.abilities.records_over_pending {
                let fresh = driver.create_event()?;
                driver.destroy_event(std::mem::replace(&mut state.event, fresh))?;
            }
            driver.record(state.event, on.handle)?;
        }
        state.record = Some(self.recorded(on, order));
        Ok(())
    }

    fn recorded(&self, on: &Arc<OwnedStream>, order: u64) -> Record {
        let _stream = self.device.abilities.events_need_stream.then(|| on.clone());
        Record { order, on: Some(on.handle), complete: false, _stream }
    }

    /// Makes it stand for nothing, so that an old record cannot pass for one that failed.
    pub fn forget(&self) {
        self.state.lock().record = None;
    }

    /// The number of its record, if that may still be pending on `stream`.
    pub fn pending_on(&self, stream: Handle) -> Option<u64> {
        let state = self.state.lock();
        let record = state.record.as_ref()?;
        (record.on == Some(stream) && !record.complete).then_some(record.order)
    }

    /// Puts a new event in its place, on `stream` and behind the old one, so that it means the same.
    /// A record is moved once at most.
    pub fn move_to(&self, driver: &dyn Driver, stream: &Arc<OwnedStream>) -> Call {
        let mut state = self.state.lock();
        let Some(Record { order, complete: false, .. }) = state.record else { return Ok(()) };
        let fresh = driver.create_event()?;
        // SAFETY: the stream and both events are alive, and nobody else has seen the new one.
        unsafe {
            (driver.wait(stream.handle, state.event))
                .and_then(|()| driver.record(fresh, stream.handle))
                .inspect_err(|_| drop(driver.destroy_event(fresh)))?;
        }
        let old = std::mem::replace(&mut state.event, fresh);
        state.moved = state.record.replace(self.recorded(stream, order)).map(|last| (old, last));
        Ok(())
    }

    /// The event behind a marker, if it is of the same driver as `device`.
    pub fn of<'a>(marker: &'a dyn Marker, device: &Device) -> Result<&'a Self> {
        ((marker as &dyn Any).downcast_ref::<GpuMarker>())
            .map(|marker| &*marker.0)
            .filter(|event| event.device.abilities.vendor == device.abilities.vendor)
            .ok_or(Error::fixed(ErrorKind::Unsupported, "the marker belongs to another driver"))
    }

    /// Makes a stream wait for this.
    ///
    /// # Safety
    ///
    /// The stream is alive, and of the same driver, and its device is entered.
    pub unsafe fn hold_up(&self, driver: &dyn Driver, stream: Handle) -> Call {
        let state = self.state.lock();
        if state.record.as_ref().ok_or_else(unrecorded)?.complete {
            return Ok(());
        }
        // SAFETY: both are alive, and a wait may cross devices.
        unsafe { driver.wait(stream, state.event) }
    }
}

// SAFETY: it reports completion only after a record that succeeded, and only on the driver's word.
unsafe impl Marker for GpuMarker {
    fn query(&self) -> Result<bool> {
        process::check()?;
        let State { event, record, .. } = &mut *self.0.state.lock();
        let record = record.as_mut().ok_or_else(unrecorded)?;
        if !record.complete {
            // SAFETY: the event is this marker's, and was recorded outside any capture.
            record.complete = self.0.device.call(|driver| unsafe { driver.query(*event) })?;
        }
        // Read after the query: it is set before the stream is let go.
        match &*self.0.breach.lock() {
            Some((ahead, error)) if *ahead < record.order => Err(error.clone()),
            _ => Ok(record.complete),
        }
    }

    fn notify(self: Arc<Self>, done: Completion) {
        let order = process::check().and_then(|()| {
            self.0.state.lock().record.as_ref().map(|record| record.order).ok_or_else(unrecorded)
        });
        match order {
            Ok(order) => {
                let device = self.0.device.clone();
                device.monitor.watch(Place { stream: self.0.stream, order }, self, done);
            }
            Err(error) => done(Err(error)),
        }
    }
}

impl Drop for DriverEvent {
    fn drop(&mut self) {
        // The owner's destructor calls the driver, so it runs with the device entered or not at all.
        self.device.tidy(|driver| {
            let state = &mut *self.state.lock();
            if let Some(owner) = state.owner.take() {
                drop(ManuallyDrop::into_inner(owner));
                return Ok(());
            }
            let mut events = state.moved.iter().map(|moved| moved.0).chain([state.event]);
            // SAFETY: nobody can use them any more, and the driver lets a pending one finish.
            events.try_for_each(|event| unsafe { driver.destroy_event(event) })
        });
    }
}
