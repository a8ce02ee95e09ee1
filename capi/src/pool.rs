//! Devices, pools and their statistics.

use std::ffi::c_void;
use std::mem::MaybeUninit;
use std::ptr::NonNull;
use std::sync::Arc;
use std::time::Duration;

use fencepool::backend::{Stream, cuda::Cuda, hip::Hip};
use fencepool::{Device, Error, ErrorKind, Member, Pool, Properties, Result, Stats};

use crate::deadline;
use crate::sized::{self, Growing};
use crate::status::{create, destroy, fencepool_status, given, guard, invalid};

/// The backend whose memory is the process's own, and whose queues are threads. Its one device is 0.
pub const FENCEPOOL_BACKEND_HOST: u32 = 0;
/// The backend for NVIDIA GPUs. It loads the driver when a device is opened.
pub const FENCEPOOL_BACKEND_CUDA: u32 = 1;
/// The backend for AMD GPUs. It loads libamdhip64 when a device is opened.
pub const FENCEPOOL_BACKEND_HIP: u32 = 2;

/// Pages, but slabs on HIP.
pub const FENCEPOOL_GROWTH_DEFAULT: u32 = 0;
/// One virtual range that grows page by page, if the device can. It takes less memory than slabs.
pub const FENCEPOOL_GROWTH_PAGES: u32 = 1;
/// Slabs from the driver's plain allocator.
pub const FENCEPOOL_GROWTH_SLABS: u32 = 2;

/// Memory on the device.
pub const FENCEPOOL_MEMORY_DEVICE: u32 = 0;
/// Managed memory, at one address for the host and the device.
pub const FENCEPOOL_MEMORY_SHARED: u32 = 1;
/// Pinned host memory.
pub const FENCEPOOL_MEMORY_HOST: u32 = 2;

#[derive(Clone)]
pub enum Driver {
    Host,
    Cuda(Cuda),
    Hip(Hip),
}

impl Driver {
    /// # Safety
    ///
    /// As for `Cuda::borrow_stream` and `Hip::borrow_stream`.
    pub unsafe fn borrow(&self, stream: *mut c_void) -> Result<Arc<dyn Stream>> {
        Ok(match self {
            Self::Host => {
                return Err(Error::new(ErrorKind::Unsupported, "the host has no streams"));
            }
            // SAFETY: `stream` is this device's and outlives the borrow, as this function requires.
            Self::Cuda(cuda) => unsafe { cuda.borrow_stream(stream)? },
            // SAFETY: as above, and it also outlives the pools that it is used with.
            Self::Hip(hip) => unsafe { hip.borrow_stream(stream)? },
        })
    }
}

/// One device of one backend.
pub struct fencepool_device(Device, Driver);

/// Memory of one device, under one budget.
pub struct fencepool_pool(pub(crate) Pool, pub(crate) Driver);

/// Describes a pool. A field that is 0 has its default.
#[repr(C)]
#[derive(Default)]
pub struct fencepool_pool_options {
    /// `sizeof(fencepool_pool_options)`.
    pub struct_size: u64,
    /// The most bytes that the pool ever holds from the driver. By default there is no limit.
    pub budget: u64,
    /// How long `fencepool_alloc` waits for room. By default it never gives up.
    pub timeout_ns: u64,
    /// With `block_count`, makes a lock-free pool of equal blocks. By default the pool is a heap.
    pub block_size: u64,
    /// How many blocks of `block_size` there are.
    pub block_count: u64,
    /// One of `FENCEPOOL_MEMORY_*`.
    pub memory: u32,
    /// Unless 0, blocked requests are served in order, so that small ones cannot starve a large one.
    pub fair: u32,
}

// SAFETY: integers, with no padding.
unsafe impl Growing for fencepool_pool_options {
    const FIRST_SIZE: usize = 48;
}

/// A pool's accounts. At rest, reserved + free + quarantined = committed.
#[repr(C)]
#[derive(Default)]
pub struct fencepool_stats {
    /// Bytes in live allocations.
    pub reserved_bytes: u64,
    /// Bytes that are cached, whether idle or pending.
    pub free_bytes: u64,
    /// The part of `free_bytes` that work may still be using.
    pub pending_bytes: u64,
    /// Bytes that a failed queue may still touch.
    pub quarantined_bytes: u64,
    /// Bytes held from the driver.
    pub committed_bytes: u64,
    /// The most that `committed_bytes` has been.
    pub peak_committed_bytes: u64,
    /// The most that `committed_bytes` may be, or `UINT64_MAX`.
    pub budget: u64,
    /// Live allocations.
    pub reservations: u64,
    /// Slabs and virtual ranges held.
    pub slabs: u64,
    /// Tries that got memory which was used before.
    pub reused: u64,
    /// Tries that got memory with no earlier user.
    pub fresh: u64,
    /// Tries that got memory to wait for on the device.
    pub needs_wait: u64,
    /// Tries that found no room in the pool or the driver.
    pub exhausted: u64,
    /// Tries that the budget stopped.
    pub over_budget: u64,
    /// Pages and slabs obtained from the driver.
    pub commits: u64,
    /// Pages and slabs given back.
    pub decommits: u64,
    /// Driver events that the pool recorded on its own account.
    pub events: u64,
    /// Times that it made a stream wait for another.
    pub waits: u64,
    /// Driver events whose completion it asked to be woken for.
    pub stalls: u64,
}

// SAFETY: integers, with no padding.
unsafe impl Growing for fencepool_stats {
    const FIRST_SIZE: usize = 152;
}

fn translate(stats: Stats) -> fencepool_stats {
    fencepool_stats {
        reserved_bytes: stats.reserved_bytes,
        free_bytes: stats.free_bytes,
        pending_bytes: stats.pending_bytes,
        quarantined_bytes: stats.quarantined_bytes,
        committed_bytes: stats.committed_bytes,
        peak_committed_bytes: stats.peak_committed_bytes,
        budget: stats.budget.unwrap_or(u64::MAX),
        reservations: stats.reservations,
        slabs: stats.slabs,
        reused: stats.reused,
        fresh: stats.fresh,
        needs_wait: stats.needs_wait,
        exhausted: stats.exhausted,
        over_budget: stats.over_budget,
        commits: stats.commits,
        decommits: stats.decommits,
        events: stats.events,
        waits: stats.waits,
        stalls: stats.stalls,
    }
}

/// Opens device `ordinal` of one of `FENCEPOOL_BACKEND_*`. On CUDA it uses the primary context, as
/// the CUDA runtime does.
#[unsafe(no_mangle)]
pub extern "C" fn fencepool_device_open(
    backend: u32,
    ordinal: u32,
    result: Option<&mut MaybeUninit<*mut fencepool_device>>,
) -> fencepool_status {
    fencepool_device_open_with(backend, ordinal, FENCEPOOL_GROWTH_DEFAULT, result)
}

/// The same, with one of `FENCEPOOL_GROWTH_*` for how its heaps take device memory.
#[unsafe(no_mangle)]
pub extern "C" fn fencepool_device_open_with(
    backend: u32,
    ordinal: u32,
    growth: u32,
    result: Option<&mut MaybeUninit<*mut fencepool_device>>,
) -> fencepool_status {
    let (pages, slabs) = (growth == FENCEPOOL_GROWTH_PAGES, growth == FENCEPOOL_GROWTH_SLABS);
    create(result, || match (backend, ordinal as usize) {
        _ if growth > FENCEPOOL_GROWTH_SLABS => {
            Err(invalid(format_args!("there is no kind of growth {growth}")))
        }
        (FENCEPOOL_BACKEND_HOST, 0) if slabs => {
            Err(Error::new(ErrorKind::Unsupported, "the host backend chooses its own growth"))
        }
        (FENCEPOOL_BACKEND_HOST, 0) => Ok(fencepool_device(Device::host(), Driver::Host)),
        (FENCEPOOL_BACKEND_HOST, _) => {
            Err(Error::new(ErrorKind::Unavailable, "the host's only device is 0"))
        }
        (FENCEPOOL_BACKEND_CUDA, ordinal) => Cuda::without_cudarc(ordinal)
            .map(|it| if slabs { it.with_slabs() } else { it })
            .map(|it| fencepool_device(Device::new(it.clone()), Driver::Cuda(it))),
        (FENCEPOOL_BACKEND_HIP, ordinal) => Hip::new(ordinal)
            .map(|it| if pages { it.with_pages() } else { it })
            .map(|it| fencepool_device(Device::new(it.clone()), Driver::Hip(it))),
        _ => Err(invalid(format_args!("there is no backend {backend}"))),
    })
}

/// Gives up the handle. The device's pools go on.
#[unsafe(no_mangle)]
pub extern "C" fn fencepool_device_destroy(device: Option<Box<fencepool_device>>) {
    destroy(device);
}

/// Creates a pool, which holds no memory yet. `options` may be null.
///
/// # Safety
///
/// `options` has as many bytes as its `struct_size` says.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn fencepool_pool_create(
    device: Option<&fencepool_device>,
    options: *const fencepool_pool_options,
    result: Option<&mut MaybeUninit<*mut fencepool_pool>>,
) -> fencepool_status {
    create(result, || {
        let fencepool_device(device, driver) = given("device", device)?;
        let options = match options.is_null() {
            true => fencepool_pool_options::default(),
            // SAFETY: it is not null, and has `struct_size` bytes. That field comes first in
            // every version of the struct.
            false => unsafe {
                sized::read(options, (*options).struct_size.try_into().unwrap_or(usize::MAX))?
            },
        };
        let member = match (options.block_size, options.block_count) {
            (0, 0) => Member::heap(),
            (size, count) => Member::fixed(size, 1, count),
        };
        let member = member.properties(match options.memory {
            FENCEPOOL_MEMORY_DEVICE => Properties::DEVICE,
            FENCEPOOL_MEMORY_SHARED => Properties::SHARED,
            FENCEPOOL_MEMORY_HOST => Properties::HOST,
            other => return Err(invalid(format_args!("there is no kind of memory {other}"))),
        });
        let mut builder = Pool::builder(device).member(member).fair(options.fair != 0);
        if options.budget != 0 {
            builder = builder.budget(options.budget);
        }
        if options.timeout_ns != 0 {
            builder = builder.timeout(Duration::from_nanos(options.timeout_ns));
        }
        Ok(fencepool_pool(builder.build()?, driver.clone()))
    })
}

/// Gives up the handle, and does not wait. The pool's memory goes back to the driver once its queues
/// have gone, every pointer has been freed and all work on it has completed.
#[unsafe(no_mangle)]
pub extern "C" fn fencepool_pool_destroy(pool: Option<Box<fencepool_pool>>) {
    destroy(pool);
}

/// Fails every present and later allocation, waits until all memory has been freed and has
/// completed, and gives it back. After a time-out it can be called again.
#[unsafe(no_mangle)]
pub extern "C" fn fencepool_pool_close(
    pool: Option<&fencepool_pool>,
    timeout_ns: u64,
) -> fencepool_status {
    guard(|| given("pool", pool)?.0.close(deadline(timeout_ns)))
}

/// Commits memory ahead of need, until the pool holds at least `bytes`.
#[unsafe(no_mangle)]
pub extern "C" fn fencepool_pool_reserve(
    pool: Option<&fencepool_pool>,
    bytes: u64,
) -> fencepool_status {
    guard(|| given("pool", pool)?.0.reserve(bytes))
}

/// Gives back idle memory until the pool holds `bytes` at most, or has no more to give. It does not
/// wait for work.
#[unsafe(no_mangle)]
pub extern "C" fn fencepool_pool_trim(
    pool: Option<&fencepool_pool>,
    bytes: u64,
) -> fencepool_status {
    guard(|| given("pool", pool)?.0.trim(bytes))
}

/// Changes the budget, and wakes blocked allocations. 0 means no limit. `FENCEPOOL_TOO_LARGE` if a
/// trim cannot get the pool down to it.
#[unsafe(no_mangle)]
pub extern "C" fn fencepool_pool_set_budget(
    pool: Option<&fencepool_pool>,
    bytes: u64,
) -> fencepool_status {
    guard(|| given("pool", pool)?.0.set_budget(if bytes == 0 { u64::MAX } else { bytes }))
}

/// Lets kernels on `peer` use the pool's memory, both what it has and what it obtains later. Enabling
/// peer access in the driver does not do that for pages.
#[unsafe(no_mangle)]
pub extern "C" fn fencepool_pool_allow_peer(
    pool: Option<&fencepool_pool>,
    peer: Option<&fencepool_device>,
) -> fencepool_status {
    guard(|| given("pool", pool)?.0.allow_peer(&given("peer", peer)?.0))
}

/// Reads the accounts. `size` is `sizeof(fencepool_stats)`.
///
/// # Safety
///
/// `result` has `size` bytes.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn fencepool_pool_stats(
    pool: Option<&fencepool_pool>,
    result: *mut fencepool_stats,
    size: usize,
) -> fencepool_status {
    guard(|| {
        let stats = translate(given("pool", pool)?.0.stats());
        // SAFETY: `result` is not null, and the header asks that it have `size` bytes.
        unsafe { sized::write(&stats, given("result", NonNull::new(result))?.as_ptr(), size) }
    })
}
