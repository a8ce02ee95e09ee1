//! Queues and events.

use std::ffi::c_void;
use std::mem::MaybeUninit;
use std::ptr;

use fencepool::{Buffer, Event, Queue, Request, Result};

use crate::deadline;
use crate::pool::fencepool_pool;
use crate::status::{answer, create, destroy, fencepool_status, given, guard};

/// A stream as the pool sees it.
pub struct fencepool_queue(pub(crate) Queue);

/// The work that a queue had been given at one moment.
pub struct fencepool_event(Event);

/// Creates a stream, and a queue on it that allocates from `pool`.
#[unsafe(no_mangle)]
pub extern "C" fn fencepool_queue_create(
    pool: Option<&fencepool_pool>,
    result: Option<&mut MaybeUninit<*mut fencepool_queue>>,
) -> fencepool_status {
    create(result, || given("pool", pool)?.0.queue().map(fencepool_queue))
}

/// Creates a queue on a `cudaStream_t`, `CUstream` or `hipStream_t`. Null is the default stream. The
/// per-thread one is refused on HIP, and on CUDA takes work only from the calling thread.
///
/// # Safety
///
/// The stream belongs to the pool's device, and outlives the queue. On HIP it outlives the pool too.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn fencepool_queue_create_on(
    pool: Option<&fencepool_pool>,
    stream: *mut c_void,
    result: Option<&mut MaybeUninit<*mut fencepool_queue>>,
) -> fencepool_status {
    create(result, || {
        let fencepool_pool(pool, driver) = given("pool", pool)?;
        // SAFETY: the header asks for a stream of this device that outlives the queue, which is
        // the borrow's only owner.
        pool.queue_on(unsafe { driver.borrow(stream)? }).map(fencepool_queue)
    })
}

/// Gives up the queue, and does not wait. Its work finishes, and its pointers can be freed on any
/// other queue of the device.
#[unsafe(no_mangle)]
pub extern "C" fn fencepool_queue_destroy(queue: Option<Box<fencepool_queue>>) {
    destroy(queue);
}

/// The CUDA or HIP stream, to launch work on. `FENCEPOOL_UNSUPPORTED` on the host.
#[unsafe(no_mangle)]
pub extern "C" fn fencepool_queue_stream(
    queue: Option<&fencepool_queue>,
    result: Option<&mut MaybeUninit<*mut c_void>>,
) -> fencepool_status {
    answer(result, ptr::null_mut(), || Ok(given("queue", queue)?.0.gpu_stream()?.handle()))
}

fn into_pointer(buffer: Buffer) -> Result<*mut c_void> {
    buffer.into_raw().map(|address| ptr::with_exposed_provenance_mut(address as usize))
}

/// Allocates for the queue's later work, aligned to 256. When the pool is full it waits, until the
/// pool's time-out. Size 0 gives null.
#[unsafe(no_mangle)]
pub extern "C" fn fencepool_alloc(
    queue: Option<&fencepool_queue>,
    size: u64,
    result: Option<&mut MaybeUninit<*mut c_void>>,
) -> fencepool_status {
    answer(result, ptr::null_mut(), || into_pointer(given("queue", queue)?.0.alloc(size)?))
}

/// As `fencepool_alloc`, from any pool of the queue's device (null for its own), with an alignment
/// that is a power of two (0 for the usual) and a time-out of its own (0 to try once).
#[unsafe(no_mangle)]
pub extern "C" fn fencepool_alloc_with(
    queue: Option<&fencepool_queue>,
    pool: Option<&fencepool_pool>,
    size: u64,
    alignment: u64,
    timeout_ns: u64,
    result: Option<&mut MaybeUninit<*mut c_void>>,
) -> fencepool_status {
    answer(result, ptr::null_mut(), || {
        let queue = &given("queue", queue)?.0;
        let request = Request::new(size).alignment(alignment.max(1)).deadline(deadline(timeout_ns));
        into_pointer(queue.enqueue().pool(pool.map_or(queue.pool(), |it| &it.0)).alloc(request)?)
    })
}

/// Frees a pointer in the queue's order: work enqueued there so far may still use it. It does not
/// wait or call the driver. Null does nothing, and a pointer that is not live is `FENCEPOOL_INVALID`.
///
/// # Safety
///
/// The pointer has not been freed and handed out again. Every other queue whose work may still use
/// it has been named to `fencepool_record_use`, or this queue has waited for that work.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn fencepool_free(
    queue: Option<&fencepool_queue>,
    pointer: *mut c_void,
) -> fencepool_status {
    // SAFETY: the header asks that the pointer has no new owner, and that every other queue
    // which uses it has been recorded or waited for. So the free covers all its work.
    guard(|| unsafe { given("queue", queue)?.0.free_raw(pointer.addr() as u64) })
}

/// Keeps a pointer's memory from reuse until all the work that this queue has at its free has
/// completed. It adds no order: first wait for the queue that allocated it.
#[unsafe(no_mangle)]
pub extern "C" fn fencepool_record_use(
    queue: Option<&fencepool_queue>,
    pointer: *const c_void,
) -> fencepool_status {
    guard(|| given("queue", queue)?.0.record_use_raw(pointer.addr() as u64))
}

/// Calls `function(data)` on another thread, in the queue's order. Later work waits for it.
///
/// # Safety
///
/// The function returns, and waits for no later work. On CUDA and HIP it calls neither the driver
/// nor this library, except for `fencepool_free`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn fencepool_queue_call(
    queue: Option<&fencepool_queue>,
    function: Option<unsafe extern "C" fn(data: *mut c_void)>,
    data: *mut c_void,
) -> fencepool_status {
    guard(|| {
        let (queue, function) = (&given("queue", queue)?.0, given("function", function)?);
        let data = data.expose_provenance();
        // SAFETY: the header asks for a function that may be called with `data` on another thread.
        let call = move || unsafe { function(ptr::with_exposed_provenance_mut(data)) };
        match queue.gpu_stream() {
            // SAFETY: the header asks that it make no driver call and wait for no later work.
            Ok(stream) => unsafe { stream.call_host(call) },
            Err(_) => queue.submit([], move |[]| call()),
        }
    })
}

/// Blocks until the work enqueued so far has completed.
#[unsafe(no_mangle)]
pub extern "C" fn fencepool_queue_synchronize(
    queue: Option<&fencepool_queue>,
    timeout_ns: u64,
) -> fencepool_status {
    guard(|| given("queue", queue)?.0.synchronize(deadline(timeout_ns)))
}

/// Makes an event for the work enqueued so far.
#[unsafe(no_mangle)]
pub extern "C" fn fencepool_queue_record(
    queue: Option<&fencepool_queue>,
    result: Option<&mut MaybeUninit<*mut fencepool_event>>,
) -> fencepool_status {
    create(result, || given("queue", queue)?.0.record().map(fencepool_event))
}

/// Orders the queue's later work after an event. The host does not wait. The queue then reuses what
/// was freed ahead of the event at once.
#[unsafe(no_mangle)]
pub extern "C" fn fencepool_queue_wait(
    queue: Option<&fencepool_queue>,
    event: Option<&fencepool_event>,
) -> fencepool_status {
    guard(|| given("queue", queue)?.0.wait(&given("event", event)?.0))
}

/// Whether the event's work has completed. It does not wait.
#[unsafe(no_mangle)]
pub extern "C" fn fencepool_event_query(
    event: Option<&fencepool_event>,
    result: Option<&mut MaybeUninit<bool>>,
) -> fencepool_status {
    answer(result, false, || given("event", event)?.0.is_complete())
}

/// Blocks until the event's work has completed.
#[unsafe(no_mangle)]
pub extern "C" fn fencepool_event_synchronize(
    event: Option<&fencepool_event>,
    timeout_ns: u64,
) -> fencepool_status {
    guard(|| given("event", event)?.0.synchronize(deadline(timeout_ns)))
}

/// Gives up the event. Waits that are already enqueued keep their meaning.
#[unsafe(no_mangle)]
pub extern "C" fn fencepool_event_destroy(event: Option<Box<fencepool_event>>) {
    destroy(event);
}
