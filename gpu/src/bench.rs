//! Host time for an alloc and a free, and peak device memory, beside the driver's two allocators.
//!
//! Each contender gets the same operations on one idle stream. A first pass, which is not timed,
//! lets it grow; the figure is the median of the passes after that.

use std::sync::Arc;
use std::time::Instant;

use cudarc::driver::sys::CUmemPool_attribute::*;
use cudarc::driver::sys::{self, CUdeviceptr};
use cudarc::driver::{CudaStream, result};
use fencepool::backend::cuda::Cuda;
use fencepool::gpu::{CudaBuffer, CudaQueue};
use fencepool::{Device, Pool};
use fencepool_cli::trace::{self, Op};

use crate::Result;

const LIVE: u32 = 1000;
const SPEED_GOAL: f64 = 10.0;

/// A slot, and the size to allocate into it or `None` to free it.
type Step = (u32, Option<usize>);

trait Contender {
    type Block;
    const NAME: &str;
    const PASSES: usize = 15;
    /// Whether it keeps no peak, so that its footprint is read after each allocation of one pass.
    const SAMPLED: bool = false;
    fn alloc(&self, size: usize) -> Result<Self::Block>;
    fn free(&self, block: Self::Block) -> Result;
    /// The most device memory that it has held, or what it holds now if it is sampled.
    fn footprint(&self) -> Result<u64>;
}

/// The typed buffer, since that is what replaces cudarc's own.
impl Contender for CudaQueue {
    type Block = CudaBuffer<u8>;
    const NAME: &str = "fencepool";

    fn alloc(&self, size: usize) -> Result<Self::Block> {
        // SAFETY: nothing reads it.
        Ok(unsafe { CudaQueue::alloc(self, size) }?)
    }

    fn free(&self, _: Self::Block) -> Result {
        Ok(())
    }

    fn footprint(&self) -> Result<u64> {
        Ok(self.queue().pool().stats().peak_committed_bytes)
    }
}

/// The device's default pool, told never to give memory back.
struct StreamOrdered(sys::CUmemoryPool, sys::CUstream);

impl StreamOrdered {
    fn new(stream: &CudaStream) -> Result<Self> {
        let (mut pool, mut never, mut zero) = (std::ptr::null_mut(), u64::MAX, 0u64);
        // SAFETY: both attributes are 64-bit words, and the pool is the driver's.
        unsafe {
            sys::cuDeviceGetDefaultMemPool(&raw mut pool, stream.context().cu_device()).result()?;
            let set =
                |which, value: *mut u64| sys::cuMemPoolSetAttribute(pool, which, value.cast());
            set(CU_MEMPOOL_ATTR_RELEASE_THRESHOLD, &raw mut never).result()?;
            set(CU_MEMPOOL_ATTR_RESERVED_MEM_HIGH, &raw mut zero).result()?;
        }
        Ok(Self(pool, stream.cu_stream()))
    }
}

impl Drop for StreamOrdered {
    fn drop(&mut self) {
        // SAFETY: the pool is the driver's. The next workload starts it empty, like the others.
        let _ = unsafe { sys::cuMemPoolTrimTo(self.0, 0) };
    }
}

impl Contender for StreamOrdered {
    type Block = CUdeviceptr;
    const NAME: &str = "cuMemAllocAsync";

    fn alloc(&self, size: usize) -> Result<CUdeviceptr> {
        // SAFETY: the stream outlives the measurement.
        Ok(unsafe { result::malloc_async(self.1, size) }?)
    }

    fn free(&self, block: CUdeviceptr) -> Result {
        // SAFETY: it came from `alloc`, on the same stream.
        Ok(unsafe { result::free_async(block, self.1) }?)
    }

    fn footprint(&self) -> Result<u64> {
        let (which, mut bytes) = (CU_MEMPOOL_ATTR_RESERVED_MEM_HIGH, 0u64);
        // SAFETY: the attribute is a 64-bit word.
        unsafe { sys::cuMemPoolGetAttribute(self.0, which, (&raw mut bytes).cast()).result()? };
        Ok(bytes)
    }
}

/// It keeps no count, so its memory is what the device has lost since `free_before`.
struct Plain {
    free_before: usize,
}

impl Contender for Plain {
    type Block = CUdeviceptr;
    const NAME: &str = "cuMemAlloc";
    /// One pass takes seconds.
    const PASSES: usize = 1;
    const SAMPLED: bool = true;

    fn alloc(&self, size: usize) -> Result<CUdeviceptr> {
        // SAFETY: nothing reads it.
        Ok(unsafe { result::malloc_sync(size) }?)
    }

    fn free(&self, block: CUdeviceptr) -> Result {
        // SAFETY: it came from `alloc`, and no work uses it.
        Ok(unsafe { result::free_sync(block) }?)
    }

    fn footprint(&self) -> Result<u64> {
        Ok(self.free_before.saturating_sub(result::mem_get_info()?.0) as u64)
    }
}

/// Runs the steps, calling `grew` after each allocation. Returns nanoseconds for each allocation.
fn pass<C: Contender>(
    contender: &C,
    steps: &[Step],
    mut grew: impl FnMut() -> Result,
) -> Result<f64> {
    let slots = steps.iter().map(|&(slot, _)| slot + 1).max().unwrap_or(0);
    let mut live: Vec<Option<C::Block>> = (0..slots).map(|_| None).collect();
    let start = Instant::now();
    for &(slot, size) in steps {
        match size {
            Some(size) => {
                live[slot as usize] = Some(contender.alloc(size)?);
                grew()?;
            }
            None => live[slot as usize].take().map_or(Ok(()), |block| contender.free(block))?,
        }
    }
    live.into_iter().flatten().try_for_each(|block| contender.free(block))?;
    let elapsed = start.elapsed();
    Ok(elapsed.as_nanos() as f64 / steps.iter().filter(|(_, size)| size.is_some()).count() as f64)
}

fn measure<C: Contender>(contender: C, stream: &CudaStream, steps: &[Step]) -> Result<(f64, u64)> {
    let (mut peak, mut times) = (0, Vec::new());
    pass(&contender, steps, || {
        if C::SAMPLED {
            peak = contender.footprint()?.max(peak);
        }
        Ok(())
    })?;
    for _ in 0..C::PASSES {
        stream.synchronize()?;
        times.push(pass(&contender, steps, || Ok(()))?);
    }
    stream.synchronize()?;
    times.sort_by(f64::total_cmp);
    let (time, peak) = (times[times.len() / 2], contender.footprint()?.max(peak));
    println!("  {:<16} {time:>10.1} ns {:>10.1} MiB", C::NAME, peak as f64 / f64::from(1 << 20));
    Ok((time, peak))
}

fn compare(cuda: &Cuda, stream: &Arc<CudaStream>, name: &str, steps: &[Step]) -> Result {
    if steps.iter().all(|(_, size)| size.is_none()) {
        return Err(format!("{name} has no allocations").into());
    }
    println!("{name}: host time for an alloc and a free, and peak device memory");
    let pool = Pool::builder(&Device::new(cuda.clone())).build()?;
    let ours = measure(CudaQueue::on(&pool, stream.clone())?, stream, steps)?;
    pool.close(fencepool::Deadline::NEVER)?;
    let theirs = measure(StreamOrdered::new(stream)?, stream, steps)?;
    measure(Plain { free_before: result::mem_get_info()?.0 }, stream, steps)?;
    let (speed, memory) = (theirs.0 / ours.0, ours.1 as f64 / theirs.1 as f64);
    let verdict = |met| if met { "met" } else { "MISSED" };
    println!(
        "  against cuMemAllocAsync: {speed:.1} times the speed (goal {SPEED_GOAL}: {}), \
         {memory:.3} times the memory (goal 1: {})",
        verdict(speed >= SPEED_GOAL),
        verdict(memory <= 1.0)
    );
    Ok(())
}

/// [`LIVE`] buffers, log-uniform from 256 B to 4 MiB, of which each step replaces one at random.
fn churn(steps: u32) -> Vec<Step> {
    let mut dice = fastrand::Rng::with_seed(1);
    let slots: Vec<u32> = (0..LIVE).chain((0..steps).map(|_| dice.u32(..LIVE))).collect();
    let mut size = || (8.0 + 14.0 * dice.f64()).exp2() as usize;
    slots.into_iter().flat_map(|slot| [(slot, None), (slot, Some(size()))]).collect()
}

/// The allocations and frees of a trace, whatever their streams. `cuMemAlloc` refuses size 0.
fn replayed(path: &str) -> Result<Vec<Step>> {
    let rows = trace::parse(&std::fs::read(path).map_err(|error| format!("{path}: {error}"))?)?;
    let step = |op| match op {
        Op::Alloc { buffer, size: size @ 1.., .. } => Some((buffer, Some(size as usize))),
        Op::Free { buffer, .. } => Some((buffer, None)),
        _ => None,
    };
    Ok(rows.into_iter().filter_map(|row| step(row.op)).collect())
}

pub fn run(churn_steps: &str, trace: &str) -> Result {
    let steps =
        churn_steps.parse().map_err(|_| format!("{churn_steps} is not a number of steps"))?;
    let cuda = Cuda::new(0)?;
    let stream = cuda.context().new_stream()?;
    println!("device: {}", cuda.context().name()?);
    compare(&cuda, &stream, "churn", &churn(steps))?;
    compare(&cuda, &stream, trace, &replayed(trace)?)
}
