//! A replay's memory follows the live buffers, and not the length of the trace.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::io::Read;

use fencepool_cli::backend;
use fencepool_cli::replay::Replay;
use fencepool_cli::trace::{Trace, limits};

use crate::support::HEADER;

thread_local!(static HELD: Cell<isize> = const { Cell::new(0) });

/// Counts for each thread, since other tests run meanwhile. `sim` has no threads of its own.
struct Counting;

// SAFETY: every call goes to the system's allocator unchanged.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        HELD.set(HELD.get() + layout.size() as isize);
        // SAFETY: the caller's contract is the same.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        HELD.set(HELD.get() - layout.size() as isize);
        // SAFETY: the caller's contract is the same.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

#[test]
fn a_trace_that_never_repeats_an_id_replays_in_flat_memory() {
    // The memory of recent frees fills first, to its fixed size.
    let filled = 2 * limits::REMEMBERED_FREES;
    let rows: String = (0..filled + 100_000)
        .map(|id| {
            let (stream, next) = (id / 500 % 3, (id / 500 + 1) % 3);
            let relay = if id % 500 == 499 {
                format!("record,e,,{stream}\nwait,e,,{next}\n")
            } else {
                String::new()
            };
            format!("alloc,{id},{},{stream}\nfree,{id},,{stream}\n{relay}", (id % 7 + 1) << 12)
        })
        .collect();
    let mut trace = Trace::open(HEADER.as_bytes().chain(rows.as_bytes()), None).unwrap();
    let mut replay = Replay::new(backend::open("sim").unwrap(), None, false).unwrap();
    let (mut early, mut late) = (0, 0);
    let watch = |_: &Replay, step: &fencepool_cli::replay::Step, _: &_| {
        late = HELD.get();
        if step.number == 2 * filled as u64 {
            early = late;
        }
    };
    replay.run(&mut trace, watch).unwrap();
    assert!(late - early < 4096, "200,000 more rows took {} more bytes", late - early);
}
