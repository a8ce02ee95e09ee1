//! What other queues' pending frees cost a request.

use std::hint::black_box;

use fencepool::{Buffer, Frontier, Member, Pool, Queue};

use crate::harness::{Figures, batch, race};
use crate::workload::pool;

const SIZE: u64 = 4096;

/// A pool in which `pending` ranges of the very size that is asked for wait for other queues, over
/// many epochs, with a live range between each two so that none merge.
struct Crowd {
    pool: Pool,
    asker: Queue,
    _live: Vec<Buffer>,
    _others: [Queue; 2],
}

impl Crowd {
    fn new(fixed: bool, timelines: usize, pending: u64) -> Self {
        let pool =
            pool(if fixed { Member::fixed(SIZE, 256, 2 * pending + 8) } else { Member::heap() });
        let others = [(); 2].map(|()| pool.queue().unwrap());
        let spare: Vec<_> =
            (0..8).map(|_| pool.allocate(SIZE, &Frontier::new()).unwrap()).collect();
        let pairs = (0..pending).map(|_| [(); 2].map(|()| others[0].alloc(SIZE).unwrap()));
        let mut live = Vec::new();
        for (at, [kept, freed]) in pairs.collect::<Vec<_>>().into_iter().enumerate() {
            for other in &others[..timelines] {
                other.record_use(&freed);
                if at % 100 == 0 {
                    other.record().unwrap();
                }
            }
            live.push(kept);
        }
        drop(spare);
        assert_eq!(pool.stats().pending_bytes, pending * SIZE);
        Self { asker: pool.queue().unwrap(), pool, _live: live, _others: others }
    }

    /// A requester that dominates nothing, so that each request searches every list.
    fn search(&self) -> f64 {
        let nothing = Frontier::new();
        batch(2000, || drop(black_box(self.pool.acquire(SIZE, &nothing).unwrap().ready().unwrap())))
    }

    fn queue(&self) -> f64 {
        batch(2000, || drop(black_box(self.asker.alloc(SIZE).unwrap())))
    }
}

pub fn growth(figures: &mut Figures) {
    let mut worst = 0.0f64;
    for (fixed, timelines) in [(false, 1), (false, 2), (true, 1), (true, 2)] {
        println!("  {}, frontiers of {timelines}", if fixed { "fixed" } else { "heap" });
        let [few, many] = [10, 100_000].map(|pending| Crowd::new(fixed, timelines, pending));
        let [search_few, search_many, queue_few, queue_many] = race([
            ("  acquire, 10 pending", &mut || few.search()),
            ("  acquire, 100,000 pending", &mut || many.search()),
            ("  queue, 10 pending", &mut || few.queue()),
            ("  queue, 100,000 pending", &mut || many.queue()),
        ]);
        worst = worst.max(search_many / search_few).max(queue_many / queue_few);
    }
    figures.add("pending_growth", worst);
}
