//! What a pool records, the command replays.

use std::fs::File;

use fencepool::{Deadline, Device, Pool, Queue};
use fencepool_cli::backend;
use fencepool_cli::replay::{Allocator, Pooled, Replay};
use fencepool_cli::trace::Trace;

use crate::support::{Folder, MIB};

#[test]
fn a_recording_of_four_threads_replays_and_verifies() -> fencepool::Result<()> {
    let (folder, pool) =
        (Folder::with(""), Pool::builder(&Device::host()).budget(8 * MIB).build()?);
    let recording = pool.record_trace(File::create(folder.path("t")).unwrap())?;
    let (consumer, kept) = (pool.queue()?, pool.queue()?.alloc(MIB)?);
    let produce = |seed| -> fencepool::Result<()> {
        let (queue, mut dice) = (pool.queue()?, fastrand::Rng::with_seed(seed));
        for round in 0..300 {
            let buffer = queue.alloc(dice.u64(1..MIB / 8))?;
            queue.submit([&buffer], |[bytes]| bytes[0] = 1)?;
            match dice.u8(..3) {
                0 => consumer.submit([&buffer], |[bytes]| bytes[0] = 2)?,
                1 => consumer.wait(&queue.record()?).map(|()| consumer.free(buffer))?,
                _ if round % 8 == 0 => queue.synchronize(Deadline::NEVER)?,
                _ => {}
            }
        }
        Ok(())
    };
    std::thread::scope(|threads| {
        for seed in 0..4 {
            threads.spawn(move || produce(seed).unwrap());
        }
    });
    recording.finish()?;

    let trace = folder.read("t");
    let count = |op| trace.lines().filter(|row| row.starts_with(op)).count();
    assert_eq!((count("alloc,"), count("free,")), (1201, 1200));
    for options in ["--backend sim", "--verify"] {
        let figures = folder.json(&format!("replay t --budget 8MiB {options}"));
        assert_eq!(figures["operations"], trace.lines().count() - 1);
        let peak = figures["peak_live_bytes"].as_u64().unwrap();
        assert!((kept.len() + 1..=kept.len() + MIB / 2).contains(&peak), "{peak}");
    }
    Ok(())
}

#[test]
fn the_recording_of_a_replay_has_the_figures_of_its_trace() {
    /// Starts to record at the first allocation.
    struct Recorded(Option<File>, Option<fencepool::Recording>);

    // SAFETY: the pool does the work.
    unsafe impl Allocator for Recorded {
        type Buffer = fencepool::Buffer;

        fn alloc(&mut self, queue: &Queue, size: u64) -> fencepool::Result<(Self::Buffer, u64)> {
            if let Some(file) = self.0.take() {
                self.1 = Some(queue.pool().record_trace(file)?);
            }
            Pooled.alloc(queue, size)
        }

        fn record_use(&mut self, queue: &Queue, buffer: &Self::Buffer) {
            Pooled.record_use(queue, buffer);
        }

        fn free(&mut self, queue: &Queue, buffer: Self::Buffer) {
            Pooled.free(queue, buffer);
        }
    }

    let trace = crate::support::example("relay-resnet50-train.csv");
    let lines = trace.split_inclusive(|&byte| byte == b'\n');
    let trace = lines.take(4000).collect::<Vec<_>>().concat();
    let folder = Folder::with(&trace);
    let recorded = Recorded(Some(File::create(folder.path("again")).unwrap()), None);
    let mut replay =
        Replay::with_allocator(recorded, backend::open("sim").unwrap(), None, false).unwrap();
    replay.run(&mut Trace::open(&trace[..], None).unwrap(), |_, _, _| ()).unwrap();
    drop(replay);
    let [first, again] =
        ["t", "again"].map(|it| folder.json(&format!("replay {it} --backend sim")));
    for figure in ["peak_live_bytes", "peak_committed_bytes", "commits", "waits", "stalls"] {
        assert_eq!(first[figure], again[figure], "{figure}");
    }
}
