//! Two threads. These need two idle cores.

use std::hint::{black_box, spin_loop};
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::SeqCst;
use std::thread;
use std::time::Instant;

use fencepool::{Member, Queue};

use crate::harness::{Figures, batch, race};
use crate::workload::{Allocator, Churn, LIVE, Offset, pool};

const STEPS: usize = 50_000;

/// Runs both at once, and returns the time from their common start to the later end, for each step.
/// A thread that runs alone is fast, so a run counts only if the two overlapped.
fn together(mut one: impl FnMut() + Send, mut other: impl FnMut() + Send) -> f64 {
    loop {
        let ready = AtomicU32::new(0);
        let timed = |work: &mut dyn FnMut()| {
            ready.fetch_add(1, SeqCst);
            while ready.load(SeqCst) < 2 {
                spin_loop();
            }
            let start = Instant::now();
            work();
            (start, Instant::now())
        };
        let (first, second) = thread::scope(|threads| {
            let second = threads.spawn(|| timed(&mut other));
            (timed(&mut one), second.join().unwrap())
        });
        let all = first.1.max(second.1) - first.0.min(second.0);
        if first.0.max(second.0) - first.0.min(second.0) < all / 10 {
            return all.as_nanos() as f64 / STEPS as f64;
        }
    }
}

/// The churn, with its frees passed to a second thread through a ring.
fn handing_off<A: Allocator>(allocator: &A) -> impl FnMut() -> f64 {
    let mut churn = Churn::new(allocator, LIVE);
    let (mut sender, mut receiver) = rtrb::RingBuffer::new(256);
    move || {
        let mut send = |block| {
            while sender.is_full() {
                spin_loop();
            }
            assert!(sender.push(block).is_ok());
        };
        let mut receive = || loop {
            match receiver.pop() {
                Ok(block) => return block,
                Err(_) => spin_loop(),
            }
        };
        together(
            || (0..STEPS).for_each(|_| churn.step_with(&mut send)),
            || (0..STEPS).for_each(|_| allocator.free(receive())),
        )
    }
}

pub fn handoff(figures: &mut Figures) {
    let (offset, queue) = (Offset::new(), pool(Member::heap()).queue().unwrap());
    let [theirs, ours] =
        race([("offset-allocator", &mut handing_off(&offset)), ("heap", &mut handing_off(&queue))]);
    figures.add("handoff_vs_offset_allocator", ours / theirs);
}

fn on_one_pool(member: Member) -> [Queue; 2] {
    let pool = pool(member);
    [(); 2].map(|()| pool.queue().unwrap())
}

fn on_two_pools(member: Member) -> [Queue; 2] {
    [(); 2].map(|()| pool(member.clone()).queue().unwrap())
}

fn churning(queues: &[Queue; 2]) -> impl FnMut() -> f64 {
    /// Keeps the two threads' own state off each other's cache lines.
    #[repr(align(128))]
    struct Apart<T>(T);
    let [mut one, mut other] = queues.each_ref().map(|queue| Apart(Churn::new(queue, LIVE)));
    move || together(|| _ = batch(STEPS, || one.0.step()), || _ = batch(STEPS, || other.0.step()))
}

fn cycling([one, other]: &[Queue; 2]) -> impl FnMut() -> f64 {
    let cycle = |queue: &Queue| _ = batch(STEPS, || drop(black_box(queue.alloc(4096).unwrap())));
    move || together(|| cycle(one), || cycle(other))
}

pub fn shared(figures: &mut Figures) {
    let fixed = Member::fixed(4096, 256, 1024);
    let [separate, shared] = race([
        ("two fixed pools", &mut cycling(&on_two_pools(fixed.clone()))),
        ("one fixed pool", &mut cycling(&on_one_pool(fixed))),
    ]);
    figures.add("fixed_shared_vs_separate", shared / separate);
    let [separate, sharded, unsharded] = race([
        ("two heaps", &mut churning(&on_two_pools(Member::heap()))),
        ("one heap of two shards", &mut churning(&on_one_pool(Member::heap().shards(2)))),
        ("one default heap", &mut churning(&on_one_pool(Member::heap()))),
    ]);
    figures.add("heap_shared_vs_separate", sharded / separate);
    figures.add("heap_unsharded_vs_separate", unsharded / separate);
}
