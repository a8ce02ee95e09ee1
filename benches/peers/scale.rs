//! Time and metadata as ranges and queues multiply.

use fencepool::Member;
use fencepool::backend::sim::Sim;

use crate::counts::heap_bytes;
use crate::harness::{Figures, batch, race};
use crate::workload::{Churn, Offset, pool, pool_on};

/// Sizes go up to 64 KiB, so that a million ranges fit a real device.
const TOP: f64 = 16.0;

pub fn flatness(figures: &mut Figures) {
    for live in [1000, 10_000, 100_000, 1_000_000] {
        println!("  {live} live ranges");
        let (offset, queue) =
            (Offset::with_room_for(3 * live), pool(Member::heap()).queue().unwrap());
        let mut theirs = Churn::with_sizes(&offset, live, TOP);
        let mut ours = Churn::with_sizes(&queue, live, TOP);
        (0..2 * live).for_each(|_| (theirs.step(), ours.step()).0);
        let [theirs, ours] = race([
            ("  offset-allocator", &mut || batch(20_000, || theirs.step())),
            ("  heap", &mut || batch(20_000, || ours.step())),
        ]);
        figures.add(format!("ranges_{live}_ns"), ours);
        figures.add(format!("ranges_{live}_vs_offset_allocator"), ours / theirs);
        figures.add(format!("ranges_{live}_metadata_bytes"), metadata(live));
    }
    let pools = [2, 16, 256].map(|count| {
        let pool = pool(Member::heap());
        (0..count).map(|_| pool.queue().unwrap()).collect::<Vec<_>>()
    });
    let [mut few, mut some, mut many] = pools.each_ref().map(|queues| {
        let live = 2048 / queues.len();
        let mut churns: Vec<_> =
            queues.iter().map(|queue| Churn::with_sizes(queue, live, TOP)).collect();
        let rounds = 16_384 / churns.len();
        let each = churns.len() as f64;
        move || batch(rounds, || churns.iter_mut().for_each(Churn::step)) / each
    });
    let times = race([("2 queues", &mut few), ("16 queues", &mut some), ("256 queues", &mut many)]);
    for (queues, time) in pools.iter().zip(times) {
        figures.add(format!("queues_{}_ns", queues.len()), time);
    }
}

/// The host memory that each range adds to a heap in use, with half of the ranges free.
fn metadata(ranges: usize) -> f64 {
    let sim = Sim::new();
    let queue = pool_on(&sim, Member::heap()).queue().unwrap();
    let mut live = Vec::with_capacity(ranges);
    queue.pool().reserve(256 * (ranges as u64 + 1)).unwrap();
    drop(queue.alloc(256));
    queue.pool().stats();
    let before = heap_bytes();
    live.extend((0..ranges).map(|_| queue.alloc(256).unwrap()));
    let mut keep = false;
    live.retain(|_| {
        keep = !keep;
        keep
    });
    queue.pool().stats();
    (heap_bytes() - before) as f64 / ranges as f64
}
