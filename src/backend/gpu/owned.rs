//! A stream's handle, together with whatever keeps it valid.

use std::any::Any;
use std::mem::{self, ManuallyDrop};
use std::sync::Arc;

use super::device::Device;
use super::driver::Handle;
use super::hold;
use crate::{Error, Result};

/// What both drivers call the default stream that differs by thread.
const PER_THREAD: usize = 2;
/// The explicit name of the null stream, which some releases of HIP take for a pointer.
const LEGACY: usize = 1;

#[derive(Debug)]
pub struct OwnedStream {
    pub device: Arc<Device>,
    pub handle: Handle,
    owner: Owner,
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
        Ok(Arc::new(Self { device: device.clone(), handle, owner: Owner::This }))
    }

    /// # Safety
    ///
    /// `handle` is a stream of `device`, and lasts as long as `owner`, or else as the result.
    pub unsafe fn borrow(
        device: &Arc<Device>,
        handle: Handle,
        owner: Option<Arc<dyn Any + Send + Sync>>,
    ) -> Result<Arc<Self>> {
        let handle = match handle.0.addr() {
            PER_THREAD => {
                return Err(Error::invalid(
                    "the per-thread default stream cannot be a queue, because other threads \
                     cannot record events on it: create a stream",
                ));
            }
            LEGACY => Handle(std::ptr::null_mut()),
            _ => handle,
        };
        let owner = owner.map_or(Owner::User, Owner::Shared);
        Ok(Arc::new(Self { device: device.clone(), handle, owner }))
    }

    /// Whether its work goes into a graph, by one query. The null stream cannot be captured.
    pub fn is_capturing(&self) -> Result<bool> {
        // SAFETY: the stream is alive.
        Ok(!self.handle.0.is_null()
            && self.device.ask(|it| unsafe { it.is_capturing(self.handle) })?)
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
