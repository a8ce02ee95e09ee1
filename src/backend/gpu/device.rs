//! The one way into a driver: it leaves the calling thread as it was, and remembers a fault.

use std::sync::{Arc, OnceLock};

use super::driver::{Abilities, Call, Driver};
use super::hold::Latch;
use super::monitor::Monitor;
use super::process::Visit;
use crate::sync::shim::Ordering::Relaxed;
use crate::sync::shim::{AtomicU64, Mutex};
use crate::{Error, ErrorKind, Result};

#[derive(Debug)]
pub struct Device {
    driver: Arc<dyn Driver>,
    pub abilities: Abilities,
    fault: OnceLock<Error>,
    /// Bytes that a pool has given back, and that the driver has yet to get.
    postponed: AtomicU64,
    pub monitor: Monitor,
    /// Those that hold no stream at present.
    pub latches: Mutex<Vec<Latch>>,
}

impl Device {
    pub fn new(driver: Arc<dyn Driver>) -> Result<Arc<Self>> {
        Ok(Arc::new(Self {
            abilities: sparing_errors(&*driver, || Ok(driver.abilities()))?,
            driver,
            fault: OnceLock::new(),
            postponed: AtomicU64::new(0),
            monitor: Monitor::default(),
            latches: Mutex::new(Vec::new()),
        }))
    }

    /// Makes driver calls. Once the device has faulted, it returns that fault in their place.
    pub fn call<T>(&self, calls: impl FnOnce(&dyn Driver) -> Call<T>) -> Result<T> {
        self.unless_faulted(|| sparing_errors(&*self.driver, || self.entered(calls)))
    }

    /// The same for calls that have to be this thread's, as those that begin and end a capture do.
    pub fn call_here<T>(&self, calls: impl FnOnce(&dyn Driver) -> Call<T>) -> Result<T> {
        self.unless_faulted(|| {
            let _visit = Visit::begin()?;
            self.entered(calls)
        })
    }

    /// The same for a call that needs no device entered, and that no capture forbids.
    pub fn ask<T>(&self, call: impl FnOnce(&dyn Driver) -> Call<T>) -> Result<T> {
        self.unless_faulted(|| sparing_errors(&*self.driver, || call(&*self.driver)))
    }

    /// Lets this device's kernels touch the slabs of `owner`.
    pub fn reach_peer(&self, owner: &Self) -> Result<()> {
        self.call(|driver| driver.reach_peer(&*owner.driver))
    }

    pub fn postpone(&self, bytes: i64) {
        // It wraps, so a negative number subtracts.
        self.postponed.fetch_add(bytes as u64, Relaxed);
    }

    pub fn postponed(&self) -> u64 {
        self.postponed.load(Relaxed)
    }

    fn unless_faulted<T>(&self, calls: impl FnOnce() -> Call<T>) -> Result<T> {
        if let Some(fault) = self.fault.get() {
            return Err(fault.clone());
        }
        calls().map_err(|refusal| match refusal.sticky {
            true => self.fault.get_or_init(|| refusal.error).clone(),
            false => refusal.error,
        })
    }

    /// Destroys something, fault or no fault. What the driver will not take back is leaked.
    pub fn tidy(&self, calls: impl FnOnce(&dyn Driver) -> Call) {
        let _ = sparing_errors(&*self.driver, || self.entered(calls));
    }

    fn entered<T>(&self, calls: impl FnOnce(&dyn Driver) -> Call<T>) -> Call<T> {
        let driver = &*self.driver;
        let device = driver.enter()?;
        // Without this, a capture in global mode on any thread would be broken by a query.
        let result = driver.relax().and_then(|mode| {
            let result = calls(driver);
            driver.restrict(mode);
            result
        });
        driver.leave(device);
        result
    }
}

/// HIP keeps one error for each thread, and has no call to put one back. While the user has one
/// to read, the calls are made on another thread.
fn sparing_errors<T>(driver: &dyn Driver, calls: impl FnOnce() -> Call<T>) -> Call<T> {
    struct Lent<T>(T);
    // SAFETY: the calls of this module touch nothing that belongs to a thread, apart from those
    // of `call_here`. Their owner waits meanwhile.
    unsafe impl<T> Send for Lent<T> {}

    let _visit = Visit::begin()?;
    if !driver.has_unread_error() {
        return calls();
    }
    let calls = Lent(calls);
    let run = move || Lent({ calls }.0());
    std::thread::scope(|threads| {
        let thread = std::thread::Builder::new().name("fencepool-call".into());
        let thread = thread.spawn_scoped(threads, run).map_err(|cause| {
            Error::new(ErrorKind::Failed, format_args!("cannot start a thread: {cause}"))
        })?;
        thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)).0
    })
}
