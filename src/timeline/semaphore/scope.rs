//! Which queues may use a semaphore.

use std::sync::{Arc, Weak};

use crate::{Error, Result};

/// Tells a device or a queue from every other, and says nothing else about it. It is an address, which
/// the weak reference keeps from being reused.
pub struct Identity(Weak<dyn Send + Sync>);

impl Identity {
    pub fn of(owner: Arc<dyn Send + Sync>) -> Self {
        Self(Arc::downgrade(&owner))
    }

    fn is<T: ?Sized>(&self, other: &Arc<T>) -> bool {
        std::ptr::addr_eq(self.0.as_ptr(), Arc::as_ptr(other))
    }
}

pub struct Scope {
    pub device: Identity,
    /// Empty for all of the device's.
    pub queues: Vec<Identity>,
}

impl Scope {
    pub fn admits<D: ?Sized, Q>(&self, device: &Arc<D>, queue: &Arc<Q>) -> Result<()> {
        if !self.device.is(device) {
            return Err(Error::invalid("the queue is not on the semaphore's device"));
        }
        if self.queues.is_empty() || self.queues.iter().any(|listed| listed.is(queue)) {
            return Ok(());
        }
        Err(Error::invalid("the queue is not one of those that the semaphore was made for"))
    }
}
