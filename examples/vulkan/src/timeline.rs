//! A timeline semaphore that counts one stream's batches, and those who wait to hear of it.

use std::fmt;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::AtomicU64;
use std::sync::{Arc, Mutex};

use ash::vk;
use fencepool::backend::Completion;
use fencepool::{Error, Result};

use crate::context::{Context, failed};

pub struct Timeline {
    pub context: Arc<Context>,
    pub semaphore: vk::Semaphore,
    /// The last batch that was enqueued, and the last that the driver has. Both change under the
    /// scheduler's lock.
    pub enqueued: AtomicU64,
    pub submitted: AtomicU64,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    retired: u64,
    /// The first batch that will never be seen to complete, and why.
    failure: Option<(u64, Error)>,
    waiters: Vec<(u64, Completion)>,
}

impl State {
    fn check(&self, value: u64) -> Result<()> {
        match &self.failure {
            Some((from, error)) if value >= *from => Err(error.clone()),
            _ => Ok(()),
        }
    }

    fn outcome(&self, value: u64) -> Option<Result<()>> {
        if value <= self.retired { Some(Ok(())) } else { self.check(value).err().map(Err) }
    }
}

impl Timeline {
    pub fn new(context: &Arc<Context>) -> Result<Arc<Self>> {
        let mut kind =
            vk::SemaphoreTypeCreateInfo::default().semaphore_type(vk::SemaphoreType::TIMELINE);
        let info = vk::SemaphoreCreateInfo::default().push_next(&mut kind);
        // SAFETY: the device is alive, and has timeline semaphores.
        let semaphore = unsafe { context.device.create_semaphore(&info, None) };
        Ok(Arc::new(Self {
            context: context.clone(),
            semaphore: semaphore.map_err(failed("vkCreateSemaphore"))?,
            enqueued: 0.into(),
            submitted: 0.into(),
            state: Mutex::default(),
        }))
    }

    /// The error, if that batch has failed.
    pub fn check(&self, value: u64) -> Result<()> {
        self.state.lock().unwrap().check(value)
    }

    pub fn is_reached(&self, value: u64) -> Result<bool> {
        self.check(value)?;
        // SAFETY: the semaphore is alive.
        let now = unsafe { self.context.device.get_semaphore_counter_value(self.semaphore) };
        Ok(now.map_err(failed("vkGetSemaphoreCounterValue"))? >= value)
    }

    /// Fails a batch and all after it. Waiters hear of that at the next `tell`.
    pub fn fail(&self, value: u64, error: Error) {
        let state = &mut *self.state.lock().unwrap();
        if state.check(value).is_ok() {
            state.failure = Some((value, error));
        }
    }

    /// Blocks until a batch that was submitted has ended.
    pub fn retire(&self, value: u64) {
        let (semaphores, values) = ([self.semaphore], [value]);
        let info = vk::SemaphoreWaitInfo::default().semaphores(&semaphores).values(&values);
        // SAFETY: the semaphore is alive.
        match unsafe { self.context.device.wait_semaphores(&info, u64::MAX) } {
            Ok(()) => self.state.lock().unwrap().retired = value,
            Err(code) => self.fail(value, failed("vkWaitSemaphores")(code)),
        }
    }

    pub fn notify(&self, value: u64, done: Completion) {
        let mut state = self.state.lock().unwrap();
        let Some(outcome) = state.outcome(value) else { return state.waiters.push((value, done)) };
        drop(state);
        done(outcome);
    }

    /// Tells the waiters whose batches have ended. They may call back, so no lock may be held.
    pub fn tell(&self) {
        let (mut state, mut ended) = (self.state.lock().unwrap(), Vec::new());
        for (value, done) in std::mem::take(&mut state.waiters) {
            match state.outcome(value) {
                Some(outcome) => ended.push((done, outcome)),
                None => state.waiters.push((value, done)),
            }
        }
        drop(state);
        for (done, outcome) in ended {
            // One that panics must not take the others with it.
            let _ = catch_unwind(AssertUnwindSafe(|| done(outcome)));
        }
    }
}

impl Drop for Timeline {
    fn drop(&mut self) {
        // SAFETY: each batch that signals it or waits for it held this until it ended.
        unsafe { self.context.device.destroy_semaphore(self.semaphore, None) };
    }
}

impl fmt::Debug for Timeline {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.semaphore.fmt(f)
    }
}
