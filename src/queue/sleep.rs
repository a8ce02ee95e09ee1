//! A queue's side of a pool's sleep: the pool has to know of each queue that may touch its memory.

use super::Queue;
use crate::pool::{Door, Visit};
use crate::{Buffer, Result};

impl Queue {
    /// Has the sleep of the pool behind `door` wait for this queue. Its own pool's always does.
    #[inline]
    pub(super) fn list_at(&self, door: &Door) {
        if !std::ptr::eq(door, &*self.pool.core.door) {
            door.list(self.now());
        }
    }

    /// Keeps that pool from sleeping ahead of the work that is enqueued while the result lives.
    pub(crate) fn visit<'a>(&self, door: &'a Door) -> Result<Visit<'a>> {
        door.enter().inspect(|_| self.list_at(door))
    }

    /// The same for the pool that `buffer` is from, if any.
    pub(crate) fn visit_to<'a>(&self, buffer: &'a Buffer) -> Result<Option<Visit<'a>>> {
        buffer.door().map(|door| self.visit(door)).transpose()
    }
}
