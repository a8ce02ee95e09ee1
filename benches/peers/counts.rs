//! What the steady state asks of the heap, the driver and the kernel.

use std::alloc::{GlobalAlloc, Layout, System};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU64, AtomicUsize};
use std::time::Duration;

use fencepool::backend::sim::Sim;
use fencepool::{Deadline, Member, Semaphore};

use crate::harness::Figures;
use crate::workload::{Churn, LIVE, pool_on};

/// The argument with which the benchmark starts itself, to have its system calls counted.
pub const TRACED: &str = "--traced";

static ALLOCATIONS: AtomicU64 = AtomicU64::new(0);
static BYTES: AtomicUsize = AtomicUsize::new(0);

struct Counting;

#[global_allocator]
static ALLOCATOR: Counting = Counting;

// SAFETY: it passes every call on.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.fetch_add(1, Relaxed);
        BYTES.fetch_add(layout.size(), Relaxed);
        // SAFETY: the call that it passes on to has the same contract.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        BYTES.fetch_sub(layout.size(), Relaxed);
        // SAFETY: the call that it passes on to has the same contract.
        unsafe { System.dealloc(pointer, layout) }
    }

    unsafe fn realloc(&self, pointer: *mut u8, layout: Layout, size: usize) -> *mut u8 {
        ALLOCATIONS.fetch_add(1, Relaxed);
        BYTES.fetch_add(size.wrapping_sub(layout.size()), Relaxed);
        // SAFETY: the call that it passes on to has the same contract.
        unsafe { System.realloc(pointer, layout, size) }
    }
}

/// The bytes that the process has allocated and not freed.
pub fn heap_bytes() -> usize {
    BYTES.load(Relaxed)
}

/// Warms both pools up, and then gives `measure` a million steps of each to run.
fn with_steady_state(measure: impl FnOnce(&Sim, &mut dyn FnMut())) {
    let sim = Sim::new();
    let [heap, fixed] = [Member::heap(), Member::fixed(4096, 256, 16)]
        .map(|kind| pool_on(&sim, kind).queue().unwrap());
    let mut churn = Churn::new(&heap, LIVE);
    let mut run = || {
        for _ in 0..1_000_000 {
            churn.step();
            drop(fixed.alloc(4096).unwrap());
        }
    };
    (0..8).for_each(|_| run());
    sim.take_log();
    measure(&sim, &mut run);
}

pub fn steady(figures: &mut Figures) {
    with_steady_state(|sim, run| {
        let before = ALLOCATIONS.load(Relaxed);
        run();
        let allocations = ALLOCATIONS.load(Relaxed) - before;
        figures.add("steady_heap_allocations", allocations as f64);
        figures.add("steady_driver_calls", sim.take_log().len() as f64);
    });
    match system_calls::count() {
        Some([steady, signals]) => {
            figures.add("steady_system_calls", steady as f64);
            figures.add("signal_system_calls", signals as f64);
        }
        None => println!("  system calls are not counted: that needs Linux's ptrace"),
    }
}

/// Marks an empty stretch, one with a single system call, the steady state, and a million signals
/// of a semaphore whose waiter has gone.
pub fn traced() {
    let semaphore = Semaphore::new(0).unwrap();
    semaphore.at(1).wait(Deadline::after(Duration::from_millis(1))).unwrap_err();
    with_steady_state(|_, run| {
        system_calls::begin();
        system_calls::mark();
        system_calls::mark();
        std::thread::yield_now();
        system_calls::mark();
        run();
        system_calls::mark();
        (1..=1_000_000).for_each(|value| semaphore.signal(value).unwrap());
        system_calls::mark();
    });
}

#[cfg(target_os = "linux")]
mod system_calls {
    use nix::sys::ptrace;
    use nix::sys::signal::{Signal, raise};
    use nix::sys::wait::{WaitStatus, waitpid};
    use nix::unistd::Pid;

    pub fn begin() {
        if ptrace::traceme().is_err() {
            std::process::exit(1);
        }
    }

    pub fn mark() {
        raise(Signal::SIGUSR1).unwrap();
    }

    pub fn count() -> Option<[u64; 2]> {
        let child =
            std::process::Command::new(std::env::current_exe().ok()?).arg(super::TRACED).spawn();
        let (child, mut stops) = (Pid::from_raw(child.ok()?.id() as i32), Vec::new());
        while let WaitStatus::Stopped(_, signal) = waitpid(child, None).ok()? {
            match stops.last_mut() {
                Some(count) if signal == Signal::SIGTRAP => *count += 1,
                _ => stops.push(0u64),
            }
            ptrace::syscall(child, None).ok()?;
        }
        // A call stops the child on its way in and on its way out.
        let [empty, single, steady, signals, _] = stops[..] else { return None };
        assert_eq!(single - empty, 2, "the counter misses a system call");
        Some([steady, signals].map(|stops| (stops - empty) / 2))
    }
}

#[cfg(not(target_os = "linux"))]
mod system_calls {
    pub fn begin() {}

    pub fn mark() {}

    pub fn count() -> Option<[u64; 2]> {
        None
    }
}
