//! A stream's handle, together with whatever keeps it valid.
//!
//! Only one thread can name a *per-thread* default stream. Every other reaches it through the legacy
//! stream, where work starts after all that the blocking streams have so far, this one among them,
//! and ahead of all that they get later.

use std::any::Any;
use std::cell::Cell;
use std::mem::{self, ManuallyDrop};
use std::sync::Arc;

use super::device::Device;
use super::driver::{Driver, Handle};
use super::hold;
use super::monitor::Place;
use crate::{Error, Result};

/// What both drivers call the default stream that differs by thread.
const PER_THREAD: usize = 2;
/// The explicit name of the null stream, which some releases of HIP take for a pointer.
const LEGACY: usize = 1;

#[derive(Debug)]
pub struct OwnedStream {
    pub device: Arc<Device>,
    pub handle: Handle,
    /// Whose per-thread stream it is, if it is one.
    thread: Option<u64>,
    owner: Owner,
}

/// A number that no other thread ever has. Unlike `thread::current`, it works while one exits.
fn this_thread() -> u64 {
    thread_local!(static NUMBER: Cell<Option<u64>> = const { Cell::new(None) });
    let number = NUMBER.get().unwrap_or_else(Place::new_stream);
    NUMBER.set(Some(number));
    number
}

#[derive(Debug)]
enum Owner {
    This,
    /// An object that destroys the stream with its last reference.
    Shared(Arc<dyn Any + Send + Sync>),
    User,
}

impl OwnedStream {
    pub fn create(device: &Arc<Device>) -> Result<Arc<Self>> {
        let handle = device.call(|driver| driver.create_stream())?;
        Ok(Arc::new(Self { device: device.clone(), handle, thread: None, owner: Owner::This }))
    }

    /// # Safety
    ///
    /// `handle` is a stream of `device`, and lasts as long as `owner`, or else as the result.
    pub unsafe fn borrow(
        device: &Arc<Device>,
        handle: Handle,
        owner: Option<Arc<dyn Any + Send + Sync>>,
    ) -> Result<Arc<Self>> {
        let (handle, thread) = match handle.0.addr() {
            PER_THREAD if device.abilities.events_need_stream => {
                return Err(Error::invalid(
                    "this driver's per-thread default stream cannot be a queue, because its events \
                     would not outlast the thread: create a stream, or use the null stream",
                ));
            }
            PER_THREAD => (handle, Some(this_thread())),
            LEGACY => (Handle(std::ptr::null_mut()), None),
            _ => (handle, None),
        };
        let owner = owner.map_or(Owner::User, Owner::Shared);
        Ok(Arc::new(Self { device: device.clone(), handle, thread, owner }))
    }

    pub fn is_per_thread(&self) -> bool {
        self.thread.is_some()
    }

    pub fn is_default(&self) -> bool {
        self.handle.0.is_null() || self.is_per_thread()
    }

    /// Whether `handle` names this stream on the calling thread.
    #[inline]
    pub fn is_here(&self) -> bool {
        self.thread.is_none_or(|thread| thread == this_thread())
    }

    /// Where the calling thread enqueues a record or a wait, for it to be in this stream's order.
    pub fn in_order(&self) -> Handle {
        if self.is_here() { self.handle } else { Handle(std::ptr::null_mut()) }
    }

    /// Whether its work goes into a graph, by one query. The null stream cannot be captured.
    pub fn is_capturing(&self) -> Result<bool> {
        // SAFETY: the stream is alive.
        let ask = |driver: &dyn Driver| unsafe { driver.is_capturing(self.handle) };
        match self.thread {
            // Each context has one, so the driver needs to know which.
            Some(_) => self.device.call(ask),
            None => Ok(!self.handle.0.is_null() && self.device.ask(ask)?),
        }
    }
}

impl Drop for OwnedStream {
    fn drop(&mut self) {
        let (device, handle) = (self.device.clone(), self.handle);
        match mem::replace(&mut self.owner, Owner::User) {
            Owner::User => {}
            Owner::Shared(owner) => {
                // Its destructor calls the driver, so it runs with the device entered or not at all.
                let owner = ManuallyDrop::new(owner);
                device.tidy(|_| {
                    drop(ManuallyDrop::into_inner(owner));
                    Ok(())
                });
            }
            Owner::This => {
                let _ = hold::when_none(move || {
                    // SAFETY: this was its only owner, and the driver lets its work finish.
                    device.tidy(|driver| unsafe { driver.destroy_stream(handle) });
                    Ok(())
                });
            }
        }
    }
}
