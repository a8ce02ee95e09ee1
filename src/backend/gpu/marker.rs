//! A driver's event.
//!
//! While another library captures a stream, an event recorded there would go into its graph. The
//! record is then *postponed*: the marker reads as under way, and whoever next looks at it after the
//! capture records it. That is later than was asked, which is only stricter.

use std::any::Any;
use std::mem::ManuallyDrop;
use std::sync::Arc;

use super::breach::Behind;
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
    /// The driver has a record of `event` that is not known to have completed.
    pending: bool,
    /// The last record, if it succeeded. The driver reads an event without one as complete.
    record: Option<Record>,
    /// The event and stream from before a move, which an export may still name.
    moved: Option<(Handle, Option<Arc<OwnedStream>>)>,
    /// What destroys the event, if it is the user's.
    owner: Option<ManuallyDrop<Box<dyn Any + Send>>>,
}

#[derive(Debug)]
struct Record {
    order: u64,
    behind: Behind,
    /// The stream that has yet to get it.
    postponed: Option<Arc<OwnedStream>>,
    /// The stream that has it, where the driver needs that for as long as the event.
    on: Option<Arc<OwnedStream>>,
}

fn unrecorded() -> Error {
    Error::fixed(ErrorKind::Failed, "the event has not been recorded")
}

const WITHHELD: Error = Error::fixed(
    ErrorKind::Unsupported,
    "the event cannot be used until its stream's capture, begun outside the pool, has ended",
);

impl DriverEvent {
    pub fn new(device: &Arc<Device>, stream: u64) -> Result<Arc<Self>> {
        let event = device.call(|driver| driver.create_event())?;
        let state = State { event, pending: false, record: None, moved: None, owner: None };
        Ok(Arc::new(Self { device: device.clone(), stream, state: Mutex::new(state) }))
    }

    /// A marker for the user's event. No stream has its id, so none records it.
    ///
    /// # Safety
    ///
    /// `event` is of `device`, was recorded outside any capture, and lasts while `owner` lives. If it
    /// is recorded again, that is on the same stream, so that it only comes to stand for more.
    pub unsafe fn borrow(
        device: &Arc<Device>,
        event: Handle,
        owner: Box<dyn Any + Send>,
    ) -> Result<Arc<dyn Marker>> {
        if event.0.is_null() {
            return Err(Error::invalid("the event is null"));
        }
        let record =
            Some(Record { order: 0, behind: Behind::default(), postponed: None, on: None });
        let owner = Some(ManuallyDrop::new(owner));
        let state = Mutex::new(State { event, pending: true, record, moved: None, owner });
        let event = Self { device: device.clone(), stream: Place::new_stream(), state };
        let marker = GpuMarker(Arc::new(event));
        // What the driver refuses is an error here, and not a failure of some semaphore later.
        marker.query()?;
        Ok(Arc::new(marker))
    }

    /// Makes a marker for the user's event stand for that event's latest record.
    #[cfg(feature = "cuda")]
    pub fn look_again(&self) {
        self.state.lock().pending = true;
    }

    /// The driver's event. It stays valid, and means the same, until this is recorded again.
    pub fn handle(&self) -> Result<Handle> {
        process::check()?;
        let state = &mut *self.state.lock();
        if self.is_withheld(state)? { Err(WITHHELD) } else { Ok(state.event) }
    }

    /// Records the event as the `order`th of its stream. Returns whether that was postponed.
    pub fn record(
        &self,
        driver: &dyn Driver,
        on: &Arc<OwnedStream>,
        (order, behind): (u64, Behind),
    ) -> Call<bool> {
        let state = &mut *self.state.lock();
        // The old record keeps its stream until the driver has finished with the old event.
        let _last =
            state.record.replace(Record { order, behind, postponed: Some(on.clone()), on: None });
        self.enqueue(driver, state)
    }

    /// Makes a record that was postponed, if it can. Returns whether it still is.
    pub fn catch_up(&self, driver: &dyn Driver) -> Call<bool> {
        self.enqueue(driver, &mut self.state.lock())
    }

    fn enqueue(&self, driver: &dyn Driver, state: &mut State) -> Call<bool> {
        let Some(on) = state.record.as_ref().and_then(|record| record.postponed.clone()) else {
            return Ok(false);
        };
        // Taken out, so that after a failure the marker stands for nothing.
        let (mut record, stream) = (state.record.take(), on.in_order());
        // SAFETY: the events are this marker's, and their records keep their streams. Destroying
        // an event that is pending leaves the waits already enqueued as they are.
        let postponed = unsafe {
            driver.is_capturing(stream)? || {
                if let Some((moved, _stream)) = state.moved.take() {
                    driver.destroy_event(moved)?;
                }
                if state.pending && !self.device.abilities.records_over_pending {
                    let fresh = driver.create_event()?;
                    driver.destroy_event(std::mem::replace(&mut state.event, fresh))?;
                }
                state.pending = true;
                driver.record(state.event, stream)?;
                // Another thread may have begun one in between, and got this record.
                driver.is_capturing(stream)?
            }
        };
        if let Some(record) = record.as_mut().filter(|_| !postponed) {
            record.postponed = None;
            record.on = self.device.abilities.events_need_stream.then_some(on);
        }
        state.record = record;
        Ok(postponed)
    }

    /// Whether a capture keeps the driver from being asked about the event.
    fn is_withheld(&self, state: &mut State) -> Result<bool> {
        match state.record.as_ref().ok_or_else(unrecorded)? {
            Record { postponed: Some(_), .. } => self.device.call(|it| self.enqueue(it, state)),
            // HIP breaks a capture if asked about any event of its stream, however old.
            Record { on: Some(stream), .. } if state.pending => stream.is_capturing(),
            _ => Ok(false),
        }
    }

    /// Makes it stand for nothing, so that an old record cannot pass for one that failed.
    pub fn forget(&self) {
        self.state.lock().record = None;
    }

    /// The same, only if its record is postponed.
    pub fn forget_if_postponed(&self) {
        self.state.lock().record.take_if(|record| record.postponed.is_some());
    }

    /// The number of its record, if that may still be pending on `stream` and needs it.
    pub fn pending_on(&self, stream: &Arc<OwnedStream>) -> Option<u64> {
        let state = self.state.lock();
        let record = state.record.as_ref().filter(|_| state.pending)?;
        Arc::ptr_eq(record.on.as_ref()?, stream).then_some(record.order)
    }

    /// Puts a new event in its place, on `stream` and behind the old one, so that it means the same.
    /// A record is moved once at most.
    pub fn move_to(&self, driver: &dyn Driver, stream: &Arc<OwnedStream>) -> Call {
        let State { event, pending: true, record: Some(record), moved, .. } =
            &mut *self.state.lock()
        else {
            return Ok(());
        };
        let fresh = driver.create_event()?;
        // SAFETY: the stream and both events are alive, and nobody else has seen the new one.
        unsafe {
            (driver.wait(stream.handle, *event))
                .and_then(|()| driver.record(fresh, stream.handle))
                .inspect_err(|_| drop(driver.destroy_event(fresh)))?;
        }
        *moved = Some((std::mem::replace(event, fresh), record.on.replace(stream.clone())));
        Ok(())
    }

    /// The event behind a marker, if it is of the same driver as `device`.
    pub fn of<'a>(marker: &'a dyn Marker, device: &Device) -> Result<&'a Self> {
        ((marker as &dyn Any).downcast_ref::<GpuMarker>())
            .map(|marker| &*marker.0)
            .filter(|event| event.device.abilities.vendor == device.abilities.vendor)
            .ok_or(Error::fixed(ErrorKind::Unsupported, "the marker belongs to another driver"))
    }

    /// Makes a stream wait for this. Returns the holds that the stream is then behind.
    ///
    /// # Safety
    ///
    /// The stream is alive, and of the same driver, and its device is entered.
    pub unsafe fn hold_up(&self, driver: &dyn Driver, stream: Handle) -> Call<Behind> {
        let state = &mut *self.state.lock();
        if self.is_withheld(state)? {
            return Err(WITHHELD.into());
        }
        if state.pending {
            // SAFETY: both are alive, and a wait may cross devices.
            unsafe { driver.wait(stream, state.event)? };
        }
        Ok(state.record.as_ref().ok_or_else(unrecorded)?.behind.clone())
    }
}

// SAFETY: it reports completion only after a record that succeeded, and only on the driver's word.
unsafe impl Marker for GpuMarker {
    fn query(&self) -> Result<bool> {
        process::check()?;
        let state = &mut *self.0.state.lock();
        let withheld = self.0.is_withheld(state)?;
        if state.pending && !withheld {
            // SAFETY: the event is this marker's, and was recorded outside any capture.
            state.pending = !self.0.device.call(|driver| unsafe { driver.query(state.event) })?;
        }
        // Read after the query: a breach is noted before the stream is let go.
        state.record.as_ref().ok_or_else(unrecorded)?.behind.check()?;
        Ok(!state.pending && !withheld)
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

    fn is_withheld(&self) -> bool {
        process::check()
            .and_then(|()| self.0.is_withheld(&mut self.0.state.lock()))
            .unwrap_or(false)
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
