//! Two queues on one stream, of which one captures a buffer of the other's.

use fencepool::gpu::{CudaBuffer, CudaQueue, Graph, Staging};
use fencepool::{Contents, Deadline, Device, ErrorKind, Pool};

use super::{LEN, add, assert_all, later};
use crate::rig::{MIB, Rig, Vendor};

type Enqueue = fn(&CudaQueue, &mut CudaBuffer<f32>, &CudaBuffer<f32>);

struct Case<'a> {
    rig: &'a Rig,
    captor: CudaQueue,
    owner: CudaQueue,
    graph: Graph,
    /// Sevens, which the graph brings to `output`.
    source: CudaBuffer<f32>,
    output: CudaBuffer<f32>,
}

/// The owner is the older queue, so that a search by stream finds it first.
fn pair(device: &Device) -> (CudaQueue, CudaQueue) {
    let pool = || Pool::builder(device).build().unwrap();
    let owner = CudaQueue::new(&pool()).unwrap();
    (CudaQueue::on(&pool(), owner.stream().clone()).unwrap(), owner)
}

fn each_case(check: impl Fn(Case<'_>)) {
    let rig = &Rig::new(Vendor::Cuda);
    let copy: Enqueue = |queue, to, from| queue.stream().memcpy_dtod(from, to).unwrap();
    for device in [rig.device(0, true), rig.trusting_device()] {
        for enqueue in [copy, add] {
            let (captor, owner) = pair(&device);
            let source = owner.clone_htod(&vec![7.0; LEN]).unwrap();
            let mut output = captor.alloc_zeros(LEN).unwrap();
            let (graph, ()) = captor.capture(|| enqueue(&owner, &mut output, &source)).unwrap();
            check(Case { rig, captor, owner, graph, source, output });
        }
    }
}

#[test]
fn a_launch_follows_a_write_of_the_other_queues_buffer() {
    each_case(|mut it| {
        let writer = CudaQueue::new(it.captor.queue().pool()).unwrap();
        let stall = it.rig.stall(writer.queue().stream());
        writer.stream().memcpy_htod(&vec![2.0; LEN], &mut it.source).unwrap();
        it.graph.launch(it.captor.queue()).unwrap();
        later(stall);
        assert_all(it.captor.stream(), &it.output, 2.0);
    });
}

#[test]
fn the_graph_keeps_the_other_queues_buffer_and_is_refused_while_that_sleeps() {
    each_case(|it| {
        drop(it.source);
        let _would_take_its_place = it.owner.clone_htod(&vec![9.0f32; LEN]).unwrap();
        let pool = it.owner.queue().pool();
        pool.sleep(Contents::Keep, Deadline::NEVER).unwrap();
        assert!(it.graph.launch(it.captor.queue()).unwrap_err().to_string().contains("asleep"));
        pool.wake(Deadline::NEVER).unwrap();
        it.graph.launch(it.captor.queue()).unwrap();
        assert_all(it.captor.stream(), &it.output, 7.0);
    });
}

#[test]
fn a_queue_that_does_not_watch_for_captures_refuses_what_one_would_spoil() {
    let rig = Rig::new(Vendor::Cuda);
    let (captor, owner) = pair(&rig.trusting_device());
    let mut buffer = owner.alloc_growable::<f32>(LEN).unwrap();
    let work = || {
        let made = [owner.alloc_zeros(1), owner.clone_htod(&[1.0]), buffer.try_clone()];
        let results = made.into_iter().map(|it| it.map(drop)).chain([owner.resize(&mut buffer, 1)]);
        results.for_each(|it| assert_eq!(it.unwrap_err().kind(), ErrorKind::Invalid));
    };
    captor.capture(work).unwrap();
    assert_all(owner.stream(), &owner.alloc_zeros(1).unwrap(), 0.0);
}

#[test]
fn the_graph_keeps_a_pinned_source() {
    let rig = Rig::new(Vendor::Cuda);
    let device = rig.trusting_device();
    let ((captor, _owner), staging) = (pair(&device), Staging::new(&device, 2 * MIB).unwrap());
    let (pinned, mut output) =
        (staging.alloc_zeros::<f32>(LEN).unwrap(), captor.alloc_zeros(LEN).unwrap());
    let _graph = captor.capture(|| captor.stream().memcpy_htod(&pinned, &mut output)).unwrap();
    drop(pinned);
    assert_eq!(staging.pool().stats().reserved_bytes, MIB);
}
