//! A driver's stream.
//!
//! While a stream is being captured, what is enqueued on it goes into the graph. The pool's own
//! records, waits and holds then go to a *stand-in*: a second stream, which starts where the first
//! had got to, and which the first waits for when the capture ends. Captured work does not run, so
//! the order is the same as if there had been no capture, and queues need not know about one.

use std::ffi::c_void;
use std::sync::{Arc, Weak};

use super::device::Device;
use super::driver::{Call, Driver, Handle, HostFunction};
use super::marker::{Breach, DriverEvent, GpuMarker};
use super::monitor::Place;
use super::owned::OwnedStream;
use super::{hold, process};
use crate::backend::{Completion, Marker, Stream};
use crate::sync::shim::Ordering::Relaxed;
use crate::sync::shim::{AtomicBool, Mutex, MutexGuard};
use crate::{Error, ErrorKind, Result};

/// A CUDA or HIP stream.
#[derive(Debug)]
pub struct GpuStream {
    id: u64,
    own: Arc<OwnedStream>,
    breach: Breach,
    state: Mutex<State>,
    /// Changed under `state`.
    capturing: AtomicBool,
}

#[derive(Debug, Default)]
struct State {
    records: u64,
    markers: Vec<Weak<DriverEvent>>,
    stand_in: Option<Arc<OwnedStream>>,
}

impl GpuStream {
    pub(crate) fn new(own: Arc<OwnedStream>) -> Arc<Self> {
        let id = Place::new_stream();
        Arc::new(Self {
            id,
            own,
            breach: Breach::default(),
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
        // SAFETY: the stream is alive, and the caller vouches for the memory.
        self.device().call(|driver| unsafe { driver.copy(self.own.handle, to, from, size) })
    }

    /// Enqueues a function that runs on a thread of the driver, and holds up the stream meanwhile.
    /// After a fault of the device it is leaked without running.
    ///
    /// # Errors
    ///
    /// [`ErrorKind::Invalid`] during a capture, and whatever the driver reports.
    ///
    /// # Safety
    ///
    /// The function makes no driver call, and waits for no later work. It may drop buffers.
    pub unsafe fn call_host(&self, function: impl FnOnce() + Send + 'static) -> Result<()> {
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

    fn lock(&self) -> Result<MutexGuard<'_, State>> {
        process::check().map(|()| self.state.lock())
    }

    fn outside_capture(&self, driver: &dyn Driver, cause: &'static str) -> Call {
        // SAFETY: the stream is alive.
        match unsafe { driver.is_capturing(self.own.handle)? } {
            true => Err(Error::fixed(ErrorKind::Invalid, cause).into()),
            false => Ok(()),
        }
    }

    /// Where the pool's own calls go.
    fn target<'a>(&'a self, state: &'a State, driver: &dyn Driver) -> Call<&'a Arc<OwnedStream>> {
        if let (true, Some(stand_in)) = (self.is_capturing(), &state.stand_in) {
            return Ok(stand_in);
        }
        // This races with the user's thread, so it only spares the capture if it came first.
        let cause = "the stream is in a graph capture that did not begin through its queue";
        self.outside_capture(driver, cause).map(|()| &self.own)
    }

    /// Enqueues something in the queue's order, also during a capture.
    fn in_order<T>(
        &self,
        calls: impl FnOnce(&dyn Driver, &Arc<OwnedStream>) -> Call<T>,
    ) -> Result<T> {
        let state = self.lock()?;
        self.device().call(|driver| calls(driver, self.target(&state, driver)?))
    }

    /// Orders `later` after the work that `earlier` has now.
    fn join(&self, driver: &dyn Driver, later: &OwnedStream, earlier: &Arc<OwnedStream>) -> Call {
        let marker = DriverEvent::new(self.device(), self.id, self.breach.clone())?;
        marker.record(driver, earlier, 0)?;
        // SAFETY: both are streams of this device.
        unsafe { marker.hold_up(driver, later.handle) }
    }

    pub(crate) fn begin_capture(&self) -> Result<()> {
        if self.handle().is_null() {
            return Err(Error::invalid("the default stream cannot be captured: create a stream"));
        }
        // Declared first, so that the last reference to one is not dropped under the lock.
        let markers: Vec<_>;
        let mut state = self.lock()?;
        let stand_in = match &state.stand_in {
            Some(stand_in) => stand_in.clone(),
            None => state.stand_in.insert(OwnedStream::create(self.device())?).clone(),
        };
        markers = state.markers.iter().filter_map(Weak::upgrade).collect();
        self.device().call(|driver| {
            self.outside_capture(driver, "the stream is already being captured")?;
            if self.device().abilities.events_need_stream {
                // HIP breaks a capture if asked about any event of its stream, however old.
                let mut pending: Vec<_> = (markers.iter())
                    .filter_map(|marker| Some((marker.pending_on(self.own.handle)?, marker)))
                    .collect();
                pending.sort_by_key(|&(order, _)| order);
                pending.iter().try_for_each(|(_, marker)| marker.move_to(driver, &stand_in))?;
            }
            self.join(driver, &stand_in, &self.own)?;
            // SAFETY: the stream is alive, and is neither the default one nor capturing.
            unsafe { driver.begin_capture(self.own.handle) }
        })?;
        self.capturing.store(true, Relaxed);
        Ok(())
    }

    /// Ends the capture that this thread began, and returns the executable graph. The outer error
    /// means that the stream has lost its order, so its queue must fail.
    pub(crate) fn end_capture(&self) -> Result<Result<Executable>> {
        let state = self.lock()?;
        // SAFETY: the stream is alive, and the graph is ours until it is destroyed.
        let executable = self.device().call(|driver| unsafe {
            let graph = driver.end_capture(self.own.handle)?;
            let executable = driver.instantiate(graph);
            let _ = driver.destroy_graph(graph);
            executable
        });
        self.capturing.store(false, Relaxed);
        let executable = executable.map(|handle| Executable(self.device().clone(), handle));
        if let Some(stand_in) = &state.stand_in {
            self.device().call(|driver| self.join(driver, &self.own, stand_in))?;
        }
        Ok(executable)
    }

    pub(crate) fn launch(&self, graph: &Executable) -> Result<()> {
        let _state = self.lock()?;
        self.device().call(|driver| {
            self.outside_capture(driver, "a graph cannot be launched during a capture")?;
            // SAFETY: both are alive.
            unsafe { driver.launch(graph.1, self.own.handle) }
        })
    }

    /// Orders later work after what a driver's event stands for now.
    ///
    /// # Safety
    ///
    /// The event is alive, and of this driver.
    #[cfg(feature = "cuda")]
    pub(crate) unsafe fn wait_for_event(&self, event: Handle) -> Result<()> {
        // SAFETY: the caller's word.
        self.in_order(|driver, stream| unsafe { driver.wait(stream.handle, event) })
    }
}

// SAFETY: each call is the driver's own, on this stream or on the stand-in that is joined to it.
unsafe impl Stream for GpuStream {
    fn marker(&self) -> Result<Arc<dyn Marker>> {
        let marker = DriverEvent::new(self.device(), self.id, self.breach.clone())?;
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
            return Err(Error::invalid("the marker belongs to another stream"));
        }
        let mut state = self.lock()?;
        state.records += 1;
        let recorded = (self.device())
            .call(|driver| marker.record(driver, self.target(&state, driver)?, state.records));
        recorded.inspect_err(|_| marker.forget())
    }

    fn wait(&self, marker: &dyn Marker) -> Result<()> {
        let marker = DriverEvent::of(marker, self.device())?;
        // SAFETY: the stream is alive, and its driver is the marker's.
        self.in_order(|driver, stream| unsafe { marker.hold_up(driver, stream.handle) })
    }

    fn hold(&self) -> Result<Completion> {
        let (state, breach) = (self.lock()?, self.breach.clone());
        let lift = self.device().call(|driver| {
            // SAFETY: the stream is alive, and belongs to this device.
            Ok(unsafe { hold::begin(self.device(), self.target(&state, driver)?.handle)? })
        })?;
        let ahead = state.records;
        Ok(Box::new(move |outcome| {
            if let Err(error) = &outcome {
                let mut breach = breach.lock();
                breach.take_if(|(other, _)| *other > ahead);
                breach.get_or_insert((ahead, error.clone()));
            }
            lift(outcome);
        }))
    }

    fn is_capturing(&self) -> bool {
        self.capturing.load(Relaxed)
    }
}

/// A graph that is ready to launch.
#[derive(Debug)]
pub struct Executable(Arc<Device>, Handle);

impl Drop for Executable {
    fn drop(&mut self) {
        let (device, graph) = (self.0.clone(), self.1);
        let _ = hold::when_none(move || {
            // SAFETY: this owned it, and the driver lets its launches finish.
            device.tidy(|driver| unsafe { driver.destroy_executable(graph) });
            Ok(())
        });
    }
}
