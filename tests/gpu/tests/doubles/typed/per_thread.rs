//! Queues on the per-thread default stream, which only one thread can name.

use std::sync::mpsc;
use std::thread;

use cudarc::driver::sys::CUgraphInstantiate_flags;
use cudarc::driver::sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED;
use fencepool::gpu::{CudaBuffer, CudaQueue, GraphPool};
use fencepool::{Deadline, ErrorKind, Request, Semaphore};

use super::{Bench, LEN, add, assert_all, later};
use crate::rig::{MIB, Stall, block_on, finish};

impl Bench {
    fn per_thread(&self) -> CudaQueue {
        CudaQueue::on(&self.pool, self.cuda.context().per_thread_stream()).unwrap()
    }

    /// Frees half of a 2 MiB pool behind a stalled copy of it to the other half.
    fn free_behind_a_stall(&self) -> (CudaQueue, CudaBuffer<f32>, Stall<'_>) {
        let queue = self.per_thread();
        let source = queue.clone_htod(&vec![1.0; LEN]).unwrap();
        let (mut copy, stall) = (queue.alloc_zeros(LEN).unwrap(), self.stall(queue.stream()));
        add(&queue, &mut copy, &source);
        (queue, copy, stall)
    }
}

#[test]
fn another_thread_reuses_memory_in_order_while_the_owner_idles() {
    let bench = &Bench::new(2 * MIB);
    let ((send, receive), (done, idle)) = (mpsc::channel(), mpsc::channel::<()>());
    thread::scope(|threads| {
        threads.spawn(move || {
            let (_queue, copy, stall) = bench.free_behind_a_stall();
            send.send((copy, stall)).unwrap();
            idle.recv().unwrap_err();
        });
        let (_done, (copy, stall)) = (done, receive.recv().unwrap());
        let next = bench.filled(9.0);
        later(stall);
        assert_all(bench.b.stream(), &copy, 1.0);
        assert_all(bench.a.stream(), &next, 9.0);
    });
}

#[test]
fn another_thread_reuses_memory_in_order_after_the_owner_has_exited() {
    for keeps_the_queue in [true, false] {
        let bench = Bench::new(2 * MIB);
        let (queue, copy, stall) =
            thread::scope(|threads| threads.spawn(|| bench.free_behind_a_stall()).join().unwrap());
        let _queue = keeps_the_queue.then_some(queue);
        let own = bench.per_thread();
        let next = own.clone_htod(&vec![9.0; LEN]).unwrap();
        later(stall);
        assert_all(own.stream(), &copy, 1.0);
        assert_all(own.stream(), &next, 9.0);
    }
}

#[test]
fn a_buffer_is_ordered_on_the_per_thread_stream_of_a_thread_with_no_queue() {
    let bench = Bench::new(2 * MIB);
    let (queue, copy, stall) = bench.free_behind_a_stall();
    thread::scope(|threads| {
        threads.spawn(|| assert_all(queue.stream(), &copy, 1.0));
        later(stall);
    });
}

#[test]
fn use_from_another_thread_is_an_error_that_names_the_way_out() {
    let bench = Bench::new(8 * MIB);
    let typed = bench.per_thread();
    let (queue, buffer) = (typed.queue(), typed.alloc_zeros::<f32>(LEN).unwrap());
    let event = bench.a.queue().record().unwrap();
    let elsewhere = || {
        [
            queue.alloc(256).map(drop),
            block_on(queue.alloc_async(256)).map(drop),
            queue.alloc_many(256, 1).map(drop),
            queue.alloc_transient(256).map(drop),
            queue.record().map(drop),
            queue.wait(&event),
            queue.signal(&Semaphore::new(0).unwrap().at(1)),
            queue.synchronize(Deadline::NEVER),
            typed.alloc_zeros::<u8>(1).map(drop),
            buffer.on(&typed).map(drop),
            buffer.try_clone().map(drop),
        ]
    };
    let results = thread::scope(|threads| threads.spawn(elsewhere).join().unwrap());
    for (call, result) in results.into_iter().enumerate() {
        let error = result.expect_err(&format!("call {call}"));
        assert_eq!(error.kind(), ErrorKind::Invalid, "call {call}");
        assert!(error.to_string().contains("a queue of its own"), "call {call}: {error}");
    }
    finish(queue);
}

#[test]
fn it_cannot_wait_for_the_host_or_begin_a_capture() {
    let bench = Bench::new(8 * MIB);
    let (queue, semaphore) = (bench.per_thread(), Semaphore::new(0).unwrap());
    let error = queue.queue().wait_for(&semaphore.at(1)).unwrap_err();
    assert!(error.to_string().contains("submit the signal first"), "{error}");
    assert_eq!(queue.capture(|| ()).unwrap_err().kind(), ErrorKind::Invalid);
    finish(queue.queue());
}

#[test]
fn a_capture_on_it_survives_another_thread_running_short() {
    let bench = Bench::new(2 * MIB);
    let (queue, memory) = (bench.per_thread(), GraphPool::new());
    let mut output = queue.alloc_zeros::<f32>(LEN).unwrap();
    let (stream, earlier) = (queue.stream(), queue.alloc_zeros::<f32>(LEN).unwrap());
    let work = || {
        stream.begin_capture(CU_STREAM_CAPTURE_MODE_RELAXED).unwrap();
        stream.memset_zeros(&mut output).unwrap();
        drop(earlier);
        let short = || bench.a.queue().alloc(Request::new(MIB).deadline(Deadline::NOW));
        let refused = thread::scope(|threads| threads.spawn(short).join().unwrap());
        assert_eq!(refused.unwrap_err().kind(), ErrorKind::TimedOut);
        stream.end_capture(CUgraphInstantiate_flags(0)).unwrap().unwrap()
    };
    // SAFETY: the graph is launched on that stream, and `memory` outlives it.
    let graph = unsafe { queue.queue().announce_capture(&memory, work) }.unwrap();
    stream.memcpy_htod(&vec![1.0; LEN], &mut output).unwrap();
    graph.launch().unwrap();
    assert_all(stream, &output, 0.0);
    thread::scope(|threads| drop(threads.spawn(|| bench.filled(2.0))));
}
