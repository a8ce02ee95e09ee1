//! Where buffers go. Placement is a matter of many small rules, so these tests hold its results:
//! the memory that whole workloads take, and what a tight budget costs them.

use std::collections::HashMap;

use fencepool::backend::sim::{Pace, Sim};
use fencepool::{Request, Result, Stats};

use crate::simulated::*;

/// Buffers, events and streams go by number.
#[derive(Clone, Copy)]
enum Step {
    Alloc(usize, u64, usize),
    /// On a stream, or else at home.
    Free(usize, Option<usize>),
    Use(usize, usize),
    Record(usize, usize),
    Wait(usize, usize),
    Finish(usize),
}

fn example(name: &str) -> Vec<Step> {
    let path = format!("{}/examples/traces/{name}.csv", env!("CARGO_MANIFEST_DIR"));
    let (text, mut names) = (std::fs::read_to_string(path).unwrap(), HashMap::new());
    let step = |line| {
        let [op, id, size, stream] = str::split(line, ',').collect::<Vec<_>>()[..] else {
            panic!()
        };
        let next = names.len();
        let (id, stream) = (*names.entry(id).or_insert(next), stream.parse().unwrap());
        match op {
            "alloc" => Step::Alloc(id, size.parse().unwrap(), stream),
            "free" => Step::Free(id, Some(stream)),
            "record" => Step::Record(id, stream),
            _ => Step::Wait(id, stream),
        }
    };
    text.lines().skip(1).map(step).collect()
}

/// About 150 live buffers, a quarter of them scalars and the rest of up to `2^top` bytes. Streams
/// take turns of `turn` steps, and `busy` in 1,000 steps order or finish one.
fn mixed(top: u32, streams: usize, turn: usize, busy: u32) -> Vec<Step> {
    let (mut random, mut live, mut steps) = (fastrand::Rng::with_seed(top.into()), vec![], vec![]);
    for id in 0..6000 {
        let (stream, other) = (id / turn % streams, random.u32(..streams as u32) as usize);
        match random.u32(..1000) {
            roll if roll < busy / 2 => {
                steps.extend([Step::Record(0, other), Step::Wait(0, stream)])
            }
            roll if roll < busy * 3 / 4 => steps.push(Step::Finish(other)),
            roll if roll < busy => steps.extend(live.last().map(|&last| Step::Use(last, stream))),
            _ if random.u32(..300) < live.len() as u32 => {
                // Young buffers die first.
                let age = random.u32(..live.len() as u32).min(random.u32(..live.len() as u32));
                steps.push(Step::Free(live.remove(live.len() - 1 - age as usize), None));
            }
            _ => {
                let most = 1 << random.u32(8..=top);
                let size = if random.u32(..4) == 0 { 4 } else { random.u64(most / 2..=most) };
                steps.push(Step::Alloc(id, size, stream));
                live.push(id);
            }
        }
    }
    steps
}

/// The statistics at the end, and the most bytes that were live.
fn replay(steps: &[Step], page: u64, budget: u64) -> Result<(Stats, u64)> {
    let sim = Sim::new();
    sim.set_pace(Pace::WhenAwaited);
    sim.set_page_size(Some(page));
    let pool = pool(&sim, budget);
    let mut queues = queues::<4>(&pool);
    // Other tests use up timelines too, and their order must not depend on that.
    queues.sort_by_key(|queue| queue.now().timeline());
    let (mut buffers, mut events, mut live, mut peak) = (HashMap::new(), HashMap::new(), 0, 0);
    for &step in steps {
        match step {
            Step::Alloc(id, size, on) => {
                buffers.insert(id, queues[on].alloc(Request::new(size).pending_only(true))?);
                live += size.next_multiple_of(256);
                peak = live.max(peak);
            }
            Step::Free(id, on) => {
                let buffer = buffers.remove(&id).unwrap();
                live -= buffer.len().next_multiple_of(256);
                on.into_iter().zip([buffer]).for_each(|(on, buffer)| queues[on].free(buffer));
            }
            Step::Use(id, on) if buffers[&id].queues().len() == 1 => {
                queues[on].use_buffer(&buffers[&id])?
            }
            Step::Use(..) => {}
            Step::Record(id, on) => _ = events.insert(id, queues[on].record()?),
            Step::Wait(id, on) => queues[on].wait(&events[&id])?,
            Step::Finish(on) => finish(&sim, &queues[on]),
        }
    }
    assert_balanced(&sim, &pool);
    Ok((pool.stats(), peak))
}

/// Fails if a figure has got worse. With no budget they are the pages committed and the pool's own
/// events. In the live peak plus 1% and `spare` pages, they are the pages given back, the waits on
/// the device, and the stalls of the host.
#[track_caller]
fn takes_at_most(steps: &[Step], page: u64, spare: u64, most: [u64; 5]) -> Result<()> {
    let (free, live) = replay(steps, page, u64::MAX)?;
    assert_eq!([free.decommits, free.waits, free.stalls], [0; 3]);
    let (tight, _) = replay(steps, page, live + live / 100 + spare * page)?;
    let figures = [free.commits, free.events, tight.decommits, tight.waits, tight.stalls];
    assert!(figures.iter().zip(most).all(|(&now, most)| now <= most), "{figures:?} for {most:?}");
    Ok(())
}

#[test]
fn training_on_one_stream() -> Result<()> {
    takes_at_most(&example("gpt2-train"), PAGE, 8, [1853, 0, 0, 0, 0])
}

#[test]
fn training_that_moves_from_stream_to_stream() -> Result<()> {
    takes_at_most(&example("relay-resnet50-train"), PAGE, 8, [634, 0, 0, 0, 0])
}

#[test]
fn mixed_sizes_in_one_epoch() -> Result<()> {
    takes_at_most(&mixed(24, 1, 1, 0), 256 * KIB, 120, [1216, 0, 236, 0, 3])
}

#[test]
fn mixed_sizes_over_many_epochs() -> Result<()> {
    takes_at_most(&mixed(26, 1, 1, 40), 512 * KIB, 200, [2867, 0, 322, 0, 0])
}

#[test]
fn small_buffers_over_many_epochs() -> Result<()> {
    takes_at_most(&mixed(17, 1, 1, 40), 4 * KIB, 100, [954, 0, 33, 0, 0])
}

#[test]
fn streams_that_take_long_turns() -> Result<()> {
    takes_at_most(&mixed(25, 2, 2500, 8), 256 * KIB, 200, [3211, 0, 329, 7, 7])
}

#[test]
fn streams_that_interleave() -> Result<()> {
    takes_at_most(&mixed(22, 4, 7, 100), 64 * KIB, 120, [1296, 9, 479, 6, 0])
}
