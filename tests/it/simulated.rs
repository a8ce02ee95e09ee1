//! Pools on the simulated device, and the questions that tests ask of them.

use std::fmt::Debug;
use std::thread::{self, Scope, ScopedJoinHandle};
use std::time::Duration;

use fencepool::backend::sim::{Call, Sim};
use fencepool::{Buffer, Deadline, Device, Error, ErrorKind, Frontier, Pool, PoolBuilder};
use fencepool::{Queue, Request, Result};

pub const KIB: u64 = 1 << 10;
pub const MIB: u64 = 1 << 20;
/// The simulated device's page.
pub const PAGE: u64 = 2 * MIB;
/// The host, which is ordered after nothing.
pub const ANYONE: &Frontier = &Frontier::new();

/// Only a hang takes this long.
const PATIENCE: Duration = Duration::from_secs(30);

/// A device with pages, and one with only slabs.
pub fn both_kinds() -> [Sim; 2] {
    [Sim::new(), with_slabs()]
}

pub fn with_slabs() -> Sim {
    let sim = Sim::new();
    sim.set_page_size(None);
    sim
}

/// A pool whose requests fail rather than hang.
pub fn builder(sim: &Sim) -> PoolBuilder {
    Pool::builder(&Device::new(sim.clone())).timeout(PATIENCE)
}

pub fn pool(sim: &Sim, budget: u64) -> Pool {
    builder(sim).budget(budget).build().unwrap()
}

pub fn queues<const N: usize>(pool: &Pool) -> [Queue; N] {
    std::array::from_fn(|_| pool.queue().unwrap())
}

pub fn at_once(size: u64) -> Request {
    Request::new(size).deadline(Deadline::NOW)
}

pub fn patience() -> Deadline {
    Deadline::after(PATIENCE)
}

pub fn unplugged() -> Error {
    Error::new(ErrorKind::Failed, "unplugged")
}

pub fn overlap(buffer: &Buffer, address: u64, size: u64) -> bool {
    buffer.address() < address + size && address < buffer.address() + buffer.len()
}

/// Checks the kind of an error, and that its text has `words`.
#[track_caller]
pub fn assert_error<T: Debug>(result: Result<T>, kind: ErrorKind, words: &str) -> Error {
    let error = result.expect_err("the call has to fail");
    assert_eq!(error.kind(), kind, "{error}");
    assert!(error.to_string().contains(words), "{words:?} is not in: {error}");
    error
}

/// Promise 8, and that the driver agrees.
#[track_caller]
pub fn assert_balanced(sim: &Sim, pool: &Pool) {
    let stats = pool.stats();
    let parts = stats.reserved_bytes + stats.free_bytes + stats.quarantined_bytes;
    assert_eq!([parts, sim.committed_bytes()], [stats.committed_bytes; 2], "{stats:?}");
}

/// A kernel that the pool knows nothing of, and that runs until this is dropped.
pub struct Kernel(Option<fencepool::backend::Completion>);

impl Kernel {
    pub fn on(queue: &Queue) -> Self {
        Self(Some(queue.stream().hold().unwrap()))
    }
}

impl Drop for Kernel {
    fn drop(&mut self) {
        self.0.take().into_iter().for_each(|lift| lift(Ok(())));
    }
}

/// Whether work enqueued on `queue` now would be behind a [`Kernel`]. It asks the device alone.
pub fn is_behind_a_kernel(sim: &Sim, queue: &Queue) -> bool {
    let marker = queue.stream().marker().unwrap();
    queue.stream().record(&*marker).unwrap();
    sim.complete(queue.stream());
    !marker.query().unwrap()
}

/// Completes all that `queue` has been given, and lets the pool know.
pub fn finish(sim: &Sim, queue: &Queue) {
    let event = queue.record().unwrap();
    sim.complete(queue.stream());
    assert!(event.is_complete().unwrap());
}

pub fn refusals(pool: &Pool) -> u64 {
    let stats = pool.stats();
    stats.exhausted + stats.over_budget
}

/// A request on another thread, which has been refused and has not given up.
pub struct Blocked<'scope, T>(ScopedJoinHandle<'scope, T>, Deadline);

impl<'scope, T: Send + 'scope> Blocked<'scope, T> {
    /// Returns once the pool has refused twice more: a request's second try is as an observer.
    #[track_caller]
    pub fn start(
        threads: &'scope Scope<'scope, '_>,
        pool: &Pool,
        request: impl FnOnce() -> T + Send + 'scope,
    ) -> Self {
        let (before, deadline) = (refusals(pool), patience());
        let thread = threads.spawn(request);
        while refusals(pool) < before + 2 && !thread.is_finished() {
            thread::yield_now();
        }
        assert!(!thread.is_finished(), "the request did not block");
        Self(thread, deadline)
    }

    /// A request tries once more at its deadline, which must not pass for a wake-up.
    #[track_caller]
    pub fn woken(self) -> T {
        let result = self.0.join().unwrap();
        assert!(Deadline::after(Duration::ZERO) < self.1, "the request was never woken");
        result
    }
}

/// Waits for another thread to make `condition` true.
#[track_caller]
pub fn until(mut condition: impl FnMut() -> bool) {
    let deadline = patience();
    while !condition() {
        assert!(Deadline::after(Duration::ZERO) < deadline, "it never came to that");
        thread::sleep(Duration::from_micros(200));
    }
}

/// The pages in the log that were committed, moved, unmapped and given back.
pub fn page_calls(sim: &Sim) -> [usize; 4] {
    let log = sim.take_log();
    let count = |is: fn(&Call) -> bool| log.iter().filter(|call| is(call)).count();
    [
        count(|call| matches!(call, Call::Commit { .. })),
        count(|call| matches!(call, Call::Remap { .. })),
        count(|call| matches!(call, Call::Unmap { .. })),
        count(|call| matches!(call, Call::Decommit { .. })),
    ]
}
