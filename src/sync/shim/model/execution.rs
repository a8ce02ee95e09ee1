//! The state of one execution of a model. loom runs all its threads on one thread of the system.

use std::cell::RefCell;
use std::hash::{DefaultHasher, Hasher};
use std::rc::Rc;

use loom::MAX_THREADS;
use loom::sync::Condvar;
use loom::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use loom::thread::{self, JoinHandle};

use super::repeats::Traffic;
use super::word::Word;

/// In words.
const STACK: usize = 1 << 16;
/// How many choices the adversary has in one execution.
const COINS: usize = 6;

/// What an execution did.
#[derive(Debug, Default)]
pub struct Report {
    pub threads: usize,
    pub reached: Vec<&'static str>,
    /// For each thread, a hash of the values that it read and wrote, in order.
    pub behaviour: [u64; MAX_THREADS],
}

#[derive(Default)]
pub(super) struct ThreadState {
    pub backing_off: bool,
    must_not_wait: bool,
    /// The address of the word that it read last, and the value.
    pub last_read: (usize, u64),
    pub history: DefaultHasher,
}

#[derive(Default)]
pub(super) struct Execution {
    is_run: bool,
    report: Report,
    running: usize,
    numbered: usize,
    threads: [ThreadState; MAX_THREADS],
    coins: Vec<AtomicBool>,
    referee: Option<thread::Thread>,
    pub prunes: bool,
    pub last_to_step: usize,
    pub fences: Option<Rc<(Condvar, Traffic)>>,
    pub clock: Option<Rc<(AtomicU64, Traffic)>>,
    /// The time on a clock that has been stopped.
    pub stopped_at: Option<u64>,
    /// The deadline and the word of each thread that is asleep with one.
    pub alarms: Vec<(u64, *const Word)>,
    pub spurious_wakes: u32,
    pub checks_drops: bool,
    pub has_ideal_locks: bool,
}

std::thread_local!(static EXECUTION: RefCell<Execution> = RefCell::default());
loom::thread_local!(static NUMBER: usize = with(|all| {
    all.numbered += 1;
    all.numbered - 1
}));

/// Sets an execution up for a user's own `loom::model`, which does not go through [`run`]. The first
/// word that it makes calls this, ahead of any thread that could share one. Its threads are not
/// counted, so none is taken to be alone.
pub(super) fn begin_unless_run() {
    loom::lazy_static! {
        static ref BEGUN: () = {
            let clock = Some(Rc::default());
            drop(with(|all| std::mem::replace(all, Execution { clock, running: 2, ..Execution::default() })));
        };
    }
    if !with(|all| all.is_run) {
        *BEGUN
    }
}

/// `access` must not reach a point where loom switches threads.
pub(super) fn with<R>(access: impl FnOnce(&mut Execution) -> R) -> R {
    EXECUTION.with_borrow_mut(access)
}

pub(super) fn thread_number() -> usize {
    // A destructor of a thread-local value may run after this one's.
    NUMBER.try_with(|&number| number).unwrap_or(MAX_THREADS - 1)
}

pub(super) fn with_thread<R>(access: impl FnOnce(&mut ThreadState) -> R) -> R {
    let number = thread_number();
    with(|all| access(&mut all.threads[number]))
}

pub(super) fn is_alone() -> bool {
    with(|all| all.running <= 1)
}

/// Runs one execution, until `model` and every thread that it started have ended.
///
/// The calling thread is the referee. It turns the coins over and never synchronises with the
/// others again, so loom lets a load of a coin give either side.
///
/// `prunes` skips [schedules that repeat others](super::repeats).
pub fn run(spurious_wakes: u32, prunes: bool, model: fn()) -> Report {
    let coins: Vec<_> = (0..COINS).map(|_| AtomicBool::new(false)).collect();
    let (clock, referee) = (Some(Rc::default()), Some(thread::current()));
    let fences = prunes.then(Rc::default);
    let begun = Execution { is_run: true, clock, referee, ..Execution::default() };
    EXECUTION.set(Execution { spurious_wakes, prunes, fences, ..begun });
    loom::stop_exploring();
    spawn(model);
    coins.iter().for_each(|coin| coin.store(true, Relaxed));
    with(|all| all.coins = coins);
    loom::explore();
    thread::park();
    let Execution { report, threads, .. } = with(std::mem::take);
    Report { behaviour: threads.map(|thread| thread.history.finish()), ..report }
}

pub(super) fn spawn<T: Send + 'static>(run: impl FnOnce() -> T + Send + 'static) -> JoinHandle<T> {
    with(|all| {
        all.running += 1;
        all.report.threads += 1;
    });
    let counted = move || {
        let result = run();
        let referee = with(|all| {
            all.running -= 1;
            all.referee.take_if(|_| all.running == 0)
        });
        referee.inspect(thread::Thread::unpark);
        result
    };
    thread::Builder::new().stack_size(STACK).spawn(counted).expect("a loom thread")
}

/// Gives `false` in some executions and `true` in others.
pub fn choose() -> bool {
    with(|all| all.coins.pop()).expect("too many choices in one execution").load(Relaxed)
}

/// Notes that this execution has had an outcome.
pub fn reach(outcome: &'static str) {
    with(|all| all.report.reached.push(outcome));
}

/// Runs `operation`, and fails if it backs off or sleeps.
pub fn without_waiting<R>(operation: impl FnOnce() -> R) -> R {
    with_thread(|me| me.must_not_wait = true);
    let result = operation();
    with_thread(|me| me.must_not_wait = false);
    result
}

pub(super) fn begin_wait() {
    assert!(!with_thread(|me| me.must_not_wait), "an operation that must not wait has waited");
}

/// From now on, a thread that finds a heap's lock held sleeps until it is free, with none of the looks
/// and tries that multiply a model's executions.
pub fn ideal_locks() {
    with(|all| all.has_ideal_locks = true);
}

/// While this is on, dropping an atomic fails unless every access to it happened before. loom does
/// not see the order that `std`'s `Arc` gives, so it is off by default.
pub fn check_drops(on: bool) {
    with(|all| all.checks_drops = on);
}
