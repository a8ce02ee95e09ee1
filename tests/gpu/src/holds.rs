//! What neither vendor's header promises, and a queue that waits for an unsubmitted signal rests on:
//! while one stream is held, the pool can grow and trim, and streams on other hardware queues run.
//!
//! A driver that waits for the held stream in one of these calls hangs, and the script's time limit
//! reports it. The last line printed names the step.

use std::time::Duration;

use fencepool::{Deadline, Device, Pool, Queue, Semaphore};

use crate::{Result, devices, patience, require};

const SIZE: u64 = 64 << 20;
/// More than CUDA's eight hardware queues or HIP's four, so some may share one with the held stream.
const STREAMS: usize = 12;

pub fn run(backend: &str) -> Result {
    crate::each(devices(backend)?, |memory, device| check(memory, &device))
}

fn fill(queue: &Queue, address: u64, words: u64) -> Result {
    // SAFETY: each caller's buffer has the words, and nothing reads them.
    Ok(unsafe { queue.gpu_stream()?.fill(address, 1, words as usize) }?)
}

fn check(memory: &str, device: &Device) -> Result {
    let (pool, gate) = (Pool::builder(device).build()?, Semaphore::new(0)?);
    let held = pool.queue()?;
    let others = (0..STREAMS).map(|_| pool.queue()).collect::<fencepool::Result<Vec<_>>>()?;
    // The first fill may load a kernel, which waits for the device.
    let word = held.alloc(4)?;
    fill(&held, word.address(), 1)?;
    held.synchronize(patience())?;
    held.wait_for(&gate.at(1))?;
    fill(&held, word.address(), 1)?;
    let behind = held.record()?;

    let mut events = Vec::new();
    for other in &others {
        other.record_use(&word);
        fill(other, word.address(), 1)?;
        events.push((other, other.record()?));
    }
    let soon = Deadline::after(Duration::from_secs(2));
    events.retain(|(_, event)| event.synchronize(soon).is_ok());
    println!("{memory}: {} of {STREAMS} other streams ran beside a held one", events.len());
    require(events.len() >= STREAMS / 2, "more were held up than can share its hardware queue")?;
    let free = events[0].0;

    println!("{memory}: the pool grows");
    let buffer = free.alloc(SIZE)?;
    fill(free, buffer.address(), SIZE / 4)?;
    drop(buffer);
    free.synchronize(patience())?;
    println!("{memory}: the pool trims");
    pool.trim(0)?;
    require(!behind.is_complete()?, "the stream was not held")?;
    println!("{memory}: another stream's signal lets it go");
    free.signal(&gate.at(1))?;
    behind.synchronize(patience())?;
    Ok(others.iter().try_for_each(|other| other.synchronize(patience()))?)
}
