//! A pool that sleeps and wakes, under a graph that was captured before.

use std::time::{Duration, Instant};

use fencepool::backend::cuda::Cuda;
use fencepool::gpu::CudaQueue;
use fencepool::{Contents, Device, Pool};

use crate::kernels::{Kernels, Pattern};
use crate::{PATIENCE, Result, patience, require};

const SMALL: u64 = 2 << 20;

/// The pool has `mib` MiB of weights.
pub fn run(mib: &str) -> Result {
    let (cuda, size) = (Cuda::new(0)?, mib.parse::<u64>()? << 20);
    let (kernels, context) = (Kernels::load(&cuda)?, cuda.context().clone());
    let device = Device::new(cuda);
    let pool = || Pool::builder(&device).timeout(PATIENCE).build();
    let (pool, rival) = (pool()?, CudaQueue::new(&pool()?)?);
    let queue = CudaQueue::new(&pool)?;
    let (weights, output) = (queue.queue().alloc(size)?, queue.queue().alloc(SMALL)?);
    let pattern = |address, size, value| Pattern { address, words: (size / 4) as u32, value };
    let (graph, captured) = queue.capture(|| {
        queue.queue().use_buffer(&output)?;
        kernels.launch(queue.stream(), pattern(output.address(), SMALL, 2), 0, None)
    })?;
    captured?;

    for (contents, expected) in [(Contents::Keep, 1), (Contents::Discard, 0)] {
        // Still running when the sleep begins.
        kernels.pause(queue.stream(), Duration::from_millis(100))?;
        kernels.launch(queue.stream(), pattern(weights.address(), size, 1), 0, None)?;
        let (free, start) = (context.mem_get_info()?.0, Instant::now());
        pool.sleep(contents, patience())?;
        let (slept, freed) = (start.elapsed(), context.mem_get_info()?.0.saturating_sub(free));
        require(freed as u64 >= size / 2, "the driver did not get the memory back")?;
        require(graph.launch(queue.queue()).is_err(), "a graph ran while its pool slept")?;

        // The wake may get these very pages.
        let scribble = rival.queue().alloc(size)?;
        kernels.launch(rival.stream(), pattern(scribble.address(), size, 9), 0, None)?;
        drop(scribble);
        rival.queue().synchronize(patience())?;
        rival.queue().pool().trim(0)?;

        let start = Instant::now();
        pool.wake(patience())?;
        let (woke, freed) = (start.elapsed(), freed >> 20);
        println!("{contents:?}: {freed} MiB slept in {slept:.0?}, and woke in {woke:.0?}");
        let wrong = |pattern| kernels.wrong_words(queue.stream(), pattern);
        require(
            wrong(pattern(weights.address(), size, expected))? == 0,
            "it woke with other bytes",
        )?;
        graph.launch(queue.queue())?;
        require(wrong(pattern(output.address(), SMALL, 2))? == 0, "the graph missed its buffer")?;
    }
    drop((graph, weights, output));
    Ok(pool.close(patience())?)
}
