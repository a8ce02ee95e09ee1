//! What a model is, and what its threads are given to work with.
//!
//! A model is a function that loom runs once for each schedule. It fails if it panics, deadlocks,
//! races on a [`Cell`], or never has an outcome that it exists to reach. Besides those that it names
//! with [`reach`], the shim reports "slept", "slept until the deadline", "slept with a
//! deadline" (on a stopped clock), "woke spuriously", "lost a race" (a failed compare-and-swap),
//! "backed off" and "started a helper thread".
//!
//! loom does not see `std`'s `Arc`, `OnceLock` or `Mutex`. That makes the last one right for a
//! model's own notes, which must not order its threads.

use std::collections::BTreeSet;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use fencepool::internals::shim::execution;
pub use fencepool::internals::shim::execution::{choose, reach};
pub use fencepool::internals::shim::thread;

/// A model that gets this far fails: loom's own limits would end it as a success.
const MOST_EXECUTIONS: u64 = 300_000;

#[derive(Clone, Copy)]
pub struct Model {
    pub name: &'static str,
    run: fn(),
    preemptions: Option<usize>,
    spurious_wakes: u32,
    outcomes: &'static [&'static str],
}

/// The model that runs this function, under the function's name.
macro_rules! model {
    ($run:ident) => {
        $crate::harness::Model::new(stringify!($run), $run)
    };
}
pub(crate) use model;

impl Model {
    /// Every schedule, with one spurious wake at most in each.
    pub const fn new(name: &'static str, run: fn()) -> Self {
        Self { name, run, preemptions: None, spurious_wakes: 1, outcomes: &[] }
    }

    /// Only the schedules that take the processor from a running thread this often at most.
    pub const fn preemptions(self, most: usize) -> Self {
        assert!(most >= 3, "every model allows three preemptions");
        Self { preemptions: Some(most), ..self }
    }

    pub const fn spurious_wakes(self, most: u32) -> Self {
        Self { spurious_wakes: most, ..self }
    }

    /// Some execution must have each of these outcomes.
    pub const fn reaches(self, outcomes: &'static [&'static str]) -> Self {
        Self { outcomes, ..self }
    }

    pub fn bound(&self) -> String {
        self.preemptions.map_or("any".into(), |most| most.to_string())
    }

    /// Explores the model, and prints its threads, bound, executions and outcomes. A failing execution ends
    /// the process.
    pub fn check(&self) -> bool {
        static EXECUTIONS: AtomicU64 = AtomicU64::new(0);
        static SEEN: Mutex<(usize, BTreeSet<&str>)> = Mutex::new((0, BTreeSet::new()));
        let print = std::panic::take_hook();
        std::panic::set_hook(Box::new(move |panic| {
            print(panic);
            eprintln!("in execution {}", EXECUTIONS.load(Relaxed));
            std::process::exit(1);
        }));

        // Set whatever the environment says, so that nothing cuts the search short.
        let mut loom = loom::model::Builder::new();
        (loom.max_duration, loom.max_permutations, loom.checkpoint_file) = (None, None, None);
        (loom.preemption_bound, loom.max_branches) = (self.preemptions, 20_000);
        let Self { run, spurious_wakes, .. } = *self;
        loom.check(move || {
            let before = EXECUTIONS.fetch_add(1, Relaxed);
            assert!(before < MOST_EXECUTIONS, "the model is too large to finish");
            let report = execution::run(spurious_wakes, run);
            let (threads, reached) = &mut *SEEN.lock().unwrap();
            *threads = report.threads.max(*threads);
            reached.extend(report.reached);
        });

        let (threads, reached) = std::mem::take(&mut *SEEN.lock().unwrap());
        let missed: Vec<_> = self.outcomes.iter().filter(|&it| !reached.contains(it)).collect();
        if !missed.is_empty() {
            eprintln!("never reached {missed:?}, only {reached:?}");
        }
        let (executions, outcomes) = (EXECUTIONS.load(Relaxed), self.outcomes.join(", "));
        println!("{threads}\t{}\t{executions}\t{outcomes}", self.bound());
        missed.is_empty()
    }
}

/// Runs `here` on this thread and `there` on a new one, and waits for both. Nest it for more.
pub fn both<A, B: Send>(here: impl FnOnce() -> A, there: impl FnOnce() -> B + Send) -> (A, B) {
    let (mut theirs, meeting) = (None, Arc::new(Meeting::default()));
    let run: Box<dyn FnOnce() + Send + '_> = Box::new(|| theirs = Some(there()));
    // SAFETY: the call ends before the meeting below, and a panic before that ends the process.
    let run: Box<dyn FnOnce() + Send> = unsafe { std::mem::transmute(run) };
    let their_meeting = meeting.clone();
    thread::spawn(move || {
        run();
        their_meeting.leave();
    });
    let ours = here();
    meeting.join();
    (ours, theirs.unwrap())
}

/// A join that goes one way whichever thread ends first. loom's own doubles the executions.
#[derive(Default)]
struct Meeting {
    parked: Mutex<Option<loom::thread::Thread>>,
    /// Both touch it, which tells loom's search that what follows cannot race with what went before.
    baton: loom::sync::Condvar,
}

impl Meeting {
    fn swap_places(&self) {
        let other = self.parked.lock().unwrap().replace(loom::thread::current());
        other.inspect(loom::thread::Thread::unpark);
        loom::thread::park();
    }

    fn join(&self) {
        self.swap_places();
        self.baton.notify_one();
    }

    fn leave(&self) {
        if self.parked.lock().unwrap().is_none() {
            self.swap_places();
        }
        self.baton.notify_one();
        self.parked.lock().unwrap().take().inspect(loom::thread::Thread::unpark);
    }
}

/// Runs three threads, and waits for them.
pub fn all_three<A, B: Send, C: Send>(
    first: impl FnOnce() -> A,
    second: impl FnOnce() -> B + Send,
    third: impl FnOnce() -> C + Send,
) -> (A, B, C) {
    let ((a, c), b) = both(|| both(first, third), second);
    (a, b, c)
}

/// Plain memory. loom fails two accesses that are not ordered, unless both only read.
#[derive(Debug, Default)]
pub struct Cell(loom::cell::UnsafeCell<u64>);

// SAFETY: loom runs one thread at a time, and checks each access before it is made.
unsafe impl Sync for Cell {}

impl Cell {
    #[track_caller]
    pub fn set(&self, value: u64) {
        // SAFETY: as for `Sync`.
        self.0.with_mut(|cell| unsafe { *cell = value });
    }

    #[track_caller]
    pub fn get(&self) -> u64 {
        // SAFETY: as for `Sync`.
        self.0.with(|cell| unsafe { *cell })
    }
}
