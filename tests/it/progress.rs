//! No request sleeps or fails while something could serve it (promises 5 and 7), and none is woken
//! for nothing.

use std::pin::Pin;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, mpsc};
use std::task::{Context, Poll, Wake, Waker};
use std::thread;

use fencepool::backend::sim::{Pace, Sim};
use fencepool::{Deadline, Device, DeviceWait, ErrorKind, Member, Outcome, Pool, Request, Result};
use fencepool::{Queue, Semaphore, arena};

use crate::simulated::*;

/// One poll. A request that is still pending has its place in the line.
fn poll<F: Future + Unpin>(future: &mut F) -> Poll<F::Output> {
    Pin::new(future).poll(&mut Context::from_waker(Waker::noop()))
}

fn end_of<F: Future + Unpin>(mut future: F) -> F::Output {
    let mut output = Poll::Pending;
    until(|| {
        output = poll(&mut future);
        output.is_ready()
    });
    let Poll::Ready(output) = output else { unreachable!() };
    output
}

/// A has touched 3 MiB at most, beside 14 MiB that are idle, and none of its work completes.
fn with_a_pending_free_beside_idle_memory(sim: &Sim) -> Result<[Queue; 2]> {
    let pool = builder(sim).build()?;
    let [a, b] = queues(&pool);
    let (large, small) = (pool.allocate(14 * MIB, ANYONE)?, a.alloc(MIB)?);
    (0..2048).try_for_each(|_| a.alloc(256).map(drop))?;
    drop((large, small));
    drop(a.alloc(MIB + MIB / 2)?);
    Ok([a, b])
}

#[test]
fn idle_memory_stays_idle_beside_a_pending_free() -> Result<()> {
    let [_a, b] = with_a_pending_free_beside_idle_memory(&Sim::new())?;
    let request = at_once(MIB).growth(false).device_wait(DeviceWait::Never);
    (0..10).map(|_| b.alloc(request)).collect::<Result<Vec<_>>>().map(drop)
}

#[test]
fn a_failure_quarantines_only_what_was_touched() -> Result<()> {
    let sim = Sim::new();
    let [a, _b] = with_a_pending_free_beside_idle_memory(&sim)?;
    sim.fail(a.stream(), unplugged());
    assert_error(a.synchronize(patience()), ErrorKind::Failed, "unplugged");
    assert!((MIB..=3 * MIB).contains(&a.pool().stats().quarantined_bytes));
    Ok(())
}

#[test]
fn a_quarantined_block_is_not_given_to_a_frontier_that_dominates_it() -> Result<()> {
    let sim = Sim::new();
    let pool = builder(&sim).member(Member::fixed(KIB, 256, 1)).build()?;
    let [a] = queues(&pool);
    drop(a.alloc(KIB)?);
    let dominating = a.frontier();
    sim.fail(a.stream(), unplugged());
    assert!(a.synchronize(patience()).is_err());
    assert_error(pool.acquire(KIB, &dominating), ErrorKind::Quarantined, "is 0 bytes");

    let mut metadata = [std::mem::MaybeUninit::uninit(); arena::fixed_metadata_size(1)];
    let pool =
        arena::Fixed::<fencepool::Os>::new(arena::Arena::new(0, 256, 256), 256, &mut metadata)?;
    let [engine, other] = [0, 1].map(|number| arena::timeline(number).unwrap().at(1));
    pool.allocate(256, ANYONE)?.release(engine);
    pool.fail(engine.timeline());
    for dominating in [engine.into(), [engine, other].into_iter().collect()] {
        assert_error(pool.acquire(256, &dominating), ErrorKind::Quarantined, "is 0 bytes");
    }
    Ok(())
}

#[test]
fn no_room_beside_quarantine_is_an_error_at_once() -> Result<()> {
    let engine = Semaphore::new(0)?;
    let [by_amount, by_place] = [(); 2].map(|()| pool(&Sim::new(), 128 * MIB));
    // 101 MiB hold 51 pages, which leaves 26 MiB of the budget for a slab.
    by_amount.allocate(101 * MIB, ANYONE)?.release(engine.at(1).point());
    // Half of every page is lost, and the other half idle.
    let halves = (0..128).map(|_| by_place.allocate(MIB, ANYONE)).collect::<Result<Vec<_>>>()?;
    let lower = halves.into_iter().filter(|half| (half.address() / MIB).is_multiple_of(2));
    lower.for_each(|half| half.release(engine.at(1).point()));
    engine.fail(unplugged());

    let slab = |size| by_amount.allocate(at_once(size).dedicated(true), ANYONE);
    assert_error(slab(27 * MIB), ErrorKind::Quarantined, "quarantined");
    assert_error(
        by_place.allocate(at_once(MIB + 256), ANYONE),
        ErrorKind::Quarantined,
        "quarantined",
    );
    slab(26 * MIB).and(by_place.allocate(at_once(MIB), ANYONE)).map(drop)
}

#[test]
fn what_succeeds_after_a_trim_succeeds_without_one() -> Result<()> {
    let sizes = || (5..=16).step_by(2).map(|halves| halves * MIB / 2).chain([3 * MIB]);
    let pairs = || sizes().flat_map(|one| sizes().map(move |other| (one, other)));
    for ((freed, kept), (third, last)) in pairs().flat_map(|it| pairs().map(move |to| (it, to))) {
        let pool = pool(&Sim::new(), 16 * MIB);
        let ask = |size| pool.allocate(at_once(size), ANYONE);
        let (first, _kept) = (ask(freed), ask(kept));
        drop(first);
        let _third = ask(third);
        let is_stranded = ask(last).is_err() && pool.trim(0).and_then(|()| ask(last)).is_ok();
        assert!(!is_stranded, "{:?}", [freed, kept, third, last]);
    }
    Ok(())
}

#[test]
fn a_request_for_pending_memory_only_does_not_wait_for_its_turn() -> Result<()> {
    let sim = Sim::new();
    sim.set_pace(Pace::WhenAwaited);
    let pool = builder(&sim).budget(4 * MIB).fair(true).build()?;
    let [a, b] = queues(&pool);
    let _held = a.alloc(2 * MIB)?;
    drop(a.alloc(2 * MIB)?);
    // The first in line needs what this thread holds.
    let mut first = Box::pin(b.alloc_async(4 * MIB));
    assert!(poll(&mut first).is_pending());
    let _served = a.alloc(Request::new(2 * MIB).pending_only(true))?;
    assert_error(
        a.alloc(Request::new(MIB).pending_only(true)),
        ErrorKind::OutOfMemory,
        "no pending",
    );
    Ok(())
}

#[test]
fn a_request_for_pending_memory_only_waits_for_every_timeline_of_a_block() -> Result<()> {
    let engines = (0..5).map(|_| Semaphore::new(0)).collect::<Result<Vec<_>>>()?;
    for (slowest, value) in engines.iter().zip(1..) {
        // The heap has room only once the fixed member's slab has gone back.
        let pool = builder(&Sim::new()).budget(8 * MIB).member(Member::fixed(4 * MIB, 256, 1));
        let pool = pool.member(Member::heap()).build()?;
        let (queue, mut block) = (pool.queue()?, pool.allocate(4 * MIB, ANYONE)?);
        block.use_until(&engines.iter().map(|engine| engine.at(value).point()).collect());
        drop(block);
        let mut request = Box::pin(queue.alloc_async(Request::new(8 * MIB).pending_only(true)));
        let mut others = engines.iter().filter(|engine| !std::ptr::eq(*engine, slowest));
        others.try_for_each(|engine| engine.signal(value))?;
        assert!(poll(&mut request).is_pending());
        slowest.signal(value)?;
        end_of(request)?;
    }
    Ok(())
}

#[test]
fn a_fair_line_does_not_deadlock_transient_allocations() -> Result<()> {
    let pool = Pool::builder(&Device::host()).budget(4 * MIB).fair(true).build()?;
    let [a, b] = queues(&pool);
    let held = b.alloc(2 * MIB)?;
    let _large = a.alloc_transient(4 * MIB)?;
    until(|| refusals(&pool) > 1);
    // There is room for this one, and the free that makes room for the other is behind it.
    drop((b.alloc_transient(MIB)?, held));
    a.synchronize(patience()).and(b.synchronize(patience()))
}

/// Blocks 200 threads, each in `ask` with its number, and gives them memory one buffer at a time.
/// Returns the tries that were refused meanwhile, for each request.
fn refusals_while_serving<T: Send>(
    pool: &Pool,
    size: u64,
    ask: impl Fn(u64) -> Result<T> + Sync,
) -> Result<u64> {
    const COUNT: u64 = 200;
    let mut held = (0..COUNT).map(|_| pool.allocate(size, ANYONE)).collect::<Result<Vec<_>>>()?;
    let (tell, told) = mpsc::channel();
    thread::scope(|threads| {
        for number in 0..COUNT {
            let (ask, tell) = (&ask, tell.clone());
            threads.spawn(move || tell.send(ask(number)).is_ok());
        }
        until(|| refusals(pool) >= 2 * COUNT);
        let before = refusals(pool);
        let _served = (0..COUNT).map(|_| (held.pop(), ()).1).map(|()| told.recv().unwrap());
        let _served = _served.collect::<Result<Vec<_>>>()?;
        Ok((refusals(pool) - before) / COUNT)
    })
}

#[test]
fn a_release_costs_a_few_tries_however_many_requests_are_blocked() -> Result<()> {
    for member in [Member::heap(), Member::fixed(PAGE, 256, 200)] {
        let pool = builder(&Sim::new()).budget(200 * PAGE).member(member).build()?;
        let alike = refusals_while_serving(&pool, PAGE, |_| pool.allocate(PAGE, ANYONE))?;
        // Each has a queue and a size of its own.
        let varied =
            refusals_while_serving(&pool, PAGE, |at| pool.queue()?.alloc(PAGE - 256 * at))?;
        assert!(alike <= 4 && varied <= 4, "{alike} and {varied} tries");
    }
    Ok(())
}

#[test]
fn a_request_that_fits_is_woken_behind_those_that_do_not() -> Result<()> {
    let pool = pool(&Sim::new(), 2 * PAGE);
    let (one, other) = (pool.allocate(PAGE, ANYONE)?, pool.allocate(PAGE, ANYONE)?);
    thread::scope(|threads| {
        let ask = |size| {
            Blocked::start(threads, &pool, {
                let pool = &pool;
                move || pool.allocate(size, ANYONE).map(drop)
            })
        };
        let [large, larger, small] = [PAGE + MIB, 2 * PAGE, MIB].map(ask);
        drop(one);
        small.woken()?;
        drop(other);
        large.woken().and(larger.woken())
    })
}

#[test]
fn a_request_behind_another_hears_of_its_queues_failure() -> Result<()> {
    let sim = Sim::new();
    let pool = pool(&sim, 2 * PAGE);
    let ([queue], held) = (queues(&pool), pool.allocate(PAGE, ANYONE)?);
    drop(queue.alloc(KIB)?);
    thread::scope(|threads| {
        let first = Blocked::start(threads, &pool, || pool.allocate(2 * PAGE, ANYONE).map(drop));
        let second = Blocked::start(threads, &pool, || queue.alloc(2 * PAGE).map(drop));
        // This progress uses up the pool's watch on the queue, and is of no use to either.
        finish(&sim, &queue);
        sim.fail(queue.stream(), unplugged());
        assert!(queue.synchronize(patience()).is_err());
        assert_error(second.woken(), ErrorKind::Failed, "unplugged");
        drop(held);
        first.woken()
    })
}

struct Count(AtomicU64);

impl Wake for Count {
    fn wake(self: Arc<Self>) {
        self.0.fetch_add(1, Relaxed);
    }
}

#[test]
fn a_future_that_is_never_polled_does_not_keep_the_next_asleep() -> Result<()> {
    let queue = pool(&Sim::new(), PAGE).queue()?;
    let all = queue.alloc(PAGE)?;
    let counts = [(); 3].map(|()| Arc::new(Count(AtomicU64::new(0))));
    let mut futures =
        [(); 3].map(|()| Box::pin(queue.alloc_async(Request::new(PAGE).deadline(Deadline::NEVER))));
    for (future, count) in futures.iter_mut().zip(&counts) {
        assert!(future.as_mut().poll(&mut Context::from_waker(&count.clone().into())).is_pending());
    }
    drop(all);
    until(|| counts[2].0.load(Relaxed) != 0);
    assert!(matches!(poll(&mut futures[2]), Poll::Ready(Ok(_))));
    Ok(())
}

#[test]
fn a_request_takes_pending_memory_and_new_pages_together() -> Result<()> {
    let sim = Sim::new();
    let pool = pool(&sim, 3 * PAGE);
    let [a] = queues(&pool);
    drop(a.alloc(2 * PAGE)?);
    let request = Request::new(3 * PAGE).device_wait(DeviceWait::AfterGrowth);
    assert!(matches!(pool.acquire(request, ANYONE)?, Outcome::NeedsWait(_)));
    Ok(())
}

#[test]
fn a_request_grows_the_shard_that_has_part_of_a_page() -> Result<()> {
    for (pages, member) in [(64, Member::heap()), (4, Member::heap().shards(2))] {
        for is_quarantined in [false, true] {
            let sim = Sim::new();
            let pool = builder(&sim).budget(pages * PAGE).member(member.clone()).build()?;
            let [a, b] = queues(&pool);
            let small = Some(a.alloc(1000)?).filter(|_| !is_quarantined);
            if is_quarantined {
                sim.fail(a.stream(), unplugged());
                assert!(a.synchronize(Deadline::NEVER).is_err());
            }
            drop((b.alloc(at_once(pages * PAGE - PAGE / 2))?, small));
            assert_balanced(&sim, &pool);
        }
    }
    Ok(())
}

#[test]
fn a_free_wakes_a_request_that_a_slab_policy_held_back() -> Result<()> {
    let policy = fencepool::SlabPolicy::new();
    for policy in [policy.most(1), policy.largest_pool(2 * PAGE)] {
        let sim = with_slabs();
        sim.set_pace(Pace::WhenAwaited);
        let pool = builder(&sim).member(Member::heap().slabs(policy)).build()?;
        let [a, b] = queues(&pool);
        let (held, before) = (a.alloc(PAGE)?, refusals(&pool));
        let _larger = b.alloc_transient(2 * PAGE)?;
        until(|| refusals(&pool) > before + 1);
        drop(held);
        finish(&sim, &a);
        until(|| pool.stats().reserved_bytes == 2 * PAGE);
    }
    Ok(())
}

#[test]
fn a_request_hears_that_work_on_its_own_queue_has_failed() -> Result<()> {
    let pool = Pool::builder(&Device::host()).budget(PAGE).build()?;
    let (queue, (go, wait)) = (pool.queue()?, mpsc::channel::<()>());
    let all = queue.alloc(PAGE)?;
    queue.submit([&all], move |_| wait.recv().expect("it is meant to fail"))?;
    thread::scope(|threads| {
        let request = threads.spawn(|| queue.alloc(Request::new(256).deadline(patience())));
        until(|| refusals(&pool) > 1);
        drop(go);
        assert_error(request.join().unwrap(), ErrorKind::Failed, "meant to fail");
    });
    Ok(())
}

#[test]
fn a_request_that_quarantine_keeps_off_the_device_fails() -> Result<()> {
    for sim in both_kinds() {
        sim.set_capacity(4 * PAGE);
        let [a, b] = queues(&builder(&sim).build()?);
        drop(a.alloc(3 * PAGE)?);
        sim.fail(a.stream(), unplugged());
        assert!(a.synchronize(Deadline::NEVER).is_err());
        assert_eq!(b.alloc(at_once(2 * PAGE)).unwrap_err().kind(), ErrorKind::Quarantined);
        b.alloc(at_once(PAGE))?;
    }
    Ok(())
}

#[test]
fn a_panic_whose_payload_panics_fails_its_queue() -> Result<()> {
    struct Payload;
    impl Drop for Payload {
        fn drop(&mut self) {
            panic!("again");
        }
    }
    let queue = Device::host().queue()?;
    queue.submit([&queue.alloc(1)?], |_| std::panic::panic_any(Payload))?;
    assert_error(queue.synchronize(patience()), ErrorKind::Failed, "panicked");
    Ok(())
}

#[test]
fn one_try_joins_frees_in_open_epochs_that_are_each_too_small() -> Result<()> {
    let sim = with_slabs();
    sim.set_pace(fencepool::backend::sim::Pace::Immediate);
    let pool = pool(&sim, PAGE);
    let both = queues::<2>(&pool);
    drop(both.each_ref().map(|queue| queue.alloc(PAGE / 2).unwrap()));
    assert!(pool.acquire(PAGE, ANYONE)?.ready().is_some());
    Ok(())
}
