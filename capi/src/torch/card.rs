//! One device: its pool and its limit.

use std::collections::BTreeMap;
use std::ffi::{c_int, c_void};
use std::ptr;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, OnceLock};
use std::time::Duration;

use fencepool::backend::Stream;
use fencepool::backend::cuda::Cuda;
use fencepool::{Device, ErrorKind, Pool, Queue, Result};

use super::driver::Context;
use super::{classes, lock};
use crate::status::invalid;

pub struct Settings {
    pub budget: u64,
    pub timeout: Duration,
    pub slabs: bool,
}

pub static SETTINGS: OnceLock<Settings> = OnceLock::new();
static CARDS: Mutex<BTreeMap<c_int, &'static Card>> = Mutex::new(BTreeMap::new());

pub fn settings() -> Result<&'static Settings> {
    SETTINGS.get().ok_or_else(|| invalid("`fencepool_torch_configure` has not been called"))
}

/// Bytes that change only under the lock of the books, and that are read without it.
#[derive(Default)]
pub struct Count(AtomicU64);

impl Count {
    pub fn get(&self) -> u64 {
        self.0.load(Relaxed)
    }

    pub fn add(&self, bytes: u64) {
        self.0.store(self.get() + bytes, Relaxed);
    }

    pub fn subtract(&self, bytes: u64) {
        self.0.store(self.get() - bytes, Relaxed);
    }
}

/// It stays until the process ends, as PyTorch's own allocator does.
pub struct Card {
    pub device: c_int,
    pub cuda: Cuda,
    pub context: Context,
    pub pool: Pool,
    /// On the default stream, whose handle is the same for every device.
    pub default: Arc<Queue>,
    /// What the pool's budget should be. The budget is higher while live memory passes this.
    limit: AtomicU64,
    /// Bytes in tensors and in segments.
    pub live: Count,
    /// Bytes that were freed and that the pool has not been given yet.
    pub held: Count,
    /// The pool's committed bytes when they were last read.
    pub committed: AtomicU64,
}

impl Card {
    pub fn open(device: c_int) -> Result<&'static Self> {
        let mut cards = lock(&CARDS);
        if let Some(card) = cards.get(&device) {
            return Ok(card);
        }
        let settings @ &Settings { budget, slabs, .. } = settings()?;
        let cuda = Cuda::without_cudarc(
            device.try_into().map_err(|_| invalid("the device is negative"))?,
        )?;
        let cuda = if slabs { cuda.with_slabs() } else { cuda };
        // SAFETY: PyTorch's rule is the same: a program keeps the tensors that its graph touches.
        let cuda = unsafe { cuda.with_announced_captures() };
        let pool = classes::pool(&Device::new(cuda.clone()), settings)?;
        // SAFETY: every context has a default stream, which is never destroyed.
        let default = Arc::new(pool.queue_on(unsafe { cuda.borrow_stream(ptr::null_mut())? })?);
        let (limit, (live, held, committed)) = (AtomicU64::new(budget), Default::default());
        let context = Context::retain(device)?;
        let card = Self { device, cuda, context, pool, default, limit, live, held, committed };
        Ok(cards.entry(device).or_insert(Box::leak(Box::new(card))))
    }

    /// Opening a card makes a context, which takes memory on a device that may never be used.
    pub fn if_open(device: c_int) -> Option<&'static Self> {
        lock(&CARDS).get(&device).copied()
    }

    pub fn all() -> Vec<&'static Self> {
        lock(&CARDS).values().copied().collect()
    }

    pub fn read_committed(&self) -> u64 {
        let committed = self.pool.peek_counters().committed_bytes;
        self.committed.store(committed, Relaxed);
        committed
    }

    pub fn limit(&self) -> u64 {
        self.limit.load(Relaxed)
    }

    /// PyTorch lets a program set a limit below what it holds, and then only refuses to grow.
    pub fn set_limit(&self, bytes: u64) -> Result<()> {
        self.limit.store(bytes.min(settings()?.budget), Relaxed);
        self.trim(self.limit())
    }

    /// Gives back idle memory, and brings the budget as near the limit as it can be.
    pub fn trim(&self, bytes: u64) -> Result<()> {
        self.pool.trim(bytes)?;
        let lower = || self.pool.set_budget(self.limit().max(self.read_committed()));
        match lower().or_else(|_| lower()) {
            // Another thread keeps growing the pool. Requests are checked against the limit too.
            Err(error) if error.kind() == ErrorKind::TooLarge => Ok(()),
            result => result,
        }
    }

    /// The most that the pool could hold now, by its limit and by the device's free memory.
    pub fn room(&self) -> Result<u64> {
        // Read twice, since what another thread commits or trims in between must not go uncounted.
        let (before, spare) = (self.read_committed(), self.context.spare_bytes()?);
        Ok(self.limit().min(before.max(self.read_committed()) + spare))
    }

    /// Lets kernels on `peer` touch this card's memory.
    pub fn allow_peer(&self, peer: &Self) -> Result<()> {
        self.pool.allow_peer(&Device::new(peer.cuda.clone()))
    }

    /// Orders `queue` after the work that `stream` has now, and keeps nothing of `stream`.
    ///
    /// # Safety
    ///
    /// The stream is alive, and this card's.
    pub unsafe fn follow(&self, queue: &Queue, stream: *mut c_void) -> Result<()> {
        // SAFETY: the stream is this card's and is alive during the call, which the borrow does
        // not outlast.
        let stream = unsafe { self.cuda.borrow_stream(stream)? };
        let marker = stream.marker()?;
        stream.record(&*marker)?;
        queue.stream().wait(&*marker)
    }
}
