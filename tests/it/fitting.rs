//! Requests that have to fit, and those that never can.

use std::mem::MaybeUninit;
use std::thread;

use fencepool::arena::{self, Arena, Heap};
use fencepool::backend::sim::{Pace, Sim};
use fencepool::{ErrorKind, Member, Os, Outcome, Pool, Request, Result, SlabPolicy};

use crate::simulated::*;

fn metadata(reservations: usize) -> Vec<MaybeUninit<u8>> {
    vec![MaybeUninit::uninit(); arena::heap_metadata_size(reservations)]
}

#[test]
fn eight_freed_pieces_serve_a_request_for_the_whole_budget() -> Result<()> {
    for sim in both_kinds() {
        sim.set_pace(Pace::WhenAwaited);
        let pool = pool(&sim, 8 * MIB);
        let queue = pool.queue()?;
        drop((0..8).map(|_| queue.alloc(MIB)).collect::<Result<Vec<_>>>()?);
        let _all = queue.alloc(Request::new(8 * MIB).pending_only(true))?;
        assert_eq!(pool.stats().peak_committed_bytes, 8 * MIB);
    }
    Ok(())
}

#[test]
fn a_request_fits_wherever_it_fits_whatever_the_bins_round_to() -> Result<()> {
    for (units, wanted) in [(513, 513), (699_050, 664_908), (699_050, 699_050)] {
        for unit in [1, 256] {
            let mut metadata = metadata(1);
            let heap = Heap::<Os>::new(Arena::new(0, units * unit, unit), 1, &mut metadata)?;
            assert_eq!(heap.allocate(at_once(wanted * unit), ANYONE)?.size(), wanted * unit);
        }
        // A queue's own frees are the ones that lie in bins.
        let slabs = Member::heap().slabs(SlabPolicy::new().most(1));
        let queue = builder(&Sim::new()).member(slabs).build()?.queue()?;
        drop(queue.alloc(units * 256)?);
        queue.alloc(at_once(wanted * 256))?;
    }
    Ok(())
}

#[test]
fn metadata_for_n_reservations_serves_exactly_n_in_any_pattern_of_holes() -> Result<()> {
    const SIZE: u64 = 1 << 20;
    let mut random = fastrand::Rng::with_seed(12);
    for most in [1, 2, 3, 7, 32] {
        let mut metadata = metadata(most);
        let heap = Heap::<Os>::new(Arena::new(0, SIZE, 1), most, &mut metadata)?;
        let mut live = Vec::new();
        for epoch in 1..=40 {
            while live.len() < most {
                let request = at_once(random.u64(1..200)).alignment(1 << random.u32(0..7));
                live.push(heap.allocate(request, ANYONE)?);
            }
            let before = heap.stats();
            assert!(matches!(heap.acquire(1, ANYONE)?, Outcome::Exhausted));
            assert_eq!(heap.stats().free_bytes, before.free_bytes);
            // Each hole waits for its own point, so that none merges with its neighbour.
            for _ in 0..random.usize(1..=most) {
                let timeline = arena::timeline(random.usize(..arena::TIMELINES)).unwrap();
                live.swap_remove(random.usize(..live.len())).release(timeline.at(epoch));
            }
        }
        live.clear();
        (0..).map_while(arena::timeline).for_each(|timeline| heap.complete(timeline.at(40)));
        assert_eq!(heap.allocate(at_once(SIZE), ANYONE)?.address(), 0);
    }
    Ok(())
}

#[test]
fn an_impossible_request_with_no_deadline_fails_at_once() -> Result<()> {
    let sim = Sim::new();
    let pool = Pool::builder(&fencepool::Device::new(sim.clone())).budget(PAGE).build()?;
    let queue = pool.queue()?;
    // With the memory in the queue's own bins, its steady path sees these requests first.
    drop(queue.alloc(PAGE)?);
    let mut metadata = metadata(1);
    let heap = Heap::<Os>::new(Arena::new(0, PAGE, 256), 1, &mut metadata)?;
    let sizes = [u64::MAX - 3, 1 << 47, PAGE + 1].map(Request::new);
    let alignments = [0, 3, 1 << 63].map(|alignment| Request::new(256).alignment(alignment));
    sim.take_log();
    for (requests, kind, words) in
        [(sizes, ErrorKind::TooLarge, "bytes"), (alignments, ErrorKind::Invalid, "alignment")]
    {
        for request in requests {
            assert_error(queue.alloc(request), kind, words);
            assert_error(pool.allocate(request, ANYONE), kind, words);
            assert_error(pool.conform(request), kind, words);
            assert_error(heap.allocate(request, ANYONE), kind, words);
        }
    }
    assert_eq!(sim.take_log(), []);
    Ok(())
}

#[test]
fn empty_buffers_on_two_threads_touch_neither_the_driver_nor_the_accounts() -> Result<()> {
    let sim = Sim::new();
    let pool = pool(&sim, PAGE);
    let (pair, before) = (queues::<2>(&pool), pool.stats());
    sim.take_log();
    thread::scope(|threads| {
        for queue in &pair {
            threads.spawn(|| {
                for round in 0..1000 {
                    let buffer = queue.alloc(0).unwrap();
                    assert!(buffer.is_empty() && buffer.address() == 0);
                    pair[round % 2].free(buffer);
                    pool.allocate(0, ANYONE).unwrap().release(queue.now());
                }
            });
        }
    });
    assert_eq!((sim.take_log(), pool.stats()), (vec![], before));
    Ok(())
}

#[test]
fn the_address_is_aligned_and_not_just_the_offset() -> Result<()> {
    for member in [Member::heap(), Member::direct(), Member::fixed(5000, 4096, 3)] {
        let pool = builder(&with_slabs()).member(member).build()?;
        let take = || pool.allocate(Request::new(5000).alignment(4096), ANYONE);
        for range in [take()?, take()?, take()?] {
            let (slab, offset) = range.locate().unwrap();
            assert_eq!(slab.address().unwrap() % 512, 256);
            assert_eq!(range.address() % 4096, 0);
            assert!(offset + range.size() <= slab.size());
        }
    }
    Ok(())
}

#[test]
fn small_survivors_do_not_pin_the_large_ranges_between_them() -> Result<()> {
    for sim in both_kinds() {
        let queue = builder(&sim).build()?.queue()?;
        let mut survivors = Vec::new();
        for _ in 0..100 {
            let large = [queue.alloc(91 * MIB)?, queue.alloc(91 * MIB / 2)?];
            survivors.push(queue.alloc(2 * MIB)?);
            drop(large);
        }
        let peak = queue.pool().stats().peak_committed_bytes;
        assert!(peak < 400 * MIB, "{} MiB", peak / MIB);
    }
    Ok(())
}
