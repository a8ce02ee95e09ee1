//! The conformance suite and `replay --verify`, on each driver.

use fencepool::{Buffer, Queue};
use fencepool_cli::replay::{Allocator, Replay};
use fencepool_cli::trace::Trace;
use fencepool_cli::{Cause, backend};
use fencepool_testkit::conformance;

use crate::rig::{MIB, Rig, on_both};

/// Streams take turns with one buffer.
fn turns(count: u32, size: u64) -> String {
    let turn = |turn| format!("alloc,a,{size},{0}\nfree,a,,{0}\n", turn % 4);
    "op,id,size,stream\n".to_owned() + &(0..count).map(turn).collect::<String>()
}

fn target(rig: &Rig) -> backend::Target {
    backend::open(rig.pick("cuda", "hip")).unwrap()
}

fn verify(replay: &mut Replay<impl Allocator>, text: &str) -> fencepool_cli::Result<()> {
    replay.run(&mut Trace::open(text.as_bytes(), None)?, |_, _, _| ())
}

/// Puts each buffer where `place` says in its one block, whatever else is there.
struct Careless(Buffer, fn(u64) -> u64);

// SAFETY: it holds the block until the replay has synchronised its queues.
unsafe impl Allocator for Careless {
    type Buffer = ();

    fn alloc(&mut self, _: &Queue, size: u64) -> fencepool::Result<((), u64)> {
        assert!(self.1(size) + size <= self.0.len());
        Ok(((), self.0.address() + self.1(size)))
    }

    fn record_use(&mut self, _: &Queue, (): &()) {}

    fn free(&mut self, _: &Queue, (): ()) {}
}

fn verify_careless(rig: &Rig, place: fn(u64) -> u64, text: &str) -> fencepool_cli::Error {
    let block = rig.pool(0).build().unwrap().queue().unwrap().alloc(10 * MIB).unwrap();
    let replay = Replay::with_allocator(Careless(block, place), target(rig), None, true);
    verify(&mut replay.unwrap(), text).unwrap_err()
}

on_both! {
    fn the_backend_conforms_with_nothing_skipped(rig) {
        // The words that streams are held on last as long as the process.
        rig.may_leak(&["host_bytes"]);
        for pages in [false, true] {
            let report = conformance::run(&rig.device(0, pages));
            assert!(report.passed() && report.skipped() == 0, "{report}");
        }
    }

    fn verification_passes_where_every_buffer_changes_streams(rig) {
        let mut replay = Replay::new(target(rig), Some(2 * MIB), true).unwrap();
        verify(&mut replay, &turns(100, 2 * MIB)).unwrap();
        assert_eq!(replay.figures().checks, 200);
    }

    fn verification_fails_a_pool_that_ignores_frontiers(rig) {
        let error = verify_careless(rig, |_| 0, &turns(2000, 4096));
        assert_eq!(error.cause(), Cause::Corruption);
    }

    fn verification_looks_at_all_of_a_large_buffer(rig) {
        let text = format!("op,id,size,stream\nalloc,a,{},s\nalloc,b,256,s\nfree,a,,s\n", 10 * MIB);
        let error = verify_careless(rig, |size| 10 * MIB - size, &text).to_string();
        assert!(error.contains(&format!("stamp 2 at offset {}", 10 * MIB - 256)), "{error}");
    }

    fn a_fault_during_verification_is_an_error(rig) {
        let (mut replay, text) = (Replay::new(target(rig), None, true).unwrap(), turns(100, 4096));
        let mut trace = Trace::open(text.as_bytes(), None).unwrap();
        let error = replay.run(&mut trace, |_, step, _| if step.number == 50 { rig.fault() });
        assert!(error.unwrap_err().to_string().contains("(700)"));
    }
}
