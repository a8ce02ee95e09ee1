//! A buffer that grows in place, under kernels that are still running.

use std::time::{Duration, Instant};

use fencepool::backend::cuda::Cuda;
use fencepool::gpu::CudaQueue;
use fencepool::{Deadline, Device, Pool, Properties, Request};

use crate::kernels::{Kernels, Pattern};
use crate::{PATIENCE, Result, patience, require};

/// With the budget full, it takes pages that another stream's kernel has yet to write.
pub fn run() -> Result {
    let cuda = Cuda::new(0)?;
    let (kernels, device) = (Kernels::load(&cuda)?, Device::new(cuda));
    let page = device.memory(Properties::DEVICE)?.page_size().ok_or("the device has no pages")?;
    let pool = Pool::builder(&device).budget(3 * page).timeout(PATIENCE).build()?;
    let (old, new) = (CudaQueue::new(&pool)?, CudaQueue::new(&pool)?);
    let pattern =
        |address, pages, value| Pattern { address, words: (pages * page / 4) as u32, value };

    let (mut cache, scratch) = (new.queue().alloc_growable(1 << 30)?, old.queue().alloc(2 * page)?);
    new.queue().resize(&mut cache, page)?;
    let (kept, added) = (pattern(cache.address(), 1, 1), pattern(cache.address() + page, 2, 2));
    kernels.launch(new.stream(), kept, 0, None)?;
    kernels.pause(old.stream(), Duration::from_millis(300))?;
    kernels.launch(old.stream(), pattern(scratch.address(), 2, 9), 0, None)?;
    drop(scratch);
    let (written, start) = (old.queue().record()?, Instant::now());
    new.queue().resize(&mut cache, Request::new(3 * page).deadline(Deadline::NOW))?;
    let (took, is_pending) = (start.elapsed(), !written.is_complete()?);
    println!("it grew by two pages in {took:.0?}; their work was still pending: {is_pending}");
    kernels.launch(new.stream(), added, 0, None)?;
    written.synchronize(patience())?;
    require(kernels.wrong_words(new.stream(), kept)? == 0, "growth changed the old bytes")?;
    require(kernels.wrong_words(new.stream(), added)? == 0, "the last owner wrote the new pages")?;

    new.queue().resize(&mut cache, page)?;
    drop(old.queue().alloc(2 * page)?);
    require(kernels.wrong_words(new.stream(), kept)? == 0, "a shrink changed what remains")?;
    drop(cache);
    Ok(pool.close(patience())?)
}
