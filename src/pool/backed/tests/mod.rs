//! A backed pool from the inside, where a difference shows outside only as time or as a wake-up.

mod allocators;
mod paths;
mod refusals;

use crate::backend::sim::Sim;
use crate::{Device, Error, Pool, PoolBuilder};

/// The simulated device's page.
pub const PAGE: u64 = 2 << 20;

pub fn pool_with(configure: impl FnOnce(PoolBuilder) -> PoolBuilder) -> (Sim, Pool) {
    let sim = Sim::new();
    (sim.clone(), configure(Pool::builder(&Device::new(sim))).build().unwrap())
}

/// How often `act` signals the pool's notification.
pub fn signals(pool: &Pool, act: impl FnOnce()) -> u32 {
    let notification = &pool.core.notification;
    let (_token, before) = (notification.begin_observe(), notification.count());
    act();
    notification.count() - before
}

/// Quarantines `bytes`.
pub fn lose(sim: &Sim, pool: &Pool, bytes: u64) {
    let queue = pool.queue().unwrap();
    drop(queue.alloc(bytes).unwrap());
    sim.fail(queue.stream(), Error::invalid("unplugged"));
    assert!(queue.record().and_then(|event| event.is_complete()).is_err());
}
