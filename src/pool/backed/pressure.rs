//! The callback through which a request that finds no room asks the program for some.

use std::cell::Cell;
use std::fmt;
use std::sync::Arc;

use crate::sync::shim::{Mutex, thread_local};
use crate::{Error, Result, Shortage};

#[derive(Clone)]
pub struct Relief(pub Arc<dyn Fn(&Shortage) + Send + Sync>);

/// Empty for a pool that was built with no callback, which so has no lock to take.
pub struct Pressure(Option<Mutex<Option<Relief>>>);

thread_local! {
    #[allow(clippy::missing_const_for_thread_local, reason = "the models' macros have no such form")]
    static IS_RELIEVING: Cell<bool> = Cell::new(false);
}

/// Marks its thread as in a callback, until it is dropped by a return or a panic.
struct Relieving;

impl Drop for Relieving {
    fn drop(&mut self) {
        IS_RELIEVING.with(|it| it.set(false));
    }
}

impl Pressure {
    pub fn new(relief: Option<Relief>) -> Self {
        Self(relief.map(|relief| Mutex::new(Some(relief))))
    }

    pub fn has_callback(&self) -> bool {
        self.0.is_some()
    }

    /// Fails if this thread is in a callback, which would otherwise be entered a second time.
    pub fn check_may_wait(&self) -> Result<()> {
        match self.has_callback() && IS_RELIEVING.with(Cell::get) {
            true => Err(Error::invalid(
                "a pressure callback cannot wait for memory: have it only release, or call `acquire`",
            )),
            false => Ok(()),
        }
    }

    /// The caller holds no lock.
    pub fn relieve(&self, shortage: &Shortage) {
        let Some(relief) = self.0.as_ref().and_then(|relief| relief.lock().clone()) else { return };
        IS_RELIEVING.with(|it| it.set(true));
        let _relieving = Relieving;
        relief.0(shortage);
    }

    /// Drops the callback, which may own the very buffers that a pool waits for as it closes.
    pub fn end(&self) {
        drop(self.0.as_ref().and_then(|relief| relief.lock().take()));
    }
}

impl fmt::Debug for Relief {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a callback")
    }
}
