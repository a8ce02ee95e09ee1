//! Memory from elsewhere, and telling its owner when nothing touches it any more.

use std::sync::{Arc, Weak};

use crate::backend::Slab;
use crate::pool::DeviceState;
use crate::sync::Job;
use crate::sync::shim::Mutex;
use crate::timeline::{Frontier, Table, Tally};
use crate::{Deadline, Error, Properties, Result};

pub struct External {
    pub slab: Slab,
    pub properties: Properties,
    /// The release job keeps the device, so that the last buffer does not take it down (promise 6).
    pub device: Weak<DeviceState>,
    releaser: Job,
    /// Made along with the buffer, so that its release has only to fill it in (promise 6). The
    /// release takes the lock before it posts the job, and the job after: neither waits.
    death: Arc<Mutex<Frontier>>,
}

impl External {
    pub fn new(
        device: &Arc<DeviceState>,
        (slab, properties): (Slab, Properties),
        done: impl FnOnce(Result<()>) + Send + 'static,
    ) -> Result<Self> {
        let death = Arc::<Mutex<Frontier>>::default();
        let (theirs, kept) = (death.clone(), device.clone());
        let done = move |result| {
            done(result);
            drop(kept);
        };
        let releaser = defer(move || theirs.lock().clone(), done)?;
        Ok(Self { slab, properties, device: Arc::downgrade(device), releaser, death })
    }

    pub(super) fn release(&self, death: Frontier) {
        *self.death.lock() = death;
        self.releaser.post();
    }
}

/// A job that calls `done`, once it has been posted and each point that `death` then gives has
/// completed or failed. `done` gets the first failure.
pub fn defer(
    death: impl Fn() -> Frontier + Send + 'static,
    done: impl FnOnce(Result<()>) + Send + 'static,
) -> Result<Job> {
    let mut done = Some(done);
    Job::new(move |job| {
        let mut result = Ok(());
        for point in death().points() {
            let Some(slot) = Table::slot(point.timeline()) else {
                result = Err(Error::invalid("nobody can signal this timeline"));
                continue;
            };
            match slot.reached(point.epoch()) {
                Ok(false) => {
                    slot.post_when(point.epoch(), job);
                    slot.driver().inspect(|driver| driver.arm(point.epoch(), &Tally::default()));
                    return Some(Deadline::NEVER);
                }
                reached => result = result.and(reached.map(drop)),
            }
        }
        done.take()?(result);
        None
    })
}
