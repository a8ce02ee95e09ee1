//! The pool's outcomes and options, its life, and the order in which a queue tries its memory.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread;

use fencepool::backend::sim::{Call, Pace, Sim};
use fencepool::{Deadline, DeviceWait, ErrorKind, Frontier, Member, Outcome, Properties};
use fencepool::{Request, Result, Stats};

use crate::simulated::*;

#[test]
fn each_outcome_comes_when_it_should_and_is_counted() -> Result<()> {
    for sim in both_kinds() {
        let pool = pool(&sim, PAGE);
        let queue = pool.queue()?;
        let (plain, _kernel) = (Request::new(PAGE), Kernel::on(&queue));
        assert!(matches!(pool.acquire(plain.growth(false), ANYONE)?, Outcome::Exhausted));
        assert_eq!(sim.committed_bytes(), 0);

        let Outcome::Fresh(fresh) = pool.acquire(plain, ANYONE)? else { panic!() };
        let death = queue.now();
        fresh.release(death);
        assert!(matches!(pool.acquire(plain, ANYONE)?, Outcome::OverBudget));
        let waiting = plain.device_wait(DeviceWait::AfterGrowth);
        let Outcome::NeedsWait(pending) = pool.acquire(waiting, ANYONE)? else { panic!() };
        assert_eq!(pending.frontier().points(), [death]);
        drop(pending);
        assert!(matches!(pool.acquire(plain, &death.into())?, Outcome::Reused(_)));

        let Stats { exhausted, fresh, over_budget, needs_wait, reused, .. } = pool.stats();
        assert_eq!([exhausted, fresh, over_budget, needs_wait, reused], [1; 5]);
    }
    Ok(())
}

#[test]
fn a_refusal_arms_the_epoch_for_a_callers_own_loop() -> Result<()> {
    let sim = Sim::new();
    let pool = pool(&sim, PAGE);
    let (queue, changed) = (pool.queue()?, pool.notification());
    drop(queue.alloc(PAGE)?);
    assert!(pool.acquire(PAGE, ANYONE)?.ready().is_none());
    assert!(!changed.wait_for_token(changed.begin_observe(), Deadline::NOW));
    let token = changed.begin_observe();
    sim.complete(queue.stream());
    assert!(changed.wait_for_token(token, Deadline::NOW));
    assert!(matches!(pool.acquire(PAGE, ANYONE)?, Outcome::Reused(_)));
    Ok(())
}

#[test]
fn a_capped_request_merges_in_instalments() -> Result<()> {
    let pool = pool(&Sim::new(), PAGE);
    let queue = pool.queue()?;
    for piece in (0..64).map(|_| queue.alloc(PAGE / 64)).collect::<Result<Vec<_>>>()? {
        drop(piece);
        queue.record()?;
    }
    let (mut request, ordered) = (Request::new(PAGE).work(1), queue.frontier());
    for calls in 1..10_000 {
        match pool.acquire(request, &ordered)? {
            Outcome::CallAgain(from) => request = request.resume(from),
            outcome => {
                assert!(outcome.ready().is_some() && calls >= 32, "after {calls} calls");
                return Ok(());
            }
        }
    }
    panic!("the request never ended");
}

#[test]
fn a_blocking_request_takes_nothing_pending_and_its_time_out_says_what_is() -> Result<()> {
    let pool = pool(&Sim::new(), PAGE);
    let [one, other] = queues(&pool);
    let (first, _live, last) = (one.alloc(MIB)?, one.alloc(768 * KIB)?, other.alloc(256 * KIB)?);
    let deaths: Frontier = [one.now(), other.now()].into_iter().collect();
    drop((first, last));
    let request = at_once(MIB).device_wait(DeviceWait::BeforeGrowth);
    let error = assert_error(pool.allocate(request, ANYONE), ErrorKind::TimedOut, "over budget");
    let short = error.shortage().unwrap();
    assert_eq!((short.size, short.over_budget, short.budget), (MIB, true, Some(PAGE)));
    assert_eq!([short.live_bytes, short.pending_bytes], [768 * KIB, 1280 * KIB]);
    assert_eq!((short.largest_free, &short.pending_on), (MIB, &deaths));
    let request = request.growth(false);
    assert_error(pool.allocate(request, ANYONE), ErrorKind::TimedOut, "exhausted");
    Ok(())
}

#[test]
fn a_reservation_that_cannot_become_a_buffer_goes_back() -> Result<()> {
    let sim = Sim::new();
    let pool = pool(&sim, PAGE);
    let [earlier, queue] = queues(&pool);
    let kernel = Kernel::on(&earlier);
    drop(earlier.alloc(PAGE)?);
    sim.set_fault(|call| matches!(call, Call::Wait { .. }).then(unplugged));
    assert_error(queue.alloc(PAGE), ErrorKind::Failed, "unplugged");
    let pending = pool.acquire(at_once(PAGE).device_wait(DeviceWait::AfterGrowth), ANYONE)?;
    let Outcome::NeedsWait(pending) = pending else { panic!("{pending:?}") };
    assert_error(queue.adopt(pending), ErrorKind::Failed, "unplugged");
    assert_eq!((pool.stats().reservations, pool.stats().pending_bytes), (0, PAGE));
    drop(kernel);
    finish(&sim, &earlier);
    pool.allocate(at_once(PAGE), ANYONE).map(drop)
}

#[test]
fn a_reservation_in_use_on_a_timeline_that_nobody_signals_cannot_become_a_buffer() -> Result<()> {
    let pool = pool(&Sim::new(), PAGE);
    let mut range = pool.allocate(KIB, ANYONE)?;
    range.use_until(&fencepool::arena::timeline(0).unwrap().at(1).into());
    assert_error(pool.queue()?.adopt(range), ErrorKind::Failed, "nobody can signal");
    Ok(())
}

#[test]
fn a_capped_request_that_may_grow_takes_the_run_beside_the_uncommitted_pages() -> Result<()> {
    let pool = pool(&Sim::new(), 4 * PAGE);
    let queue = pool.queue()?;
    drop(queue.alloc(PAGE / 2)?);
    // Half of the page is pending and half is idle, so no one range serves this.
    let outcome = pool.acquire(Request::new(PAGE).work(8), &queue.frontier())?;
    assert!(matches!(outcome, Outcome::Reused(_)));
    assert_eq!([pool.stats().commits, pool.stats().reserved_bytes], [1, PAGE]);
    Ok(())
}

#[test]
fn a_request_for_several_blocks_holds_none_while_it_waits() -> Result<()> {
    let pool = builder(&Sim::new()).member(Member::fixed(KIB, 1024, 4)).build()?;
    let can = pool.capabilities().next().unwrap();
    assert!(can.properties.satisfies(Properties::DEVICE));
    assert_eq!([can.smallest, can.largest, can.alignment], [0, KIB, 1024]);
    let queue = pool.queue()?;
    let two = queue.alloc_many(KIB, 2)?;
    let three = thread::scope(|threads| {
        let blocked = Blocked::start(threads, &pool, || queue.alloc_many(KIB, 3));
        drop(queue.alloc_many(KIB, 2)?);
        drop(two);
        blocked.woken()
    })?;
    assert_eq!((three.len(), pool.stats().reservations), (3, 3));
    assert_error(queue.alloc_many(KIB, 5), ErrorKind::TooLarge, "fixed pool");
    Ok(())
}

#[test]
fn a_trim_stops_at_the_size_that_it_is_given() -> Result<()> {
    let sim = Sim::new();
    let pool = pool(&sim, 8 * PAGE);
    pool.reserve(4 * PAGE)?;
    drop(pool.allocate(4 * PAGE, ANYONE)?);
    assert_eq!(sim.committed_bytes(), 4 * PAGE, "a released range stays cached");
    for (goal, left) in [(5 * PAGE, 4), (3 * PAGE, 3), (2 * PAGE - 1, 1), (0, 0)] {
        pool.trim(goal)?;
        assert_eq!(sim.committed_bytes(), left * PAGE);
    }
    assert_eq!(pool.stats().peak_committed_bytes, 4 * PAGE);
    Ok(())
}

#[test]
fn closing_or_dropping_a_pool_returns_its_memory_once_that_is_safe() -> Result<()> {
    for sim in both_kinds() {
        sim.set_pace(Pace::WhenAwaited);
        let pool = pool(&sim, PAGE);
        let queue = pool.queue()?;
        let (buffer, kernel) = (queue.alloc(KIB)?, Kernel::on(&queue));
        drop(buffer);
        assert_error(pool.close(Deadline::NOW), ErrorKind::TimedOut, "pending");
        drop((queue, pool));
        assert_eq!(sim.committed_bytes(), PAGE);
        drop(kernel);
        until(|| sim.committed_bytes() == 0);
    }
    Ok(())
}

#[test]
fn the_last_buffer_of_any_kind_does_not_tear_the_device_down_on_its_thread() -> Result<()> {
    /// Goes with the device, and says on which thread.
    struct Witness(thread::ThreadId, Arc<[AtomicBool; 2]>);
    impl Drop for Witness {
        fn drop(&mut self) {
            self.1[usize::from(thread::current().id() == self.0)].store(true, Relaxed);
        }
    }
    for kind in ["pooled", "external", "transient", "empty transient"].repeat(50) {
        let (sim, gone) = (Sim::new(), Arc::<[AtomicBool; 2]>::default());
        let witness = Witness(thread::current().id(), gone.clone());
        sim.set_fault(move |_| Some(&witness).and(None));
        sim.set_pace(Pace::Immediate);
        let queue = pool(&sim, PAGE).queue()?;
        let slab = fencepool::backend::Slab::new(0, KIB);
        let buffer = match kind {
            "pooled" => queue.alloc(KIB),
            // SAFETY: the slab has no memory.
            "external" => unsafe { queue.wrap(slab, Properties::DEVICE, drop) },
            _ => queue.alloc_transient(if kind == "transient" { KIB } else { 0 }),
        }?;
        drop((sim, queue));
        drop(buffer);
        until(|| gone.iter().any(|here| here.load(Relaxed)));
        assert!(!gone[1].load(Relaxed), "{kind}");
    }
    Ok(())
}

#[test]
fn a_queue_tries_its_own_then_the_completed_then_growth_then_a_device_wait() -> Result<()> {
    let sim = Sim::new();
    let pool = pool(&sim, 4 * PAGE);
    let [queue, done, busy] = queues(&pool);
    let freed = [done.alloc(PAGE)?, busy.alloc(PAGE)?, queue.alloc(PAGE)?];
    let [completed, pending, own] = freed.each_ref().map(|buffer| buffer.address());
    let _kernel = Kernel::on(&busy);
    drop(freed);
    let event = done.record()?;
    sim.complete(done.stream());

    let taken = [queue.alloc(PAGE)?, queue.alloc(PAGE)?];
    assert_eq!(taken.each_ref().map(|buffer| buffer.address()), [own, completed]);
    assert!(event.is_complete()? && sim.committed_bytes() == 3 * PAGE);
    let _grown = queue.alloc(PAGE)?;
    assert_eq!((sim.committed_bytes(), pool.stats().waits), (4 * PAGE, 0));
    let never = at_once(PAGE).device_wait(DeviceWait::Never);
    assert_error(queue.alloc(never), ErrorKind::TimedOut, "over budget");
    assert!(!is_behind_a_kernel(&sim, &queue));
    let waited = queue.alloc(PAGE)?;
    assert!(waited.address() == pending && is_behind_a_kernel(&sim, &queue));
    assert_error(queue.alloc(at_once(PAGE)), ErrorKind::TimedOut, "over budget");
    Ok(())
}

#[test]
fn an_option_puts_the_device_wait_before_growth() -> Result<()> {
    for sim in both_kinds() {
        let pool = pool(&sim, 2 * PAGE);
        let [busy, queue] = queues(&pool);
        let _kernel = Kernel::on(&busy);
        drop(busy.alloc(PAGE)?);
        let _waited = queue.alloc(Request::new(PAGE).device_wait(DeviceWait::BeforeGrowth))?;
        assert!(sim.committed_bytes() == PAGE && is_behind_a_kernel(&sim, &queue));
    }
    Ok(())
}

#[test]
fn idle_pages_are_given_back_for_growth_before_a_device_wait() -> Result<()> {
    let sim = Sim::new();
    let pool = pool(&sim, 6 * PAGE);
    let [busy, queue] = queues(&pool);
    let [first, _kept, second, _also] = [(); 4].map(|()| pool.allocate(PAGE, ANYONE).unwrap());
    let _kernel = Kernel::on(&busy);
    drop(busy.alloc(2 * PAGE)?);
    drop((first, second));
    let _grown = queue.alloc(2 * PAGE)?;
    assert!(pool.stats().decommits == 2 && !is_behind_a_kernel(&sim, &queue));
    Ok(())
}

#[test]
fn a_small_pending_range_does_not_hide_the_large_idle_one_beside_it() -> Result<()> {
    let pool = pool(&Sim::new(), PAGE);
    let busy = pool.queue()?;
    let (small, large) = (busy.alloc(KIB)?, pool.allocate(PAGE - KIB, ANYONE)?);
    drop((large, small));
    pool.trim(0)?;
    pool.allocate(at_once(PAGE - KIB), ANYONE).map(drop)
}

#[test]
fn recording_a_use_keeps_the_memory_and_orders_nothing() -> Result<()> {
    let sim = Sim::new();
    let pool = pool(&sim, PAGE);
    let [home, ordered, lower] = queues(&pool);
    let (kernel, buffer) = (Kernel::on(&home), home.alloc(PAGE)?);
    sim.take_log();
    lower.record_use(&buffer);
    assert_eq!(sim.take_log(), []);
    ordered.use_buffer(&buffer)?;
    assert!(is_behind_a_kernel(&sim, &ordered) && !is_behind_a_kernel(&sim, &lower));
    drop((buffer, kernel));
    for queue in [home, ordered, lower] {
        assert!(pool.acquire(PAGE, ANYONE)?.ready().is_none());
        finish(&sim, &queue);
    }
    pool.allocate(at_once(PAGE), ANYONE).map(drop)
}
