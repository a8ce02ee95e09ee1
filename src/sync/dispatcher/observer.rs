//! Observes a notification for jobs that all have to run again at each of its signals.
//!
//! It takes one of the dispatcher's threads from its first job until its last, and no longer, since
//! an observer makes every signal a system call.
//!
//! Whoever changes what a job waits for only has to signal, which a release may do (promise 6).

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use crate::sync::shim::Mutex;
use crate::sync::{Deadline, Notification, Os};
use crate::{Error, Result};

/// Runs after every signal, oldest job first, with no lock held. It returns the latest time at which
/// to run it again, or `None` when it has finished.
type Job = Box<dyn FnMut() -> Option<Deadline> + Send>;

pub struct Dispatcher {
    name: &'static str,
    pub notification: Arc<Notification<Os>>,
    /// Jobs that the thread has not seen yet. `None` if and only if no thread will look again.
    arrivals: Mutex<Option<Vec<Job>>>,
}

impl Dispatcher {
    pub fn new(name: &'static str, notification: Arc<Notification<Os>>) -> Arc<Self> {
        Arc::new(Self { name, notification, arrivals: Mutex::default() })
    }

    /// After an error, the job has been dropped and never ran.
    pub fn add(
        self: &Arc<Self>,
        job: impl FnMut() -> Option<Deadline> + Send + 'static,
    ) -> Result<()> {
        let mut arrivals = self.arrivals.lock();
        if let Some(jobs) = &mut *arrivals {
            jobs.push(Box::new(job));
            drop(arrivals);
            self.notification.signal();
            return Ok(());
        }
        let (this, name) = (self.clone(), self.name);
        super::spawn(move || this.serve())
            .map_err(|error| Error::new(error.kind(), format_args!("{name}: {error}")))?;
        *arrivals = Some(vec![Box::new(job)]);
        Ok(())
    }

    fn serve(&self) {
        let mut jobs = Vec::new();
        loop {
            let token = self.notification.begin_observe();
            let mut arrivals = self.arrivals.lock();
            jobs.extend(arrivals.take().into_iter().flatten());
            if jobs.is_empty() {
                return;
            }
            *arrivals = Some(Vec::new());
            drop(arrivals);
            let mut earliest = Deadline::NEVER;
            jobs.retain_mut(|job| {
                // Jobs run the user's callbacks and wakers. One that panics loses only itself.
                let again = catch_unwind(AssertUnwindSafe(job)).ok().flatten();
                again.map(|deadline| earliest = earliest.min(deadline)).is_some()
            });
            if !jobs.is_empty() {
                self.notification.wait_for_token(token, earliest);
            }
        }
    }
}
