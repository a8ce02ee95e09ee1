//! Buffers that are held by their address, for callers that have only pointers.

use std::any::Any;
use std::sync::Arc;

use super::{Buffer, Resolved, Shared};
use crate::pool::DeviceState;
use crate::{Error, ErrorKind, Result};

impl Buffer {
    /// Gives up this handle for its address, which keeps the buffer alive until it is passed to
    /// [`Queue::free_raw`](crate::Queue::free_raw). An empty buffer gives 0.
    ///
    /// # Errors
    ///
    /// [`Unsupported`](ErrorKind::Unsupported) if the buffer has no address, and
    /// [`Invalid`](ErrorKind::Invalid) if it is a view that starts inside its allocation or its
    /// address is held already. The handle is then dropped as usual.
    pub fn into_raw(self) -> Result<u64> {
        let device = match (self.resolve(), self.shared().device()) {
            _ if self.is_empty() => return Ok(0),
            (Resolved::Memory { slab, .. }, Some(device)) if slab.address().is_some() => device,
            _ => return Err(Error::fixed(ErrorKind::Unsupported, "the buffer has no address")),
        };
        if self.offset() != 0 {
            return Err(Error::invalid("only the start of an allocation can be held by address"));
        }
        if !device
            .raw
            .insert(self.address, &(Arc::clone(self.shared()) as Arc<dyn Any + Send + Sync>))
        {
            return Err(Error::invalid("the buffer is held by its address already"));
        }
        let address = self.address;
        // This is no free, so the home queue has no say in the death frontier because of it.
        drop(std::mem::ManuallyDrop::new(self).shared.take());
        Ok(address)
    }
}

impl Shared {
    /// What `address` holds. With `take`, it holds it no longer.
    pub fn by_address(device: &DeviceState, address: u64, take: bool) -> Result<Arc<Self>> {
        let found = if take { device.raw.take(address) } else { device.raw.get(address) };
        found.and_then(|shared| shared.downcast().ok()).ok_or_else(|| {
            let cause = match device.is_pooled(address) {
                true => "was already freed, or is not an address that `into_raw` gave",
                false => "is foreign: it lies in no pool of this device",
            };
            Error::new(ErrorKind::Invalid, format_args!("the pointer {address:#x} {cause}"))
        })
    }
}
