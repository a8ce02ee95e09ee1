//! Graph capture on a stream.
//!
//! While a stream is being captured, what is enqueued on it goes into the graph. In a capture that
//! began here, the pool's own records, waits and holds go to a *stand-in*: a second stream, which
//! starts where the first had got to, and which the first waits for when the capture ends. Captured
//! work does not run, so the order is the same as if there had been no capture.
//!
//! Nobody can learn where the stream had got to in a *foreign* capture, which began elsewhere. There
//! records are postponed, and waits and holds are refused. So they are in one that is *announced*,
//! which only spares the pool from asking whether there is a capture.
//!
//! A stream that a capture forks to has a stand-in of its own, until the capture ends.

use std::sync::{Arc, Weak};

use super::{GpuStream, State};
use crate::backend::gpu::device::Device;
use crate::backend::gpu::driver::{Call, Capture, Driver, Handle, HostFunction};
use crate::backend::gpu::hold;
use crate::backend::gpu::marker::DriverEvent;
use crate::backend::gpu::owned::OwnedStream;
use crate::sync::shim::Ordering::Relaxed;
use crate::sync::shim::{AtomicU32, global};
use crate::{Error, ErrorKind, Result};

// The streams of the process that are in a known capture.
global!(IN_CAPTURE: AtomicU32 = AtomicU32::new(0));

const TAKEN_OVER: Error = Error::fixed(
    ErrorKind::Failed,
    "a capture that began through the queue was ended elsewhere, so the queue has lost its order",
);

const ALREADY: &str = "the stream is already being captured";
const BROKEN: Error =
    Error::fixed(ErrorKind::Failed, "the capture has been broken or ended, so it cannot fork");

impl GpuStream {
    /// Whether a capture that began here or was announced is under way. It makes no driver call.
    #[inline]
    pub(crate) fn is_in_known_capture(&self) -> bool {
        self.capturing.load(Relaxed)
    }

    /// Whether that is true of any stream object, such as a second one with the same handle.
    #[cfg(feature = "cuda")]
    #[inline]
    pub(crate) fn is_any_in_known_capture() -> bool {
        IN_CAPTURE.load(Relaxed) != 0
    }

    /// Returns whether it was in one before.
    fn set_capturing(&self, is: bool) -> bool {
        let was = self.capturing.swap(is, Relaxed);
        IN_CAPTURE.fetch_add(u32::from(is).wrapping_sub(was.into()), Relaxed);
        was
    }

    /// Whether any capture is under way, as far as the user lets the driver be asked.
    #[inline]
    pub(crate) fn is_in_capture(&self) -> Result<bool> {
        Ok(self.is_in_known_capture() || self.has_checks && self.check_and_ask()?)
    }

    fn check_and_ask(&self) -> Result<bool> {
        self.check_thread()?;
        Ok(self.watchful && self.own.is_capturing()?)
    }

    /// The capture that is under way. One that is broken makes no graph, and does not count.
    pub(crate) fn capture(&self) -> Result<Option<Capture>> {
        // SAFETY: the stream is alive.
        self.device().call(|driver| unsafe { driver.capture(self.own.handle) })
    }

    /// Calls `then` once the graph that is being captured, and all that were made from it, have been
    /// destroyed and have run. That is never, if the driver cannot tell.
    pub(crate) fn after_graph(&self, capture: Capture, then: impl FnOnce() + Send + 'static) {
        let then = Box::into_raw(Box::<HostFunction>::new(Box::new(then)));
        // SAFETY: the graph lasts as long as its capture, and the driver takes the box over.
        let _ = self.device().call(|driver| unsafe { driver.after_graph(capture.graph, then) });
    }

    /// The stand-in, during a capture that began here.
    pub(super) fn stand_in<'a>(
        &self,
        state: &'a State,
        driver: &dyn Driver,
    ) -> Call<Option<&'a Arc<OwnedStream>>> {
        let Some(id) = state.capture else { return Ok(None) };
        // SAFETY: the stream is alive.
        let is_ours = unsafe {
            match driver.capture(self.own.handle)? {
                Some(capture) => capture.id == id,
                None => driver.is_capturing(self.own.handle)?,
            }
        };
        if is_ours { Ok(state.stand_in.as_ref()) } else { Err(TAKEN_OVER.into()) }
    }

    pub(super) fn outside_capture(&self, driver: &dyn Driver, cause: &'static str) -> Call {
        // SAFETY: the stream is alive.
        match unsafe { driver.is_capturing(self.own.in_order())? } {
            true => Err(Error::fixed(ErrorKind::Invalid, cause).into()),
            false => Ok(()),
        }
    }

    /// Orders `later` after the work that `earlier` has now.
    fn join(&self, driver: &dyn Driver, later: &OwnedStream, earlier: &Arc<OwnedStream>) -> Call {
        let marker = DriverEvent::new(self.device(), self.id)?;
        marker.record(driver, earlier, Default::default())?;
        // SAFETY: both are streams of this device.
        unsafe { marker.hold_up(driver, later.handle).map(drop) }
    }

    /// Whether this stream may come into a capture.
    fn check_capturable(&self) -> Result<()> {
        match self.own.is_default() {
            true => Err(Error::invalid("a default stream cannot be captured: create a stream")),
            false if self.is_in_known_capture() => Err(Error::invalid(ALREADY)),
            false => Ok(()),
        }
    }

    pub(crate) fn announce_capture(&self) -> Result<()> {
        // Under the lock, so that it does not come between the steps of `enter_capture`.
        let _state = self.lock()?;
        if self.set_capturing(true) { Err(Error::invalid(ALREADY)) } else { Ok(()) }
    }

    pub(crate) fn end_announcement(&self) {
        self.set_capturing(false);
    }

    pub(crate) fn begin_capture(&self) -> Result<()> {
        // SAFETY: the stream is alive, and is neither a default one nor capturing.
        self.enter_capture(|driver| unsafe {
            driver.begin_capture(self.own.handle)?;
            driver.capture(self.own.handle).inspect_err(|_| {
                let _ = driver.end_capture(self.own.handle).map(|it| driver.destroy_graph(it));
            })
        })
    }

    /// Whether this stream can follow `source` in its capture, of which it may be a branch already.
    pub(crate) fn check_fork(&self, source: &Self, is_branch: bool) -> Result<()> {
        let device = |it: &Self| (it.device().abilities.vendor, it.device().abilities.ordinal);
        match device(self) == device(source) {
            true if is_branch => Ok(()),
            true => self.check_capturable(),
            false => Err(Error::invalid("a capture cannot fork to a queue of another device")),
        }
    }

    /// Comes into the capture of `source`, after what that has added to the graph.
    pub(crate) fn fork_from(&self, source: &Self) -> Result<()> {
        self.enter_capture(|driver| {
            // SAFETY: the stream is alive.
            let capture = unsafe { driver.capture(source.own.handle)? }.ok_or(BROKEN)?;
            self.edge(driver, source).map(|()| Some(capture))
        })
    }

    /// The same for a stream that is in that capture already.
    pub(crate) fn follow_in_graph(&self, source: &Self) -> Result<()> {
        self.device().call(|driver| self.edge(driver, source))
    }

    /// An event that is recorded in a capture stands for a place in the graph, so no marker has it.
    fn edge(&self, driver: &dyn Driver, source: &Self) -> Call {
        let event = driver.create_event()?;
        // SAFETY: both streams are alive and of this device, and nobody else has the event.
        unsafe {
            let recorded = driver.record(event, source.own.handle);
            let waited = recorded.and_then(|()| driver.wait(self.own.handle, event));
            let _ = driver.destroy_event(event);
            waited
        }
    }

    /// Hands the queue's order to the stand-in, and has `enter` put the stream into a capture.
    fn enter_capture(
        &self,
        enter: impl FnOnce(&dyn Driver) -> Call<Option<Capture>>,
    ) -> Result<()> {
        // Declared first, so that the last reference to one is not dropped under the lock.
        let markers: Vec<_>;
        let mut state = self.lock()?;
        self.check_capturable()?;
        let stand_in = match &state.stand_in {
            Some(stand_in) => stand_in.clone(),
            None => state.stand_in.insert(OwnedStream::create(self.device())?).clone(),
        };
        markers = state.markers.iter().filter_map(Weak::upgrade).collect();
        let id = self.device().call_here(|driver| {
            self.outside_capture(driver, ALREADY)?;
            state.catch_up(driver)?;
            // Where an event needs its stream, it could not be used during the capture.
            let mut pending: Vec<_> = (markers.iter())
                .filter_map(|marker| Some((marker.pending_on(&self.own)?, marker)))
                .collect();
            pending.sort_by_key(|&(order, _)| order);
            pending.iter().try_for_each(|(_, marker)| marker.move_to(driver, &stand_in))?;
            self.join(driver, &stand_in, &self.own)?;
            Ok(enter(driver)?.map_or(0, |capture| capture.id))
        })?;
        state.capture = Some(id);
        self.set_capturing(true);
        Ok(())
    }

    /// Joins `forks` into the capture that this thread began, ends it, and returns the executable
    /// graph. The outer error means that the streams have lost their order, and that somebody else
    /// may have the graph.
    pub(crate) fn end_capture(&self, forks: &[&Self]) -> Result<Result<Executable>> {
        // All leave the capture in one driver call, and no record may come between that and this.
        // A stream is in one capture at most, so nobody else holds two of these locks.
        let streams = [self].into_iter().chain(forks.iter().copied());
        let mut all = streams.map(|it| Ok((it, it.lock()?))).collect::<Result<Vec<_>>>()?;
        let ended = self.device().call_here(|driver| {
            let stand_ins = (all.iter())
                .map(|(it, state)| Ok((it, it.stand_in(state, driver)?.ok_or(TAKEN_OVER)?)))
                .collect::<Call<Vec<_>>>()?;
            // SAFETY: the stream is alive, and the graph is ours until it is destroyed.
            let executable = self.device().call_here(|driver| unsafe {
                let joined = forks.iter().try_for_each(|fork| self.edge(driver, fork));
                let graph = driver.end_capture(self.own.handle)?;
                let executable = joined.and_then(|()| driver.instantiate(graph));
                let _ = driver.destroy_graph(graph);
                executable
            });
            let executable = executable.map(|handle| Executable(self.device().clone(), handle));
            let mut stand_ins = stand_ins.into_iter();
            stand_ins.try_for_each(|(it, stand_in)| it.join(driver, &it.own, stand_in))?;
            Ok(executable)
        });
        for (stream, state) in &mut all {
            state.capture = None;
            stream.set_capturing(false);
        }
        ended
    }

    pub(crate) fn launch(&self, graph: &Executable) -> Result<()> {
        let _state = self.lock()?;
        self.device().call(|driver| {
            self.outside_capture(driver, "a graph cannot be launched during a capture")?;
            // SAFETY: both are alive.
            unsafe { driver.launch(graph.1, self.own.handle) }
        })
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
