//! A stream that is a thread.

use std::any::Any;
use std::collections::VecDeque;
use std::fmt;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Weak};

use crate::backend::stream::{NOT_ITS_STREAM, tell};
use crate::backend::{Completion, Marker, Stream};
use crate::sync::shim::{Condvar, Mutex, thread};
use crate::{Error, ErrorKind, Result};

/// Set once, to how something ended.
#[derive(Default)]
struct Latch {
    state: Mutex<(Option<Result<()>>, Vec<Completion>)>,
    set: Condvar,
}

impl Latch {
    fn set(&self, result: Result<()>) {
        let (_, waiting) =
            std::mem::replace(&mut *self.state.lock(), (Some(result.clone()), Vec::new()));
        self.set.notify_all();
        waiting.into_iter().for_each(|done| tell(done, result.clone()));
    }

    fn get(&self) -> Option<Result<()>> {
        self.state.lock().0.clone()
    }

    fn wait(&self) -> Result<()> {
        let state = self.set.wait_while(self.state.lock(), |state| state.0.is_none());
        state.0.clone().unwrap_or(Ok(()))
    }
}

/// Its latest recording, and the worker that made it.
struct HostMarker(Mutex<Arc<Latch>>, Weak<(Mutex<Jobs>, Condvar)>);

// SAFETY: a latch is set by the worker after the jobs before it, and its lock carries their writes.
unsafe impl Marker for HostMarker {
    fn query(&self) -> Result<bool> {
        self.0.lock().get().transpose().map(|set| set.is_some())
    }

    fn notify(self: Arc<Self>, done: Completion) {
        let latch = self.0.lock().clone();
        let mut state = latch.state.lock();
        match state.0.clone() {
            Some(result) => {
                drop(state);
                done(result);
            }
            None => state.1.push(done),
        }
    }
}

enum Job {
    Run(Box<dyn FnOnce() -> Result<()> + Send>),
    Set(Arc<Latch>),
    Wait(Arc<Latch>),
}

#[derive(Default)]
struct Jobs {
    waiting: VecDeque<Job>,
    /// The thread is inside a closure or a wait.
    busy: bool,
    started: bool,
    dropped: bool,
    /// After a failure, closures are skipped and markers report it.
    error: Option<Error>,
}

#[derive(Default)]
pub struct Worker(Arc<(Mutex<Jobs>, Condvar)>);

impl Worker {
    pub fn run(&self, work: Box<dyn FnOnce() -> Result<()> + Send>) -> Result<()> {
        self.push(Job::Run(work))
    }

    fn push(&self, job: Job) -> Result<()> {
        let mut jobs = self.0.0.lock();
        if let Job::Set(latch) = &job
            && jobs.waiting.is_empty()
            && !jobs.busy
        {
            // The latch is new, so setting it calls nobody.
            latch.set(jobs.error.clone().map_or(Ok(()), Err));
            return Ok(());
        }
        if !jobs.started {
            let shared = self.0.clone();
            let thread =
                thread::Builder::new().name("fencepool-queue".into()).spawn(move || serve(&shared));
            thread.map_err(|error| {
                Error::new(
                    ErrorKind::Failed,
                    format_args!("cannot start a queue's thread: {error}"),
                )
            })?;
            jobs.started = true;
        }
        jobs.waiting.push_back(job);
        self.0.1.notify_one();
        Ok(())
    }
}

fn serve((jobs, arrived): &(Mutex<Jobs>, Condvar)) {
    let mut error = None;
    loop {
        let mut guard = jobs.lock();
        (guard.busy, guard.error) = (false, error.clone());
        let idle = |jobs: &mut Jobs| jobs.waiting.is_empty() && !jobs.dropped;
        let mut guard = arrived.wait_while(guard, idle);
        let Some(job) = guard.waiting.pop_front() else { return };
        guard.busy = !matches!(job, Job::Set(_));
        drop(guard);
        let so_far = error.clone().map_or(Ok(()), Err);
        let outcome = catch_unwind(AssertUnwindSafe(|| match job {
            Job::Run(work) => so_far.and_then(|()| work()),
            Job::Wait(latch) => so_far.and_then(|()| latch.wait()),
            Job::Set(latch) => {
                latch.set(so_far);
                Ok(())
            }
        }));
        error = error.or(outcome.unwrap_or_else(|panic| Err(panicked(panic))).err());
    }
}

fn panicked(panic: Box<dyn Any + Send>) -> Error {
    let text = panic.downcast_ref::<String>().map(String::as_str).or(panic.downcast_ref().copied());
    let text = text.unwrap_or("no message");
    let error =
        Error::new(ErrorKind::Failed, format_args!("a closure on the queue panicked: {text}"));
    // Its drop is the user's code too.
    std::mem::forget(catch_unwind(AssertUnwindSafe(|| drop(panic))));
    error
}

fn ours(marker: &dyn Marker) -> Result<&HostMarker> {
    let foreign = Error::fixed(ErrorKind::Unsupported, "the marker is another backend's");
    (marker as &dyn Any).downcast_ref().ok_or(foreign)
}

// SAFETY: one lock orders the jobs, and one thread runs them.
unsafe impl Stream for Worker {
    fn marker(&self) -> Result<Arc<dyn Marker>> {
        Ok(Arc::new(HostMarker(Mutex::default(), Arc::downgrade(&self.0))))
    }

    fn record(&self, marker: &dyn Marker) -> Result<()> {
        let (marker, latch) = (ours(marker)?, Arc::<Latch>::default());
        if marker.1.as_ptr() != Arc::as_ptr(&self.0) {
            return Err(NOT_ITS_STREAM);
        }
        self.push(Job::Set(latch.clone()))?;
        *marker.0.lock() = latch;
        Ok(())
    }

    fn wait(&self, marker: &dyn Marker) -> Result<()> {
        let latch = ours(marker)?.0.lock().clone();
        if matches!(latch.get(), Some(Ok(()))) { Ok(()) } else { self.push(Job::Wait(latch)) }
    }

    fn hold(&self) -> Result<Completion> {
        let latch = Arc::<Latch>::default();
        self.push(Job::Wait(latch.clone()))?;
        Ok(Box::new(move |result| latch.set(result)))
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        self.0.0.lock().dropped = true;
        self.0.1.notify_one();
    }
}

impl fmt::Debug for Worker {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Worker").finish_non_exhaustive()
    }
}

impl fmt::Debug for HostMarker {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("HostMarker").finish_non_exhaustive()
    }
}
