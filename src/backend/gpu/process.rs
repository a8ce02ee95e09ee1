//! Keeps calls away from a driver that the process has lost, by forking or by exiting.

use std::ffi::c_int;
use std::sync::Once;
use std::time::{Duration, Instant};

use crate::sync::Visits;
use crate::sync::shim::thread;
use crate::{Error, ErrorKind, Result};

static VISITS: Visits = Visits::new();
const EXITING: u32 = Visits::FLAGS[0];
const FORKED: u32 = Visits::FLAGS[1];

/// How long an exit waits for calls in flight. One that waits for the device could take for ever.
const GRACE: Duration = Duration::from_millis(200);

unsafe extern "C" {
    safe fn atexit(handler: extern "C" fn()) -> c_int;
    #[cfg(unix)]
    safe fn pthread_atfork(
        prepare: Option<extern "C" fn()>,
        parent: Option<extern "C" fn()>,
        child: Option<extern "C" fn()>,
    ) -> c_int;
}

/// Call after a driver is initialised: exit handlers run last to first, so ours precedes its own.
pub fn guard(once: &Once) {
    extern "C" fn exiting() {
        let start = Instant::now();
        VISITS.raise(EXITING);
        while !VISITS.have_ended() && start.elapsed() < GRACE {
            thread::sleep(Duration::from_micros(100));
        }
    }
    #[cfg(unix)]
    extern "C" fn forked() {
        // The parent's other threads, and so their visits, do not exist here.
        VISITS.reset_to(FORKED);
    }
    once.call_once(|| {
        atexit(exiting);
        #[cfg(unix)]
        pthread_atfork(None, None, Some(forked));
    });
}

/// Fails if the driver is lost. It takes no lock, since a child may inherit one that is held.
#[inline]
pub fn check() -> Result<()> {
    verdict(VISITS.state())
}

#[inline]
fn verdict(state: u32) -> Result<()> {
    let cause = match state {
        ..EXITING => return Ok(()),
        EXITING..FORKED => "the process is exiting, and the GPU driver with it",
        FORKED.. => "a GPU driver cannot be used in the child of a fork: exec, or fork earlier",
    };
    Err(Error::fixed(ErrorKind::Unavailable, cause))
}

/// A call into a driver, which an exit waits for.
#[derive(Debug)]
pub struct Visit(());

impl Visit {
    pub fn begin() -> Result<Self> {
        let state = VISITS.enter();
        let visit = Self(());
        verdict(state).map(|()| visit)
    }
}

impl Drop for Visit {
    fn drop(&mut self) {
        VISITS.leave();
    }
}
