//! The pool that a check runs on, and what checks have in common.

use std::panic::Location;
use std::time::Duration;

use fencepool::backend::Completion;
use fencepool::{Buffer, Deadline, Device, Error, ErrorKind, Member, Pool, Queue, Request};

/// How many units fit in a rig's pool.
pub const ROOM: u64 = 4;

/// Only a hang takes this long.
const PATIENCE: Duration = Duration::from_secs(60);

/// The four pools.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PoolKind {
    /// One heap.
    Heap,
    /// One fixed pool.
    Fixed,
    /// One direct pool.
    Direct,
    /// A fixed pool for small requests, a heap for middling ones, and a direct pool for the rest.
    Set,
}

impl PoolKind {
    /// Each of them.
    pub const ALL: [Self; 4] = [Self::Heap, Self::Fixed, Self::Direct, Self::Set];
}

/// Why a check ended early.
pub enum Stop {
    Lacks(&'static str),
    Error(Error, &'static Location<'static>),
}

impl From<Error> for Stop {
    #[track_caller]
    fn from(error: Error) -> Self {
        Self::Error(error, Location::caller())
    }
}

/// A pool whose budget holds exactly [`ROOM`] requests of one unit.
pub struct Rig {
    pub device: Device,
    pub kind: PoolKind,
    pub pool: Pool,
    /// Whole pages or slabs of this backend.
    pub unit: u64,
}

impl Rig {
    pub fn new(device: &Device, kind: PoolKind) -> Result<Self, Stop> {
        let unit = Pool::builder(device).build()?.conform(2 << 20)?.commit;
        let builder = Pool::builder(device).timeout(PATIENCE);
        let builder = match kind {
            PoolKind::Heap => builder.member(Member::heap()),
            PoolKind::Fixed => builder.member(Member::fixed(unit, 256, ROOM)),
            PoolKind::Direct => builder.member(Member::direct()),
            PoolKind::Set => builder
                .member(Member::fixed(1024, 256, 8))
                .member(Member::heap().sizes(..=unit))
                .member(Member::direct()),
        };
        let commit = builder.clone().build()?.conform(unit)?.commit;
        let budget = if kind == PoolKind::Fixed { commit } else { ROOM * commit };
        Ok(Self { device: device.clone(), kind, pool: builder.budget(budget).build()?, unit })
    }

    /// Whether released memory goes to the next request, not back to the driver.
    pub fn caches(&self) -> bool {
        self.kind != PoolKind::Direct
    }

    /// Takes the whole budget. Checks do this before they stall a stream, since some drivers wait
    /// for every stream when they allocate.
    pub fn fill(&self, queue: &Queue) -> Result<Vec<Buffer>, Error> {
        (0..ROOM).map(|_| queue.alloc(self.unit)).collect()
    }

    /// A request for one unit that does not block.
    pub fn at_once(&self) -> Request {
        Request::new(self.unit).deadline(Deadline::NOW)
    }

    #[track_caller]
    pub fn assert_balanced(&self) {
        let stats = self.pool.stats();
        let parts = stats.reserved_bytes + stats.free_bytes + stats.quarantined_bytes;
        assert_eq!(parts, stats.committed_bytes, "the accounts do not balance: {stats:?}");
        assert!(Some(stats.peak_committed_bytes) <= stats.budget, "over budget: {stats:?}");
    }

    /// Every check ends with a pool that gives all its memory back.
    pub fn finish(self) -> Result<(), Stop> {
        self.assert_balanced();
        self.pool.close(patience())?;
        let stats = self.pool.stats();
        assert_eq!((stats.committed_bytes, stats.slabs), (0, 0), "after close: {stats:?}");
        assert_eq!(stats.commits, stats.decommits);
        Ok(())
    }
}

pub fn patience() -> Deadline {
    Deadline::after(PATIENCE)
}

/// Long enough for what should not happen to show itself.
pub fn a_moment() -> Deadline {
    Deadline::after(Duration::from_millis(2))
}

#[track_caller]
pub fn assert_fails<T: std::fmt::Debug>(result: Result<T, Error>, kind: ErrorKind) -> Error {
    let error = result.expect_err("the call has to fail");
    assert_eq!(error.kind(), kind, "{error}");
    error
}

/// Skips the check if the backend cannot do something.
pub fn needing<T>(what: &'static str, result: Result<T, Error>) -> Result<T, Stop> {
    match result {
        Err(error) if error.kind() == ErrorKind::Unsupported => Err(Stop::Lacks(what)),
        result => Ok(result?),
    }
}

/// Stands for a long kernel that the pool knows nothing of. It ends when this is dropped.
pub struct Stall(Option<Completion>);

impl Stall {
    pub fn on(queue: &Queue) -> Result<Self, Stop> {
        needing("a stream that can wait for the host", queue.stream().hold())
            .map(|lift| Self(Some(lift)))
    }
}

impl Drop for Stall {
    fn drop(&mut self) {
        self.0.take().into_iter().for_each(|lift| lift(Ok(())));
    }
}
