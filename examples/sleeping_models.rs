//! A server and a trainer that take turns on a device which has room for one.
//!
//! The server's weights wait in host memory while it sleeps, and its cache is thrown away: a pool for
//! each makes that two choices. Every address stays the same, as a captured graph needs.

use fencepool::{Contents, Deadline, Device, Pool, Result};

const MIB: u64 = 1 << 20;

fn main() -> Result<()> {
    let device = Device::host();
    let pool = |mib| Pool::builder(&device).budget(mib * MIB).build();
    let (weights_pool, cache_pool, trainer_pool) = (pool(16)?, pool(8)?, pool(24)?);
    let pools = [&weights_pool, &cache_pool, &trainer_pool];
    let in_use = || pools.map(|pool| pool.stats().committed_bytes / MIB).iter().sum::<u64>();

    let (server, trainer) = (weights_pool.queue()?, trainer_pool.queue()?);
    let weights = server.alloc(16 * MIB)?;
    let cache = server.enqueue().pool(&cache_pool).alloc(8 * MIB)?;
    server.submit([&weights], |[weights]| weights.fill(7))?;

    for round in 1..=2 {
        // A closure stands in for the kernels. The sleep waits for it.
        server.submit_reading([&weights], [&cache], |[weights], [cache]| cache.fill(weights[0]))?;
        println!("round {round}: serving in {} MiB", in_use());
        weights_pool.sleep(Contents::Keep, Deadline::NEVER)?;
        cache_pool.sleep(Contents::Discard, Deadline::NEVER)?;
        let refusal = server.submit([&weights], |_| ()).expect_err("the weights are asleep");
        println!("round {round}: asleep in {} MiB, and a request is told: {refusal}", in_use());

        trainer.submit([&trainer.alloc(24 * MIB)?], |[gradients]| gradients.fill(9))?;
        println!("round {round}: training in {} MiB", in_use());
        trainer.synchronize(Deadline::NEVER)?;
        trainer_pool.trim(0)?;

        weights_pool.wake(Deadline::NEVER)?;
        cache_pool.wake(Deadline::NEVER)?;
        let are_all = |value| move |bytes: &[u8]| bytes.iter().step_by(4096).all(|&it| it == value);
        assert!(weights.read_bytes(Deadline::NEVER, are_all(7))?, "the weights were lost");
        assert!(cache.read_bytes(Deadline::NEVER, are_all(0))?, "the cache shows old bytes");
    }
    Ok(())
}
