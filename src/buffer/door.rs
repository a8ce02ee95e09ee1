//! The door of the pool that a buffer's memory is from, which is shut while that pool sleeps.

use std::sync::Arc;

use super::{Backing, Buffer, Shared};
use crate::Result;
use crate::pool::Door;

impl Shared {
    /// `None` for memory from elsewhere, and for an empty buffer.
    pub fn door(&self) -> Option<&Arc<Door>> {
        match &self.backing {
            Backing::Transient(transient) => Some(&transient.door),
            _ => self.shard().map(|shard| &shard.door),
        }
    }
}

impl Buffer {
    #[inline]
    pub(crate) fn door(&self) -> Option<&Arc<Door>> {
        match self.shared.get() {
            Some(shared) => shared.door(),
            None => self.allocation.shard().map(|shard| &shard.door),
        }
    }

    #[inline]
    pub(crate) fn check_awake(&self) -> Result<()> {
        self.door().map_or(Ok(()), |door| door.check())
    }
}
