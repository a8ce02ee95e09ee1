//! An inference server that admits a request only when its whole KV cache fits.
//!
//! The cache is a fixed pool of pages. A burst of clients asks for several times what it holds, and
//! the pool is all the admission control that there is: a request waits in line for its pages.

use std::sync::mpsc;
use std::thread;
use std::time::Duration;

use fencepool::{Device, ErrorKind, Member, Pool, Result};

const TOKEN_BYTES: u64 = 4 << 10;
const TOKENS_PER_PAGE: u64 = 16;
const PAGE_BYTES: u64 = TOKENS_PER_PAGE * TOKEN_BYTES;
const PAGES: u64 = 32;
const CLIENTS: u8 = 24;

fn main() -> Result<()> {
    let cache = Pool::builder(&Device::host())
        .member(Member::fixed(PAGE_BYTES, 256, PAGES))
        .budget(PAGES * PAGE_BYTES)
        .fair(true) // short requests cannot starve a long one
        .timeout(Duration::from_secs(60)) // after which a server would answer "busy"
        .build()?;

    let tokens = |client| 20 + u64::from(client) * 37 % 300;
    thread::scope(|threads| {
        let cache = &cache;
        let ask = |client| (client, threads.spawn(move || serve(cache, client, tokens(client))));
        for (client, reply) in (1..=CLIENTS).map(ask).collect::<Vec<_>>() {
            let reply = reply.join().expect("a request does not panic")?;
            assert_eq!(reply, u64::from(client) * tokens(client), "the cache was overwritten");
        }
        Result::<()>::Ok(())
    })?;

    // A request that could never fit is refused at once, and holds up nobody.
    let refusal = serve(&cache, 0, PAGES * TOKENS_PER_PAGE + 1).expect_err("it is too long");
    assert_eq!(refusal.kind(), ErrorKind::TooLarge);
    println!("refused: {refusal}");

    let asked: u64 = (1..=CLIENTS).map(|client| tokens(client).div_ceil(TOKENS_PER_PAGE)).sum();
    let held = cache.stats().peak_committed_bytes / PAGE_BYTES;
    println!("{CLIENTS} requests for {asked} pages were served from {held}");
    Ok(())
}

/// Generates `tokens` tokens, and replies with a sum over the cache.
fn serve(cache: &Pool, client: u8, tokens: u64) -> Result<u64> {
    let queue = cache.queue()?;
    // All or none: requests that each held some pages and needed more would deadlock.
    let pages = queue.alloc_many(PAGE_BYTES, tokens.div_ceil(TOKENS_PER_PAGE))?;
    let entry = |token| {
        let page = &pages[(token / TOKENS_PER_PAGE) as usize];
        page.view(token % TOKENS_PER_PAGE * TOKEN_BYTES, TOKEN_BYTES)
    };

    // Closures stand in for the kernels: one writes each token's keys and values, one reads them.
    for token in 0..tokens {
        queue.submit([&entry(token)?], move |[entry]| entry.fill(client))?;
    }
    let (emit, emitted) = mpsc::channel();
    for token in 0..tokens {
        let emit = emit.clone();
        queue.submit_reading([&entry(token)?], [], move |[entry], []| {
            _ = emit.send(u64::from(entry[0]));
        })?;
    }

    // The kernels may still be queued. The next request gets the pages when they have run.
    drop((pages, emit));
    Ok(emitted.iter().sum())
}
