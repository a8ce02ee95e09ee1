//! Host time for an alloc and a free, and peak device memory, beside the driver's allocators.
//!
//! Each contender gets the same operations on streams that run no kernels. The time includes a
//! trace's own uses, events and waits. A first pass, which is not timed, lets it grow; the figure is
//! the median of the passes after that.

use std::time::Instant;

use fencepool::backend::cuda::Cuda;
use fencepool_cli::trace::{self, Op};

use crate::contenders::{Contender, Driver, Ours};
use crate::{Result, require};

const LIVE: u32 = 1000;
const SPEED_GOAL: f64 = 10.0;

/// Operations, and how many of each thing they name.
struct Workload {
    ops: Vec<Op>,
    buffers: usize,
    streams: usize,
    events: usize,
}

impl Workload {
    fn new(ops: Vec<Op>) -> Self {
        let count = |of: fn(Op) -> Option<u32>| {
            ops.iter().filter_map(|&op| of(op)).max().map_or(0, |last| last as usize + 1)
        };
        let event = |op| match op {
            Op::Record { event, .. } | Op::Wait { event, .. } => Some(event),
            _ => None,
        };
        Self {
            buffers: count(Op::allocated),
            streams: count(Op::stream),
            events: count(event),
            ops,
        }
    }

    fn synchronize(&self, contender: &impl Contender) -> Result {
        (0..self.streams).try_for_each(|stream| contender.synchronize(stream))
    }

    /// Calls `grew` after each allocation. Returns nanoseconds for each allocation.
    fn pass<C: Contender>(
        &self,
        contender: &mut C,
        mut grew: impl FnMut(&C) -> Result,
    ) -> Result<f64> {
        let mut live: Vec<Option<(C::Block, u32)>> = (0..self.buffers).map(|_| None).collect();
        let (start, mut allocations) = (Instant::now(), 0);
        for &op in &self.ops {
            match op {
                // `cuMemAlloc` refuses size 0.
                Op::Alloc { buffer, size: size @ 1.., stream } => {
                    live[buffer as usize] =
                        Some((contender.alloc(size as usize, stream as usize)?, stream));
                    allocations += 1;
                    grew(contender)?;
                }
                Op::Use { buffer, stream } => {
                    live[buffer as usize]
                        .iter_mut()
                        .for_each(|it| contender.used(&mut it.0, stream as usize));
                }
                Op::Free { buffer, stream } => {
                    let block = live[buffer as usize].take();
                    block.map_or(Ok(()), |(block, _)| contender.free(block, stream as usize))?;
                }
                Op::Record { event, stream } => {
                    contender.record(event as usize, stream as usize)?
                }
                Op::Wait { event, stream } => contender.wait(event as usize, stream as usize)?,
                Op::Sync { stream: Some(stream) } => contender.synchronize(stream as usize)?,
                Op::Sync { stream: None } => self.synchronize(contender)?,
                _ => {}
            }
        }
        live.into_iter()
            .flatten()
            .try_for_each(|(block, on)| contender.free(block, on as usize))?;
        let elapsed = start.elapsed();
        require(allocations > 0, "there are no allocations")?;
        self.synchronize(contender)?;
        Ok(elapsed.as_nanos() as f64 / f64::from(allocations))
    }

    fn measure<C: Contender>(&self, name: &str, mut contender: C) -> Result<(f64, u64)> {
        let mut peak = 0;
        self.pass(&mut contender, |contender| {
            if C::SAMPLED {
                peak = contender.footprint()?.max(peak);
            }
            Ok(())
        })?;
        let times = (0..C::PASSES).map(|_| self.pass(&mut contender, |_| Ok(())));
        let mut times = times.collect::<Result<Vec<_>>>()?;
        times.sort_by(f64::total_cmp);
        let (time, peak) = (times[times.len() / 2], contender.footprint()?.max(peak));
        println!("  {name:<30} {time:>10.1} ns {:>10.1} MiB", peak as f64 / f64::from(1 << 20));
        Ok((time, peak))
    }

    fn compare(&self, name: &str, with_plain: bool) -> Result {
        let (cuda, &Self { streams, events, .. }) = (Cuda::new(0)?, self);
        require(streams <= 64, "there are more than 64 streams")?;
        println!("{name}, on {} (streams: {streams}):", cuda.context().name()?);
        let ours = self.measure("fencepool", Ours::new(cuda.clone(), streams, events)?)?;
        // SAFETY: nothing is captured.
        let trusting = unsafe { cuda.clone().with_announced_captures() };
        self.measure("fencepool, announced captures", Ours::new(trusting, streams, events)?)?;
        let theirs =
            self.measure("cuMemAllocAsync", Driver::<true>::new(&cuda, streams, events)?)?;
        if with_plain {
            self.measure("cuMemAlloc", Driver::<false>::new(&cuda, streams, events)?)?;
        }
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
}

/// [`LIVE`] buffers, log-uniform from 256 B to 4 MiB, of which each step replaces one at random.
pub fn churn(steps: &str) -> Result {
    let steps: u32 = steps.parse().map_err(|_| format!("{steps} is not a number of steps"))?;
    let mut dice = fastrand::Rng::with_seed(1);
    let slots: Vec<u32> = (0..LIVE).chain((0..steps).map(|_| dice.u32(..LIVE))).collect();
    let ops = slots.into_iter().flat_map(|buffer| {
        let size = (8.0 + 14.0 * dice.f64()).exp2() as u64;
        [Op::Free { buffer, stream: 0 }, Op::Alloc { buffer, size, stream: 0 }]
    });
    Workload::new(ops.collect()).compare("churn", true)
}

pub fn trace(path: &str) -> Result {
    let rows = trace::parse(&std::fs::read(path).map_err(|error| format!("{path}: {error}"))?)?;
    Workload::new(rows.into_iter().map(|row| row.op).collect()).compare(path, false)
}
