//! What a scenario is, and how its schedules are chosen.
//!
//! A scenario fails if it panics, if a thread (the library's own among them) never ends, or if it
//! never has an outcome that it exists to reach. shuttle runs all its threads on one of the system's,
//! and does not see `std`'s `Mutex`. That makes it right for a scenario's own notes, as long as no
//! call of the library is made under it.

use std::cell::{Cell, RefCell};
use std::collections::BTreeSet;
use std::path::Path;
use std::time::Duration;
use std::{fs, io, panic, process};

use fastrand::Rng;
use fencepool::internals::shim::futex;
use shuttle::scheduler::{PctScheduler, RandomScheduler, ReplayScheduler};
use shuttle::scheduler::{Schedule, Scheduler, Task, TaskId};
use shuttle::{Config, FailurePersistence, Runner, thread};

/// PCT finds a bug that needs this many threads' steps in a given order.
const DEPTHS: [usize; 2] = [2, 3];

std::thread_local! {
    static REACHED: RefCell<BTreeSet<&'static str>> = RefCell::default();
    static EXECUTIONS: Cell<u64> = const { Cell::new(0) };
    static IS_REPLAY: Cell<bool> = const { Cell::new(false) };
    /// The thread that is in [`settle`].
    static SETTLING: Cell<Option<TaskId>> = const { Cell::new(None) };
}

#[derive(Clone, Copy)]
pub struct Scenario {
    pub name: &'static str,
    run: fn(),
    schedules: usize,
    outcomes: &'static [&'static str],
}

/// The scenario that runs this function, under the function's name.
macro_rules! scenario {
    ($run:ident) => {
        $crate::explore::Scenario::new(stringify!($run), $run)
    };
}
pub(crate) use scenario;

impl Scenario {
    pub const fn new(name: &'static str, run: fn()) -> Self {
        Self { name, run, schedules: 200, outcomes: &[] }
    }

    /// Half of them are random, and half PCT's.
    pub const fn schedules(self, schedules: usize) -> Self {
        Self { schedules, ..self }
    }

    /// Some execution must have each of these outcomes.
    pub const fn reaches(self, outcomes: &'static [&'static str]) -> Self {
        Self { outcomes, ..self }
    }

    /// Prints the counts of schedules, and the outcomes. A failing execution saves its schedule, and
    /// ends the process.
    pub fn check(&self, name: &str, times: usize, seed: u64) -> bool {
        let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("target/failures");
        fs::create_dir_all(&folder).expect("the target folder can be written");
        exit_on_panic(format!("to see it again: model/schedules/run --replay {name} FILE"));
        let saved = || FailurePersistence::File(Some(folder.clone()));
        let half = self.schedules * times / 2;
        let (scheduler, dice) = (RandomScheduler::new_from_seed(seed, half), Rng::with_seed(seed));
        let random = self.explore(InBursts { scheduler, dice, mean: 1 }, saved());
        let pct = DEPTHS.map(|depth| {
            let seed = !seed.rotate_left(8 * depth as u32);
            self.explore(PctScheduler::new_from_seed(seed, depth, half / DEPTHS.len()), saved())
        });

        let reached = REACHED.take();
        let missed: Vec<_> = self.outcomes.iter().filter(|&it| !reached.contains(it)).collect();
        if !missed.is_empty() {
            eprintln!("never reached {missed:?}, only {reached:?}");
        }
        println!("{random}\t{}\t{}", pct.iter().sum::<usize>(), self.outcomes.join(", "));
        missed.is_empty()
    }

    pub fn replay(&self, file: &str) -> io::Result<()> {
        let scheduler = ReplayScheduler::new_from_file(file)?;
        IS_REPLAY.set(true);
        exit_on_panic("the schedule has been replayed".into());
        self.explore(scheduler, FailurePersistence::None);
        Ok(())
    }

    fn explore(&self, scheduler: impl Scheduler + 'static, failures: FailurePersistence) -> usize {
        let (mut config, run) = (Config::new(), self.run);
        (config.failure_persistence, config.silence_warnings) = (failures, true);
        Runner::new(Settling(scheduler), config).run(move || {
            EXECUTIONS.set(EXECUTIONS.get() + 1);
            futex::set_clock(0);
            run();
        })
    }
}

/// The library catches the panics of closures, so a failed assertion must not unwind.
fn exit_on_panic(advice: String) {
    let print = panic::take_hook();
    panic::set_hook(Box::new(move |panic| {
        print(panic);
        eprintln!("in execution {}; {advice}", EXECUTIONS.get());
        process::exit(1);
    }));
}

/// Lets a thread keep the processor for some steps. A choice at every step would hardly ever fit a
/// whole call of one thread between two steps of another.
struct InBursts {
    scheduler: RandomScheduler,
    dice: Rng,
    /// The mean length of a burst in this execution.
    mean: u32,
}

impl Scheduler for InBursts {
    fn new_execution(&mut self) -> Option<Schedule> {
        self.mean = [1, 4, 12, 32][self.dice.usize(..4)];
        self.scheduler.new_execution()
    }

    fn next_task(&mut self, all: &[&Task], now: Option<TaskId>, yields: bool) -> Option<TaskId> {
        let can_go_on = !yields && all.iter().any(|task| Some(task.id()) == now);
        match can_go_on && self.dice.u32(..self.mean) != 0 {
            true => now,
            false => self.scheduler.next_task(all, now, yields),
        }
    }

    fn next_u64(&mut self) -> u64 {
        self.scheduler.next_u64()
    }
}

/// Passes over the thread that is in [`settle`] while any other can run.
struct Settling<S>(S);

impl<S: Scheduler> Scheduler for Settling<S> {
    fn new_execution(&mut self) -> Option<Schedule> {
        self.0.new_execution()
    }

    fn next_task(&mut self, all: &[&Task], now: Option<TaskId>, yields: bool) -> Option<TaskId> {
        match SETTLING.get() {
            Some(last) if all.len() > 1 => {
                let others: Vec<_> = all.iter().copied().filter(|it| it.id() != last).collect();
                self.0.next_task(&others, now, yields)
            }
            _ => self.0.next_task(all, now, yields),
        }
    }

    fn next_u64(&mut self) -> u64 {
        self.0.next_u64()
    }
}

/// Lets another thread run.
pub fn step() {
    thread::sleep(Duration::ZERO);
}

/// Returns when every other thread is asleep or has ended. One thread at a time may call it.
pub fn settle() {
    SETTLING.set(Some(shuttle::current::me()));
    step();
    SETTLING.set(None);
}

/// Notes that this execution has had an outcome.
pub fn reach(outcome: &'static str) {
    REACHED.with_borrow_mut(|reached| reached.insert(outcome));
}

/// Prints a line of the execution's story, if it is being replayed.
pub fn narrate(line: std::fmt::Arguments<'_>) {
    if IS_REPLAY.get() {
        eprintln!("thread {}: {line}", usize::from(shuttle::current::me()));
    }
}

/// Runs two threads, and waits for them.
pub fn both<A, B: Send>(here: impl FnOnce() -> A, there: impl FnOnce() -> B + Send) -> (A, B) {
    thread::scope(|threads| {
        let theirs = threads.spawn(there);
        (here(), theirs.join().expect("a panic ends the process"))
    })
}

/// Random numbers that are part of the schedule, so that it alone replays an execution.
pub fn random() -> Rng {
    Rng::with_seed(shuttle::rand::RngCore::next_u64(&mut shuttle::rand::thread_rng()))
}
