//! The pools that a graph has memory of, none of which may sleep while it is launched.

use std::sync::Arc;

use crate::pool::Door;
use crate::{Buffer, Queue, Result};

pub struct Doors(Vec<Arc<Door>>);

impl Doors {
    pub fn of<'a>(buffers: impl Iterator<Item = &'a Buffer>) -> Self {
        let mut doors = Vec::new();
        for door in buffers.filter_map(Buffer::door) {
            if !doors.iter().any(|known| Arc::ptr_eq(known, door)) {
                doors.push(door.clone());
            }
        }
        Self(doors)
    }

    /// Runs `enqueue`, unless one of the pools sleeps. A later sleep waits for that work of `queue`.
    pub fn visit(&self, queue: &Queue, enqueue: impl FnOnce() -> Result<()>) -> Result<()> {
        visit_each(&self.0, queue, enqueue)
    }
}

/// Recursion keeps the visits on the stack, so that a launch allocates nothing.
fn visit_each(
    doors: &[Arc<Door>],
    queue: &Queue,
    enqueue: impl FnOnce() -> Result<()>,
) -> Result<()> {
    let Some((door, rest)) = doors.split_first() else { return enqueue() };
    let _visit = queue.visit(door)?;
    visit_each(rest, queue, enqueue)
}
