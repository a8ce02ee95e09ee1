//! Timeline semaphores.

use std::ffi::{CStr, c_char};
use std::mem::MaybeUninit;

use fencepool::{Error, ErrorKind, Semaphore};

use crate::deadline;
use crate::queue::fencepool_queue;
use crate::status::{answer, create, destroy, fencepool_status, given, guard};

/// A 64-bit value that only grows, which the host and any queue may signal and wait for.
pub struct fencepool_semaphore(Semaphore);

/// Creates a semaphore.
#[unsafe(no_mangle)]
pub extern "C" fn fencepool_semaphore_create(
    initial: u64,
    result: Option<&mut MaybeUninit<*mut fencepool_semaphore>>,
) -> fencepool_status {
    create(result, || Semaphore::new(initial).map(fencepool_semaphore))
}

/// Gives up the semaphore. Signals that queues have submitted still take effect, and a queue that
/// waits for a higher value fails.
#[unsafe(no_mangle)]
pub extern "C" fn fencepool_semaphore_destroy(semaphore: Option<Box<fencepool_semaphore>>) {
    destroy(semaphore);
}

/// The present value, or `FENCEPOOL_FAILED`. It does not wait.
#[unsafe(no_mangle)]
pub extern "C" fn fencepool_semaphore_query(
    semaphore: Option<&fencepool_semaphore>,
    result: Option<&mut MaybeUninit<u64>>,
) -> fencepool_status {
    answer(result, 0, || given("semaphore", semaphore)?.0.query())
}

/// Raises the value from the host. `FENCEPOOL_INVALID` if that is no increase, or if a queue's lower
/// signal is still under way.
#[unsafe(no_mangle)]
pub extern "C" fn fencepool_semaphore_signal(
    semaphore: Option<&fencepool_semaphore>,
    value: u64,
) -> fencepool_status {
    guard(|| given("semaphore", semaphore)?.0.signal(value))
}

/// Blocks until the value is at least `value`.
#[unsafe(no_mangle)]
pub extern "C" fn fencepool_semaphore_wait(
    semaphore: Option<&fencepool_semaphore>,
    value: u64,
    timeout_ns: u64,
) -> fencepool_status {
    guard(|| given("semaphore", semaphore)?.0.at(value).wait(deadline(timeout_ns)))
}

/// Fails the semaphore for good. Every present and later waiter gets `FENCEPOOL_FAILED` with the
/// first message, and so do the queues among them.
///
/// # Safety
///
/// `message` ends in a zero byte.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn fencepool_semaphore_fail(
    semaphore: Option<&fencepool_semaphore>,
    message: *const c_char,
) -> fencepool_status {
    guard(|| {
        // SAFETY: it is not null, and the header asks that it end in a zero byte. It is copied
        // before the call returns.
        let text = (!message.is_null()).then(|| unsafe { CStr::from_ptr(message) });
        let error = Error::new(ErrorKind::Failed, given("message", text)?.to_string_lossy());
        given("semaphore", semaphore).map(|semaphore| semaphore.0.fail(error))
    })
}

/// Orders the queue's later work after the semaphore reaches `value`. The host does not wait, and
/// the signal need not have been submitted.
#[unsafe(no_mangle)]
pub extern "C" fn fencepool_queue_wait_for(
    queue: Option<&fencepool_queue>,
    semaphore: Option<&fencepool_semaphore>,
    value: u64,
) -> fencepool_status {
    guard(|| given("queue", queue)?.0.wait_for(&given("semaphore", semaphore)?.0.at(value)))
}

/// Has the semaphore reach `value` when the work enqueued so far has completed.
#[unsafe(no_mangle)]
pub extern "C" fn fencepool_queue_signal(
    queue: Option<&fencepool_queue>,
    semaphore: Option<&fencepool_semaphore>,
    value: u64,
) -> fencepool_status {
    guard(|| given("queue", queue)?.0.signal(&given("semaphore", semaphore)?.0.at(value)))
}
