//! Checks of queues that wait for semaphores and signal them.

use fencepool::{
    Compatibility, DeviceWait, Error, ErrorKind, Frontier, Queue, Request, Semaphore, Timepoint,
};

use super::memory::woken;
use super::order::assert_held_up;
use super::rig::{Rig, Stall, Stop, a_moment, assert_fails, needing, patience};

super::checks![
    a_semaphore_passes_between_queues_and_the_host,
    a_semaphore_is_signalled_only_after_the_work_ahead,
    a_queue_waits_for_a_semaphore_before_its_signal_is_submitted,
    a_failed_semaphore_fails_the_queue_that_waits,
    a_semaphore_is_exported_and_imported_as_a_marker,
    memory_released_at_a_semaphore_waits_for_its_value,
    order_carries_across_semaphores,
    memory_freed_ahead_of_a_semaphore_wait_reaches_its_signaller,
];

fn semaphore(rig: &Rig) -> Result<Semaphore, Error> {
    rig.device.semaphore(0, Compatibility::ALL, &[])
}

/// A wait whose signal no queue has submitted.
fn wait_early(queue: &Queue, timepoint: &Timepoint) -> Result<(), Stop> {
    needing("a stream that can wait for the host", queue.wait_for(timepoint))
}

fn await_value(semaphore: &Semaphore, value: u64) -> Result<(), Error> {
    woken(|| semaphore.at(value).wait(patience()))
}

fn a_semaphore_passes_between_queues_and_the_host(rig: &Rig) -> Result<(), Stop> {
    let (a, b, semaphore) = (rig.pool.queue()?, rig.pool.queue()?, semaphore(rig)?);
    for value in (1..20).step_by(3) {
        semaphore.signal(value)?;
        for (queue, value) in [(&a, value), (&b, value + 1)] {
            queue.wait_for(&semaphore.at(value))?;
            queue.signal(&semaphore.at(value + 1))?;
        }
        await_value(&semaphore, value + 2)?;
    }
    Ok(())
}

fn a_semaphore_is_signalled_only_after_the_work_ahead(rig: &Rig) -> Result<(), Stop> {
    let (a, b, c) = (rig.pool.queue()?, rig.pool.queue()?, rig.pool.queue()?);
    let (semaphore, stall) = (semaphore(rig)?, Stall::on(&a)?);
    a.signal(&semaphore.at(1))?;
    b.signal(&semaphore.at(2))?;
    c.wait_for(&semaphore.at(2))?;
    assert_held_up(&c);
    assert_eq!(semaphore.query()?, 0);
    drop(stall);
    c.synchronize(patience())?;
    assert_eq!(semaphore.query()?, 2);
    Ok(())
}

fn a_queue_waits_for_a_semaphore_before_its_signal_is_submitted(rig: &Rig) -> Result<(), Stop> {
    let (a, b, semaphore) = (rig.pool.queue()?, rig.pool.queue()?, semaphore(rig)?);
    wait_early(&b, &semaphore.at(3))?;
    b.signal(&semaphore.at(4))?;
    wait_early(&a, &semaphore.at(2))?;
    a.signal(&semaphore.at(3))?;
    semaphore.signal(1)?;
    assert_held_up(&a);
    assert_held_up(&b);
    semaphore.signal(2)?;
    Ok(await_value(&semaphore, 4)?)
}

fn a_failed_semaphore_fails_the_queue_that_waits(rig: &Rig) -> Result<(), Stop> {
    let (queue, other) = (rig.pool.queue()?, rig.pool.queue()?);
    let (first, second) = (semaphore(rig)?, semaphore(rig)?);
    wait_early(&queue, &first.at(1))?;
    queue.signal(&second.at(1))?;
    first.fail(Error::new(ErrorKind::Failed, "given up"));
    let error = assert_fails(await_value(&second, 1), ErrorKind::Failed);
    assert!(error.to_string().contains("given up"), "{error}");
    assert_fails(queue.synchronize(patience()), ErrorKind::Failed);
    Ok(other.synchronize(patience())?)
}

fn a_semaphore_is_exported_and_imported_as_a_marker(rig: &Rig) -> Result<(), Stop> {
    let (queue, source, copy) = (rig.pool.queue()?, semaphore(rig)?, semaphore(rig)?);
    assert_fails(source.at(1).marker(), ErrorKind::Invalid);
    let stall = Stall::on(&queue)?;
    queue.signal(&source.at(1))?;
    copy.import_marker(1, source.at(1).marker()?.expect("the value has not been reached"))?;
    assert_fails(copy.at(1).wait(a_moment()), ErrorKind::TimedOut);
    drop(stall);
    Ok(await_value(&copy, 1)?)
}

fn memory_released_at_a_semaphore_waits_for_its_value(rig: &Rig) -> Result<(), Stop> {
    let (queue, semaphore) = (rig.pool.queue()?, semaphore(rig)?);
    let mut buffers = rig.fill(&queue)?;
    buffers.pop();
    rig.pool.allocate(rig.unit, &Frontier::new())?.release(semaphore.at(7).point());
    semaphore.signal(6)?;
    assert_fails(queue.alloc(Request::new(rig.unit).deadline(a_moment())), ErrorKind::TimedOut);
    queue.signal(&semaphore.at(7))?;
    woken(|| rig.pool.allocate(rig.unit, &Frontier::new()).map(drop))?;
    assert_eq!(semaphore.query()?, 7);
    Ok(())
}

fn order_carries_across_semaphores(rig: &Rig) -> Result<(), Stop> {
    let (a, b, c) = (rig.pool.queue()?, rig.pool.queue()?, rig.pool.queue()?);
    let (first, second, buffers) = (semaphore(rig)?, semaphore(rig)?, rig.fill(&a)?);
    let (_stall, before) = (Stall::on(&a)?, rig.pool.stats());
    drop(buffers);
    wait_early(&b, &first.at(1))?;
    a.signal(&first.at(1))?;
    b.signal(&second.at(1))?;
    c.wait_for(&second.at(1))?;
    assert_eq!(c.alloc(rig.at_once().device_wait(DeviceWait::Never)).is_ok(), rig.caches());
    assert_eq!(rig.pool.stats().events, before.events);
    assert_held_up(&c);
    Ok(())
}

fn memory_freed_ahead_of_a_semaphore_wait_reaches_its_signaller(rig: &Rig) -> Result<(), Stop> {
    let (a, b, semaphore) = (rig.pool.queue()?, rig.pool.queue()?, semaphore(rig)?);
    let mut buffers = rig.fill(&a)?;
    buffers.pop();
    wait_early(&a, &semaphore.at(1))?;
    let _buffer = woken(|| b.alloc(rig.unit))?;
    b.signal(&semaphore.at(1))?;
    Ok(woken(|| a.synchronize(patience()))?)
}
