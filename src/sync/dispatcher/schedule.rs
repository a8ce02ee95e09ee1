//! The dispatcher's jobs, and which of them are due. It knows nothing of threads.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use super::Job;
use super::mailbox::{Mailbox, Vacancies};
use crate::sync::{Deadline, Os};

pub struct Work {
    pub run: Box<dyn FnMut(Job) -> Option<Deadline> + Send>,
    /// It is expected to block.
    pub blocks: bool,
}

struct Entry {
    /// `None` while it runs.
    work: Option<Work>,
    /// The job is in `due` if and only if this is set and it is not running.
    is_due: bool,
    /// The job is in `timers` if and only if this is not `NEVER`.
    timer: Deadline,
}

#[derive(Default)]
pub struct Schedule {
    jobs: BTreeMap<Job, Entry>,
    /// How many of them are running.
    running: usize,
    /// Oldest first. One that has been removed stays until it gets to the front.
    due: VecDeque<Job>,
    timers: BTreeSet<(Deadline, Job)>,
    vacancies: Vacancies,
}

impl Schedule {
    pub fn add(&mut self, work: Work, mailbox: &Mailbox) -> Job {
        let job = mailbox.open(&mut self.vacancies);
        self.jobs.insert(job, Entry { work: Some(work), is_due: false, timer: Deadline::NEVER });
        job
    }

    /// Returns its work, unless it is running or has gone already.
    pub fn remove(&mut self, job: Job, mailbox: &Mailbox) -> Option<Work> {
        let entry = self.jobs.remove(&job)?;
        mailbox.close(job, &mut self.vacancies);
        self.timers.remove(&(entry.timer, job));
        self.running -= usize::from(entry.work.is_none());
        entry.work
    }

    pub fn contains(&self, job: Job) -> bool {
        self.jobs.contains_key(&job)
    }

    /// Whether some job is not running, and so has no thread.
    pub fn needs_watching(&self) -> bool {
        self.jobs.len() > self.running
    }

    pub fn make_due(&mut self, job: Job) {
        if let Some(entry) = self.jobs.get_mut(&job)
            && !std::mem::replace(&mut entry.is_due, true)
            && entry.work.is_some()
        {
            self.due.push_back(job);
        }
    }

    /// Keeps the earlier of this deadline and the job's own. Returns whether that is now the next.
    pub fn set_timer(&mut self, job: Job, deadline: Deadline) -> bool {
        let is_next = deadline < self.next_timer();
        let Some(entry) = self.jobs.get_mut(&job).filter(|it| deadline < it.timer) else {
            return false;
        };
        self.timers.remove(&(std::mem::replace(&mut entry.timer, deadline), job));
        self.timers.insert((deadline, job));
        is_next
    }

    pub fn next_timer(&self) -> Deadline {
        self.timers.first().map_or(Deadline::NEVER, |&(deadline, _)| deadline)
    }

    /// Makes the jobs due that have been posted, or whose time has come.
    pub fn collect(&mut self, mailbox: &Mailbox) {
        mailbox.take(&mut self.vacancies).into_iter().rev().for_each(|job| self.make_due(job));
        while self.next_timer().has_passed::<Os>()
            && let Some((_, job)) = self.timers.pop_first()
        {
            self.jobs.entry(job).and_modify(|entry| entry.timer = Deadline::NEVER);
            self.make_due(job);
        }
        while self.due.front().is_some_and(|job| !self.jobs.contains_key(job)) {
            self.due.pop_front();
        }
    }

    /// Whether [`start`](Self::start) has a job to give. It is exact just after `collect`.
    pub fn has_due(&self) -> bool {
        !self.due.is_empty()
    }

    /// Hands out the job that has been due for longest. This run also stands for its timer.
    pub fn start(&mut self) -> Option<(Job, Work)> {
        let job = self.due.pop_front()?;
        let entry = self.jobs.get_mut(&job)?;
        debug_assert!(entry.is_due && entry.work.is_some(), "a job never runs twice at once");
        self.timers.remove(&(entry.timer, job));
        (entry.is_due, entry.timer) = (false, Deadline::NEVER);
        self.running += 1;
        entry.work.take().map(|work| (job, work))
    }

    /// Takes back a job that is running. Returns whether something is now due sooner.
    pub fn put_back(&mut self, job: Job, work: Work, deadline: Deadline) -> bool {
        let entry = self.jobs.get_mut(&job).expect("the caller has seen it there");
        entry.work = Some(work);
        self.running -= 1;
        let is_due = entry.is_due;
        if is_due {
            self.due.push_back(job);
        }
        self.set_timer(job, deadline) || is_due
    }
}
