//! The deadline of a callback or a future, which has no thread of its own to keep it.

use std::sync::Arc;

use super::shared::{Key, Shared, TIMED_OUT};
use crate::Result;
use crate::sync::Job;

/// Times a waiter out when its job is posted. Dropping it ends the job.
///
/// Making it is the step that can fail, so that comes before the waiter is registered.
#[derive(Debug)]
pub struct Alarm(Job);

impl Alarm {
    pub fn new(shared: &Arc<Shared>, key: Key) -> Result<Self> {
        let shared = Arc::downgrade(shared);
        let job = Job::new(move |_| {
            shared.upgrade()?.cut_short(key, TIMED_OUT);
            None
        });
        job.map(Self)
    }

    pub fn job(&self) -> Job {
        self.0
    }
}

impl Drop for Alarm {
    fn drop(&mut self) {
        self.0.cancel();
    }
}
