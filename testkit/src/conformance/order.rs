//! Checks of stream order: who gets freed memory, and when.

use std::thread;

use fencepool::{Deadline, DeviceWait, Error, ErrorKind, Frontier, Outcome, Queue, Request};

use super::memory::{await_refusals, woken};
use super::rig::{ROOM, Rig, Stall, Stop, a_moment, assert_fails, patience};

super::checks![
    an_event_completes_only_after_the_work_ahead_of_it,
    a_wait_holds_up_later_work_and_not_the_host,
    an_event_outlives_its_queue,
    a_stream_records_only_its_own_markers,
    a_queue_reuses_its_own_pending_memory_with_no_event,
    pending_memory_is_kept_from_an_unordered_queue,
    order_is_transitive_and_costs_the_pool_nothing,
    at_the_budget_a_queue_waits_on_the_device,
    use_on_a_stalled_queue_delays_reuse,
    completion_alone_wakes_a_blocked_request,
    pending_memory_is_not_given_back_to_the_driver,
    memory_of_dropped_queues_is_reused,
    a_buffer_outlives_its_queue,
    hand_overs_stay_within_the_budget,
];

/// Whether a host request, or a queue that may not wait, is refused.
#[track_caller]
fn assert_out_of_reach(rig: &Rig, queue: &Queue) -> Result<(), Error> {
    assert_fails(queue.alloc(rig.at_once().device_wait(DeviceWait::Never)), ErrorKind::TimedOut);
    let outcome = rig.pool.acquire(rig.unit, &Frontier::new())?;
    assert!(matches!(outcome, Outcome::Exhausted | Outcome::OverBudget), "{outcome:?}");
    Ok(())
}

#[track_caller]
pub fn assert_held_up(queue: &Queue) {
    assert_fails(queue.synchronize(a_moment()), ErrorKind::TimedOut);
}

fn an_event_completes_only_after_the_work_ahead_of_it(rig: &Rig) -> Result<(), Stop> {
    let queue = rig.pool.queue()?;
    let before = queue.record()?;
    let stall = Stall::on(&queue)?;
    let after = queue.record()?;
    before.synchronize(patience())?;
    assert_fails(after.synchronize(a_moment()), ErrorKind::TimedOut);
    assert!(before.is_complete()? && !after.is_complete()?);
    drop(stall);
    after.synchronize(patience())?;
    assert!(after.is_complete()?);
    Ok(())
}

fn a_stream_records_only_its_own_markers(rig: &Rig) -> Result<(), Stop> {
    let (a, b) = (rig.pool.queue()?, rig.pool.queue()?);
    assert_fails(b.stream().record(&*a.stream().marker()?), ErrorKind::Invalid);
    Ok(())
}

fn a_wait_holds_up_later_work_and_not_the_host(rig: &Rig) -> Result<(), Stop> {
    let (a, b, c) = (rig.pool.queue()?, rig.pool.queue()?, rig.pool.queue()?);
    let stall = Stall::on(&a)?;
    b.wait(&a.record()?)?;
    assert_held_up(&b);
    c.synchronize(patience())?;
    drop(stall);
    Ok(b.synchronize(patience())?)
}

fn an_event_outlives_its_queue(rig: &Rig) -> Result<(), Stop> {
    let (a, b) = (rig.pool.queue()?, rig.pool.queue()?);
    let event = a.record()?;
    drop(a);
    b.wait(&event)?;
    b.synchronize(patience())?;
    event.synchronize(patience())?;
    assert!(event.is_complete()?);
    Ok(())
}

fn a_queue_reuses_its_own_pending_memory_with_no_event(rig: &Rig) -> Result<(), Stop> {
    let queue = rig.pool.queue()?;
    let mut buffers = rig.fill(&queue)?;
    let (_stall, before) = (Stall::on(&queue)?, rig.pool.stats());
    buffers.pop();
    if !rig.caches() {
        assert_fails(queue.alloc(rig.at_once()), ErrorKind::TimedOut);
        return Ok(());
    }
    (0..100).try_for_each(|_| queue.alloc(rig.at_once()).map(drop))?;
    let after = rig.pool.stats();
    assert_eq!(after.reused, before.reused + 100);
    assert_eq!((after.events, after.waits, after.commits), (before.events, 0, before.commits));
    Ok(())
}

fn pending_memory_is_kept_from_an_unordered_queue(rig: &Rig) -> Result<(), Stop> {
    let (a, b) = (rig.pool.queue()?, rig.pool.queue()?);
    let buffers = rig.fill(&a)?;
    let stall = Stall::on(&a)?;
    drop(buffers);
    assert_out_of_reach(rig, &b)?;
    assert_eq!(rig.pool.stats().pending_bytes, ROOM * rig.unit);
    drop(stall);
    a.synchronize(patience())?;
    b.alloc(rig.at_once().device_wait(DeviceWait::Never))?;
    Ok(())
}

fn order_is_transitive_and_costs_the_pool_nothing(rig: &Rig) -> Result<(), Stop> {
    let (a, b, c) = (rig.pool.queue()?, rig.pool.queue()?, rig.pool.queue()?);
    let buffers = rig.fill(&a)?;
    let (_stall, before) = (Stall::on(&a)?, rig.pool.stats());
    drop(buffers);
    b.wait(&a.record()?)?;
    c.wait(&b.record()?)?;
    assert_eq!(c.alloc(rig.at_once()).is_ok(), rig.caches());
    let after = rig.pool.stats();
    assert_eq!((after.events, after.waits), (before.events, 0));
    assert_held_up(&c);
    Ok(())
}

fn at_the_budget_a_queue_waits_on_the_device(rig: &Rig) -> Result<(), Stop> {
    let (a, b) = (rig.pool.queue()?, rig.pool.queue()?);
    let mut buffers = rig.fill(&a)?;
    let stall = Stall::on(&a)?;
    buffers.pop();
    assert_eq!(b.alloc(rig.at_once()).is_ok(), rig.caches());
    if rig.caches() {
        assert_eq!((rig.pool.stats().waits, rig.pool.stats().needs_wait), (1, 1));
        assert_held_up(&b);
    }
    drop(stall);
    Ok(b.synchronize(patience())?)
}

fn use_on_a_stalled_queue_delays_reuse(rig: &Rig) -> Result<(), Stop> {
    let (a, b) = (rig.pool.queue()?, rig.pool.queue()?);
    let mut buffers = rig.fill(&a)?;
    let stall = Stall::on(&b)?;
    b.use_buffer(&buffers[0])?;
    a.free(buffers.remove(0));
    a.synchronize(patience())?;
    assert_out_of_reach(rig, &a)?;
    drop(stall);
    woken(|| a.alloc(Request::new(rig.unit).device_wait(DeviceWait::Never)))?;
    Ok(())
}

fn completion_alone_wakes_a_blocked_request(rig: &Rig) -> Result<(), Stop> {
    let queue = rig.pool.queue()?;
    let mut buffers = rig.fill(&queue)?;
    let stall = Stall::on(&queue)?;
    buffers.pop();
    thread::scope(|threads| {
        let blocked =
            threads.spawn(|| woken(|| rig.pool.allocate(rig.unit, &Frontier::new()).map(drop)));
        await_refusals(&rig.pool, &blocked);
        assert!(!blocked.is_finished(), "the host was given pending memory");
        drop(stall);
        Ok(blocked.join().expect("the request does not panic")?)
    })
}

fn pending_memory_is_not_given_back_to_the_driver(rig: &Rig) -> Result<(), Stop> {
    let queue = rig.pool.queue()?;
    let buffers = rig.fill(&queue)?;
    let _stall = Stall::on(&queue)?;
    drop(buffers);
    rig.pool.trim(0)?;
    let error = assert_fails(rig.pool.close(Deadline::NOW), ErrorKind::TimedOut);
    let short = error.shortage().expect("a time-out has a shortage");
    assert!(short.pending_on.epoch(queue.now().timeline()) > 0, "{error}");
    assert_eq!(rig.pool.stats().decommits, 0);
    Ok(())
}

fn memory_of_dropped_queues_is_reused(rig: &Rig) -> Result<(), Stop> {
    let queues = (0..ROOM).map(|_| rig.pool.queue()).collect::<Result<Vec<_>, _>>()?;
    let buffers = queues.iter().map(|queue| queue.alloc(rig.unit));
    drop((buffers.collect::<Result<Vec<_>, _>>()?, queues));
    let last = rig.pool.queue()?;
    woken(|| rig.fill(&last))?;
    Ok(last.synchronize(patience())?)
}

fn a_buffer_outlives_its_queue(rig: &Rig) -> Result<(), Stop> {
    let buffers = rig.fill(&rig.pool.queue()?)?;
    let heir = rig.pool.queue()?;
    heir.use_buffer(&buffers[0])?;
    drop(buffers);
    woken(|| rig.fill(&heir))?;
    Ok(())
}

fn hand_overs_stay_within_the_budget(rig: &Rig) -> Result<(), Stop> {
    let queues = [rig.pool.queue()?, rig.pool.queue()?];
    for round in 0..40 {
        let buffer = woken(|| queues[round % 2].alloc(rig.unit))?;
        queues[1 - round % 2].use_buffer(&buffer)?;
        queues[round / 2 % 2].free(buffer);
    }
    let stats = rig.pool.stats();
    assert_eq!((stats.reservations, stats.quarantined_bytes), (0, 0));
    Ok(())
}
