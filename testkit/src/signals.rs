//! Interrupts a thread's system calls.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::thread;
use std::time::{Duration, Instant};

use nix::sys::pthread::{pthread_kill, pthread_self};
use nix::sys::signal::{SaFlags, SigAction, SigHandler, SigSet, Signal, sigaction};

/// After this, work that signals keep from ending is left to end, so that its test can fail.
const LONGEST: Duration = Duration::from_secs(40);

thread_local!(static HANDLED: AtomicU64 = const { AtomicU64::new(0) });

extern "C" fn count(_: i32) {
    HANDLED.with(|handled| handled.fetch_add(1, Relaxed));
}

/// Runs `work` on this thread under a stream of signals, each of which ends a system call with
/// `EINTR`. The work starts once the first has arrived.
pub fn interrupted<T>(work: impl FnOnce() -> T) -> T {
    struct Done<'a>(&'a AtomicBool);
    impl Drop for Done<'_> {
        fn drop(&mut self) {
            self.0.store(true, Relaxed);
        }
    }

    let action = SigAction::new(SigHandler::Handler(count), SaFlags::empty(), SigSet::empty());
    // SAFETY: the handler touches only an atomic that needs no initialisation.
    unsafe { sigaction(Signal::SIGUSR2, &action) }.expect("the signal can be handled");
    let handled = || HANDLED.with(|handled| handled.load(Relaxed));
    let (target, before) = (pthread_self(), handled());
    let (done, start) = (AtomicBool::new(false), Instant::now());
    thread::scope(|threads| {
        let _done = Done(&done);
        threads.spawn(|| {
            while !done.load(Relaxed) && start.elapsed() < LONGEST {
                pthread_kill(target, Signal::SIGUSR2).expect("the scope keeps the thread alive");
                thread::sleep(Duration::from_micros(200));
            }
        });
        while handled() == before {
            thread::sleep(Duration::from_micros(50));
        }
        work()
    })
}
