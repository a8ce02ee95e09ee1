//! What the command does when it has no memory left itself, as under `ulimit -v`.

use std::alloc::{GlobalAlloc, Layout, System};
use std::io::{self, Write};

/// The system's allocator, but where Rust would abort it says why and exits with status 2.
#[derive(Debug)]
pub struct OrExit;

const MESSAGE: &str = "fencepool: the command itself has run out of memory: give it more, or use \
    a trace with fewer streams or entries\n";

fn or_exit(pointer: *mut u8) -> *mut u8 {
    if pointer.is_null() {
        // Standard error has no buffer, so this allocates nothing.
        let _ = io::stderr().write_all(MESSAGE.as_bytes());
        std::process::exit(2);
    }
    pointer
}

// SAFETY: each call is the system allocator's, and one that fails neither returns nor unwinds.
unsafe impl GlobalAlloc for OrExit {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller's contract is the same.
        or_exit(unsafe { System.alloc(layout) })
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller's contract is the same.
        or_exit(unsafe { System.alloc_zeroed(layout) })
    }

    unsafe fn realloc(&self, pointer: *mut u8, layout: Layout, size: usize) -> *mut u8 {
        // SAFETY: the caller's contract is the same.
        or_exit(unsafe { System.realloc(pointer, layout, size) })
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        // SAFETY: the caller's contract is the same.
        unsafe { System.dealloc(pointer, layout) }
    }
}
