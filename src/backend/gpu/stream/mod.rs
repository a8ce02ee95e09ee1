//! A driver's stream.

mod capture;

use std::ffi::c_void;
use std::sync::{Arc, Weak};

pub use capture::Executable;

use super::breach::{Behind, Holds};
use super::device::Device;
use super::driver::{Call, Driver, HostFunction};
use super::marker::{DriverEvent, GpuMarker};
use super::monitor::Place;
use super::owned::OwnedStream;
use super::{hold, process};
use crate::backend::stream::NOT_ITS_STREAM;
use crate::backend::{Completion, Marker, Stream};
use crate::sync::shim::{AtomicBool, Mutex, MutexGuard};
use crate::{Error, ErrorKind, Result};

/// A CUDA or HIP stream.
#[derive(Debug)]
pub struct GpuStream {
    id: u64,
    own: Arc<OwnedStream>,
    /// Whether allocations and uses ask the driver about captures that began elsewhere.
    watchful: bool,
    /// They do that, or check which thread calls.
    has_checks: bool,
    holds: Arc<Holds>,
    state: Mutex<State>,
    /// Whether a capture has begun here or been announced, for readers that must not wait for the driver.
    capturing: AtomicBool,
}

#[derive(Debug, Default)]
struct State {
    records: u64,
    markers: Vec<Weak<DriverEvent>>,
    /// Some marker's record may be postponed.
    postponed: bool,
    behind: Behind,
    /// The driver's id of the capture that began here, while that lasts.
    capture: Option<u64>,
    stand_in: Option<Arc<OwnedStream>>,
}

impl State {
    /// Makes the records that were postponed, so that they are ahead of what the pool enqueues next.
    fn catch_up(&mut self, driver: &dyn Driver) -> Call {
        if self.postponed {
            let mut markers = self.markers.iter().filter_map(Weak::upgrade);
            self.postponed =
                markers.try_fold(false, |any, it| it.catch_up(driver).map(|still| any | still))?;
        }
        Ok(())
    }
}

impl GpuStream {
    pub(crate) fn new(own: Arc<OwnedStream>, watchful: bool) -> Arc<Self> {
        let id = Place::new_stream();
        Arc::new(Self {
            id,
            has_checks: watchful || own.is_per_thread(),
            own,
            watchful,
            holds: Arc::default(),
            state: Mutex::default(),
            capturing: AtomicBool::new(false),
        })
    }

    /// The `CUstream` or `hipStream_t`, to launch work on. It is valid for as long as `self`.
    pub fn handle(&self) -> *mut c_void {
        self.own.handle.0
    }

    /// Enqueues setting `count` words, from `address` on, to `value`.
    ///
    /// # Errors
    ///
    /// Whatever the driver reports.
    ///
    /// # Safety
    ///
    /// The address is aligned to 4, and the words are this stream's to write when it gets there.
    pub unsafe fn fill(&self, address: u64, value: u32, count: usize) -> Result<()> {
        self.check_thread()?;
        // SAFETY: the stream is alive, and the caller vouches for the memory.
        self.device().call(|driver| unsafe { driver.fill(self.own.handle, address, value, count) })
    }

    /// Enqueues a copy of `size` bytes between any two kinds of memory.
    ///
    /// # Errors
    ///
    /// Whatever the driver reports.
    ///
    /// # Safety
    ///
    /// The two ranges are apart, and this stream's to write and to read when it gets there.
    pub unsafe fn copy(&self, to: u64, from: u64, size: usize) -> Result<()> {
        self.check_thread()?;
        // SAFETY: the stream is alive, and the caller vouches for the memory.
        self.device().call(|driver| unsafe { driver.copy(self.own.handle, to, from, size) })
    }

    /// Enqueues a function that runs on a thread of the driver, and holds up the stream meanwhile.
    /// After a fault of the device it is leaked without running.
    ///
    /// # Errors
    ///
    /// [`Invalid`](crate::ErrorKind::Invalid) during a capture, and whatever the driver reports.
    ///
    /// # Safety
    ///
    /// The function makes no driver call, and waits for no later work. It may drop buffers.
    pub unsafe fn call_host(&self, function: impl FnOnce() + Send + 'static) -> Result<()> {
        self.check_thread()?;
        let function = Box::into_raw(Box::<HostFunction>::new(Box::new(function)));
        let enqueued = self.lock().and_then(|_state| {
            self.device().call(|driver| {
                self.outside_capture(driver, "a function that runs once cannot be captured")?;
                // SAFETY: the stream is alive, and the driver takes the box over if it succeeds.
                unsafe { driver.call_host(self.own.handle, function) }
            })
        });
        // SAFETY: the driver has not taken it.
        enqueued.inspect_err(|_| drop(unsafe { Box::from_raw(function) }))
    }

    pub(crate) fn device(&self) -> &Arc<Device> {
        &self.own.device
    }

    /// Whether the calling thread's work on this stream's handle goes to this stream.
    pub(crate) fn check_thread(&self) -> Result<()> {
        let cause = "the queue is on the per-thread default stream of another thread: give this \
                     thread a queue of its own, or create a stream for both";
        if self.own.is_here() { Ok(()) } else { Err(Error::invalid(cause)) }
    }

    /// Whether it may wait for a signal that has not been submitted. Other threads close the epochs of
    /// every per-thread stream on the legacy one, and all those would then lie behind the signal.
    pub(crate) fn admit_gate(&self) -> Result<()> {
        let cause = "a per-thread default stream cannot wait for the host, since that would hold up \
                     those of the other threads: submit the signal first, or create a stream";
        match self.own.is_per_thread() {
            true => Err(Error::fixed(ErrorKind::Unsupported, cause)),
            false => Ok(()),
        }
    }

    fn lock(&self) -> Result<MutexGuard<'_, State>> {
        process::check().map(|()| self.state.lock())
    }

    /// Where the pool's own waits and holds go.
    fn target<'a>(
        &'a self,
        state: &'a mut State,
        driver: &dyn Driver,
    ) -> Call<&'a Arc<OwnedStream>> {
        state.catch_up(driver)?;
        if let Some(stand_in) = self.stand_in(state, driver)? {
            return Ok(stand_in);
        }
        // This races with the user's thread, so it only spares the capture if it came first.
        let cause = "the stream cannot wait during a graph capture that did not begin through its \
                     queue: order it before the capture";
        self.outside_capture(driver, cause).map(|()| &self.own)
    }

    /// Enqueues something in the queue's order, also during a capture.
    #[cfg(feature = "cuda")]
    pub(crate) fn in_order(
        &self,
        calls: impl FnOnce(&dyn Driver, &OwnedStream) -> Call,
    ) -> Result<()> {
        let mut state = self.lock()?;
        self.device().call(|driver| calls(driver, self.target(&mut state, driver)?))
    }
}

// SAFETY: each call is the driver's own, on this stream or on the stand-in that is joined to it.
unsafe impl Stream for GpuStream {
    fn marker(&self) -> Result<Arc<dyn Marker>> {
        let marker = DriverEvent::new(self.device(), self.id)?;
        let markers = &mut self.lock()?.markers;
        if markers.len() == markers.capacity() {
            markers.retain(|marker| marker.strong_count() > 0);
            markers.reserve(markers.len());
        }
        markers.push(Arc::downgrade(&marker));
        Ok(Arc::new(GpuMarker(marker)))
    }

    fn record(&self, marker: &dyn Marker) -> Result<()> {
        let marker = DriverEvent::of(marker, self.device())?;
        if marker.stream != self.id {
            return Err(NOT_ITS_STREAM);
        }
        let mut state = self.lock()?;
        state.records += 1;
        state.behind.prune();
        let recorded = self.device().call(|driver| {
            let on = self.stand_in(&state, driver)?.unwrap_or(&self.own);
            marker.record(driver, on, (state.records, state.behind.clone()))
        });
        state.postponed |= recorded.inspect_err(|_| marker.forget())?;
        Ok(())
    }

    fn wait(&self, marker: &dyn Marker) -> Result<()> {
        let (marker, mut state) = (DriverEvent::of(marker, self.device())?, self.lock()?);
        // SAFETY: the stream is alive, and its driver is the marker's.
        let behind = self.device().call(|driver| unsafe {
            marker.hold_up(driver, self.target(&mut state, driver)?.in_order())
        })?;
        state.behind.join(&behind);
        Ok(())
    }

    fn gpu(self: Arc<Self>) -> Option<Arc<Self>> {
        Some(self)
    }

    fn hold(&self) -> Result<Completion> {
        self.admit_gate()?;
        let mut state = self.lock()?;
        let lift = self.device().call(|driver| {
            // SAFETY: the stream is alive, and belongs to this device.
            Ok(unsafe { hold::begin(self.device(), self.target(&mut state, driver)?.handle)? })
        })?;
        let (holds, number) = (self.holds.clone(), self.holds.begin());
        state.behind.add(&holds, number);
        Ok(Box::new(move |outcome| {
            holds.end(number, &outcome);
            lift(outcome);
        }))
    }

    fn is_capturing(&self) -> bool {
        // An error shows again in the call that this one was to spare.
        self.is_in_capture().unwrap_or(false)
    }
}

impl Drop for GpuStream {
    /// A borrowed stream may be destroyed from now on, so what is still postponed has to fail.
    fn drop(&mut self) {
        if let Some(state) = self.lock().ok().filter(|state| state.postponed) {
            state.markers.iter().filter_map(Weak::upgrade).for_each(|it| it.forget_if_postponed());
        }
    }
}
