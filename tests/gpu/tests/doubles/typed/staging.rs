//! Pinned staging, through cudarc's copies.

use std::thread;

use fencepool::gpu::Staging;
use fencepool::{Deadline, Device, ErrorKind};

use super::{Bench, LEN, assert_all, later};
use crate::rig::{MIB, block_on, finish};

impl Bench {
    fn staging(&self, budget: u64) -> Staging {
        Staging::new(&Device::new(self.cuda.clone()), budget).unwrap()
    }
}

#[test]
fn the_host_waits_for_a_buffers_copies_on_any_stream() {
    let bench = Bench::new(8 * MIB);
    let mut pinned = bench.staging(2 * MIB).alloc_zeros::<f32>(LEN).unwrap();
    for stream in bench.other_streams() {
        let mut buffer = bench.filled(0.0);
        pinned.write(0, &vec![1.0; LEN]).unwrap();
        thread::scope(|threads| {
            let stall = bench.stall(&stream);
            stream.memcpy_htod(&pinned, &mut buffer).unwrap();
            assert_eq!(pinned.to_vec().unwrap()[0], 1.0, "a read does not wait for a read");
            threads.spawn(|| later(stall));
            pinned.write(0, &vec![2.0; LEN]).unwrap();

            let stall = bench.stall(&stream);
            stream.memcpy_dtoh(&buffer, &mut pinned).unwrap();
            threads.spawn(|| later(stall));
            assert!(pinned.to_vec().unwrap().iter().all(|&each| each == 1.0));
        });
    }
}

#[test]
fn filling_does_not_wait_for_unrelated_work_on_the_stream() {
    for is_tracking in [true, false] {
        let bench = Bench::new(8 * MIB);
        let (staging, mut buffer) = (bench.staging(2 * MIB), bench.filled(1.0));
        if !is_tracking {
            // SAFETY: the context has no slices of its own.
            unsafe { bench.cuda.context().disable_event_tracking() };
        }
        let mut pinned = staging.alloc_zeros::<f32>(LEN).unwrap();
        bench.a.stream().memcpy_htod(&pinned, &mut buffer).unwrap();
        if !is_tracking {
            pinned.end_uses().unwrap();
        }
        let stall = bench.stall(bench.a.stream());
        pinned.write(0, &vec![3.0; LEN]).unwrap();
        staging.alloc_zeros::<f32>(LEN).unwrap().write(0, &vec![4.0; LEN]).unwrap();
        drop(stall);
        assert_all(bench.a.stream(), &buffer, 0.0);
    }
}

#[test]
fn staging_has_its_own_budget_and_reuses_only_what_has_been_copied() {
    let bench = Bench::new(2 * MIB);
    let (staging, stream) = (bench.staging(2 * MIB), bench.a.stream());
    let mut buffer = bench.a.alloc_zeros::<f32>(2 * LEN).unwrap();
    let mut pinned = staging.alloc_zeros::<f32>(2 * LEN).unwrap();
    assert_eq!(staging.pool().stats().committed_bytes, 2 * MIB);
    assert_eq!(staging.alloc_zeros::<f32>(3 * LEN).unwrap_err().kind(), ErrorKind::TooLarge);
    pinned.write(0, &vec![1.0; 2 * LEN]).unwrap();
    let slow_copy = bench.stall(stream);
    stream.memcpy_htod(&pinned, &mut buffer).unwrap();
    let unrelated = bench.stall(stream);
    assert_eq!(bench.rig.queries_and_other_calls(|| drop(pinned)), (0, 0));

    let at_once = staging.alloc_zeros_with::<f32>(LEN, |it| it.deadline(Deadline::NOW));
    assert_eq!(at_once.unwrap_err().kind(), ErrorKind::TimedOut);
    thread::scope(|threads| {
        threads.spawn(|| later(slow_copy));
        let next = block_on(staging.alloc_zeros_async::<f32>(LEN, |it| it));
        assert!(next.unwrap().to_vec().unwrap().iter().all(|&each| each == 0.0));
    });
    drop(unrelated);
    assert_all(stream, &buffer, 1.0);
}

#[test]
fn a_steady_stream_of_uploads_takes_no_more_events_or_memory() {
    let bench = Bench::new(2 * MIB);
    let (staging, mut buffer) = (bench.staging(2 * MIB), bench.filled(0.0));
    for round in 0..200 {
        let mut pinned = staging.alloc_zeros::<f32>(1000).unwrap();
        pinned.write(0, &[round as f32; 1000]).unwrap();
        bench.b.stream().memcpy_htod(&pinned, &mut buffer).unwrap();
        finish(bench.b.queue());
    }
    assert!(bench.rig.taken("events") < 50, "{}", bench.rig.taken("events"));
    assert_all(bench.a.stream(), &buffer.slice(..1000).unwrap(), 199.0);
}

#[test]
fn a_graph_uploads_what_a_pinned_buffer_holds_at_each_launch() {
    let bench @ Bench { a, .. } = &Bench::new(8 * MIB);
    let mut pinned = bench.staging(2 * MIB).alloc_zeros::<f32>(LEN).unwrap();
    let mut buffer = bench.filled(9.0);
    let (graph, ()) = a.capture(|| a.stream().memcpy_htod(&pinned, &mut buffer).unwrap()).unwrap();
    for value in [1.0, 2.0] {
        pinned.write(0, &vec![value; LEN]).unwrap();
        let stall = bench.stall(a.stream());
        graph.launch(a.queue()).unwrap();
        thread::scope(|threads| {
            threads.spawn(|| later(stall));
            pinned.write(0, &vec![-1.0; LEN]).unwrap();
        });
        assert_all(a.stream(), &buffer, value);
    }
}

#[test]
fn what_staging_cannot_do_is_an_error() {
    let bench @ Bench { a, cuda, .. } = &Bench::new(8 * MIB);
    assert_eq!(Staging::new(&Device::host(), MIB).unwrap_err().kind(), ErrorKind::Unsupported);
    let (staging, buffer) = (bench.staging(2 * MIB), bench.filled(1.0));
    assert!(staging.alloc_zeros::<u64>(0).unwrap().to_vec().unwrap().is_empty());
    let mut pinned = staging.alloc_zeros::<f32>(LEN).unwrap();
    let download = || a.stream().memcpy_dtoh(&buffer, &mut pinned).and(cuda.context().check_err());
    let (graph, refused) = a.capture(download).unwrap();
    assert!(refused.is_err());
    graph.launch(a.queue()).unwrap();
    finish(a.queue());
    assert_eq!(pinned.to_vec().unwrap()[0], 0.0);

    let mut buffer = buffer;
    let (graph, ()) = a.capture(|| a.stream().memcpy_htod(&pinned, &mut buffer).unwrap()).unwrap();
    let mut download =
        || a.stream().memcpy_dtoh(&buffer, &mut pinned).and(cuda.context().check_err());
    assert!(download().is_err());
    drop(graph);
    download().unwrap();
    assert_eq!(pinned.to_vec().unwrap()[0], 1.0);
}

#[test]
fn a_write_sets_the_elements_that_it_names_or_none() {
    let bench = Bench::new(2 * MIB);
    let mut pinned = bench.staging(2 * MIB).alloc_zeros::<u32>(4).unwrap();
    pinned.write(2, &[7, 8]).unwrap();
    for at in [3, 5, usize::MAX] {
        assert_eq!(pinned.write(at, &[1, 1]).unwrap_err().kind(), ErrorKind::Invalid);
    }
    assert_eq!(pinned.to_vec().unwrap(), [0, 0, 7, 8]);
}
