//! The one way into a driver: it leaves the calling thread as it was, and remembers a fault.

use std::sync::{Arc, OnceLock};

use super::driver::{Abilities, Call, Driver};
use super::hold::Latch;
use super::monitor::Monitor;
use super::process::Visit;
use crate::sync::shim::Mutex;
use crate::{Error, Result};

#[derive(Debug)]
pub struct Device {
    driver: Arc<dyn Driver>,
    pub abilities: Abilities,
    fault: OnceLock<Error>,
    pub monitor: Monitor,
    /// Those that hold no stream at present.
    pub latches: Mutex<Vec<Latch>>,
}

impl Device {
    pub fn new(driver: Arc<dyn Driver>) -> Arc<Self> {
        Arc::new(Self {
            abilities: driver.abilities(),
            driver,
            fault: OnceLock::new(),
            monitor: Monitor::default(),
            latches: Mutex::new(Vec::new()),
        })
    }

    /// Makes driver calls. Once the device has faulted, it returns that fault in their place.
    pub fn call<T>(&self, calls: impl FnOnce(&dyn Driver) -> Call<T>) -> Result<T> {
        self.unless_faulted(|| self.entered(calls))
    }

    /// The same for a call that needs no device entered, and that no capture forbids.
    pub fn ask<T>(&self, call: impl FnOnce(&dyn Driver) -> Call<T>) -> Result<T> {
        self.unless_faulted(|| {
            let _visit = Visit::begin()?;
            call(&*self.driver)
        })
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
        let _ = self.entered(calls);
    }

    fn entered<T>(&self, calls: impl FnOnce(&dyn Driver) -> Call<T>) -> Call<T> {
        let _visit = Visit::begin()?;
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
