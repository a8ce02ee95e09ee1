//! The threads that do what no caller's thread can: keep deadlines, call back, tear down and poll.
//!
//! Such work is a [`Job`], and runs when it has been posted or its deadline has come.
//!
//! 1. While some job is not running, a thread is idle and watches for it. So a post never has to
//!    start a thread, and a release may make one (promise 6). With no such job, idle threads end.
//! 2. Jobs start in the order in which they became due, each when the one before has returned or has
//!    run for [`STALL`]. So a burst of short jobs takes one thread, and a job that blocks keeps only
//!    its own.
//! 3. A job runs, and is dropped, with no lock held. It never runs twice at once.
//! 4. Whoever makes work due sooner signals, so no idle thread sleeps past it.
//!
//! There is one dispatcher for the process and not for each device, because a semaphore needs no
//! device, and a release may post while its device is being torn down.

mod mailbox;
mod schedule;
#[cfg(all(test, not(any(loom, shuttle))))]
mod tests;

use std::panic::{AssertUnwindSafe, catch_unwind};

use self::mailbox::Mailbox;
use self::schedule::{Schedule, Work};
use super::shim::{Mutex, global, thread};
use super::{Deadline, Notification, Os, Platform};
use crate::{Error, ErrorKind, Result};

/// After this many nanoseconds a job counts as blocked. That is far longer than any of the library's
/// own short jobs takes, and about ten times what it costs to start a thread.
const STALL: u64 = 1_000_000;
/// One to run the next job and one to watch meanwhile, so that a steady flow starts no thread.
const MOST_IDLE: usize = 2;

#[derive(Default)]
struct Shared {
    mailbox: Mailbox,
    changed: Notification<Os>,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    schedule: Schedule,
    /// Threads that are not in a job, counted from the moment that they are asked for.
    idle: usize,
    /// The running job that the next one waits for, and until when.
    lead: Option<(Job, Deadline)>,
    /// The process that those threads are in. The child of a fork has none of them.
    process: u32,
}

global!(SHARED: Shared = Shared::default());

/// Names a piece of work that the dispatcher holds. Once that has ended, calls do nothing.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Job {
    /// No other job has it, and it is not 0.
    serial: u64,
    /// Its place in the mailbox, which later jobs reuse.
    index: u32,
}

impl Job {
    /// Takes every step that allocates or can fail. `work` does not run until it is posted.
    ///
    /// It returns the latest time at which to run it again, or `None` when it has finished. One that
    /// panics has finished too.
    ///
    /// # Errors
    ///
    /// If no thread can start. `work` has then been dropped, and never ran.
    pub fn new(work: impl FnMut(Job) -> Option<Deadline> + Send + 'static) -> Result<Self> {
        let work = Work { run: Box::new(work), blocks: false };
        let mut state = SHARED.state.lock();
        state.keep_watch()?;
        Ok(state.schedule.add(work, &SHARED.mailbox))
    }

    /// Has it run soon, and see all that came before this call. Posts that come ahead of one run
    /// share it. It does not wait or allocate.
    pub fn post(self) {
        if SHARED.mailbox.post(self) {
            SHARED.changed.signal();
        }
    }

    /// Has it run by `deadline`. It takes a lock.
    pub fn post_at(self, deadline: Deadline) {
        let is_next = SHARED.state.lock().schedule.set_timer(self, deadline);
        if is_next {
            SHARED.changed.signal();
        }
    }

    /// Ends it. A run that is under way goes on, and is the last. It takes a lock.
    pub fn cancel(self) {
        let mut state = SHARED.state.lock();
        let work = state.schedule.remove(self, &SHARED.mailbox);
        let was_last = work.is_some() && !state.schedule.needs_watching();
        drop(state);
        if was_last {
            SHARED.changed.signal();
        }
    }
}

/// Runs `work` once, soon. It is expected to block, so the next job does not wait for it at all.
///
/// # Errors
///
/// As for [`Job::new`].
pub fn spawn(work: impl FnOnce() + Send + 'static) -> Result<()> {
    let mut work = Some(work);
    let run = move |_| {
        work.take()?();
        None
    };
    let work = Work { run: Box::new(run), blocks: true };
    let mut state = SHARED.state.lock();
    state.keep_watch()?;
    let job = state.schedule.add(work, &SHARED.mailbox);
    state.schedule.make_due(job);
    drop(state);
    SHARED.changed.signal();
    Ok(())
}

impl State {
    /// Rule 1.
    fn keep_watch(&mut self) -> Result<()> {
        let process = std::process::id();
        if self.process != process {
            (self.process, self.idle, self.lead) = (process, 0, None);
        }
        if self.idle == 0 {
            thread::Builder::new().name("fencepool".into()).spawn(serve).map_err(|error| {
                Error::new(ErrorKind::Failed, format_args!("cannot start a helper thread: {error}"))
            })?;
            self.idle = 1;
        }
        Ok(())
    }

    /// Gives an idle thread its next job, or else the time at which to ask again (rule 2).
    fn start_next(&mut self) -> Result<(Job, Work), Deadline> {
        self.schedule.collect(&SHARED.mailbox);
        if let Some((_, stalled)) = self.lead
            && self.schedule.has_due()
            && !stalled.has_passed::<Os>()
        {
            // The lead's thread may go on to a job that blocks, and leave the timers to this one.
            return Err(stalled.min(self.schedule.next_timer()));
        }
        let (job, work) = self.schedule.start().ok_or_else(|| self.schedule.next_timer())?;
        self.lead = (!work.blocks).then(|| (job, Deadline::at(Os::now().saturating_add(STALL))));
        self.idle -= 1;
        if self.schedule.needs_watching() {
            // With no thread to be had, the others wait until one comes back from its job.
            _ = self.keep_watch();
        }
        Ok((job, work))
    }

    /// Whether some idle thread has to end.
    fn has_spare_thread(&self) -> bool {
        self.idle > if self.schedule.needs_watching() { MOST_IDLE } else { 0 }
    }
}

fn serve() {
    loop {
        let token = SHARED.changed.begin_observe();
        let mut state = SHARED.state.lock();
        debug_assert!(state.idle > 0, "this thread is idle");
        match state.start_next() {
            Ok((job, work)) => {
                // An idle thread may have to end now, or to start the next job sooner than it thought.
                let is_news = state.has_spare_thread() || (work.blocks && state.schedule.has_due());
                drop((state, token));
                if is_news {
                    SHARED.changed.signal();
                }
                run(job, work);
            }
            Err(_) if state.has_spare_thread() => return state.idle -= 1,
            Err(deadline) => {
                drop(state);
                SHARED.changed.wait_for_token(token, deadline);
            }
        }
    }
}

/// Runs a job that has been started, and makes this thread idle again.
fn run(job: Job, mut work: Work) {
    // Jobs call the user's code. The panic hook has reported a panic, and no other job is affected.
    let again = catch_unwind(AssertUnwindSafe(|| (work.run)(job))).ok().flatten();
    let mut state = SHARED.state.lock();
    let mut is_sooner = false;
    match again.filter(|_| state.schedule.contains(job)) {
        Some(deadline) => is_sooner = state.schedule.put_back(job, work, deadline),
        None => {
            state.schedule.remove(job, &SHARED.mailbox);
            // Its destructor may block or post as well, so the thread is not idle yet.
            drop(state);
            drop(catch_unwind(AssertUnwindSafe(|| drop(work))));
            state = SHARED.state.lock();
        }
    }
    state.lead.take_if(|(lead, _)| *lead == job);
    state.idle += 1;
    let has_company = state.idle > 1;
    drop(state);
    if is_sooner && has_company {
        SHARED.changed.signal();
    }
}
