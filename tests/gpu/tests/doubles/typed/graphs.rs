//! Typed buffers in graphs that fork, share memory or are announced.

use cudarc::driver::sys::CUgraphInstantiate_flags;
use cudarc::driver::sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_GLOBAL;
use fencepool::ErrorKind;
use fencepool::gpu::{CudaQueue, GraphPool};

use super::{Bench, LEN, add, assert_all, later};
use crate::rig::MIB;

#[test]
fn uses_on_the_branches_of_a_capture_are_ordered_in_the_graph() {
    let bench @ Bench { a, b, .. } = &Bench::new(8 * MIB);
    let one = bench.filled(1.0);
    let work = || {
        let mut sum = a.alloc_zeros(LEN).unwrap();
        b.join(a).unwrap();
        let slow_branch = bench.stall(b.stream());
        let mut part = b.alloc_zeros(LEN).unwrap();
        add(b, &mut part, &one);
        add(a, &mut sum, &one);
        add(a, &mut sum, &part);
        (sum, slow_branch)
    };
    let (graph, (sum, slow_branch)) = a.capture(work).unwrap();
    graph.launch(a.queue()).unwrap();
    later(slow_branch);
    assert_all(b.stream(), &sum, 2.0);
}

#[test]
fn a_launch_runs_beside_a_stream_that_reads_the_same_buffer() {
    let bench @ Bench { a, b, .. } = &Bench::new(8 * MIB);
    let (mut sum, mut copy) = (bench.filled(0.0), b.alloc_zeros(LEN).unwrap());
    let mut weights = bench.filled(1.0);
    weights.end_uses().unwrap();
    let (graph, ()) = a.capture(|| add(a, &mut sum, &weights)).unwrap();
    let stall = bench.stall(a.stream());
    graph.launch(a.queue()).unwrap();
    add(b, &mut copy, &weights);
    crate::rig::finish(b.queue());
    b.stream().memset_zeros(&mut weights).unwrap();
    later(stall);
    assert_all(a.stream(), &sum, 1.0);
}

#[test]
fn a_launch_waits_for_the_readers_of_an_output_that_it_may_overwrite() {
    let bench @ Bench { a, b, .. } = &Bench::new(8 * MIB);
    let (memory, one, mut copy) = (GraphPool::new(), bench.filled(1.0), bench.filled(0.0));
    let sum = || {
        let mut output = a.alloc_zeros(LEN).unwrap();
        add(a, &mut output, &one);
        output
    };
    // SAFETY: any bytes are valid floats.
    let ((scribbles, ()), (sums, output)) = unsafe {
        let scratch = || drop(a.alloc_zeros::<f32>(LEN).unwrap());
        (a.capture_in(&memory, scratch).unwrap(), a.capture_in(&memory, sum).unwrap())
    };
    assert_eq!(memory.bytes(), 4 * LEN as u64);
    sums.launch(a.queue()).unwrap();
    let stall = bench.stall(b.stream());
    add(b, &mut copy, &output);
    scribbles.launch(a.queue()).unwrap();
    later(stall);
    assert_all(b.stream(), &copy, 1.0);
    assert_all(b.stream(), &output, 0.0);
}

#[test]
fn an_announced_capture_keeps_its_memory_until_its_pool_is_dropped() {
    let bench = Bench::new(8 * MIB);
    let pool = bench.rig.trusting_device().pool().unwrap().clone();
    let (queue, memory) = (CudaQueue::new(&pool).unwrap(), GraphPool::new());
    let (stream, filled) = (queue.stream(), |value| queue.clone_htod(&vec![value; LEN]).unwrap());
    let (mut sum, input) = (filled(1.0), filled(2.0));
    let work = || {
        stream.begin_capture(CU_STREAM_CAPTURE_MODE_GLOBAL).unwrap();
        for _ in 0..3 {
            let mut scratch = queue.alloc_zeros(LEN).unwrap();
            add(&queue, &mut scratch, &input);
            add(&queue, &mut sum, &scratch);
        }
        drop(input);
        assert_eq!(queue.capture(|| ()).unwrap_err().kind(), ErrorKind::Invalid);
        stream.end_capture(CUgraphInstantiate_flags(0)).unwrap().unwrap()
    };
    // SAFETY: the graph is launched on that stream, while `memory` lives.
    let graph = unsafe { queue.queue().announce_capture(&memory, work) }.unwrap();
    assert_eq!(memory.bytes(), 4 * LEN as u64);
    let others = [7.0; 3].map(filled);
    graph.launch().unwrap();
    others.iter().for_each(|buffer| assert_all(stream, buffer, 7.0));
    assert_all(stream, &sum, 7.0);
    drop((others, sum));
    assert_eq!(pool.stats().reserved_bytes, 3 * MIB);
    drop(memory);
    assert_eq!(pool.stats().reserved_bytes, 0);
}

#[test]
fn threads_fill_the_branches_of_one_capture_at_once() {
    let bench @ Bench { a, b, .. } = &Bench::new(64 * MIB);
    let (c, one) = (CudaQueue::new(&bench.pool).unwrap(), a.clone_htod(&[1.0; 64]).unwrap());
    let count = |queue: &CudaQueue| {
        queue.join(a).unwrap();
        (0..100).fold(queue.alloc_zeros(64).unwrap(), |last, _| {
            let mut next = queue.alloc_zeros(64).unwrap();
            add(queue, &mut next, &last);
            add(queue, &mut next, &one);
            next
        })
    };
    let work = || {
        let (mut sum, others) = std::thread::scope(|threads| {
            let others = [b, &c].map(|queue| threads.spawn(move || count(queue)));
            (count(a), others.map(|other| other.join().unwrap()))
        });
        others.iter().for_each(|other| add(a, &mut sum, other));
        sum
    };
    let (graph, sum) = a.capture(work).unwrap();
    graph.launch(a.queue()).unwrap();
    assert_all(b.stream(), &sum, 300.0);
    assert!(graph.private_bytes() < 20 * 256, "{graph:?}");
}
