//! The boundary: errors and panics become a status and a message, and null is refused.

use std::cell::RefCell;
use std::ffi::{CString, c_char};
use std::fmt::Display;
use std::mem::MaybeUninit;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::ptr;

use fencepool::{Error, ErrorKind, Result};
use fencepool_status::*;

/// How a call ended. A later version may add failures.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub enum fencepool_status {
    /// It succeeded.
    FENCEPOOL_OK = 0,
    /// An argument is wrong, and nothing has changed. Fix the call.
    FENCEPOOL_INVALID = 1,
    /// Not even an empty pool could serve it. Ask for less, or raise the limit.
    FENCEPOOL_TOO_LARGE = 2,
    /// The time-out passed. After an allocation, the message says where the memory was.
    FENCEPOOL_TIMED_OUT = 3,
    /// The driver has no room. Release something.
    FENCEPOOL_OUT_OF_MEMORY = 4,
    /// It cannot fit beside the memory that failed queues may still touch. Use another pool.
    FENCEPOOL_QUARANTINED = 5,
    /// The driver, a queue or a semaphore failed. Work that depends on it is lost.
    FENCEPOOL_FAILED = 6,
    /// The pool is closed.
    FENCEPOOL_CLOSED = 7,
    /// The backend cannot do this.
    FENCEPOOL_UNSUPPORTED = 8,
    /// The driver's library, or the device, is not there.
    FENCEPOOL_UNAVAILABLE = 9,
    /// A bug in fencepool. Stop using the handles of this call.
    FENCEPOOL_INTERNAL = 10,
}

thread_local! {
    static MESSAGE: RefCell<CString> = RefCell::default();
}

/// Why this thread's last failed call failed. It is never null, and lasts until another call fails
/// on this thread.
#[unsafe(no_mangle)]
pub extern "C" fn fencepool_error_message() -> *const c_char {
    let ending = c"the thread is ending, and has no room for a message";
    MESSAGE.try_with(|text| text.borrow().as_ptr()).unwrap_or(ending.as_ptr())
}

/// Runs the body of an entry point.
pub fn guard(body: impl FnOnce() -> Result<()>) -> fencepool_status {
    let (status, text) = match catch_unwind(AssertUnwindSafe(body)) {
        Ok(Ok(())) => return FENCEPOOL_OK,
        Ok(Err(error)) => (status_of(error.kind()), error.to_string()),
        Err(panic) => {
            let text = panic.downcast_ref::<String>().map(String::as_str);
            let text = text.or(panic.downcast_ref().copied()).unwrap_or("no message");
            (FENCEPOOL_INTERNAL, format!("a bug in fencepool: {text}"))
        }
    };
    _ = MESSAGE
        .try_with(|it| it.replace(CString::new(text.replace('\0', " ")).unwrap_or_default()));
    status
}

fn status_of(kind: ErrorKind) -> fencepool_status {
    match kind {
        ErrorKind::Invalid => FENCEPOOL_INVALID,
        ErrorKind::TooLarge => FENCEPOOL_TOO_LARGE,
        ErrorKind::TimedOut => FENCEPOOL_TIMED_OUT,
        ErrorKind::OutOfMemory => FENCEPOOL_OUT_OF_MEMORY,
        ErrorKind::Quarantined => FENCEPOOL_QUARANTINED,
        ErrorKind::Closed => FENCEPOOL_CLOSED,
        ErrorKind::Unsupported => FENCEPOOL_UNSUPPORTED,
        ErrorKind::Unavailable => FENCEPOOL_UNAVAILABLE,
        _ => FENCEPOOL_FAILED,
    }
}

pub fn invalid(cause: impl Display) -> Error {
    Error::new(ErrorKind::Invalid, cause)
}

/// The argument called `name`, which may not be null.
pub fn given<T>(name: &str, pointer: Option<T>) -> Result<T> {
    pointer.ok_or_else(|| invalid(format_args!("`{name}` is null")))
}

/// Runs an entry point that has a result. If it fails, the result is `otherwise`.
pub fn answer<T>(
    result: Option<&mut MaybeUninit<T>>,
    otherwise: T,
    body: impl FnOnce() -> Result<T>,
) -> fencepool_status {
    guard(|| {
        let result = given("result", result)?.write(otherwise);
        body().map(|value| *result = value)
    })
}

/// Runs an entry point that makes a handle.
pub fn create<T>(
    result: Option<&mut MaybeUninit<*mut T>>,
    body: impl FnOnce() -> Result<T>,
) -> fencepool_status {
    answer(result, ptr::null_mut(), || body().map(|it| Box::into_raw(Box::new(it))))
}

pub fn destroy<T>(handle: Option<Box<T>>) {
    _ = guard(|| {
        drop(handle);
        Ok(())
    });
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_panic_becomes_a_status_and_clears_the_handle() {
        let mut handle = MaybeUninit::new(ptr::dangling_mut::<u8>());
        assert_eq!(create(Some(&mut handle), || panic!("no\0{}", 7)), FENCEPOOL_INTERNAL);
        // SAFETY: it was made initialised.
        assert!(unsafe { handle.assume_init() }.is_null());
        MESSAGE.with_borrow(|text| assert_eq!(**text, *c"a bug in fencepool: no 7"));
    }
}
