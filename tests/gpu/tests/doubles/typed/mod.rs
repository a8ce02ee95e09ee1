//! The typed buffer, through cudarc's own calls.

mod graphs;
mod overlap;
mod per_thread;
mod shared_stream;
mod staging;
mod views;

use std::sync::Arc;
use std::thread;
use std::time::Duration;

use cudarc::driver::sys::CUgraphInstantiate_flags;
use cudarc::driver::sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_GLOBAL;
use cudarc::driver::{CudaContext, CudaStream, DevicePtr, LaunchConfig, PushKernelArg, result};
use cudarc::nvrtc::Ptx;
use fencepool::backend::{Backend, Memory, Slab, cuda::Cuda, hip::Hip, sim::Sim};
use fencepool::gpu::{CudaBuffer, CudaQueue, CudaView, CudaViewMut};
use fencepool::{Device, ErrorKind, Member, Pool, Properties, Result};

use crate::rig::{MIB, Rig, Stall, UNKNOWN, Vendor, eventually, finish};

/// One element short of half a page, so that three do not fit in one.
const LEN: usize = MIB as usize / 4 - 1;

struct Bench {
    a: CudaQueue,
    b: CudaQueue,
    pool: Pool,
    cuda: Cuda,
    rig: Rig,
}

impl Bench {
    fn new(budget: u64) -> Self {
        let rig = Rig::new(Vendor::Cuda);
        let cuda = Cuda::from_context(CudaContext::new(0).unwrap()).unwrap();
        let pool = Pool::builder(&Device::new(cuda.clone())).budget(budget).build().unwrap();
        let (a, b) = (CudaQueue::new(&pool).unwrap(), CudaQueue::new(&pool).unwrap());
        Self { a, b, pool, cuda, rig }
    }

    fn stall(&self, stream: &CudaStream) -> Stall<'_> {
        // SAFETY: it is dropped here.
        self.rig.stall(&*unsafe { self.cuda.borrow_stream(stream.cu_stream().cast()) }.unwrap())
    }

    /// A stream with a queue, one without, and the default stream.
    fn other_streams(&self) -> [Arc<CudaStream>; 3] {
        let context = self.cuda.context();
        [self.b.stream().clone(), context.new_stream().unwrap(), context.default_stream()]
    }

    fn filled(&self, value: f32) -> CudaBuffer<f32> {
        self.a.clone_htod(&vec![value; LEN]).unwrap()
    }

    /// How many events `work` records, and how many waits it enqueues.
    fn records_and_waits(&self, work: impl FnOnce()) -> (u64, u64) {
        let count = || (self.rig.calls("EventRecord"), self.rig.calls("StreamWaitEvent"));
        let before = count();
        work();
        (count().0 - before.0, count().1 - before.1)
    }
}

/// Ends a stall once streams that are not ordered behind it have had time to overtake.
fn later(stall: Stall<'_>) {
    thread::sleep(Duration::from_millis(20));
    drop(stall);
}

fn assert_all(stream: &Arc<CudaStream>, buffer: &impl DevicePtr<f32>, value: f32) {
    let found = stream.clone_dtoh(buffer).unwrap();
    assert!(!found.is_empty() && found.iter().all(|&each| each == value), "{}", found[0]);
}

/// Enqueues `y += x`.
fn add(queue: &CudaQueue, y: &mut CudaBuffer<f32>, x: &CudaBuffer<f32>) {
    add_views(queue, y.as_view_mut(), x.as_view());
}

fn add_views(queue: &CudaQueue, mut y: CudaViewMut<'_, f32>, x: CudaView<'_, f32>) {
    let ptx = Ptx::from_src(include_str!("../../../../../examples/cudarc/axpy.ptx"));
    let axpy = queue.stream().context().load_module(ptx).unwrap().load_function("axpy").unwrap();
    let (count, mut launch) = (y.len() as u32, queue.stream().launch_builder(&axpy));
    launch.arg(y.on_mut(queue).unwrap()).arg(x.on(queue).unwrap()).arg(&1.0f32).arg(&count);
    // SAFETY: these are the kernel's parameters.
    unsafe { launch.launch(LaunchConfig::for_num_elems(count)) }.unwrap();
}

#[test]
fn steady_reuse_makes_no_driver_call_but_to_ask_about_a_capture() {
    let rig = Rig::new(Vendor::Cuda);
    for (device, queries) in [(rig.trusting_device(), 0), (rig.device(0, true), 1)] {
        let queue = CudaQueue::new(device.pool().unwrap()).unwrap();
        // SAFETY: nothing reads it.
        let alloc = || unsafe { queue.alloc::<f32>(1000) }.unwrap();
        drop(alloc());
        let pairs = rig.queries_and_other_calls(|| (0..50_000).for_each(|_| drop(alloc())));
        assert_eq!(pairs, (50_000 * queries, 0));
        let buffer = alloc();
        assert_eq!(rig.queries_and_other_calls(|| drop(buffer.on(&queue))), (queries, 0));
    }
}

#[test]
fn work_on_one_stream_records_no_event() {
    let bench = Bench::new(8 * MIB);
    let (mut y, x) = (bench.a.alloc_zeros(LEN).unwrap(), bench.filled(2.0));
    let before = bench.rig.calls("EventRecord");
    (0..3).for_each(|_| add(&bench.a, &mut y, &x));
    assert_all(bench.a.stream(), &y, 6.0);
    assert_eq!(bench.rig.calls("EventRecord"), before);
}

#[test]
fn a_read_on_any_stream_follows_the_last_write() {
    let bench = Bench::new(8 * MIB);
    for stream in bench.other_streams() {
        let (mut source, mut copy) = (bench.filled(1.0), stream.alloc_zeros::<f32>(LEN).unwrap());
        finish(bench.a.queue());
        let stall = bench.stall(bench.a.stream());
        bench.a.stream().memcpy_htod(&vec![2.0; LEN], &mut source).unwrap();
        stream.memcpy_dtod(&source, &mut copy).unwrap();
        later(stall);
        assert_all(&stream, &copy, 2.0);
    }
}

#[test]
fn a_write_follows_reads_and_writes_on_any_stream() {
    let bench = Bench::new(8 * MIB);
    for stream in bench.other_streams() {
        let (mut source, mut copy) = (bench.filled(1.0), stream.alloc_zeros::<f32>(LEN).unwrap());
        let stall = bench.stall(&stream);
        stream.memcpy_dtod(&source, &mut copy).unwrap();
        bench.a.stream().memset_zeros(&mut source).unwrap();
        later(stall);
        assert_all(&stream, &copy, 1.0);

        let stall = bench.stall(&stream);
        stream.memcpy_dtod(&copy, &mut source).unwrap();
        bench.a.stream().memset_zeros(&mut source).unwrap();
        later(stall);
        stream.synchronize().unwrap();
        assert_all(bench.a.stream(), &source, 0.0);
    }
}

#[test]
fn memory_is_not_reused_before_a_use_on_any_stream_has_completed() {
    let bench = Bench::new(2 * MIB);
    for stream in bench.other_streams() {
        let mut copy = stream.alloc_zeros::<f32>(2 * LEN).unwrap();
        let source = bench.a.clone_htod(&vec![1.0f32; 2 * LEN]).unwrap();
        let stall = bench.stall(&stream);
        (0..3).for_each(|_| stream.memcpy_dtod(&source, &mut copy).unwrap());
        let before = bench.rig.calls("EventRecord");
        drop(source);
        assert_eq!(bench.rig.calls("EventRecord"), before);
        let next = bench.a.alloc_zeros::<f32>(2 * LEN).unwrap();
        later(stall);
        assert_all(&stream, &copy, 1.0);
        assert_all(bench.a.stream(), &next, 0.0);
    }
}

#[test]
fn a_kernel_on_a_second_queue_is_ordered_and_keeps_the_memory() {
    let bench = Bench::new(2 * MIB);
    let mut y = bench.b.alloc_zeros(LEN).unwrap();
    let (slow_a, slow_b) = (bench.stall(bench.a.stream()), bench.stall(bench.b.stream()));
    add(&bench.b, &mut y, &bench.filled(3.0));
    let _next = bench.filled(9.0);
    later(slow_a);
    later(slow_b);
    assert_all(bench.b.stream(), &y, 3.0);
}

#[test]
fn without_cudarcs_events_a_stream_with_no_queue_is_waited_for() {
    let bench = Bench::new(2 * MIB);
    // SAFETY: its own slices stay on one stream here.
    unsafe { bench.cuda.context().disable_event_tracking() };
    let stream = bench.cuda.context().new_stream().unwrap();
    let (mut buffer, stall) = (bench.filled(1.0), bench.stall(&stream));
    thread::scope(|threads| {
        threads.spawn(|| later(stall));
        stream.memset_zeros(&mut buffer).unwrap();
        assert_all(bench.a.stream(), &buffer, 0.0);
    });
}

#[test]
fn a_buffer_that_outlives_its_queues_works_and_is_dropped_in_a_host_function() {
    let Bench { a, b, pool, cuda, rig } = Bench::new(8 * MIB);
    let (mut y, x) = (a.alloc_zeros(LEN).unwrap(), a.clone_htod(&vec![1.0; LEN]).unwrap());
    add(&b, &mut y, &x);
    assert_all(&cuda.context().new_stream().unwrap(), &y, 1.0);
    drop((a, b, pool, cuda));
    assert_all(&y.stream().clone(), &y, 1.0);
    let other = rig.pool(0).build().unwrap().queue().unwrap();
    // SAFETY: dropping buffers is allowed there, which the double checks.
    unsafe { other.gpu_stream().unwrap().call_host(move || drop((x, y))).unwrap() };
    finish(&other);
}

#[test]
fn a_stream_that_cannot_be_ordered_fails_its_work() {
    let bench = Bench::new(8 * MIB);
    let stall = bench.stall(bench.a.stream());
    let mut buffer = bench.filled(1.0);
    bench.rig.fail("StreamWaitEvent", 0, UNKNOWN);
    assert!(bench.b.stream().memset_zeros(&mut buffer).is_err());
    bench.cuda.context().check_err().expect("the refusal is left for a later call");
    bench.rig.fail("StreamWaitEvent", 0, UNKNOWN);
    let (address, guard) = buffer.device_ptr(bench.b.stream());
    assert_eq!(address, 0);
    assert!(bench.cuda.context().bind_to_thread().is_err(), "a launch would go ahead");
    drop(guard);
    bench.rig.fail("StreamWaitEvent", 0, UNKNOWN);
    assert_eq!(buffer.on(&bench.b).unwrap_err().kind(), ErrorKind::Failed);
    drop(stall);
    assert_all(bench.b.stream(), &buffer, 1.0);
}

#[test]
fn bad_arguments_are_errors() {
    let bench = Bench::new(8 * MIB);
    let kind = |stream| CudaQueue::on(&bench.pool, stream).unwrap_err().kind();
    assert_eq!(kind(CudaContext::new(1).unwrap().default_stream()), ErrorKind::Invalid);
    let host = Device::host();
    assert_eq!(CudaQueue::new(host.pool().unwrap()).unwrap_err().kind(), ErrorKind::Unsupported);
    assert_eq!(bench.a.alloc_zeros::<u64>(usize::MAX).unwrap_err().kind(), ErrorKind::TooLarge);
    assert!(bench.a.alloc_zeros::<u64>(0).unwrap().is_empty());
    let default = CudaQueue::on(&bench.pool, bench.cuda.context().default_stream()).unwrap();
    assert_eq!(default.capture(|| ()).unwrap_err().kind(), ErrorKind::Invalid);
}

#[test]
fn a_graph_keeps_its_buffers_and_each_launch_is_a_use() {
    let Bench { a, b, rig, .. } = &Bench::new(8 * MIB);
    let (mut input, constant) =
        (b.alloc_zeros::<f32>(LEN).unwrap(), b.clone_htod(&vec![1.0; LEN]).unwrap());
    let work = || {
        let mut sum = a.alloc_zeros(LEN).unwrap();
        for _ in 0..10 {
            let mut step = a.alloc_zeros(LEN).unwrap();
            add(a, &mut step, &input);
            add(a, &mut step, &constant);
            add(a, &mut sum, &step);
        }
        assert_eq!(sum.on(b).unwrap_err().kind(), ErrorKind::Invalid);
        assert_eq!(a.clone_htod(&[1u8]).unwrap_err().kind(), ErrorKind::Invalid);
        sum
    };
    let (graph, sum) = a.capture(work).unwrap();
    assert_eq!(graph.private_bytes(), 2 * 4 * LEN as u64);
    drop(constant);
    let _would_take_its_place = b.alloc_zeros::<f32>(LEN).unwrap();
    for value in [1.0, 2.0] {
        let stall = rig.stall(b.queue().stream());
        b.stream().memcpy_htod(&vec![value; LEN], &mut input).unwrap();
        graph.launch(a.queue()).unwrap();
        later(stall);
        assert_all(b.stream(), &sum, 10.0 * (value + 1.0));
    }
}

#[test]
fn the_pool_spares_a_global_capture_that_it_knows_nothing_of() {
    let bench = Bench::new(8 * MIB);
    let (mut buffer, theirs) = (bench.filled(1.0), bench.cuda.context().new_stream().unwrap());
    for stream in [&theirs, bench.b.stream()] {
        stream.begin_capture(CU_STREAM_CAPTURE_MODE_GLOBAL).unwrap();
        thread::scope(|threads| {
            threads.spawn(|| {
                drop(bench.a.queue().alloc(4 * MIB).unwrap());
                finish(bench.a.queue());
                bench.pool.trim(0).unwrap();
            });
        });
        assert!(stream.memset_zeros(&mut buffer).is_err() || stream != &theirs);
        bench.cuda.context().check_err().unwrap();
        if stream != &theirs {
            assert_eq!(bench.b.queue().record().unwrap_err().kind(), ErrorKind::Invalid);
        }
        // SAFETY: the stream is capturing, and the graph is this test's.
        unsafe { result::graph::destroy(result::stream::end_capture(stream.cu_stream()).unwrap()) }
            .unwrap();
    }
}

#[test]
fn zeros_from_a_capture_are_zeros_before_any_launch() {
    let bench = Bench::new(2 * MIB);
    drop([bench.filled(1.0), bench.filled(1.0)]);
    let (_graph, own) = bench.a.capture(|| bench.a.alloc_zeros::<f32>(LEN).unwrap()).unwrap();
    assert_all(bench.a.stream(), &own, 0.0);

    finish(bench.a.queue());
    bench.a.stream().begin_capture(CU_STREAM_CAPTURE_MODE_GLOBAL).unwrap();
    let foreign = bench.a.alloc_zeros::<f32>(LEN).unwrap();
    assert_eq!(bench.a.alloc_zeros::<f32>(LEN).unwrap_err().kind(), ErrorKind::OutOfMemory);
    assert_eq!(bench.a.clone_htod(&[1u8]).unwrap_err().kind(), ErrorKind::Invalid);
    let _graph = bench.a.stream().end_capture(CUgraphInstantiate_flags(0)).unwrap();
    assert_all(bench.a.stream(), &foreign, 0.0);
}

#[test]
fn a_graph_that_cudarc_captures_keeps_its_buffers_until_it_is_dropped() {
    let bench = Bench::new(8 * MIB);
    let (stream, mut sum, input) = (bench.a.stream(), bench.filled(1.0), bench.filled(2.0));
    stream.begin_capture(CU_STREAM_CAPTURE_MODE_GLOBAL).unwrap();
    let mut scratch = bench.a.alloc_zeros::<f32>(LEN).unwrap();
    stream.memcpy_dtod(&input, &mut scratch).unwrap();
    stream.memcpy_dtod(&scratch, &mut sum).unwrap();
    drop((scratch, input));
    drop(bench.b.alloc_zeros::<f32>(LEN).unwrap());
    let graph = stream.end_capture(CUgraphInstantiate_flags(0)).unwrap().unwrap();

    let later = [(); 3].map(|()| bench.filled(7.0));
    graph.launch().unwrap();
    later.iter().for_each(|buffer| assert_all(stream, buffer, 7.0));
    assert_all(stream, &sum, 2.0);
    drop((graph, later, sum));
    eventually("the graph's memory came back", || bench.pool.stats().reserved_bytes == 0);
}

/// Memory from another crate, which does not say who can reach it.
#[derive(Debug)]
struct Opaque(Arc<dyn Memory>);

// SAFETY: it passes each call on.
unsafe impl Memory for Opaque {
    fn properties(&self) -> Properties {
        self.0.properties()
    }

    fn allocate(&self, size: u64) -> Result<Slab> {
        self.0.allocate(size)
    }

    unsafe fn release(&self, slab: Slab) -> Result<()> {
        // SAFETY: the caller's.
        unsafe { self.0.release(slab) }
    }
}

#[test]
fn a_typed_queue_takes_only_memory_that_its_device_can_reach() {
    let rig = Rig::new(Vendor::Cuda);
    let of = |backend: &dyn Backend, kind| backend.memory(kind).unwrap();
    let (near, far) = (Cuda::new(0).unwrap(), Cuda::new(1).unwrap());
    let cases: [(Arc<dyn Memory>, _); 7] = [
        (of(&Sim::new(), Properties::DEVICE), false),
        (of(&Hip::new(0).unwrap(), Properties::DEVICE), false),
        (of(&far, Properties::DEVICE), false),
        (Arc::new(Opaque(of(&Sim::new(), Properties::DEVICE))), false),
        (of(&near, Properties::DEVICE), true),
        (of(&far, Properties::HOST), true),
        (Arc::new(Opaque(of(&near, Properties::DEVICE))), true),
    ];
    for (memory, is_reached) in cases {
        let members = [Member::heap().sizes(..=256), Member::heap().memory(memory.clone())];
        let pool = members.into_iter().fold(rig.pool(0), |pool, member| pool.member(member));
        let made = CudaQueue::new(&pool.build().unwrap()).map(drop).map_err(|error| error.kind());
        assert_eq!(made.err(), (!is_reached).then_some(ErrorKind::Unsupported), "{memory:?}");
    }
}
