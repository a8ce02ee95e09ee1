//! Slow kernels write and check patterns on several streams, which share too little memory.
//!
//! The same work is given to a pool that ignores frontiers, and has to fail there.

use std::collections::VecDeque;

use cudarc::driver::DevicePtr;
use fencepool::backend::cuda::Cuda;
use fencepool::gpu::CudaQueue;
use fencepool::{Buffer, Deadline, Device, Member, Pool, Queue};
use fencepool_cli::replay::{Allocator, Pooled};

use crate::Result;
use crate::kernels::{Kernels, Pattern};

const STREAMS: usize = 4;
const ROUNDS: u32 = 400;
/// Buffers that the host holds at a time, and the most that each takes.
const LIVE: usize = 3;
const LARGEST: u64 = 1 << 20;
const BUDGET: u64 = 8 << 20;
const LONGEST_DELAY_NS: u32 = 1_000_000;

/// Hands the block that was freed last to whoever asks next, whatever is still to run.
#[derive(Default)]
struct Careless(Vec<Buffer>);

// SAFETY: it keeps every block, and the race waits for its streams before dropping it.
unsafe impl Allocator for Careless {
    type Buffer = Buffer;

    fn alloc(&mut self, queue: &Queue, _: u64) -> fencepool::Result<(Buffer, u64)> {
        let block = self.0.pop().map_or_else(|| queue.alloc(LARGEST), Ok)?;
        let address = block.address();
        Ok((block, address))
    }

    fn record_use(&mut self, _: &Queue, _: &Buffer) {}

    fn free(&mut self, _: &Queue, block: Buffer) {
        self.0.push(block);
    }
}

impl Kernels {
    /// How many words a stream found overwritten.
    fn race(&self, pool: &Pool, allocator: &mut impl Allocator) -> Result<u32> {
        let queues =
            (0..STREAMS).map(|_| CudaQueue::new(pool)).collect::<fencepool::Result<Vec<_>>>()?;
        let stream = queues[0].stream();
        let counter = stream.alloc_zeros::<u32>(1)?;
        stream.synchronize()?;
        let errors = Some(counter.device_ptr(stream).0);
        let (mut dice, mut live) = (fastrand::Rng::with_seed(1), VecDeque::new());
        for value in 1..=ROUNDS + LIVE as u32 {
            let [writer, reader] = [(); 2].map(|()| &queues[dice.usize(..STREAMS)]);
            let size = dice.u64(1..=LARGEST / 256) * 256;
            let mut delay = || dice.u32(..LONGEST_DELAY_NS);
            if value <= ROUNDS {
                let (buffer, address) = allocator.alloc(writer.queue(), size)?;
                let pattern = Pattern { address, words: size as u32 / 4, value };
                self.launch(writer.stream(), pattern, delay() / 8, None)?;
                reader.queue().wait(&writer.queue().record()?)?;
                allocator.record_use(reader.queue(), &buffer);
                live.push_back((buffer, pattern, [writer, reader]));
            }
            if value > LIVE as u32
                && let Some((buffer, pattern, users)) = live.pop_front()
            {
                users
                    .iter()
                    .try_for_each(|user| self.launch(user.stream(), pattern, delay(), errors))?;
                allocator.free(users[0].queue(), buffer);
            }
        }
        queues.iter().try_for_each(|queue| queue.queue().synchronize(Deadline::NEVER))?;
        let found = stream.clone_dtoh(&counter)?;
        stream.synchronize()?;
        Ok(found[0])
    }
}

pub fn run() -> Result {
    let cuda = Cuda::new(0)?;
    let kernels = Kernels::load(&cuda)?;
    let (pages, slabs) = (Device::new(cuda.clone()), Device::new(cuda.with_slabs()));
    let blocks = Member::fixed(LARGEST, 256, BUDGET / LARGEST);
    for (name, pool) in [
        ("pages, no budget", Pool::builder(&pages)),
        ("pages, 8 MiB", Pool::builder(&pages).budget(BUDGET)),
        ("slabs, 8 MiB", Pool::builder(&slabs).budget(BUDGET)),
        ("8 fixed blocks", Pool::builder(&pages).member(blocks)),
    ] {
        let pool = pool.build()?;
        let overwritten = kernels.race(&pool, &mut Pooled)?;
        let stats = pool.stats();
        println!(
            "{name}: {overwritten} words overwritten, {} KiB at the peak, {} device waits",
            stats.peak_committed_bytes >> 10,
            stats.waits
        );
        if overwritten > 0 {
            return Err("memory changed hands too early".into());
        }
    }
    let overwritten = kernels.race(&Pool::builder(&pages).build()?, &mut Careless::default())?;
    println!("a pool that ignores frontiers: {overwritten} words overwritten");
    if overwritten == 0 {
        return Err("the race does not catch a faulty pool here, so it shows nothing".into());
    }
    Ok(())
}
