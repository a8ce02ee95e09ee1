//! Asks the CUDA driver what its header leaves open, or says only in passing.

use std::sync::mpsc;
use std::thread;
use std::time::{Duration, Instant};

use cudarc::driver::sys::{self, CUpointer_attribute, CUresult, CUstreamCaptureStatus};
use cudarc::driver::{CudaStream, result};
use fencepool::backend::cuda::Cuda;
use fencepool::backend::{Backend, Memory};
use fencepool::gpu::CudaQueue;
use fencepool::{Device, Properties, Semaphore};

use crate::kernels::Kernels;
use crate::{Result, each, patience, require};

/// How long another stream is kept from finishing. A call that takes this long has waited for it.
const WHILE: Duration = Duration::from_millis(400);

/// Gets ready, calls its argument, makes the call in question, calls it again, and tidies up.
type Trial = fn(&Cuda, &mut dyn FnMut() -> Result) -> Result;

fn slab(cuda: &Cuda, kind: Properties, is_free: bool, mark: &mut dyn FnMut() -> Result) -> Result {
    let memory = cuda.memory(kind)?;
    let early = is_free.then(|| memory.allocate(64 << 20)).transpose()?;
    mark()?;
    // The driver's own call, since the backend would put it off.
    // SAFETY: nothing has touched the slab.
    let late = unsafe {
        match early.map(|slab| slab.handle()) {
            Some(at) if kind == Properties::HOST => result::free_host(at as _).map(|()| None)?,
            Some(at) => result::free_sync(at).map(|()| None)?,
            None => Some(memory.allocate(64 << 20)?),
        }
    };
    mark()?;
    // SAFETY: as above.
    Ok(late.map_or(Ok(()), |slab| unsafe { memory.release(slab) })?)
}

/// Takes pages through their whole life, with the `step`th call between the marks.
fn pages(cuda: &Cuda, step: usize, mark: &mut dyn FnMut() -> Result) -> Result {
    let memory: &dyn Memory = &*cuda.memory(Properties::DEVICE)?;
    let page = memory.page_size().ok_or("the device has no pages")?;
    let range = memory.reserve(2 * page)?;
    // SAFETY: each call follows the one that it needs, and nothing touches the page.
    let steps: [&dyn Fn() -> fencepool::Result<()>; 5] = unsafe {
        [
            &|| memory.commit(&range, 0),
            &|| memory.remap(&[(range, 0)], &range, page).map_err(|it| it.error),
            &|| memory.unmap(&range, 0),
            &|| memory.decommit(&range, page),
            &|| memory.unreserve(range),
        ]
    };
    steps[..step].iter().try_for_each(|call| call())?;
    mark()?;
    steps[step]()?;
    mark()?;
    Ok(steps[step + 1..].iter().try_for_each(|call| call())?)
}

fn stream_and_event(cuda: &Cuda, mark: &mut dyn FnMut() -> Result) -> Result {
    mark()?;
    let stream = cuda.stream()?;
    drop(stream.marker()?);
    mark()
}

/// Each call, and whether the backend makes it while a stream is held.
const TRIALS: [(&str, bool, Trial); 11] = [
    ("allocating a slab", true, |cuda, mark| slab(cuda, Properties::DEVICE, false, mark)),
    ("allocating pinned memory", true, |cuda, mark| slab(cuda, Properties::HOST, false, mark)),
    ("allocating managed memory", true, |cuda, mark| slab(cuda, Properties::SHARED, false, mark)),
    ("freeing a slab", false, |cuda, mark| slab(cuda, Properties::DEVICE, true, mark)),
    ("freeing pinned memory", false, |cuda, mark| slab(cuda, Properties::HOST, true, mark)),
    ("committing a page", true, |cuda, mark| pages(cuda, 0, mark)),
    ("mapping it again", true, |cuda, mark| pages(cuda, 1, mark)),
    ("unmapping its old place", true, |cuda, mark| pages(cuda, 2, mark)),
    ("giving it back", true, |cuda, mark| pages(cuda, 3, mark)),
    ("freeing its range", true, |cuda, mark| pages(cuda, 4, mark)),
    ("making a stream and an event", true, stream_and_event),
];

/// How long a call takes while another stream is held, or runs a kernel.
fn time(cuda: &Cuda, kernels: &Kernels, is_held: bool, trial: Trial) -> Result<Duration> {
    let (other, gate) = (CudaQueue::new(Device::new(cuda.clone()).pool()?)?, Semaphore::new(0)?);
    let (mut start, mut took) = (None, Duration::ZERO);
    thread::scope(|threads| {
        let mut watchdog = None;
        trial(cuda, &mut || {
            if let Some(start) = start {
                (took, watchdog) = (Instant::elapsed(&start), None);
                return Ok(other.queue().synchronize(patience())?);
            }
            match is_held {
                true => other.queue().wait_for(&gate.at(1))?,
                false => kernels.pause(other.stream(), WHILE)?,
            }
            // Work that the driver has only buffered would hold nothing up.
            kernels.pause(other.stream(), Duration::ZERO)?;
            other.queue().record()?.is_complete()?;
            let ((keep, dropped), gate) = (mpsc::channel::<()>(), &gate);
            threads.spawn(move || (dropped.recv_timeout(WHILE), gate.signal(1)));
            (start, watchdog) = (Some(Instant::now()), Some(keep));
            Ok(())
        })
    })?;
    Ok(took)
}

/// Which calls wait for another stream. The stand-in aborts at a free during a hold, so with `quick`
/// only the calls that the backend makes then are tried.
pub fn waits(quick: bool) -> Result {
    let cuda = Cuda::new(0)?;
    let kernels = Kernels::load(&cuda)?;
    println!("{:<30} {:>16} {:>16}", "time for a call, beside", "a held stream", "a long kernel");
    let trials = TRIALS.into_iter().filter(|trial| trial.1 || !quick);
    each(
        trials.map(|(name, relied_on, trial)| (name, (relied_on, trial))),
        |name, (relied_on, trial)| {
            let held = time(&cuda, &kernels, true, trial)?;
            let busy = (!quick).then(|| time(&cuda, &kernels, false, trial)).transpose()?;
            let waits = |took: Duration| took > WHILE * 3 / 4;
            let show = |took| if waits(took) { "WAITS".into() } else { format!("{took:.0?}") };
            println!("{name:<30} {:>16} {:>16}", show(held), busy.map_or("-".into(), show));
            require(quick || !(relied_on && waits(held)), "the backend relies on it not to wait")
        },
    )
}

fn an_event_keeps_its_waits(cuda: &Cuda, kernels: &Kernels) -> Result {
    let new = || cuda.context().new_stream();
    let (slow, idle, waiting, event) = (new()?, new()?, new()?, cuda.context().new_event(None)?);
    require(event.is_complete(), "an event that was never recorded is not complete")?;
    kernels.pause(&slow, WHILE)?;
    let end = slow.record_event(None)?;
    event.record(&slow)?;
    waiting.wait(&event)?;
    event.record(&idle)?;
    drop(event);
    waiting.synchronize()?;
    require(end.is_complete(), "the wait followed the later record")
}

fn the_capture_query_needs_no_context(cuda: &Cuda, _: &Kernels) -> Result {
    const CALLS: u32 = 100_000;
    let ask = |stream: &CudaStream| {
        let mut status = CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_INVALIDATED;
        // SAFETY: the stream is alive, and the status is a local.
        let code = unsafe { sys::cuStreamIsCapturing(stream.cu_stream(), &raw mut status) };
        (code, status)
    };
    let (stream, start) = (cuda.context().new_stream()?, Instant::now());
    let answer = thread::scope(|threads| {
        threads.spawn(|| (0..CALLS).map(|_| ask(&stream)).fold(None, |_, it| Some(it))).join()
    });
    println!("cuStreamIsCapturing takes {:.0?}", start.elapsed() / CALLS);
    let right = (CUresult::CUDA_SUCCESS, CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE);
    require(
        answer.is_ok_and(|answer| answer == Some(right)),
        "it fails on a thread with no context",
    )
}

fn pages_are_open_to_rdma(cuda: &Cuda, _: &Kernels) -> Result {
    let queue = Device::new(cuda.clone()).queue()?;
    let (buffer, memory, mut open) = (queue.alloc(256)?, cuda.memory(Properties::DEVICE)?, 0u32);
    let which = CUpointer_attribute::CU_POINTER_ATTRIBUTE_IS_GPU_DIRECT_RDMA_CAPABLE;
    // SAFETY: the attribute fits the word.
    unsafe {
        sys::cuPointerGetAttribute((&raw mut open).cast(), which, buffer.address()).result()?
    };
    println!("a page is open to RDMA: {}", open != 0);
    require((open != 0) == memory.allow_rdma().is_ok(), "the backend says otherwise")
}

/// The kernel goes to the per-thread stream of a thread that then idles, and of one that exits.
fn the_legacy_stream_follows_other_threads(cuda: &Cuda, kernels: &Kernels) -> Result {
    let context = cuda.context();
    for exits in [false, true] {
        let ((send, receive), (keep, dropped)) = (mpsc::channel(), mpsc::channel::<()>());
        thread::scope(|threads| {
            let owner = threads.spawn(move || {
                let stream = context.per_thread_stream();
                let end = kernels.pause(&stream, WHILE).ok().and(stream.record_event(None).ok());
                let _ = send.send(end);
                let _ = (!exits).then(|| dropped.recv());
            });
            let (_keep, end) = (keep, receive.recv()?.ok_or("the kernel was not launched")?);
            require(!exits || owner.join().is_ok(), "the thread panicked")?;
            context.default_stream().record_event(None)?.synchronize()?;
            require(end.is_complete(), "an event on the legacy stream overtook the kernel")
        })?;
    }
    Ok(())
}

pub fn contracts() -> Result {
    type Check = fn(&Cuda, &Kernels) -> Result;
    let checks: [(_, Check); 4] = [
        ("an event keeps its waits", an_event_keeps_its_waits),
        ("the capture query needs no context", the_capture_query_needs_no_context),
        ("pages are open to RDMA where the device can", pages_are_open_to_rdma),
        ("the legacy stream follows other threads", the_legacy_stream_follows_other_threads),
    ];
    let cuda = Cuda::new(0)?;
    let kernels = Kernels::load(&cuda)?;
    each(checks, |name, check| check(&cuda, &kernels).map(|()| println!("ok: {name}")))
}
