//! Epochs that no test could count up to.

use crate::backend::sim::Sim;
use crate::timeline::{Kind, Table};
use crate::{Device, Frontier, Member, Pool, Queue, Result, SlabPolicy};

/// A queue takes up the epochs where its slot's last tenant left off. Another test may get to the
/// slot first.
fn queue_after(pool: &Pool, epoch: u64) -> Result<Queue> {
    loop {
        let (timeline, slot) = Table::claim(Kind::Queue)?;
        slot.advance(epoch);
        Table::vacate(timeline);
        let queue = pool.queue()?;
        if queue.now().epoch() > epoch {
            return Ok(queue);
        }
    }
}

#[test]
fn order_holds_where_a_narrower_epoch_would_wrap() -> Result<()> {
    for bits in [16, 32, 44, 63] {
        let (sim, anyone) = (Sim::new(), Frontier::new());
        let pool = Pool::builder(&Device::new(sim.clone())).budget(256 + 1024);
        let pool = pool
            .member(Member::fixed(256, 256, 1))
            .member(Member::heap().slabs(SlabPolicy::new()))
            .build()?;
        let queue = queue_after(&pool, (1 << bits) - 3)?;
        for _ in 0..5 {
            let sizes = [256, 1024];
            sizes.iter().try_for_each(|&size| queue.alloc(size).map(drop))?;
            let is_served = |size| pool.acquire(size, &anyone).unwrap().ready().is_some();
            assert_eq!(sizes.map(is_served), [false; 2]);
            sim.complete(queue.stream());
            assert_eq!(sizes.map(is_served), [true; 2]);
        }
    }
    Ok(())
}
