//! Threads as coroutines, with a futex and a clock that the input controls.

use std::cell::Cell;

use corosensei::stack::DefaultStack;
use corosensei::{Coroutine, CoroutineResult, Yielder};

use super::platform::{Deadline, Lock, Platform};
use super::shim::{AtomicU32, Ordering::Relaxed};

/// Enough to print a backtrace.
const STACK: usize = 1 << 20;
/// A thread that runs alone ends or sleeps within this many steps, wherever the others stand.
const ALONE: usize = 2000;

/// Why a thread gave up control.
#[derive(Clone, Copy)]
enum Pause {
    Step,
    Sleep(*const AtomicU32, Deadline),
    Wake(*const AtomicU32),
}

thread_local! {
    /// The running coroutine's way back to the scheduler.
    static RUNNING: Cell<Option<*const Yielder<(), Pause>>> = const { Cell::new(None) };
    static CLOCK: Cell<u64> = const { Cell::new(0) };
}

fn pause(why: Pause) {
    if let Some(yielder) = RUNNING.take() {
        // SAFETY: it is set only while its coroutine runs.
        unsafe { (*yielder).suspend(why) };
        RUNNING.set(Some(yielder));
    }
}

/// Lets any thread go next. Outside a thread it does nothing.
pub fn step() {
    pause(Pause::Step);
}

struct Thread {
    coroutine: Coroutine<(), Pause, ()>,
    asleep: Option<(*const AtomicU32, Deadline)>,
}

impl Thread {
    fn is_runnable(&self) -> bool {
        !self.coroutine.done() && self.asleep.is_none_or(|(_, until)| until.ticks() <= CLOCK.get())
    }
}

/// Takes one step of a thread. If that was asleep, its wait returns for no reason.
fn resume(threads: &mut [Thread], at: usize) {
    threads[at].asleep = None;
    let paused = threads[at].coroutine.resume(());
    RUNNING.set(None);
    match paused {
        CoroutineResult::Yield(Pause::Sleep(word, until)) => {
            threads[at].asleep = Some((word, until))
        }
        CoroutineResult::Yield(Pause::Wake(word)) => {
            threads
                .iter_mut()
                .for_each(|thread| _ = thread.asleep.take_if(|(its, _)| *its == word));
        }
        _ => {}
    }
}

/// Runs `work` as threads. Each byte of `schedule` moves the clock, or gives one thread some steps.
/// After that each thread runs alone while the others stay parked, until all have ended.
pub fn run(work: impl Iterator<Item = impl FnOnce()>, schedule: &[u8]) {
    let threads = work.map(|work| {
        let body = move |yielder: &Yielder<(), Pause>, ()| {
            RUNNING.set(Some(yielder));
            work();
        };
        let stack = DefaultStack::new(STACK).expect("there is memory for a stack");
        // SAFETY: the coroutine is dropped before this function returns, and so before its borrows end.
        Thread { coroutine: unsafe { Coroutine::with_stack_unchecked(stack, body) }, asleep: None }
    });
    let mut threads: Vec<_> = threads.collect();
    CLOCK.set(1);
    for &byte in schedule {
        let (at, steps) = (usize::from(byte) % threads.len(), byte / 4 % 8);
        match byte {
            248.. => CLOCK.set(CLOCK.get() + 1),
            240.. if !threads[at].coroutine.done() => resume(&mut threads, at),
            _ => run_alone(&mut threads, at, usize::from(steps) + 1),
        }
    }
    while threads.iter().any(|thread| !thread.coroutine.done()) {
        if let Some(at) = threads.iter().position(Thread::is_runnable) {
            run_alone(&mut threads, at, ALONE);
            assert!(!threads[at].is_runnable(), "a parked thread holds up another");
        } else {
            let next = threads.iter().filter_map(|thread| Some(thread.asleep?.1)).min();
            CLOCK
                .set(next.filter(|&it| it != Deadline::NEVER).expect("a wake-up was lost").ticks());
        }
    }
}

fn run_alone(threads: &mut [Thread], at: usize, steps: usize) {
    for _ in 0..steps {
        if !threads[at].is_runnable() {
            break;
        }
        resume(threads, at);
    }
}

/// The scheduler as a platform.
pub struct Scheduled;

/// The notification takes no lock.
#[derive(Default)]
pub struct NoLock;

// SAFETY: it never has a holder.
unsafe impl Lock for NoLock {
    fn lock(&self) {
        panic!("the kernel took a lock");
    }

    fn try_lock(&self) -> bool {
        false
    }

    unsafe fn unlock(&self) {}
}

impl Platform for Scheduled {
    type Lock = NoLock;

    fn now() -> u64 {
        step();
        CLOCK.get()
    }

    fn wait(word: &AtomicU32, expected: u32, deadline: Deadline) {
        if word.load(Relaxed) == expected {
            pause(Pause::Sleep(word, deadline));
        }
    }

    fn wake_all(word: &AtomicU32) {
        step();
        pause(Pause::Wake(word));
    }
}
