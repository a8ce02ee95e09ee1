//! One thread.

use std::hint::black_box;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{AcqRel, Acquire};
use std::time::Instant;

use fencepool::{Member, Outcome};

use crate::harness::{Figures, batch, race};
use crate::workload::{Churn, LIVE, Offset, pool};

const STEPS: usize = 10_000;

pub fn fixed(figures: &mut Figures) {
    let word = AtomicU64::new(0);
    let pool = pool(Member::fixed(4096, 256, 1024));
    let queue = pool.queue().unwrap();
    let frontier = queue.frontier();
    let [floor, raw, queued] = race([
        ("two compare-and-swaps", &mut || {
            batch(STEPS, || {
                let _ = black_box(&word).compare_exchange(0, 1, AcqRel, Acquire);
                let _ = black_box(&word).compare_exchange(1, 0, AcqRel, Acquire);
            })
        }),
        ("fixed pool, acquire + release", &mut || {
            batch(STEPS, || match pool.acquire(black_box(4096), &frontier) {
                Ok(Outcome::Reused(block) | Outcome::Fresh(block)) => {
                    black_box(block.address());
                    block.release(queue.now());
                }
                _ => panic!("the pool has no block"),
            })
        }),
        ("fixed pool, queue alloc + free", &mut || {
            batch(STEPS, || {
                let buffer = queue.alloc(black_box(4096)).unwrap();
                black_box(buffer.address());
                queue.free(buffer);
            })
        }),
    ]);
    figures.add("fixed_vs_floor", raw / floor);
    figures.add("fixed_queue_vs_floor", queued / floor);
}

pub fn churn(figures: &mut Figures) {
    let (offset, queue) = (Offset::new(), pool(Member::heap()).queue().unwrap());
    let (mut theirs, mut ours) = (Churn::new(&offset, LIVE), Churn::new(&queue, LIVE));
    let marked = pool(Member::heap()).queue().unwrap();
    let mut with_events = Churn::new(&marked, LIVE);
    let [theirs, ours, with_events] = race([
        ("offset-allocator", &mut || batch(STEPS, || theirs.step())),
        ("heap", &mut || batch(STEPS, || ours.step())),
        ("heap, an event every 100 steps", &mut || {
            let hundred = || {
                (0..100).for_each(|_| with_events.step());
                marked.record().unwrap();
            };
            batch(STEPS / 100, hundred) / 100.0
        }),
    ]);
    figures.add("heap_vs_offset_allocator", ours / theirs);
    figures.add("heap_with_events_vs_offset_allocator", with_events / theirs);
}

/// Single steps, each between two readings of the clock. `clock` is those readings alone.
pub fn latency(figures: &mut Figures) {
    let (offset, queue) = (Offset::new(), pool(Member::heap()).queue().unwrap());
    let (mut theirs, mut ours) = (Churn::new(&offset, LIVE), Churn::new(&queue, LIVE));
    let blocks = pool(Member::fixed(4096, 256, 1024)).queue().unwrap();
    type Timed<'a> = (&'a str, &'a mut dyn FnMut(), Vec<u64>);
    let mut contenders: [Timed<'_>; 4] = [
        ("clock", &mut || {}, Vec::new()),
        ("offset_allocator", &mut || theirs.step(), Vec::new()),
        ("heap", &mut || ours.step(), Vec::new()),
        ("fixed", &mut || drop(black_box(blocks.alloc(4096))), Vec::new()),
    ];
    for _ in 0..100 {
        for (_, step, times) in &mut contenders {
            times.extend((0..STEPS).map(|_| {
                let start = Instant::now();
                step();
                start.elapsed().as_nanos() as u64
            }));
        }
    }
    for (name, _, mut times) in contenders {
        times.sort_unstable();
        figures.add(format!("{name}_median_ns"), times[times.len() / 2] as f64);
        figures.add(format!("{name}_p999_ns"), times[times.len() / 1000 * 999] as f64);
    }
}
