//! What stands behind PyTorch's pluggable allocator: a pool for each CUDA device, and a queue for
//! each stream. python/fencepool_torch/shim.cpp turns the statuses into PyTorch's exceptions.

use std::collections::{BTreeMap, HashMap};
use std::ffi::{c_int, c_void};
use std::mem::MaybeUninit;
use std::ptr;
use std::sync::{Arc, LazyLock, Mutex, MutexGuard, OnceLock, PoisonError};
use std::time::Duration;

use cudarc::driver::{DriverError, sys};
use fencepool::backend::cuda::Cuda;
use fencepool::{Buffer, Deadline, Device, Error, ErrorKind, Pool, Queue, Request, Result};

use crate::pool::{Driver, fencepool_pool};
use crate::status::{answer, create, fencepool_status, guard, invalid};

struct Settings {
    budget: u64,
    timeout: Duration,
    slabs: bool,
}

/// One device. It stays until the process ends, as PyTorch's own allocator does.
struct Card {
    cuda: Cuda,
    /// On the default stream, whose handle is the same for every device.
    default: Arc<Queue>,
}

struct KnownStream {
    id: u64,
    card: &'static Card,
    queue: Arc<Queue>,
}

static SETTINGS: OnceLock<Settings> = OnceLock::new();
static CARDS: Mutex<BTreeMap<c_int, &'static Card>> = Mutex::new(BTreeMap::new());
/// By handle. Taken before `CARDS`.
static STREAMS: Mutex<BTreeMap<usize, KnownStream>> = Mutex::new(BTreeMap::new());
/// By address. Never held across a driver call, so a free does not wait for one.
static LIVE: LazyLock<Mutex<HashMap<u64, (&Card, Buffer)>>> = LazyLock::new(Mutex::default);

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

fn settings() -> Result<&'static Settings> {
    SETTINGS.get().ok_or_else(|| invalid("`fencepool_torch_configure` has not been called"))
}

fn is_default(stream: *mut c_void) -> bool {
    stream.addr() <= 1
}

fn not_live(pointer: *mut c_void) -> Error {
    invalid(format_args!("the pointer {pointer:p} is foreign, or was already freed"))
}

fn card(device: c_int) -> Result<&'static Card> {
    let mut cards = lock(&CARDS);
    if let Some(card) = cards.get(&device) {
        return Ok(card);
    }
    let &Settings { budget, timeout, slabs } = settings()?;
    let cuda = Cuda::new(device.try_into().map_err(|_| invalid("the device is negative"))?)?;
    let cuda = if slabs { cuda.with_slabs() } else { cuda };
    let pool = Pool::builder(&Device::new(cuda.clone())).budget(budget).timeout(timeout).build()?;
    // SAFETY: every context has a default stream, which is never destroyed.
    let default = Arc::new(pool.queue_on(unsafe { cuda.borrow_stream(ptr::null_mut())? })?);
    Ok(cards.entry(device).or_insert(Box::leak(Box::new(Card { cuda, default }))))
}

/// Makes driver calls with `context` current, and puts the thread's own back.
///
/// # Safety
///
/// The context is alive.
unsafe fn within<T>(
    context: sys::CUcontext,
    calls: impl FnOnce() -> Result<T, DriverError>,
) -> Result<T> {
    // SAFETY: the caller's, and the pop undoes the push.
    let result = unsafe {
        sys::cuCtxPushCurrent_v2(context).result().and_then(|()| {
            let result = calls();
            sys::cuCtxPopCurrent_v2(&mut ptr::null_mut()).result().and(result)
        })
    };
    result.map_err(|error| Error::new(ErrorKind::Failed, error))
}

impl Card {
    /// The device of a stream that may be another's.
    ///
    /// # Safety
    ///
    /// The stream is alive.
    unsafe fn owner_of(&self, stream: *mut c_void) -> Result<&'static Self> {
        let (mut context, mut device) = (ptr::null_mut(), 0);
        // SAFETY: a live stream has a live context, and the results go to locals.
        unsafe {
            let find = || sys::cuStreamGetCtx(stream.cast(), &raw mut context).result();
            within(self.cuda.context().cu_ctx(), find)?;
            within(context, || sys::cuCtxGetDevice(&raw mut device).result())?;
        }
        let owner = card(device)?;
        match owner.cuda.context().cu_ctx() == context {
            true => Ok(owner),
            false => Err(invalid("the stream is not of its device's primary context")),
        }
    }

    /// The queue on a stream of any device.
    ///
    /// # Safety
    ///
    /// The stream is alive, and is forgotten before it is destroyed.
    unsafe fn queue(&self, stream: *mut c_void) -> Result<Arc<Queue>> {
        if is_default(stream) {
            return Ok(self.default.clone());
        } else if stream.addr() == 2 {
            return Err(invalid("the per-thread default stream cannot be used: create a stream"));
        }
        // SAFETY: the caller's.
        let id = unsafe { self.cuda.stream_id(stream)? };
        let mut streams = lock(&STREAMS);
        if let Some(known) = streams.get(&stream.addr()) {
            if known.id == id {
                return Ok(known.queue.clone());
            }
            // A stream was destroyed unannounced, and this one has its handle. Nothing can be
            // recorded behind its work any more, so that has to end before its queue does.
            let context = known.card.cuda.context().cu_ctx();
            // SAFETY: the card keeps its context.
            unsafe { within(context, || sys::cuCtxSynchronize().result())? };
        }
        // SAFETY: the caller's, and the stream is its owner's.
        let (card, borrowed) = unsafe {
            let owner = self.owner_of(stream)?;
            (owner, owner.cuda.borrow_stream(stream)?)
        };
        let queue = Arc::new(card.default.pool().queue_on(borrowed)?);
        streams.insert(stream.addr(), KnownStream { id, card, queue: queue.clone() });
        Ok(queue)
    }
}

/// Sets up the `fencepool_torch_*` calls, once. The budget is for each device, and 0 means no limit.
/// `slabs` takes memory from `cuMemAlloc`, which peer devices can reach, and not in pages.
#[unsafe(no_mangle)]
pub extern "C" fn fencepool_torch_configure(
    budget: u64,
    timeout_ns: u64,
    slabs: bool,
) -> fencepool_status {
    let budget = if budget == 0 { u64::MAX } else { budget };
    let settings = Settings { budget, timeout: Duration::from_nanos(timeout_ns), slabs };
    guard(|| SETTINGS.set(settings).map_err(|_| invalid("the allocator is configured already")))
}

/// Allocates on a CUDA stream. It waits only for memory that has been freed already, so the caller
/// may hold Python's lock.
///
/// # Safety
///
/// The stream is alive, and is passed to `fencepool_torch_forget_stream` before it is destroyed.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn fencepool_torch_alloc(
    size: usize,
    device: c_int,
    stream: *mut c_void,
    result: Option<&mut MaybeUninit<*mut c_void>>,
) -> fencepool_status {
    answer(result, ptr::null_mut(), || {
        if size == 0 {
            return Ok(ptr::null_mut());
        }
        let (card, request) = (card(device)?, Request::new(size as u64).pending_only(true));
        // SAFETY: the caller's.
        let queue = unsafe { card.queue(stream)? };
        let buffer = queue.enqueue().pool(card.default.pool()).alloc(request)?;
        let address = buffer.address();
        lock(&LIVE).insert(address, (card, buffer));
        Ok(ptr::with_exposed_provenance_mut(address as usize))
    })
}

/// Frees in the order of the allocation's stream, and of every recorded one. It makes no driver call.
///
/// # Safety
///
/// The pointer has not been freed and handed out again.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn fencepool_torch_free(pointer: *mut c_void) -> fencepool_status {
    guard(|| {
        let freed = lock(&LIVE).remove(&(pointer.addr() as u64));
        if freed.is_some() || pointer.is_null() { Ok(()) } else { Err(not_live(pointer)) }
    })
}

/// Keeps the memory from reuse until the work that `stream` has at its free has completed. As in
/// PyTorch's own allocator, a pointer from elsewhere is ignored.
///
/// # Safety
///
/// As for `fencepool_torch_alloc`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn fencepool_torch_record_stream(
    pointer: *mut c_void,
    stream: *mut c_void,
) -> fencepool_status {
    guard(|| {
        let address = pointer.addr() as u64;
        let Some(home) = lock(&LIVE).get(&address).map(|&(home, _)| home) else { return Ok(()) };
        let users = match is_default(stream) {
            // The handle does not say whose it is.
            true => lock(&CARDS).values().map(|card| card.default.clone()).collect(),
            // SAFETY: the caller's.
            false => vec![unsafe { home.queue(stream)? }],
        };
        let live = lock(&LIVE);
        let (_, buffer) = live.get(&address).ok_or_else(|| not_live(pointer))?;
        users.iter().for_each(|queue| queue.record_use(buffer));
        Ok(())
    })
}

/// Lets go of a stream that is about to be destroyed. It does not wait for the stream's work.
#[unsafe(no_mangle)]
pub extern "C" fn fencepool_torch_forget_stream(stream: *mut c_void) -> fencepool_status {
    guard(|| {
        lock(&STREAMS).remove(&stream.addr());
        Ok(())
    })
}

/// Waits for the work on every stream, and gives all free memory back to the driver.
#[unsafe(no_mangle)]
pub extern "C" fn fencepool_torch_empty_cache() -> fencepool_status {
    guard(|| {
        let deadline = Deadline::after(settings()?.timeout);
        let cards: Vec<_> = lock(&CARDS).values().copied().collect();
        let mut queues: Vec<_> = lock(&STREAMS).values().map(|it| it.queue.clone()).collect();
        queues.extend(cards.iter().map(|card| card.default.clone()));
        let ended = queues.iter().try_for_each(|queue| queue.synchronize(deadline));
        cards.iter().try_for_each(|card| card.default.pool().trim(0)).and(ended)
    })
}

/// A new handle to a device's pool, for its statistics and its budget.
#[unsafe(no_mangle)]
pub extern "C" fn fencepool_torch_pool(
    device: c_int,
    result: Option<&mut MaybeUninit<*mut fencepool_pool>>,
) -> fencepool_status {
    create(result, || {
        let Card { cuda, default } = card(device)?;
        Ok(fencepool_pool(default.pool().clone(), Driver::Cuda(cuda.clone())))
    })
}
