//! Keeps a search of two threads from going through one behaviour in many schedules.
//!
//! loom lets a thread run on before it tries preempting it. So when a preempted thread makes its
//! access, the schedules with that access first have all been tried. If nothing that the other thread
//! did meanwhile bears on the access, this schedule repeats one of them, and needs no more branches.
//! That is a *sleep set*, of one access. It is not sound with a third thread or a bound on preemptions.
//!
//! A load and a write to one word do not always bear on each other: a load that comes second can
//! still read the older value. They do only if the load reads what was written.

use std::hash::Hash;
use std::sync::Mutex;

use super::execution;

/// What an access turned out to be.
#[derive(Clone, Copy, Debug, Hash)]
pub enum Access {
    /// It read this value, which may be stale.
    Load(u64),
    /// It read this value, and had to read the newest.
    Newest(u64),
    /// It wrote this value.
    Write(u64),
    /// It read this value, the newest, and may then have joined or emptied the word's sleepers.
    Futex(u64),
    /// It found an ideal lock held. That repeats the schedule in which the holder goes on first.
    Blocked,
    Fence,
}

/// The accesses to one object, in the order of the schedule.
#[derive(Debug, Default)]
pub struct Traffic(Mutex<Vec<Access>>);

impl Access {
    fn depends_on(self, earlier: Self) -> bool {
        match (earlier, self) {
            (Self::Write(written), Self::Load(read)) => written == read,
            (Self::Write(_), _) | (Self::Newest(_) | Self::Futex(_), Self::Write(_)) => true,
            (Self::Futex(_), Self::Futex(_)) | (Self::Fence, Self::Fence) => true,
            _ => false,
        }
    }
}

impl Traffic {
    /// Makes an access that does not block, ahead of which loom may switch threads.
    pub fn step<R>(&self, access: impl FnOnce() -> (R, Access)) -> R {
        let (me, before) = (execution::thread_number(), self.with(|all| all.len()));
        execution::with(|all| all.last_to_step = me);
        let (result, access) = access();
        let (prunes, was_preempted) = execution::with(|all| (all.prunes, all.last_to_step != me));
        let has_news = || self.with(|all| all[before..].iter().any(|&it| access.depends_on(it)));
        if prunes && (matches!(access, Access::Blocked) || was_preempted && !has_news()) {
            loom::skip_branch();
        }
        self.note(access);
        result
    }

    /// Notes an access that has been made.
    pub fn note(&self, access: Access) {
        let me = execution::thread_number();
        execution::with(|all| all.last_to_step = me);
        // The two searches of a model differ in these.
        if !matches!(access, Access::Fence | Access::Blocked) {
            execution::with_thread(|me| access.hash(&mut me.history));
        }
        self.with(|all| all.push(access));
    }

    fn with<R>(&self, access: impl FnOnce(&mut Vec<Access>) -> R) -> R {
        access(&mut self.0.lock().expect("nothing panics under it"))
    }
}
