//! Memory from elsewhere, and telling its owner when nothing touches it any more.

use std::sync::{Arc, Weak};

use crate::backend::Slab;
use crate::pool::Site;
use crate::sync::shim::Ordering::{Acquire, Release};
use crate::sync::shim::{AtomicBool, Mutex};
use crate::timeline::{Frontier, Table, Tally};
use crate::{Deadline, Error, Notification, Os, Properties, Result};

pub struct External {
    pub slab: Slab,
    pub properties: Properties,
    /// The release job keeps the device, so that the last buffer does not take it down (promise 6).
    pub site: Weak<Site>,
    releaser: Arc<Notification<Os>>,
    end: Arc<End>,
}

/// Made along with the buffer, so that its release has only to fill it in (promise 6).
#[derive(Default)]
struct End {
    is_set: AtomicBool,
    /// The release takes the lock before it sets the flag, and the job after: neither waits.
    death: Mutex<Frontier>,
}

impl External {
    pub fn new(
        site: &Arc<Site>,
        (slab, properties): (Slab, Properties),
        done: impl FnOnce(Result<()>) + Send + 'static,
    ) -> Result<Self> {
        let end = Arc::<End>::default();
        let (theirs, device) = (end.clone(), site.clone());
        // Acquire: pairs with `release`.
        let death = move || theirs.is_set.load(Acquire).then(|| theirs.death.lock().clone());
        defer(site, death, move |result| {
            done(result);
            drop(device);
        })?;
        let releaser = site.releaser.notification.clone();
        Ok(Self { slab, properties, site: Arc::downgrade(site), releaser, end })
    }

    pub(super) fn release(&self, death: Frontier) {
        *self.end.death.lock() = death;
        // Release: pairs with the job in `new`.
        self.end.is_set.store(true, Release);
        self.releaser.signal();
    }
}

/// Calls `done` on the device's release thread, once `death` gives a frontier and each point of
/// that has completed or failed. It gets the first failure.
pub fn defer(
    site: &Site,
    death: impl Fn() -> Option<Frontier> + Send + 'static,
    done: impl FnOnce(Result<()>) + Send + 'static,
) -> Result<()> {
    let (notification, mut done) = (site.releaser.notification.clone(), Some(done));
    site.releaser.add(move || {
        let Some(death) = death() else { return Some(Deadline::NEVER) };
        let mut result = Ok(());
        for point in death.points() {
            let Some(slot) = Table::slot(point.timeline()) else {
                result = Err(Error::invalid("nobody can signal this timeline"));
                continue;
            };
            match slot.reached(point.epoch()) {
                Ok(false) => {
                    slot.watch(point.epoch(), &notification);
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
