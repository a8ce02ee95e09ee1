//! What stands behind PyTorch's allocator: a pool for each CUDA device, and a queue for each stream.
//!
//! The entry points here are those of the header, and serve PyTorch's pluggable allocator. Those of
//! [`plugin`] serve the Python package's full allocator.

mod books;
mod card;
mod classes;
mod driver;
mod held;
mod order;
/// cbindgen:ignore
mod plugin;
mod tensors;

use std::ffi::{c_int, c_void};
use std::mem::MaybeUninit;
use std::ptr;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use self::books::{Key, books};
use self::card::{Card, SETTINGS, Settings};
use self::tensors::Care;
use crate::pool::{Driver, fencepool_pool};
use crate::status::{answer, create, fencepool_status, guard, invalid};

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// The caller has promised to forget the stream before it is destroyed.
fn lasting(device: c_int, stream: *mut c_void) -> Key {
    let key = Key::new(device, stream);
    if let Key::Handle(handle @ 3..) = key {
        books().lasting.insert(handle);
    }
    key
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
/// may hold Python's lock. While the stream has memory of its own to reuse, it makes no driver call.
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
        let home = lasting(device, stream);
        // SAFETY: the header asks for a live stream. It has just been marked as lasting, which the
        // promise to forget it before its destruction allows.
        let (address, _) =
            unsafe { tensors::alloc(device, home, (size as u64, 1), Care::PoolOnly)? };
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
    guard(|| if pointer.is_null() { Ok(()) } else { tensors::free(pointer.addr() as u64) })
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
    // The default stream's handle does not say whose it is, so it stands for every device's.
    let record = |card: &Card| {
        // SAFETY: the header asks that the stream stay alive until it is forgotten.
        unsafe { tensors::record_stream(pointer.addr() as u64, lasting(card.device, stream)) }
    };
    guard(|| Card::all().into_iter().try_for_each(record))
}

/// Lets go of a stream that is about to be destroyed. It does not wait for the stream's work.
#[unsafe(no_mangle)]
pub extern "C" fn fencepool_torch_forget_stream(stream: *mut c_void) -> fencepool_status {
    // SAFETY: only a stream that has been used is touched, and that is yet to be destroyed.
    guard(|| unsafe { tensors::forget(stream.expose_provenance()) })
}

/// Waits for the work on every stream, and gives all free memory back to the driver.
#[unsafe(no_mangle)]
pub extern "C" fn fencepool_torch_empty_cache() -> fencepool_status {
    guard(|| order::empty_cache(false))
}

/// A new handle to a device's pool, for its statistics and its budget.
#[unsafe(no_mangle)]
pub extern "C" fn fencepool_torch_pool(
    device: c_int,
    result: Option<&mut MaybeUninit<*mut fencepool_pool>>,
) -> fencepool_status {
    create(result, || {
        let Card { cuda, pool, .. } = Card::open(device)?;
        Ok(fencepool_pool(pool.clone(), Driver::Cuda(cuda.clone())))
    })
}
