//! Orders each use of a typed buffer after the uses that it conflicts with, as cudarc requires.
//!
//! The pool is told of a use before its work is enqueued, and never hears when that has happened.
//! So a later use on another stream waits for all that the earlier stream has by then.

use std::sync::{Arc, Weak};

use super::home::Stay;
use super::lent::Lent;
use crate::queue::capture::Kept;
use crate::sync::shim::Mutex;
use crate::{Error, Queue, Result};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Access {
    Read,
    Write,
}

#[derive(Clone, Debug)]
pub enum User {
    Queue(Arc<Stay>),
    Lent(Arc<Lent>),
}

impl User {
    pub fn queue(&self) -> &Queue {
        match self {
            Self::Queue(stay) => &stay.queue,
            Self::Lent(lent) => &lent.queue,
        }
    }

    fn is(&self, other: &Self) -> bool {
        std::ptr::eq(self.queue(), other.queue())
    }
}

#[derive(Debug)]
pub struct Uses {
    /// At first the queue that allocated, so that every use is ordered after the birth.
    writer: User,
    /// The others that have read since, each of which is ordered after that write.
    readers: Vec<User>,
    /// Every stream without a queue that it has been on. Their events are borrowed from here.
    pub lent: Vec<Arc<Lent>>,
    /// The capture that it is in, while that lasts, and what the graph does with it.
    captured: Option<(Weak<Mutex<Kept>>, Access)>,
    /// Last, because the home queue has to outlast the references in `lent`.
    _home: Arc<Stay>,
}

impl Uses {
    pub fn new(home: &Arc<Stay>) -> Self {
        let writer = User::Queue(home.clone());
        Self { writer, readers: Vec::new(), lent: Vec::new(), captured: None, _home: home.clone() }
    }

    /// Orders the user's later work after the earlier uses that conflict with it.
    pub fn order(&mut self, user: &User, access: Access) -> Result<()> {
        let follow = |other: &User| user.queue().order_after(other.queue().now());
        let has_read = self.readers.iter().any(|reader| reader.is(user));
        if !has_read && !self.writer.is(user) {
            follow(&self.writer)?;
            self.readers.push(user.clone());
        }
        if access == Access::Write {
            if has_read {
                // The writer may have read it since.
                follow(&self.writer)?;
            }
            self.readers.iter().try_for_each(follow)?;
            self.readers.clear();
            self.writer = user.clone();
        }
        Ok(())
    }

    /// Notes a use in `capture`, or outside any. Returns whether that is news to the graph.
    pub fn join(&mut self, capture: Option<&Arc<Mutex<Kept>>>, access: Access) -> Result<bool> {
        let present = self.captured.as_ref().filter(|(kept, _)| kept.strong_count() > 0);
        if let Some((kept, before)) = present {
            let same = capture.is_some_and(|capture| Arc::as_ptr(capture) == kept.as_ptr());
            if !same && access.max(*before) == Access::Write {
                return Err(Error::invalid(
                    "the buffer is in a capture, and a capture covers only one queue",
                ));
            }
            if same && access <= *before {
                return Ok(false);
            }
        }
        let Some(capture) = capture else { return Ok(false) };
        self.captured = Some((Arc::downgrade(capture), access));
        Ok(true)
    }
}
