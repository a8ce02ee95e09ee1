//! `--verify` passes on the real pool, and fails on one that ignores frontiers.

use fencepool::{Buffer, Device, Queue};
use fencepool_cli::replay::{Allocator, Replay};
use fencepool_cli::trace::Trace;
use fencepool_cli::{Cause, backend};

use crate::support::{Folder, HEADER, MIB, random_trace, sample};

#[test]
fn the_pool_passes_on_many_streams_with_and_without_a_budget() {
    for (seed, streams) in [(6, 2), (7, 8)] {
        let folder = Folder::with(random_trace(seed, 2000, streams));
        let free = folder.json("replay t --verify");
        let budget = free["peak_live_bytes"].as_u64().unwrap() * 3 / 2 + 16 * MIB;
        let held = folder.json(&format!("replay t --verify --budget {budget}"));
        assert_eq!([&free["verified"], &held["verified"]], [true; 2]);
    }
}

#[test]
fn only_streams_that_the_trace_orders_after_the_allocation_take_part() {
    let checks = |rows: &str| {
        let table =
            Folder::with(format!("{HEADER}alloc,a,1,s\n{rows}")).succeeds("replay t --verify");
        table.split_once("verified").unwrap().1.split_whitespace().next().unwrap().to_owned()
    };
    assert_eq!(checks("use,a,,t\nfree,a,,u\n"), "1");
    assert_eq!(checks("use,a,,t\nrecord,e,,s\nwait,e,,t\nfree,a,,u\n"), "2");
    assert_eq!(checks("use,a,,t\nuse,a,,t\nsync,,,s\nfree,a,,u\n"), "3");
    assert!(Folder::with(sample("trace.csv")).succeeds("replay t --verify").contains("all intact"));
}

/// Hands its one block to whoever asks next, whatever the last owner still has to do.
struct Careless(Buffer);

// SAFETY: the block is host memory that it holds until the replay has synchronised its queues.
unsafe impl Allocator for Careless {
    type Buffer = ();

    fn alloc(&mut self, _: &Queue, size: u64) -> fencepool::Result<((), u64)> {
        assert!(size <= self.0.len());
        Ok(((), self.0.address()))
    }

    fn record_use(&mut self, _: &Queue, (): &()) {}

    fn free(&mut self, _: &Queue, (): ()) {}
}

fn verify_careless(text: &str) -> fencepool_cli::Result<()> {
    let block = Careless(Device::host().queue()?.alloc(MIB)?);
    let mut replay = Replay::with_allocator(block, backend::open("host")?, None, true)?;
    replay.run(&mut Trace::open(text.as_bytes(), None)?, |_, _, _| ())
}

/// Streams take turns with one buffer, with `between` at each hand-over.
fn turns(between: impl Fn(u32, u32) -> String) -> String {
    let turn = |turn: u32| {
        let (stream, next) = (turn % 4, (turn + 1) % 4);
        format!("alloc,a,4096,{stream}\nfree,a,,{stream}\n{}", between(stream, next))
    };
    HEADER.to_owned() + &(0..2000).map(turn).collect::<String>()
}

#[test]
fn a_pool_that_ignores_frontiers_fails() {
    // One stamp during any of about a hundred pauses is enough, however the threads are scheduled.
    let error = verify_careless(&turns(|_, _| String::new())).unwrap_err();
    assert_eq!((error.cause(), error.status()), (Cause::Corruption, 1));
    assert!(error.position().is_some() && error.to_string().contains("of buffer \"a\""), "{error}");
}

#[test]
fn the_same_pool_passes_where_the_trace_itself_orders_each_hand_over() {
    verify_careless(&turns(|stream, next| format!("record,e,,{stream}\nwait,e,,{next}\n")))
        .unwrap();
}
