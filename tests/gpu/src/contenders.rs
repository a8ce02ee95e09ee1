//! fencepool and the driver's two allocators, behind the operations of a trace.

use std::sync::Arc;

use cudarc::driver::sys::CUmemPool_attribute::*;
use cudarc::driver::sys::{self, CUdeviceptr, CUevent_wait_flags};
use cudarc::driver::{CudaEvent, CudaStream, result};
use fencepool::backend::cuda::Cuda;
use fencepool::{Buffer, Deadline, Device, Event, Pool, Queue};

use crate::Result;

/// Streams and events go by their numbers in the trace.
pub trait Contender {
    type Block;
    const PASSES: usize = 7;
    /// Whether it keeps no peak, so that its footprint is read after each allocation of one pass.
    const SAMPLED: bool = false;
    fn alloc(&self, size: usize, stream: usize) -> Result<Self::Block>;
    fn used(&self, block: &mut Self::Block, stream: usize);
    fn free(&self, block: Self::Block, stream: usize) -> Result;
    fn record(&mut self, event: usize, stream: usize) -> Result;
    fn wait(&self, event: usize, stream: usize) -> Result;
    fn synchronize(&self, stream: usize) -> Result;
    /// The most device memory that it has held, or what it holds now if it is sampled.
    fn footprint(&self) -> Result<u64>;
}

pub struct Ours {
    pool: Pool,
    queues: Vec<Queue>,
    events: Vec<Option<Event>>,
}

impl Ours {
    pub fn new(cuda: Cuda, streams: usize, events: usize) -> Result<Self> {
        let pool = Pool::builder(&Device::new(cuda)).build()?;
        let queues = (0..streams).map(|_| pool.queue()).collect::<fencepool::Result<_>>()?;
        Ok(Self { pool, queues, events: vec![None; events] })
    }
}

impl Drop for Ours {
    fn drop(&mut self) {
        // The next contender starts with the whole device.
        let _ = self.pool.close(Deadline::NEVER);
    }
}

impl Contender for Ours {
    type Block = Buffer;

    fn alloc(&self, size: usize, stream: usize) -> Result<Buffer> {
        Ok(self.queues[stream].alloc(size as u64)?)
    }

    fn used(&self, block: &mut Buffer, stream: usize) {
        self.queues[stream].record_use(block);
    }

    fn free(&self, block: Buffer, stream: usize) -> Result {
        self.queues[stream].free(block);
        Ok(())
    }

    fn record(&mut self, event: usize, stream: usize) -> Result {
        self.events[event] = Some(self.queues[stream].record()?);
        Ok(())
    }

    fn wait(&self, event: usize, stream: usize) -> Result {
        Ok(self.events[event].iter().try_for_each(|event| self.queues[stream].wait(event))?)
    }

    fn synchronize(&self, stream: usize) -> Result {
        Ok(self.queues[stream].synchronize(Deadline::NEVER)?)
    }

    fn footprint(&self) -> Result<u64> {
        Ok(self.pool.stats().peak_committed_bytes)
    }
}

/// `cuMemAllocAsync` on the device's default pool, told never to give memory back; or `cuMemAlloc`.
pub struct Driver<const ASYNC: bool> {
    pool: sys::CUmemoryPool,
    free_before: usize,
    streams: Vec<Arc<CudaStream>>,
    /// The trace's, and one more for frees.
    events: Vec<CudaEvent>,
}

impl<const ASYNC: bool> Driver<ASYNC> {
    pub fn new(cuda: &Cuda, streams: usize, events: usize) -> Result<Self> {
        let (context, mut pool, mut never, mut zero) =
            (cuda.context(), std::ptr::null_mut(), u64::MAX, 0u64);
        let streams =
            (0..streams).map(|_| context.new_stream()).collect::<std::result::Result<_, _>>()?;
        let events =
            (0..=events).map(|_| context.new_event(None)).collect::<std::result::Result<_, _>>()?;
        // SAFETY: both attributes are 64-bit words, and the pool is the driver's.
        unsafe {
            sys::cuDeviceGetDefaultMemPool(&raw mut pool, context.cu_device()).result()?;
            let set =
                |which, value: *mut u64| sys::cuMemPoolSetAttribute(pool, which, value.cast());
            set(CU_MEMPOOL_ATTR_RELEASE_THRESHOLD, &raw mut never).result()?;
            set(CU_MEMPOOL_ATTR_RESERVED_MEM_HIGH, &raw mut zero).result()?;
        }
        Ok(Self { pool, free_before: result::mem_get_info()?.0, streams, events })
    }

    /// These two leave out cudarc's check of the current context, which a C program would not make.
    fn put(&self, event: usize, stream: usize) -> Result {
        // SAFETY: both are alive.
        Ok(unsafe {
            result::event::record(self.events[event].cu_event(), self.streams[stream].cu_stream())
        }?)
    }

    fn follow(&self, event: usize, stream: usize) -> Result {
        let (event, flags) =
            (self.events[event].cu_event(), CUevent_wait_flags::CU_EVENT_WAIT_DEFAULT);
        // SAFETY: both are alive.
        Ok(unsafe { result::stream::wait_event(self.streams[stream].cu_stream(), event, flags) }?)
    }
}

impl<const ASYNC: bool> Drop for Driver<ASYNC> {
    fn drop(&mut self) {
        // SAFETY: the pool is the driver's. The next contender starts with the whole device.
        let _ = unsafe { sys::cuMemPoolTrimTo(self.pool, 0) };
    }
}

impl<const ASYNC: bool> Contender for Driver<ASYNC> {
    /// The address, and a bit for each stream that may touch it.
    type Block = (CUdeviceptr, u64);
    /// One pass of `cuMemAlloc` takes seconds.
    const PASSES: usize = if ASYNC { 7 } else { 1 };
    const SAMPLED: bool = !ASYNC;

    fn alloc(&self, size: usize, stream: usize) -> Result<Self::Block> {
        // SAFETY: nothing reads it.
        let address = unsafe {
            match ASYNC {
                true => result::malloc_async(self.streams[stream].cu_stream(), size),
                false => result::malloc_sync(size),
            }
        };
        Ok((address?, 0))
    }

    fn used(&self, block: &mut Self::Block, stream: usize) {
        block.1 |= 1 << stream;
    }

    /// The driver's allocator knows nothing of uses, so the free has to wait for each.
    fn free(&self, (address, users): Self::Block, stream: usize) -> Result {
        let (spare, others) = (self.events.len() - 1, users & !(1 << stream));
        if !ASYNC {
            // SAFETY: it came from `alloc`, and no work uses it.
            return Ok(unsafe { result::free_sync(address) }?);
        }
        for user in (0..u64::BITS - others.leading_zeros()).filter(|user| others >> user & 1 == 1) {
            self.put(spare, user as usize).and_then(|()| self.follow(spare, stream))?;
        }
        // SAFETY: it came from `alloc`, and the stream is behind its users.
        Ok(unsafe { result::free_async(address, self.streams[stream].cu_stream()) }?)
    }

    fn record(&mut self, event: usize, stream: usize) -> Result {
        self.put(event, stream)
    }

    fn wait(&self, event: usize, stream: usize) -> Result {
        self.follow(event, stream)
    }

    fn synchronize(&self, stream: usize) -> Result {
        Ok(self.streams[stream].synchronize()?)
    }

    fn footprint(&self) -> Result<u64> {
        if !ASYNC {
            return Ok(self.free_before.saturating_sub(result::mem_get_info()?.0) as u64);
        }
        let (which, mut bytes) = (CU_MEMPOOL_ATTR_RESERVED_MEM_HIGH, 0u64);
        // SAFETY: the attribute is a 64-bit word.
        unsafe { sys::cuMemPoolGetAttribute(self.pool, which, (&raw mut bytes).cast()).result()? };
        Ok(bytes)
    }
}
