//! A video pipeline of three stages, each on its own queue, joined by semaphores.
//!
//! Frame `n` has left a stage when that stage's semaphore reaches `n`. One thread submits every
//! frame ahead of the camera, and only the pool's budget holds it back.

use std::sync::mpsc::{self, Sender};
use std::thread;
use std::time::Duration;

use fencepool::{Deadline, Device, Pool, Result, Semaphore, Timepoint};

const FRAMES: u64 = 40;
const FRAME_BYTES: u64 = 128 << 10;
const BUDGET: u64 = 2 << 20;

fn main() -> Result<()> {
    let pool = Pool::builder(&Device::host()).budget(BUDGET).build()?;
    let (arrived, finished) = (Semaphore::new(0)?, Semaphore::new(0)?);
    let (report, reports) = mpsc::channel();

    // If the camera's thread ends early, its handle is the last: nobody can signal any more, and
    // the failure travels down the pipeline.
    let arrivals: Vec<_> = (1..=FRAMES).map(|frame| arrived.at(frame)).collect();
    let camera = thread::spawn(move || {
        (1..=FRAMES).try_for_each(|frame| {
            thread::sleep(Duration::from_millis(1));
            arrived.signal(frame)
        })
    });
    submit_frames(&pool, &arrivals, &finished, &report)?;

    for frame in 1..=FRAMES {
        finished.at(frame).wait(Deadline::after(Duration::from_secs(60)))?;
        assert_eq!(reports.try_recv(), Ok(255 - frame), "frame {frame} is wrong");
    }
    camera.join().expect("the camera does not panic")?;

    let stats = pool.stats();
    let (passed, peak) = ((2 * FRAMES * FRAME_BYTES) >> 10, stats.peak_committed_bytes >> 10);
    println!("{FRAMES} frames: {passed} KiB of buffers passed through {peak} KiB of memory");
    Ok(())
}

fn submit_frames(
    pool: &Pool,
    arrivals: &[Timepoint],
    finished: &Semaphore,
    report: &Sender<u64>,
) -> Result<()> {
    let (decoder, filter, meter) = (pool.queue()?, pool.queue()?, pool.queue()?);
    let (decoded, filtered) = (Semaphore::new(0)?, Semaphore::new(0)?);
    for arrival in arrivals {
        let frame = arrival.value();

        let raw = decoder.alloc(FRAME_BYTES)?;
        decoder.wait_for(arrival)?;
        decoder.submit([&raw], move |[raw]| raw.fill(frame as u8))?;
        decoder.signal(&decoded.at(frame))?;

        filter.wait_for(&decoded.at(frame))?;
        let negative = filter.alloc(FRAME_BYTES)?;
        filter.submit([&raw, &negative], |[raw, negative]| {
            negative.iter_mut().zip(raw).for_each(|(to, from)| *to = !*from);
        })?;
        filter.free(raw);
        filter.signal(&filtered.at(frame))?;

        let report = report.clone();
        meter.wait_for(&filtered.at(frame))?;
        meter.submit([&negative], move |[negative]| {
            let sum: u64 = negative.iter().map(|&pixel| u64::from(pixel)).sum();
            _ = report.send(sum / FRAME_BYTES);
        })?;
        meter.free(negative);
        meter.signal(&finished.at(frame))?;
    }
    // The queues finish their work after they are dropped.
    Ok(())
}
