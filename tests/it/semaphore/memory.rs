//! Memory that is released at a semaphore's value, and frontiers that travel through semaphores.

use fencepool::backend::sim::Pace;
use fencepool::{DeviceWait, Frontier, Outcome, Point, Request};

use super::*;

const AT_ONCE: Request = Request::new(PAGE).deadline(Deadline::NOW);
const UNAIDED: Request = AT_ONCE.device_wait(DeviceWait::Never);

/// Leaves the pool's only page pending until `timepoint`.
fn release_at(pool: &Pool, timepoint: &Timepoint) {
    pool.allocate(AT_ONCE, &Frontier::new()).unwrap().release(timepoint.point());
}

fn is_free_for(pool: &Pool, requester: &Frontier) -> bool {
    matches!(pool.acquire(PAGE, requester).unwrap(), Outcome::Reused(_))
}

fn allocate(pool: &Pool, deadline: Deadline) -> Result<()> {
    pool.allocate(AT_ONCE.deadline(deadline), &Frontier::new()).map(drop)
}

#[test]
fn memory_released_at_a_value_is_reused_once_that_is_reached() -> Result<()> {
    for (initial, value) in [(0, 7), (1 << 40, (1 << 40) + 2), (0, u64::MAX)] {
        let ((_, pool, []), semaphore) = (simulated(), Semaphore::new(initial)?);
        release_at(&pool, &semaphore.at(value));
        semaphore.signal(value - 1)?;
        assert!(!is_free_for(&pool, &Frontier::new()));
        assert_eq!(pool.stats().pending_bytes, PAGE);
        woken_by(|| semaphore.signal(value).unwrap(), |deadline| allocate(&pool, deadline))?;
        release_at(&pool, &semaphore.at(initial));
        assert!(is_free_for(&pool, &Frontier::new()));
    }
    Ok(())
}

#[test]
fn whoever_is_ordered_after_the_value_gets_the_memory_at_once() -> Result<()> {
    let ((sim, pool, [early, late]), [semaphore]) = (simulated(), semaphores());
    release_at(&pool, &semaphore.at(7));
    assert_eq!(Point::from(&semaphore.at(7)), semaphore.at(7).point());
    assert!(!is_free_for(&pool, &Frontier::from(&semaphore.at(6))));
    assert!(is_free_for(&pool, &Frontier::from(&semaphore.at(7))));
    early.wait_for(&semaphore.at(6))?;
    late.wait_for(&semaphore.at(7))?;
    assert_timed_out(early.alloc(AT_ONCE));
    late.alloc(UNAIDED)?;
    assert!(!can_finish(&sim, &late)?);
    Ok(())
}

#[test]
fn memory_behind_a_value_that_will_never_come_is_quarantined() -> Result<()> {
    let endings: [fn(Semaphore); 2] = [|semaphore| semaphore.fail(fault("lost")), drop];
    for (end, released_first) in endings.into_iter().flat_map(|end| [(end, true), (end, false)]) {
        let ((_, pool, []), [semaphore]) = (simulated(), semaphores());
        let timepoint = semaphore.at(1);
        let outcome = if released_first {
            release_at(&pool, &timepoint);
            woken_by(|| end(semaphore), |deadline| allocate(&pool, deadline))
        } else {
            end(semaphore);
            release_at(&pool, &timepoint);
            allocate(&pool, Deadline::NOW)
        };
        assert_error(outcome, ErrorKind::Quarantined, "quarantined");
        let stats = pool.stats();
        assert_eq!((stats.quarantined_bytes, stats.committed_bytes), (PAGE, PAGE));
    }
    Ok(())
}

#[test]
fn memory_behind_a_value_that_was_reached_survives_a_later_failure() -> Result<()> {
    let ((_, pool, []), [semaphore]) = (simulated(), semaphores());
    release_at(&pool, &semaphore.at(1));
    let _unreached = semaphore.at(2).point();
    semaphore.signal(1)?;
    semaphore.fail(fault("lost"));
    allocate(&pool, Deadline::NOW)
}

#[test]
fn a_point_keeps_its_semaphore_until_the_submitted_signal_comes() -> Result<()> {
    let ((sim, pool, [queue]), [semaphore]) = (simulated(), semaphores());
    release_at(&pool, &semaphore.at(1));
    queue.signal(&semaphore.at(1))?;
    drop(semaphore);
    Semaphore::new(0)?.signal(100)?;
    assert!(!is_free_for(&pool, &Frontier::new()));
    woken_by(|| sim.complete_all(), |deadline| allocate(&pool, deadline))
}

#[test]
fn the_pool_waits_on_the_device_for_a_value_once_its_signal_is_sure_to_come() -> Result<()> {
    let ((sim, pool, [a, b]), [semaphore]) = (simulated(), semaphores());
    release_at(&pool, &semaphore.at(2));
    a.signal(&semaphore.at(1))?;
    assert_timed_out(b.alloc(AT_ONCE));
    let submit = || a.signal(&semaphore.at(2)).unwrap();
    let _buffer = woken_by(submit, |deadline| b.alloc(AT_ONCE.deadline(deadline)))?;
    assert_eq!((waits_and_holds(&sim), pool.stats().waits), ((1, 0), 1));
    a.signal(&semaphore.at(3))?;
    assert!(can_finish(&sim, &b)?);
    assert_eq!(semaphore.query()?, 2);
    Ok(())
}

#[test]
fn the_pool_adds_no_wait_for_a_signal_that_is_behind_a_gate() -> Result<()> {
    let ((sim, pool, [a, b]), [gate, semaphore]) = (simulated(), semaphores());
    release_at(&pool, &semaphore.at(1));
    a.wait_for(&gate.at(1))?;
    a.signal(&semaphore.at(1))?;
    assert_timed_out(b.alloc(AT_ONCE));
    assert_eq!(waits_and_holds(&sim), (0, 1));
    Ok(())
}

#[test]
fn the_pool_waits_for_a_higher_signal_only_if_that_is_ordered_after_the_lower() -> Result<()> {
    for ordered in [true, false] {
        let ((sim, pool, [a, b, c]), [gate, semaphore]) = (simulated(), semaphores());
        release_at(&pool, &semaphore.at(3));
        a.wait_for(&if ordered { semaphore.at(2) } else { gate.at(1) })?;
        a.signal(&semaphore.at(3))?;
        b.signal(&semaphore.at(2))?;
        gate.signal(1)?;
        b.signal(&semaphore.at(4))?;
        assert_eq!(c.alloc(AT_ONCE).is_ok(), ordered);
        sim.set_pace(Pace::WhenAwaited);
        woken(|deadline| c.alloc(AT_ONCE.deadline(deadline)))?;
    }
    Ok(())
}

#[test]
fn order_carries_across_semaphores_whichever_is_submitted_first() -> Result<()> {
    for waits_first in [false, true] {
        let ((_, pool, [a, b, c]), [first, second]) = (simulated(), semaphores());
        drop(a.alloc(AT_ONCE)?);
        let links = [(&a, &first, &b), (&b, &second, &c)];
        for (from, semaphore, to) in links {
            assert_timed_out(to.alloc(UNAIDED));
            waits_first.then(|| to.wait_for(&semaphore.at(1))).transpose()?;
            from.signal(&semaphore.at(2))?;
            (!waits_first).then(|| to.wait_for(&semaphore.at(1))).transpose()?;
        }
        c.alloc(UNAIDED)?;
        assert_eq!((second.query()?, pool.stats().waits), (0, 0));
    }
    Ok(())
}

#[test]
fn a_queue_inherits_from_the_first_signal_at_or_above_its_value_and_no_later_one() -> Result<()> {
    let ((_, _, [a, before, after]), [semaphore]) = (simulated(), semaphores());
    before.wait_for(&semaphore.at(2))?;
    let mut points = Vec::new();
    for value in [1, 3, 5] {
        points.push(a.now());
        a.signal(&semaphore.at(value))?;
    }
    after.wait_for(&semaphore.at(2))?;
    for waiter in [before, after] {
        assert_eq!(waiter.frontier().epoch(a.now().timeline()), points[1].epoch());
    }
    Ok(())
}

/// Signals with the queue's work so far, which the pool does not know to have completed.
fn signal_after(semaphore: &Semaphore, value: u64, queue: &Queue) -> Result<Point> {
    let point = queue.record()?.point();
    // SAFETY: `sim` has no work to race with.
    unsafe { semaphore.signal_with(value, &point.into()) }.map(|()| point)
}

#[test]
fn a_waiter_inherits_the_frontier_of_a_host_signal() -> Result<()> {
    let ((_, pool, [a, early, late]), [semaphore]) = (simulated(), semaphores());
    drop(a.alloc(AT_ONCE)?);
    early.wait_for(&semaphore.at(2))?;
    semaphore.signal(1)?;
    assert!(semaphore.at(2).frontier().is_none());
    let point = signal_after(&semaphore, 3, &a)?;
    late.wait_for(&semaphore.at(3))?;
    assert!(!is_free_for(&pool, &semaphore.at(1).frontier().unwrap()));
    assert!(is_free_for(&pool, &semaphore.at(2).frontier().unwrap()));
    assert!([early, late].iter().all(|queue| queue.frontier().dominates(&point.into())));
    Ok(())
}

#[test]
fn a_signal_carries_the_frontiers_of_those_before_it_until_they_complete() -> Result<()> {
    let ((sim, _, [a, b]), [semaphore]) = (simulated(), semaphores());
    let (first, second) = (signal_after(&semaphore, 2, &a)?, signal_after(&semaphore, 4, &b)?);
    semaphore.signal(5)?;
    let inherited = |value| semaphore.at(value).frontier().unwrap();
    let has = |value, point: Point| inherited(value).dominates(&point.into());
    let seen = [0, 1, 2, 3, 4, 5].map(|value| (has(value, first), has(value, second)));
    let (none, one, both) = ((false, false), (true, false), (true, true));
    assert_eq!(seen, [none, one, one, both, both, both]);
    assert!(can_finish(&sim, &a)?);
    assert_eq!(inherited(5).points(), [second]);
    Ok(())
}

#[test]
fn the_oldest_frontiers_give_way_to_later_ones_and_are_never_lost() -> Result<()> {
    let ((_, _, [queue]), [semaphore]) = (simulated(), semaphores());
    let points = (1..=100).map(|value| signal_after(&semaphore, value, &queue));
    for (value, &point) in (1..).zip(&points.collect::<Result<Vec<_>>>()?) {
        let inherited = semaphore.at(value).frontier().unwrap();
        assert!(inherited.dominates(&point.into()));
        assert_eq!(inherited.points() == [point], value > 100 - 64, "at {value}");
    }
    Ok(())
}

#[test]
fn a_frontier_may_not_name_work_that_can_still_be_enqueued() -> Result<()> {
    let ((sim, _, [queue, gone]), [semaphore, other]) = (simulated(), semaphores());
    // SAFETY: `sim` has no work to race with.
    let signal = |value, point: Point| unsafe { semaphore.signal_with(value, &point.into()) };
    assert_invalid(signal(1, queue.now()), "open epoch");
    let last = gone.now();
    drop(gone);
    sim.complete_all();
    signal(1, last).and(signal(2, other.at(1).point()))
}

#[test]
fn memory_freed_ahead_of_a_wait_goes_to_the_queue_that_is_to_signal() -> Result<()> {
    let ((sim, _, [a, b]), [semaphore]) = (simulated(), semaphores());
    drop(a.alloc(AT_ONCE)?);
    a.wait_for(&semaphore.at(1))?;
    let _buffer = b.alloc(AT_ONCE)?;
    b.signal(&semaphore.at(1))?;
    assert!(can_finish(&sim, &b)? && can_finish(&sim, &a)?);
    Ok(())
}

#[test]
fn memory_freed_behind_a_wait_never_makes_the_signaller_wait_on_the_device() -> Result<()> {
    for inherited in [false, true] {
        let ((sim, _, [a, b, c]), [semaphore]) = (simulated(), semaphores());
        let buffer = a.alloc(AT_ONCE)?;
        if inherited {
            c.wait_for(&semaphore.at(1))?;
            a.wait(&c.record()?)?;
        } else {
            a.wait_for(&semaphore.at(1))?;
        }
        drop(buffer);
        assert_timed_out(b.alloc(AT_ONCE));
        b.signal(&semaphore.at(1))?;
        assert!(can_finish(&sim, &b)? && can_finish(&sim, &a)?);
        b.alloc(UNAIDED)?;
    }
    Ok(())
}
