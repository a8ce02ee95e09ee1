//! fencepool as a C library. The doc comments here become include/fencepool.h.
//!
//! A parameter of type `Option<&T>` or `Option<Box<T>>` is a pointer that may be null.
#![allow(non_camel_case_types)]

mod pool;
mod queue;
mod semaphore;
mod sized;
mod status;
mod torch;

use std::ffi::c_char;
use std::time::Duration;

use fencepool::Deadline;

/// A time-out that never passes. Time-outs are in nanoseconds.
pub const FENCEPOOL_FOREVER: u64 = 0xFFFF_FFFF_FFFF_FFFF;

fn deadline(timeout_ns: u64) -> Deadline {
    match timeout_ns {
        FENCEPOOL_FOREVER => Deadline::NEVER,
        _ => Deadline::after(Duration::from_nanos(timeout_ns)),
    }
}

/// The library's version, such as "0.1.0".
#[unsafe(no_mangle)]
pub extern "C" fn fencepool_version() -> *const c_char {
    concat!(env!("CARGO_PKG_VERSION"), "\0").as_ptr().cast()
}
