//! KV caches that take memory as their sequences lengthen.
//!
//! Each has addresses for the longest sequence there can be, so a kernel sees one flat array. Together
//! those are many times the budget, which only the tokens so far count against.

use fencepool::{Deadline, Device, ErrorKind, Growable, Pool, Queue, Request, Result};

const TOKEN_BYTES: u64 = 128 << 10;
const LONGEST: u64 = 4096;
const BUDGET: u64 = 24 << 20;

struct Sequence {
    name: u8,
    tokens: u64,
    cache: Growable,
}

fn main() -> Result<()> {
    let pool = Pool::builder(&Device::host()).budget(BUDGET).build()?;
    let queue = pool.queue()?;
    let start = |name: u8| {
        let cache = queue.alloc_growable(LONGEST * TOKEN_BYTES)?;
        Ok(Sequence { name, tokens: 20 + u64::from(name) * 37 % 80, cache })
    };
    let mut batch = (1..=6).map(start).collect::<Result<Vec<_>>>()?;
    let mut evictions = 0;

    while !batch.is_empty() {
        for at in 0..batch.len() {
            match decode(&queue, &mut batch[at]) {
                // The youngest that has tokens starts again, and the next growth takes its pages.
                Err(error) if error.kind() == ErrorKind::OutOfMemory => {
                    let youngest = batch.iter_mut().rfind(|it| !it.cache.is_empty());
                    queue.resize(&mut youngest.expect("somebody has the memory").cache, 0)?;
                    evictions += 1;
                    break;
                }
                decoded => decoded?,
            }
        }
        for done in batch.extract_if(.., |it| it.cache.len() == it.tokens * TOKEN_BYTES) {
            let is_intact = |bytes: &[u8]| bytes.iter().step_by(4096).all(|&it| it == done.name);
            assert!(done.cache.read_bytes(Deadline::NEVER, is_intact)?, "a cache was overwritten");
            println!("sequence {} ended after {} tokens", done.name, done.tokens);
        }
    }
    let (reserved, peak) = (6 * LONGEST * TOKEN_BYTES, pool.stats().peak_committed_bytes);
    println!(
        "{} MiB of addresses ran in {} MiB, with {evictions} evictions",
        reserved >> 20,
        peak >> 20
    );
    Ok(())
}

/// Adds one token. A closure stands in for the kernel that writes its keys and values.
fn decode(queue: &Queue, Sequence { name, cache, .. }: &mut Sequence) -> Result<()> {
    let (end, name) = (cache.len(), *name);
    // No other thread frees anything, so it waits only for memory that is on its way.
    queue.resize(cache, Request::new(end + TOKEN_BYTES).pending_only(true))?;
    queue.submit([&cache.view(end, TOKEN_BYTES)?], move |[entry]| entry.fill(name))
}
