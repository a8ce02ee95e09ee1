//! What neither vendor's header promises, and a queue that waits for an unsubmitted signal rests on:
//! while one stream is held, the pool can grow and trim, and other streams run.
//!
//! A driver that waits for the held stream in one of these calls hangs, and the script's time limit
//! reports it. The last line printed names the step.

use std::time::Duration;

use fencepool::{Deadline, Device, Pool, Semaphore};

use crate::{Result, devices};

const SIZE: u64 = 64 << 20;
/// More than a device has hardware queues by default, so some share one with the held stream.
const STREAMS: usize = 12;

pub fn run(backend: &str) -> Result {
    devices(backend)?.iter().try_for_each(|(memory, device)| check(memory, device))
}

fn check(memory: &str, device: &Device) -> Result {
    let patience = || Deadline::after(Duration::from_secs(20));
    let (pool, gate) = (Pool::builder(device).build()?, Semaphore::new(0)?);
    let held = pool.queue()?;
    let others = (0..STREAMS).map(|_| pool.queue()).collect::<fencepool::Result<Vec<_>>>()?;
    held.wait_for(&gate.at(1))?;
    let behind = held.record()?;

    println!("{memory}: other streams run beside a held one");
    others.iter().try_for_each(|other| other.synchronize(patience()))?;
    println!("{memory}: the pool grows");
    let buffer = others[0].alloc(SIZE)?;
    // SAFETY: the buffer is this queue's.
    unsafe { others[0].gpu_stream()?.fill(buffer.address(), 1, SIZE as usize / 4)? };
    drop(buffer);
    others[0].synchronize(patience())?;
    println!("{memory}: the pool trims");
    pool.trim(0)?;
    if behind.is_complete()? {
        return Err("the stream was not held".into());
    }
    println!("{memory}: another stream's signal lets it go");
    others[STREAMS - 1].signal(&gate.at(1))?;
    Ok(behind.synchronize(patience())?)
}
