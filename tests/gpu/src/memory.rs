//! Growth, moving pages, and a device that is full.

use std::thread;
use std::time::{Duration, Instant};

use cudarc::driver::result;
use fencepool::backend::Backend;
use fencepool::backend::cuda::Cuda;
use fencepool::gpu::CudaQueue;
use fencepool::{Deadline, Device, ErrorKind, Pool, Properties, Request};

use crate::kernels::{Kernels, Pattern};
use crate::{PATIENCE, Result, each, patience, require};

const MIB: u64 = 1 << 20;

fn timed<T, E: Into<Box<dyn std::error::Error>>>(
    call: impl FnOnce() -> std::result::Result<T, E>,
) -> Result<(T, Duration)> {
    let start = Instant::now();
    call().map(|result| (result, start.elapsed())).map_err(Into::into)
}

/// The time to a first allocation of `mib`, and what each page costs.
pub fn growth(mib: &str) -> Result {
    let (cuda, size) = (Cuda::new(0)?, mib.parse::<u64>()? * MIB);
    let queue = Pool::builder(&Device::new(cuda.clone())).build()?.queue()?;
    let (buffer, ours) = timed(|| queue.alloc(size))?;
    drop(buffer);
    queue.pool().close(patience())?;
    cuda.context().bind_to_thread()?;
    // SAFETY: nothing touches it.
    let (block, theirs) = timed(|| unsafe { result::malloc_sync(size as usize) })?;
    // SAFETY: as above.
    unsafe { result::free_sync(block)? };
    println!("a first allocation of {mib} MiB: {ours:.1?}, and {theirs:.1?} from cuMemAlloc");

    let memory = cuda.memory(Properties::DEVICE)?;
    let page = memory.page_size().ok_or("the device has no pages")?;
    let (count, range) = ((size / page).clamp(1, 512), memory.reserve(1024 * page)?);
    let (old, new) = ((0..count).map(|at| at * page), (512..512 + count).map(|at| at * page));
    let from: Vec<_> = old.clone().map(|offset| (range, offset)).collect();
    // SAFETY: each call follows the one that it needs, and nothing touches the pages.
    let times = unsafe {
        [
            (
                "commit, one by one",
                timed(|| old.clone().try_for_each(|at| memory.commit(&range, at)))?,
            ),
            ("give back", timed(|| old.clone().try_for_each(|at| memory.decommit(&range, at)))?),
            (
                "commit, in one run",
                timed(|| memory.commit_run(&range, 0, count).map_err(|it| it.error))?,
            ),
            (
                "map again, in one run",
                timed(|| memory.remap(&from, &range, 512 * page).map_err(|it| it.error))?,
            ),
            (
                "unmap the old place",
                timed(|| old.clone().try_for_each(|at| memory.unmap(&range, at)))?,
            ),
        ]
    };
    println!("for each of {count} pages of {} KiB:", page >> 10);
    times
        .iter()
        .for_each(|(name, (_, time))| println!("  {name:<22} {:.1?}", *time / count as u32));
    // SAFETY: as above.
    unsafe {
        new.clone().try_for_each(|at| memory.decommit(&range, at))?;
        Ok(memory.unreserve(range)?)
    }
}

/// Pages move while a kernel has yet to write them at their old place.
pub fn moves() -> Result {
    let cuda = Cuda::new(0)?;
    let (kernels, memory) = (Kernels::load(&cuda)?, cuda.memory(Properties::DEVICE)?);
    let device = Device::new(cuda.clone());
    let (old, new) = (CudaQueue::new(device.pool()?)?, CudaQueue::new(device.pool()?)?);
    let page = memory.page_size().ok_or("the device has no pages")?;
    let range = memory.reserve(16 * page)?;
    let first = range.address().ok_or("the range has no address")?;
    let pattern =
        |at: u64, value| Pattern { address: first + at * page, words: page as u32 / 4, value };
    let places = [5, 1, 3];
    // SAFETY: each call follows the one that it needs, and a place goes once its work has completed.
    unsafe {
        memory.commit_run(&range, 0, 6).map_err(|it| it.error)?;
        kernels.pause(old.stream(), Duration::from_millis(500))?;
        places
            .iter()
            .try_for_each(|&at| kernels.launch(old.stream(), pattern(at, at as u32), 0, None))?;
        let (written, from) = (old.queue().record()?, places.map(|at| (range, at * page)));
        let ((), took) = timed(|| memory.remap(&from, &range, 8 * page).map_err(|it| it.error))?;
        println!(
            "three pages moved in {took:.0?}; their work was still pending: {}",
            !written.is_complete()?
        );
        new.queue().wait(&written)?;
        let check = || -> Result {
            for (to, at) in (8..).zip(places) {
                let wrong = kernels.wrong_words(new.stream(), pattern(to, at as u32))?;
                require(wrong == 0, "a page does not show what was written at its old place")?;
            }
            Ok(())
        };
        check()?;
        places.iter().try_for_each(|at| memory.unmap(&range, at * page))?;
        check()?;
        [0, 2, 4, 8, 9, 10].iter().try_for_each(|at| memory.decommit(&range, at * page))?;
        Ok(memory.unreserve(range)?)
    }
}

fn more_than_the_card(cuda: &Cuda) -> Result {
    let queue = Device::new(cuda.clone()).queue()?;
    let size = cuda.memory(Properties::DEVICE)?.capacity() + MIB;
    let error = queue.alloc(Request::new(size).deadline(Deadline::after(Duration::from_secs(1))));
    let error = error.err().ok_or("it was served")?;
    println!("{error}");
    let maps = queue.pool().stats().commits;
    require(error.kind() == ErrorKind::TooLarge && maps == 0, "it was not refused at once")
}

/// Takes all of the device but about 256 MiB, as another library would.
fn crowd(cuda: &Cuda) -> Result<u64> {
    cuda.context().bind_to_thread()?;
    let size = result::mem_get_info()?.0.saturating_sub(256 << 20);
    // SAFETY: nothing touches it.
    Ok(unsafe { result::malloc_sync(size) }?)
}

fn freed_by_another_library(cuda: &Cuda) -> Result {
    let queue = Pool::builder(&Device::new(cuda.clone())).timeout(PATIENCE).build()?.queue()?;
    let theirs = crowd(cuda)?;
    let at_once = queue.alloc(Request::new(1024 * MIB).deadline(Deadline::NOW));
    let is_undone = at_once.is_err() && queue.pool().stats().committed_bytes == 0;
    let ((_buffer, took), freed) = thread::scope(|threads| -> Result<_> {
        let other = threads.spawn(|| {
            thread::sleep(Duration::from_millis(500));
            // SAFETY: it came from the driver, and nothing uses it.
            cuda.context().bind_to_thread().and_then(|()| unsafe { result::free_sync(theirs) })
        });
        Ok((timed(|| queue.alloc(1024 * MIB))?, other.join()))
    })?;
    freed.map_err(|_| "the other thread panicked")??;
    println!("it was served after {took:.0?}, of which the other library took 500 ms");
    require(is_undone, "a growth that the driver refused was not undone")?;
    require(took < PATIENCE / 2, "it slept until its deadline")
}

fn idle_in_another_pool(cuda: &Cuda) -> Result {
    let device = Device::new(cuda.clone());
    let queue = || Pool::builder(&device).timeout(Duration::from_secs(5)).build()?.queue();
    let (other, asking) = (queue()?, queue()?);
    drop(other.alloc(2048 * MIB)?);
    other.synchronize(patience())?;
    let theirs = crowd(cuda)?;
    let served = asking.alloc(1024 * MIB);
    // SAFETY: it came from the driver, and nothing uses it.
    unsafe { result::free_sync(theirs)? };
    Ok(served.map(drop)?)
}

pub fn full() -> Result {
    type Check = fn(&Cuda) -> Result;
    let checks: [(_, Check); 3] = [
        ("a request for more than the card is refused", more_than_the_card),
        ("a request notices what another library frees", freed_by_another_library),
        ("a request gets another pool's idle pages", idle_in_another_pool),
    ];
    let cuda = Cuda::new(0)?;
    each(checks, |name, check| check(&cuda).map(|()| println!("ok: {name}")))
}
