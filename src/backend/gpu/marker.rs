//! A driver's event.

use std::any::Any;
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

#[derive(Debug)]
pub struct DriverEvent {
    pub device: Arc<Device>,
    /// The id of the stream that made it.
    pub stream: u64,
    state: Mutex<State>,
}

#[derive(Debug)]
struct State {
    event: Handle,
    /// The last record, if it succeeded. The driver reads an event without one as complete.
    record: Option<Record>,
}

#[derive(Debug)]
struct Record {
    order: u64,
    on: Handle,
    complete: bool,
    /// Keeps that stream, where the driver needs it for as long as the event.
    _stream: Option<Arc<OwnedStream>>,
}

fn unrecorded() -> Error {
    Error::fixed(ErrorKind::Failed, "the event has not been recorded")
}

impl DriverEvent {
    pub fn new(device: &Arc<Device>, stream: u64) -> Result<Arc<Self>> {
        let event = device.call(|driver| driver.create_event())?;
        let state = Mutex::new(State { event, record: None });
        Ok(Arc::new(Self { device: device.clone(), stream, state }))
    }

    /// Records the event as the `order`th of its stream.
    pub fn record(&self, driver: &dyn Driver, on: &Arc<OwnedStream>, order: u64) -> Call {
        let mut state = self.state.lock();
        self.record_locked(&mut state, driver, on, order)
    }

    fn record_locked(
        &self,
        state: &mut State,
        driver: &dyn Driver,
        on: &Arc<OwnedStream>,
        order: u64,
    ) -> Call {
        let abilities = self.device.abilities;
        let last = state.record.take();
        // SAFETY: the event is this marker's, and `last` and `on` keep their streams. Destroying
        // an event that is pending leaves the waits already enqueued as they are.
        unsafe {
            if !abilities.records_over_pending && last.as_ref().is_some_and(|last| !last.complete) {
                let fresh = driver.create_event()?;
                driver.destroy_event(std::mem::replace(&mut state.event, fresh))?;
            }
            driver.record(state.event, on.handle)?;
        }
        let _stream = abilities.events_need_stream.then(|| on.clone());
        state.record = Some(Record { order, on: on.handle, complete: false, _stream });
        Ok(())
    }

    /// Makes it stand for nothing, so that an old record cannot pass for one that failed.
    pub fn forget(&self) {
        self.state.lock().record = None;
    }

    /// The number of its record, if that may still be pending on `stream`.
    pub fn pending_on(&self, stream: Handle) -> Option<u64> {
        let state = self.state.lock();
        let record = state.record.as_ref()?;
        (record.on == stream && !record.complete).then_some(record.order)
    }

    /// Records it again on `stream`, behind its present record, so that it means the same.
    pub fn move_to(&self, driver: &dyn Driver, stream: &Arc<OwnedStream>) -> Call {
        let mut state = self.state.lock();
        let Some(Record { order, complete: false, .. }) = state.record else { return Ok(()) };
        // SAFETY: both are alive.
        unsafe { driver.wait(stream.handle, state.event)? };
        self.record_locked(&mut state, driver, stream, order)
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
        let State { event, record } = &mut *self.0.state.lock();
        let record = record.as_mut().ok_or_else(unrecorded)?;
        if !record.complete {
            // SAFETY: the event is this marker's, and was recorded outside any capture.
            record.complete = self.0.device.call(|driver| unsafe { driver.query(*event) })?;
        }
        Ok(record.complete)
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
        // SAFETY: nobody can use the event any more, and the driver lets a pending one finish.
        self.device.tidy(|driver| unsafe { driver.destroy_event(self.state.lock().event) });
    }
}
