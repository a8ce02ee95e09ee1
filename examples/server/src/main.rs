//! An inference server on cudarc, under bursts of requests that its budget cannot hold.
//!
//! docs/server.md walks through it. The one argument is the size of a burst, in budgets.

mod admission;
mod engine;
mod model;
mod prefixes;

use std::sync::{Arc, mpsc};
use std::thread;
use std::time::Duration;

use fencepool::backend::cuda::Cuda;
use fencepool::gpu::{CudaQueue, Staging};
use fencepool::{Deadline, Device, Pool};

use admission::{Admission, Job};
use engine::Engine;
use model::{ENTRY, Model, VOCABULARY, noise};
use prefixes::{PREFIX, Prefixes};

type Result<T> = std::result::Result<T, Box<dyn std::error::Error + Send + Sync>>;

const MIB: u64 = 1 << 20;
const BUDGET: u64 = 96 * MIB;
/// The longest reply, and the pages that are partly filled. So the oldest sequence can always end.
const HEADROOM: u64 = 12 * MIB;
/// The priority of a sequence that has begun. A new one has the default, 0.
const RUNNING: u8 = 1;
/// Only a deadlock takes this long.
const PATIENCE: Duration = Duration::from_secs(60);

fn main() -> Result<()> {
    let load = std::env::args().nth(1).map_or(Some(2), |load| load.parse().ok());
    let load = load.filter(|load| (2..=1000).contains(load));
    let load = load.ok_or("usage: fencepool-server [LOAD], in budgets from 2 to 1000")?;

    let (device, prefixes) = (Device::new(Cuda::new(0)?), Arc::new(Prefixes::default()));
    let evictable = prefixes.clone();
    let pool = Pool::builder(&device)
        .budget(BUDGET)
        .headroom(HEADROOM, RUNNING)
        .on_pressure(move |_| evictable.evict_one())
        .timeout(PATIENCE)
        .track_peak(true)
        .build()?;
    let (staging, compute) = (Staging::new(&device, 2 * MIB)?, CudaQueue::new(&pool)?);
    let model = Model::load(&compute)?;
    let mut engine = Engine::new(compute, &staging, &model, &prefixes)?;
    let queue = CudaQueue::new(&pool)?;
    let admission = Admission { queue, staging: &staging, model: &model, prefixes: &prefixes };

    // The second burst finds the prefixes that the first has left.
    let mut preemptions = 0;
    for first_client in [0, 1 << 15] {
        let jobs = burst(first_client, load * BUDGET);
        let (replies, preempted) = serve(&pool, &admission, &mut engine, &jobs)?;
        check(&jobs, replies)?;
        preemptions += preempted;
        let asked: u64 = jobs.iter().map(cache_bytes).sum();
        let (asked, peak) = (asked / MIB, pool.reset_peak()? / MIB);
        println!(
            "{} right replies, with {asked} MiB of caches and at most {peak} live",
            jobs.len()
        );
    }

    let (stats, counts) = (pool.stats(), prefixes.counts());
    println!("held at most {} MiB of {}", stats.peak_committed_bytes / MIB, BUDGET / MIB);
    println!("requests waited for {:.1?} in all", stats.blocked_time);
    println!("live bytes by tag: {:?}", pool.live_by_tag());
    for (what, count) in [
        ("waits", stats.blocked),
        ("prefix hits", counts.hits),
        ("evictions", counts.evictions),
        ("preemptions", preemptions),
    ] {
        println!("{what}: {count}");
        if count == 0 {
            return Err(format!("the load caused no {what}, so it did not test them").into());
        }
    }

    // If a buffer had leaked, this would time out and name its tag.
    drop((engine, admission));
    drop((model, prefixes));
    Ok(pool.close(Deadline::after(PATIENCE))?)
}

/// Returns the jobs as they ended, and the number of preemptions.
fn serve(
    pool: &Pool,
    admission: &Admission<'_>,
    engine: &mut Engine<'_>,
    jobs: &[Job],
) -> Result<(Vec<Job>, u64)> {
    thread::scope(|threads| {
        let ((submit, submitted), (hand_over, admitted)) = (mpsc::channel(), mpsc::channel());
        jobs.iter().try_for_each(|job| submit.send(job.clone()))?;
        let admitter = threads.spawn(move || -> Result<()> {
            for job in submitted {
                hand_over.send(admission.admit(job)?).map_err(|_| "the engine has stopped")?;
            }
            Ok(())
        });
        // A real server would not wait. This makes the load the same however fast the device is.
        while pool.stats().blocked_now == 0 && !admitter.is_finished() {
            thread::sleep(Duration::from_millis(1));
        }
        let (mut replies, mut preemptions) = (Vec::new(), 0);
        while replies.len() < jobs.len() {
            if engine.running.is_empty() {
                // With no sender, admission has failed, and its thread has the error.
                let Ok(sequence) = admitted.recv() else { break };
                engine.running.push(sequence);
            }
            engine.running.extend(admitted.try_iter());
            let left = engine.step()?;
            replies.extend(left.finished);
            preemptions += left.preempted.len() as u64;
            left.preempted.into_iter().for_each(|job| _ = submit.send(job));
        }
        drop(submit);
        admitter.join().map_err(|_| "admission panicked")??;
        Ok((replies, preemptions))
    })
}

fn cache_bytes(job: &Job) -> u64 {
    (job.len * ENTRY * size_of::<u32>()) as u64
}

/// Jobs whose caches come to `bytes` or just over. Each prompt begins with one of three prefixes.
fn burst(first_client: u32, bytes: u64) -> Vec<Job> {
    let text = |seed: u32, len: u32| (0..len).map(move |at| noise(seed << 8 | at) % VOCABULARY);
    let job = |client: u32| {
        let question = text(client + 3, 4 + client * 7 % 16);
        let tokens: Vec<_> = text(client % 3, PREFIX as u32).chain(question).collect();
        Job { client, len: tokens.len() + 24 + client as usize * 11 % 24, tokens }
    };
    let mut asked = 0;
    let is_needed = |job: &Job| {
        asked += cache_bytes(job);
        asked - cache_bytes(job) < bytes
    };
    (first_client..).map(job).take_while(is_needed).collect()
}

fn check(jobs: &[Job], mut replies: Vec<Job>) -> Result<()> {
    replies.sort_by_key(|reply| reply.client);
    for (job, reply) in jobs.iter().zip(replies) {
        if reply.tokens != model::complete_on_the_cpu(job.client, job.tokens.clone(), job.len) {
            return Err(format!("client {} got a wrong reply", job.client).into());
        }
    }
    Ok(())
}
