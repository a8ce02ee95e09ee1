//! A replay's memory follows the live buffers, and not the length of the trace. A snapshot's
//! follows its size.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::io::Read;

use fencepool_cli::backend;
use fencepool_cli::replay::Replay;
use fencepool_cli::trace::{Trace, limits};

use crate::support::HEADER;

thread_local!(static HELD: Cell<isize> = const { Cell::new(0) });
thread_local!(static MOST: Cell<isize> = const { Cell::new(0) });

fn count(bytes: isize) {
    HELD.set(HELD.get() + bytes);
    MOST.set(MOST.get().max(HELD.get()));
}

/// Counts for each thread, since other tests run meanwhile. `sim` has no threads of its own.
struct Counting;

// SAFETY: every call goes to the system's allocator unchanged.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        count(layout.size() as isize);
        // SAFETY: the caller's contract is the same.
        unsafe { System.alloc(layout) }
    }

    unsafe fn realloc(&self, pointer: *mut u8, layout: Layout, size: usize) -> *mut u8 {
        count(size as isize - layout.size() as isize);
        // SAFETY: the caller's contract is the same.
        unsafe { System.realloc(pointer, layout, size) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        count(-(layout.size() as isize));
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

#[test]
fn a_snapshot_of_frames_that_are_not_shared_is_read_in_a_few_times_its_size() {
    // As Python writes them: each frame a dictionary of its own, whose strings come from the memo.
    let words = ["filename", "a.py", "line", "name", "action", "alloc", "addr", "size", "frames"];
    let mut file = b"\x80\x04".to_vec();
    for word in words {
        file.extend([&[0x8c, word.len() as u8], word.as_bytes(), b"\x940"].concat());
    }
    file.extend(b"}\x8c\x0ddevice_traces]](");
    for address in 0..4000u32 {
        file.extend([&b"}\x94(h\x04h\x05h\x07K\x01h\x06J"[..], &address.to_le_bytes()].concat());
        file.extend(
            [&b"h\x08]\x94("[..], &b"}\x94(h\0h\x01h\x02M\0\x01h\x03h\x03u".repeat(30), b"eu"]
                .concat(),
        );
    }
    file.extend(b"eas.");
    MOST.set(HELD.get());
    let before = HELD.get();
    assert_eq!(Trace::open(&file[..], None).unwrap().rows_left(), Some(4000));
    // About 2.6 times is filled. The rest is the room that vectors keep for growing.
    assert!(
        MOST.get() - before < 6 * file.len() as isize,
        "{} for {}",
        MOST.get() - before,
        file.len()
    );
}
