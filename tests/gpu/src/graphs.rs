//! Graphs keep their memory, whoever captures them, and the pool breaks no capture.

use std::thread;
use std::time::{Duration, Instant};

use cudarc::driver::sys::CUgraphInstantiate_flags;
use cudarc::driver::sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_GLOBAL;
use fencepool::backend::cuda::Cuda;
use fencepool::gpu::CudaQueue;
use fencepool::{Buffer, Device, Pool};

use crate::kernels::{Kernels, Pattern};
use crate::{PATIENCE, Result, each, patience, require};

const SIZE: u64 = 2 << 20;
const SLOW: Duration = Duration::from_millis(300);

type Launch<'a> = Box<dyn Fn() -> Result + 'a>;
/// Captures what its second argument enqueues.
type Capturer = for<'a> fn(&'a CudaQueue, &mut dyn FnMut() -> Result) -> Result<Launch<'a>>;

fn through_the_queue<'a>(
    queue: &'a CudaQueue,
    work: &mut dyn FnMut() -> Result,
) -> Result<Launch<'a>> {
    let (graph, worked) = queue.capture(work)?;
    worked?;
    Ok(Box::new(move || Ok(graph.launch(queue.queue())?)))
}

fn through_cudarc<'a>(
    queue: &'a CudaQueue,
    work: &mut dyn FnMut() -> Result,
) -> Result<Launch<'a>> {
    queue.stream().begin_capture(CU_STREAM_CAPTURE_MODE_GLOBAL)?;
    let worked = work();
    let graph = queue.stream().end_capture(CUgraphInstantiate_flags(0))?.ok_or("no graph")?;
    worked?;
    Ok(Box::new(move || Ok(graph.launch()?)))
}

fn all(buffer: &Buffer, value: u32) -> Pattern {
    Pattern { address: buffer.address(), words: (buffer.len() / 4) as u32, value }
}

fn keeps_its_memory(cuda: &Cuda, kernels: &Kernels, capture: Capturer) -> Result {
    let pool = Pool::builder(&Device::new(cuda.clone())).timeout(PATIENCE).build()?;
    let (a, b, mut zeros) = (CudaQueue::new(&pool)?, CudaQueue::new(&pool)?, None);
    drop(a.clone_htod(&[9u32; 64])?);
    a.queue().synchronize(patience())?;
    let launch = capture(&a, &mut || {
        zeros = Some(a.alloc_zeros::<u32>(64)?);
        let scratch = a.queue().alloc(SIZE)?;
        kernels.launch(a.stream(), all(&scratch, 1), SLOW.as_nanos() as u32, None)?;
        // Another queue grows, polls, waits and trims meanwhile.
        drop(b.queue().alloc(4 * SIZE)?);
        b.queue().synchronize(patience())?;
        Ok(pool.trim(0)?)
    })?;
    let read = a.stream().clone_dtoh(&zeros.take().ok_or("no zeros")?)?;
    a.stream().synchronize()?;
    require(read == [0; 64], "the zeros show earlier bytes before a launch")?;

    let later = a.queue().alloc(SIZE)?;
    kernels.launch(a.stream(), all(&later, 7), 0, None)?;
    launch()?;
    require(
        kernels.wrong_words(a.stream(), all(&later, 7))? == 0,
        "the graph wrote a later buffer",
    )?;
    drop(later);

    launch()?;
    let (last, start) = (a.queue().record()?, Instant::now());
    drop(launch);
    // Memory that came back early would be idle for B, which would write it ahead of the graph.
    while pool.stats().reserved_bytes > 0 {
        require(start.elapsed() < PATIENCE, "the graph's memory never came back")?;
        thread::sleep(Duration::from_millis(1));
    }
    println!(
        "its memory came back after {:.0?}; its launch had ended: {}",
        start.elapsed(),
        last.is_complete()?
    );
    let next = b.queue().alloc(SIZE)?;
    kernels.launch(b.stream(), all(&next, 5), 0, None)?;
    last.synchronize(patience())?;
    require(
        kernels.wrong_words(b.stream(), all(&next, 5))? == 0,
        "the last launch wrote a later buffer",
    )
}

/// The only memory is what A freed before its capture, with a kernel still to write it.
fn lets_another_queue_wait(cuda: &Cuda, kernels: &Kernels, capture: Capturer) -> Result {
    let pool = Pool::builder(&Device::new(cuda.clone())).budget(SIZE).timeout(PATIENCE).build()?;
    let (a, b) = (CudaQueue::new(&pool)?, CudaQueue::new(&pool)?);
    kernels.launch(a.stream(), all(&a.queue().alloc(SIZE)?, 1), SLOW.as_nanos() as u32, None)?;
    let taken = thread::scope(|threads| -> Result<Buffer> {
        let mut short = None;
        capture(&a, &mut || {
            short = Some(threads.spawn(|| b.queue().alloc(SIZE)));
            thread::sleep(SLOW / 3);
            kernels.pause(a.stream(), Duration::ZERO)
        })?()?;
        Ok(short.and_then(|short| short.join().ok()).ok_or("the request panicked")??)
    })?;
    kernels.launch(b.stream(), all(&taken, 2), 0, None)?;
    a.queue().synchronize(patience())?;
    require(kernels.wrong_words(b.stream(), all(&taken, 2))? == 0, "A's kernel wrote B's buffer")
}

/// A slow branch writes a buffer, which the first branch takes over after the join.
fn forks_and_joins(cuda: &Cuda, kernels: &Kernels, capture: Capturer) -> Result {
    let pool = Pool::builder(&Device::new(cuda.clone())).timeout(PATIENCE).build()?;
    let (a, b, mut output) = (CudaQueue::new(&pool)?, CudaQueue::new(&pool)?, None);
    let launch = capture(&a, &mut || {
        b.join(&a)?;
        kernels.launch(
            b.stream(),
            all(&b.queue().alloc(SIZE)?, 1),
            SLOW.as_nanos() as u32,
            None,
        )?;
        a.join(&b)?;
        kernels.launch(a.stream(), all(output.insert(a.queue().alloc(SIZE)?), 2), 0, None)
    })?;
    require(pool.stats().reserved_bytes == SIZE, "the branch's memory was not reused")?;
    launch()?;
    let wrong = kernels.wrong_words(a.stream(), all(&output.ok_or("no output")?, 2))?;
    require(wrong == 0, "the branch wrote its memory after the join")
}

pub fn run() -> Result {
    type Check = fn(&Cuda, &Kernels, Capturer) -> Result;
    let checks: [(_, (Check, Capturer)); 5] = [
        ("the queue's graph keeps its memory", (keeps_its_memory, through_the_queue)),
        ("cudarc's graph keeps its memory", (keeps_its_memory, through_cudarc)),
        ("the queue's capture lets another wait", (lets_another_queue_wait, through_the_queue)),
        ("cudarc's capture lets another wait", (lets_another_queue_wait, through_cudarc)),
        ("a capture forks and joins", (forks_and_joins, through_the_queue)),
    ];
    let cuda = Cuda::new(0)?;
    let kernels = Kernels::load(&cuda)?;
    each(checks, |name, (check, capture)| {
        check(&cuda, &kernels, capture).map(|()| println!("ok: {name}"))
    })
}
